"""Turns a priced option into a `Plan`: its extras, its part on each node, and how it can park."""

from fit.launch import Launch, Measured
from fit.plan import Part, Placement, Plan, Tier, Victim
from fit.planner.device_set import DeviceLayout, DeviceSet
from fit.planner.extras import fastest_on_cpu, with_larger_pool, with_prompt_cache
from fit.planner.job import PlanningJob
from fit.planner.search import NewInstance, Option
from fit.planner.sizing import Sized
from fit.planner.state import NodeState
from fit.planner.timing import Times
from fit.snapshot import RAM

SPARE_FACTOR_UNDER_LIMIT = 2
"""A user who sets `--ram` is short of RAM, so extras then need this many times as much to spare."""


def assemble(job: PlanningJob, option: Option) -> Plan:
    victims = [
        Victim(
            id=move.resident.view.id,
            model=move.resident.model,
            park=move.tier is not None,
            drops_weights=move.tier is not None and move.tier.drops_weights,
        )
        for move in option.eviction.moves
    ]
    if isinstance(option.action, NewInstance):
        wakes = None
        device_set, layout = option.action
        ram, rooms = device_set.nodes[0].ram, option.eviction.rooms(layout.claims)
        if not victims:
            layout = with_larger_pool(device_set, layout, rooms, job.request)
        sized = _with_extras(device_set, layout.sized, rooms[ram] - layout.claims[ram])
        # An instance with a larger KV pool would need that room at each wake, so it is not parked.
        parks = job.policy.parking and (job.request.to_park or not sized.launch.pool)
        placement = _placement(job, device_set, layout, sized, parks)
        victims += [
            Victim(id=instance, model=resident.model, park=False)
            for instance, resident in job.cluster.displaced.items()
        ]
    else:
        wakes, placement = option.action.view.id, option.action.view.placement
    victims.sort(key=lambda victim: (victim.park, victim.id))
    return Plan(placement=placement, victims=tuple(victims), wakes=wakes, cost=option.cost)


def severity(job: PlanningJob, option: Option) -> int:
    """0 if not degraded, 1 for a smaller context, 2 for weights in RAM that a GPU could hold."""
    if isinstance(option.action, NewInstance):
        return _severity(job, option.action.device_set, option.action.layout.sized.launch)
    placement = option.action.view.placement
    return 2 if placement.offloaded and not job.request.rules.fixes_layers else placement.degraded


def _severity(job: PlanningJob, device_set: DeviceSet, launch: Launch) -> int:
    slowed = device_set.offload is not None if launch.uses_gpu else bool(job.gpu_hosts)
    return 2 if slowed else launch.context < device_set.sizer.full_context


def _with_extras(device_set: DeviceSet, base: Sized, spare_bytes: int) -> Sized:
    """Adds the settings that spare RAM pays for. No resident is evicted for them."""
    view = device_set.nodes[0].view
    if view.ram.limit_bytes is not None:
        spare_bytes //= SPARE_FACTOR_UNDER_LIMIT
    fastest = fastest_on_cpu(device_set.sizer, base, view, spare_bytes)
    return with_prompt_cache(device_set.sizer, fastest, spare_bytes)


def _placement(
    job: PlanningJob, device_set: DeviceSet, layout: DeviceLayout, sized: Sized, parks: bool
) -> Placement:
    claims = dict(layout.claims)
    claims[device_set.nodes[0].ram] += sized.host_bytes - layout.sized.host_bytes

    launch = sized.launch
    times = job.times(device_set, launch)

    def gpus_of(node: NodeState) -> tuple[str, ...]:
        return tuple([gpu.key for p, gpu in layout.devices if gpu and p.node is node])

    fixed_in_ram = launch.cpu_moe > 0 or sum(launch.gpu_layers) < device_set.sizer.all_layers
    tiers = []
    if parks and len(device_set.nodes) == 1:
        tiers = _tiers(job, device_set, sized, gpus_of(device_set.nodes[0]), times)
    first = tiers[0] if tiers else Tier({}, times.wake_s, times.park_s)

    def part(node: NodeState) -> Part:
        own = {p.view.key: size for p, size in claims.items() if p.node is node}
        parked = first.claims if tiers else None
        return Part(node=node.view.name, gpus=gpus_of(node), claims=own, parked_claims=parked)

    return Placement(
        model=job.request.model,
        launch=launch,
        parts=tuple([part(node) for node in device_set.nodes]),
        offloaded=launch.uses_gpu and (device_set.offload is not None or fixed_in_ram),
        degraded=_severity(job, device_set, launch) > 0,
        full_context=device_set.sizer.full_context,
        start_s=times.start_s,
        wake_s=first.wake_s,
        park_s=first.park_s,
        drops_weights=first.drops_weights,
        other_tier=tiers[1] if tiers[1:] else None,
    )


def _tiers(
    job: PlanningJob, device_set: DeviceSet, sized: Sized, gpus: tuple[str, ...], times: Times
) -> list[Tier]:
    """The ways in which the instance can park: with its weights in RAM, and without them."""
    view, sizer, footprint = device_set.nodes[0].view, device_set.sizer, sized.footprint
    engine, capabilities = sizer.description, view.engines[sizer.engine]
    if not (capabilities.parks_on_gpu if gpus else capabilities.parks_on_cpu):
        return []
    seen = job.request.measured.get(sized.launch) or Measured()
    gpu_bytes = seen.parked_gpu_bytes or tuple([usage.overhead for usage in footprint.gpus])
    unified = bool(gpus) and view.unified
    on_gpus = {} if unified else dict(zip(gpus, gpu_bytes, strict=False))
    tiers = []
    if not unified:  # On unified memory, moving the weights to RAM would free nothing.
        host_bytes = engine.parked_host_bytes(footprint, sized.host_bytes)
        if seen.parked_host_bytes is not None:
            # Parking on a CPU frees no private memory, so a low reading only means untouched pages.
            host_bytes = max(seen.parked_host_bytes, 0 if gpus else host_bytes)
        tiers.append(Tier({RAM: host_bytes, **on_gpus}, times.wake_s, times.park_s))
    # A wake that reloads the weights does not restore LoRA adapters.
    reloads = times.reload_s and sizer.shape.loras is None
    if reloads and not any(each.reload_fails for each in job.request.measured.values()):
        host_bytes = engine.dropped_host_bytes(footprint, sized.host_bytes)
        host_bytes = seen.dropped_host_bytes or host_bytes + unified * sum(gpu_bytes)
        claims = {RAM: host_bytes, **on_gpus}
        tiers.append(Tier(claims, times.reload_s, times.drop_s, drops_weights=True))
    return tiers
