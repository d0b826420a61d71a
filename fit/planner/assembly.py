"""From an offer to a `Plan`: the settings that spare RAM allows, the parts, and parked claims."""

from fit.launch import Launch, Measured
from fit.plan import Part, Placement, Plan, Tier, Victim
from fit.planner.device_set import DeviceSet, Fitting
from fit.planner.extras import fastest_on_cpu, with_prompt_cache
from fit.planner.job import PlanningJob
from fit.planner.pool import with_larger_pool
from fit.planner.search import Offer, Start
from fit.planner.sizing import Sized
from fit.planner.state import NodeState
from fit.planner.timing import Times
from fit.snapshot import RAM

UNDER_A_LIMIT = 2
"""Whoever caps the engines' RAM is short of it, so extras need this many times more to spare."""


def assemble(job: PlanningJob, offer: Offer) -> Plan:
    victims = [
        Victim(
            id=move.holder.resident.id,
            model=move.holder.model,
            park=move.tier is not None,
            drops_weights=move.tier is not None and move.tier.drops_weights,
        )
        for move in offer.clearing.moves
    ]
    if isinstance(offer.action, Start):
        wakes = None
        site, fitting = offer.action
        ram, rooms = site.hosts[0].ram, offer.clearing.rooms(fitting.claims)
        if not victims:
            fitting = with_larger_pool(site, fitting, rooms, job.request)
        sized = _with_extras(site, fitting.sized, rooms[ram] - fitting.claims[ram])
        # Parked with a larger pool, it would want that room again at each wake.
        parks = job.policy.parking and (job.request.to_park or not sized.launch.pool)
        placement = _placement(job, site, fitting, sized, parks)
        victims += [
            Victim(id=instance, model=holder.model, park=False)
            for instance, holder in job.ledger.yielding.items()
        ]
    else:
        wakes, placement = offer.action.resident.id, offer.action.resident.placement
    victims.sort(key=lambda victim: (victim.park, victim.id))
    return Plan(placement=placement, victims=tuple(victims), wakes=wakes, cost=offer.cost)


def degradation(job: PlanningJob, offer: Offer) -> int:
    """0 for the full shape, 1 for a smaller context, 2 for weights in RAM that a GPU could hold."""
    if isinstance(offer.action, Start):
        return _degradation(job, offer.action.site, offer.action.fitting.sized.launch)
    placement = offer.action.resident.placement
    return 2 if placement.offloaded and not job.request.rules.fixes_layers else placement.degraded


def _degradation(job: PlanningJob, site: DeviceSet, launch: Launch) -> int:
    slowed = site.offload is not None if launch.uses_gpu else bool(job.gpu_hosts)
    return 2 if slowed else launch.context < site.sizer.full_context


def _with_extras(site: DeviceSet, lean: Sized, spare_bytes: int) -> Sized:
    """They come out of plentiful RAM. Nobody is evicted for them."""
    node = site.hosts[0].node
    if node.ram.limit_bytes is not None:
        spare_bytes //= UNDER_A_LIMIT
    fastest = fastest_on_cpu(site.sizer, lean, node, spare_bytes)
    return with_prompt_cache(site.sizer, fastest, spare_bytes)


def _placement(
    job: PlanningJob, site: DeviceSet, fitting: Fitting, sized: Sized, parks: bool
) -> Placement:
    claims = dict(fitting.claims)
    claims[site.hosts[0].ram] += sized.host_bytes - fitting.sized.host_bytes

    launch = sized.launch
    times = job.timers[launch.engine].times(launch, len(site.hosts), site.speeds)

    def gpus_of(books: NodeState) -> tuple[str, ...]:
        return tuple([gpu.key for a, gpu in fitting.devices if gpu and a.books is books])

    fixed_in_ram = launch.cpu_moe > 0 or sum(launch.gpu_layers) < site.sizer.all_layers
    whole = len(site.hosts) == 1
    tiers = _tiers(job, site, sized, gpus_of(site.hosts[0]), times) if parks and whole else []
    first = tiers[0] if tiers else Tier({}, times.wake_s, times.park_s)

    def part(books: NodeState) -> Part:
        own = {a.pool.key: size for a, size in claims.items() if a.books is books}
        parked = first.claims if tiers else None
        return Part(node=books.node.name, gpus=gpus_of(books), claims=own, parked_claims=parked)

    return Placement(
        model=job.request.model,
        launch=launch,
        parts=tuple([part(books) for books in site.hosts]),
        offloaded=launch.uses_gpu and (site.offload is not None or fixed_in_ram),
        degraded=_degradation(job, site, launch) > 0,
        full_context=site.sizer.full_context,
        start_s=times.start_s,
        wake_s=first.wake_s,
        park_s=first.park_s,
        drops_weights=first.drops_weights,
        other_tier=tiers[1] if tiers[1:] else None,
    )


def _tiers(
    job: PlanningJob, site: DeviceSet, sized: Sized, gpus: tuple[str, ...], times: Times
) -> list[Tier]:
    """The ways in which it can park: with its weights in RAM, and without them."""
    node, footprint, engine = site.hosts[0].node, sized.footprint, site.sizer.description
    abilities = node.engines[site.sizer.engine]
    if not (abilities.parks_on_gpu if gpus else abilities.parks_on_cpu):
        return []
    seen = job.request.measured.get(sized.launch) or Measured()
    gpu_bytes = seen.parked_gpu_bytes or tuple([usage.overhead for usage in footprint.gpus])
    unified = bool(gpus) and node.unified
    on_gpus = {} if unified else dict(zip(gpus, gpu_bytes, strict=False))
    tiers = []
    if not unified:  # There, moving the weights to RAM would free nothing.
        host_bytes = engine.parked_host_bytes(footprint, sized.host_bytes)
        if seen.parked_host_bytes is not None:
            # Parking on a CPU frees nothing private, so a low reading means pages yet untouched.
            host_bytes = max(seen.parked_host_bytes, 0 if gpus else host_bytes)
        tiers.append(Tier({RAM: host_bytes, **on_gpus}, times.wake_s, times.park_s))
    # Reading the weights again does not bring the adapters back.
    reloads = times.reload_s and site.sizer.shape.loras is None
    if reloads and not any(each.reload_fails for each in job.request.measured.values()):
        host_bytes = engine.dropped_host_bytes(footprint, sized.host_bytes)
        host_bytes = seen.dropped_host_bytes or host_bytes + unified * sum(gpu_bytes)
        claims = {RAM: host_bytes, **on_gpus}
        tiers.append(Tier(claims, times.reload_s, times.drop_s, drops_weights=True))
    return tiers
