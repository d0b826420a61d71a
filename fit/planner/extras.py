"""Optional uses of spare memory: faster CPU settings, a prompt cache and a larger KV pool."""

from dataclasses import replace

from fit.planner.costs import typical_request_s
from fit.planner.device_set import DeviceLayout, DeviceSet, Rooms
from fit.planner.sizing import Sized, Sizer
from fit.request import FitRequest
from fit.snapshot import NodeView
from fit.speed import machine_of
from fit.units import GiB, MiB

PROMPT_CACHE_SIZES = (4 * GiB, 1 * GiB, 256 * MiB, 64 * MiB)
"""There are few sizes so that a model's launches repeat, and their measurements can be reused."""
SPARE_PER_CACHE_BYTE = 16
SPARE_PER_SPEED_BYTE = 8
"""The spare RAM that each byte of prompt cache, or of a faster setting, requires."""
LEAST_GAIN = 0.03
"""A setting must save this share of a request's time. A smaller gain may be measurement noise."""
BORROWED_SHARE = 2
"""A KV pool takes at most one part in this many of the idle room that other models may want."""


def fastest_on_cpu(sizer: Sizer, base: Sized, node: NodeView, spare_bytes: int) -> Sized:
    """Chooses `repack` and `ubatch`, where the user has not, for the fastest typical request."""
    launch, machine = base.launch, machine_of(node)
    if launch.gpu_layers:
        return base
    speeds = dict(machine.speeds).get(sizer.engine)
    repacks = [False, True] if sizer.description.repacks and sizer.rules.repack is None else []
    batches = {row.ubatch for row in speeds.cpu} if speeds and sizer.any_batch else ()
    best, best_s = base, typical_request_s(sizer.shape, launch, machine)
    for repack in repacks or [launch.repack]:
        for ubatch in sorted({launch.ubatch, *batches}):
            other = replace(launch, repack=repack, ubatch=ubatch)
            seconds = typical_request_s(sizer.shape, other, machine)
            if seconds < best_s * (1 - LEAST_GAIN):
                sized = sizer.with_extras(other)
                if (sized.host_bytes - base.host_bytes) * SPARE_PER_SPEED_BYTE <= spare_bytes:
                    best, best_s = sized, seconds
    return best


def with_prompt_cache(sizer: Sizer, sized: Sized, spare_bytes: int) -> Sized:
    caches = sizer.description.prompt_cache and not sizer.shape.encoder
    if not caches or sizer.rules.prompt_cache_bytes is not None:
        return sized
    kv_bytes = sized.footprint.kv_bytes
    most = min(spare_bytes // SPARE_PER_CACHE_BYTE, max(4 * kv_bytes, PROMPT_CACHE_SIZES[-1]))
    size = next((size for size in PROMPT_CACHE_SIZES if size <= most), 0)
    return sizer.with_extras(replace(sized.launch, prompt_cache_bytes=size)) if size else sized


def with_larger_pool(
    device_set: DeviceSet, base: DeviceLayout, rooms: Rooms, request: FitRequest
) -> DeviceLayout:
    """Grows the KV pool as far as the room allows, so that long requests can run side by side.

    GPU room that no other model could want is used at once. RAM, and room that other models may
    want, is used only after requests have waited for the KV pool. In RAM the reason is that
    clearing a larger pool slows each start.
    """
    launch, sizer = base.sized.launch, device_set.sizer
    grows = device_set.nodes[0].view.engines[sizer.engine].larger_pool and not sizer.shape.encoder
    whole = len(device_set.nodes) == 1 and device_set.offload is None and not base.level
    if not (grows and whole and (launch.gpu_layers or request.pool_is_short)):
        return base
    rules = request.rules
    # Other models get borrowed room back by evicting this one, which a pin or a priority prevents.
    borrows = request.pool_is_short and not (request.crowded or rules.pinned or rules.priority > 0)
    if request.others_bytes is None and not borrows:
        return base
    contexts = launch.slots
    while contexts > 1:
        sized = sizer.with_extras(replace(launch, pool=contexts * launch.context))
        claims = dict(base.claims)
        claims[device_set.nodes[0].ram] += sized.host_bytes - base.sized.host_bytes
        sizes = zip(base.devices, sized.device_bytes, base.sized.device_bytes, strict=True)
        for device, size, base_size in sizes:
            claims[device.pool] += size - base_size
        extras = [(claims[p] - size, rooms[p] - size, p) for p, size in base.claims.items()]
        main_pools = {device.pool for device in base.devices} or {device_set.nodes[0].ram}
        others = request.others_bytes
        larger = base._replace(sized=sized, claims=claims)
        if others is not None and all(
            extra + others * (pool in main_pools) <= spare for extra, spare, pool in extras
        ):
            return larger
        if borrows and all(extra * BORROWED_SHARE <= spare for extra, spare, _ in extras):
            return larger
        contexts //= 2
    return base
