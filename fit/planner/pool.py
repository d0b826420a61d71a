"""A KV pool larger than one context, so that long requests need not wait for each other."""

from dataclasses import replace

from fit.engines import preferred_engines
from fit.launch import Frame
from fit.planner.device_set import DeviceSet, Fitting, Rooms
from fit.planner.sizing import sizer_for
from fit.request import FitRequest

BORROWED_SHARE = 2
"""A pool takes at most one part in this many of the idle room that other models may want."""


def whole_gpu_bytes(model: FitRequest) -> int:
    """What a model would take on one GPU at its full context, under the engine that it prefers."""
    for engine in preferred_engines(model.rules.engine, gpu=True):
        if engine in model.shapes:
            sizer, frame = sizer_for(engine, model), Frame(stages=1)
            if not sizer.problem(frame):
                return sum(sizer.size(sizer.whole_step(0, frame), frame).device_bytes)
    return max((shape.weight_bytes for shape in model.shapes.values()), default=0)


def with_larger_pool(site: DeviceSet, lean: Fitting, rooms: Rooms, request: FitRequest) -> Fitting:
    """The largest that the room allows.

    Room that no other model could want is used at once on a GPU. In RAM, where clearing a pool
    slows each start, and in room that others may want, requests must first have waited for it.
    """
    launch, sizer = lean.sized.launch, site.sizer
    grows = site.hosts[0].node.engines[sizer.engine].larger_pool and not sizer.shape.encoder
    whole = len(site.hosts) == 1 and site.offload is None and not lean.grade
    if not (grows and whole and (launch.gpu_layers or request.pool_is_short)):
        return lean
    rules = request.rules
    # What is borrowed is given back by an eviction, which a pin or a priority would prevent.
    borrows = request.pool_is_short and not (request.crowded or rules.pinned or rules.priority > 0)
    if request.others_bytes is None and not borrows:
        return lean
    contexts = launch.slots
    while contexts > 1:
        sized = sizer.with_extras(replace(launch, pool=contexts * launch.context))
        claims = dict(lean.claims)
        claims[site.hosts[0].ram] += sized.host_bytes - lean.sized.host_bytes
        sizes = zip(lean.devices, sized.device_bytes, lean.sized.device_bytes, strict=True)
        for device, size, lean_size in sizes:
            claims[device.account] += size - lean_size
        extras = [(claims[a] - size, rooms[a] - size, a) for a, size in lean.claims.items()]
        homes = {device.account for device in lean.devices} or {site.hosts[0].ram}
        others = request.others_bytes
        larger = lean._replace(sized=sized, claims=claims)
        if others is not None and all(
            extra + others * (account in homes) <= spare for extra, spare, account in extras
        ):
            return larger
        if borrows and all(extra * BORROWED_SHARE <= spare for extra, spare, _ in extras):
            return larger
        contexts //= 2
    return lean
