"""Builds a `Refusal`: what is in the way, need against room, and a setting that would fit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import floor
from operator import itemgetter
from typing import Any

from fit.engines import preferred_engines
from fit.plan import Obstacle, Refusal, RefusalKind, ShapeKind, Shortfall, Suggestion
from fit.planner import candidates
from fit.planner.device_set import DeviceSet, Rooms
from fit.planner.job import ON_CPU, ONE_GPU, PlanningJob, engines_to_try
from fit.planner.search import NewInstance, Option, fits, search
from fit.planner.sizing import CONTEXT_STEP
from fit.planner.state import BARE, EMPTIED, EVICTING, ResidentCost
from fit.planner.victims import Eviction, MemoryNeed

CANDIDATES_SHOWN = 6
NODES_FOR_A_SUGGESTION = 2
LEAST_USEFUL_CONTEXT = 2 * CONTEXT_STEP
_WHOLE = (candidates.on_one_gpu, candidates.on_several_gpus, candidates.on_cpu)


def wait_for(job: PlanningJob, option: Option) -> Refusal:
    """A transient refusal, for an option that needs protected residents gone."""
    others = Eviction(tuple([move for move in option.eviction.moves if not move.resident.hold]))
    rooms = others.rooms([pool for need in option.needs for pool in need.pools])
    return replace(_blocked(job, [_miss(option, rooms)], option.eviction.blockers), transient=True)


def refuse(job: PlanningJob) -> Refusal:
    hosts = job.gpu_hosts + job.cpu_hosts
    unusable = _unusable_gpus(job)
    if unusable or not any(job.has_files(host.node) for host in hosts):
        obstacle, detail = unusable or _obstacle(job)
        return Refusal(
            model=job.request.model,
            kind="unknown" if obstacle == "no_nodes" else "never",
            need_bytes=min([shape.weight_bytes for shape in job.request.shapes.values()] or [0]),
            room_bytes=0,
            obstacle=obstacle,
            detail=detail,
            suggestion=_suggest(job) if obstacle in ("no_gpu", "cpu_only_build") else None,
        )
    if options := search(job, EMPTIED):
        if blockers := options[0].eviction.blockers:
            rooms = {p: p.rooms[EVICTING] for need in options[0].needs for p in need.pools}
            refusal = _blocked(job, [_miss(options[0], rooms)], blockers)
        else:
            # The option is an offload or a split across nodes. It was withheld because the model
            # would fit whole but for residents that may not be moved, so those are the blockers.
            fixed = [each for each in job.cluster.residents.values() if each.scope == EMPTIED]
            refusal = _blocked(job, _shortfalls(job, EVICTING), fixed)
    elif unreadable := _unreadable_nodes(job):
        refusal = _short(job, "unknown", _shortfalls(job, EVICTING))
        return replace(refusal, obstacle="probe_failed", detail=", ".join(unreadable))
    else:
        refusal = replace(_short(job, "never", _shortfalls(job, EMPTIED)), foreign=_fits_bare(job))
    return replace(refusal, suggestion=_suggest(job))


def _miss(option: Option, rooms: Rooms) -> Shortfall:
    if isinstance(option.action, NewInstance):
        device_set, layout = option.action
        return _tightest(device_set.kind, layout.sized.launch.context, option.needs, rooms)
    return _tightest("wake", option.action.view.placement.launch.context, option.needs, rooms)


def _blocked(
    job: PlanningJob, misses: Sequence[Shortfall], blockers: Sequence[ResidentCost]
) -> Refusal:
    holds = dict(sorted({(each.model, each.hold) for each in blockers if each.hold}))
    refusal = _short(job, "blocked", misses)
    return replace(refusal, blockers=tuple(holds), holds=tuple(holds.values()))


def _short(job: PlanningJob, kind: RefusalKind, misses: Sequence[Shortfall]) -> Refusal:
    return Refusal(
        model=job.request.model,
        kind=kind,
        need_bytes=misses[0].need_bytes,
        room_bytes=misses[0].room_bytes,
        candidates=tuple(misses[:CANDIDATES_SHOWN]),
    )


def _tightest(
    kind: ShapeKind, context: int, needs: Sequence[MemoryNeed], rooms: Rooms
) -> Shortfall:
    def room_bytes(need: MemoryNeed) -> int:
        return sum([max(0, rooms[pool]) for pool in need.pools])

    need = max(needs, key=lambda need: need.size_bytes - room_bytes(need))
    return Shortfall(
        shape=kind,
        pools=tuple([(pool.node.view.name, pool.view.key) for pool in need.pools]),
        context=context,
        need_bytes=need.size_bytes,
        room_bytes=room_bytes(need),
    )


def _shortfalls(job: PlanningJob, scope: int) -> list[Shortfall]:
    """The closest miss of a whole launch comes first, then the closest of each other shape."""
    ranked = []
    for device_set in _widest_sets(job, scope):
        level, rooms = device_set.levels - 1, device_set.rooms(scope)
        if device_set.offload is not None:
            level = min(level, device_set.first_level(rooms))
        step = device_set.step(level)
        miss = _tightest(device_set.kind, step.context, device_set.needs(level), rooms)
        if miss.need_bytes <= miss.room_bytes and device_set.frame.stages > 1:
            # The combined room is enough, but each device leaves part of a layer unused.
            waste = len(device_set.devices) * miss.need_bytes // step.layers
            miss = replace(miss, need_bytes=miss.need_bytes + waste)
        if miss.need_bytes <= miss.room_bytes and len(job.request.rules.gpus) > 1:
            # Every GPU listed in `gpus` must take a share, and one of them has no room for it.
            needs = zip(device_set.devices, device_set.even(level).device_bytes, strict=True)
            shares = [MemoryNeed((device.pool,), size) for device, size in needs]
            miss = _tightest(device_set.kind, miss.context, shares, rooms)
        gap = miss.need_bytes - miss.room_bytes
        ranked.append(((device_set.offload is not None, gap <= 0, gap), miss))
    misses = [miss for _, miss in sorted(ranked, key=itemgetter(0))]
    closest = {miss.shape: miss for miss in reversed(misses)}
    return sorted(misses, key=lambda miss: miss is not closest[miss.shape])


def _widest_sets(job: PlanningJob, scope: int) -> Iterator[DeviceSet]:
    """For each launch shape, the device sets most likely to fit, on the nodes with most room."""
    gpu_hosts = [host for host in job.gpu_hosts if job.has_files(host.node)]
    gpu_hosts.sort(key=lambda host: -sum([max(0, p.rooms[scope]) for p, _ in host.node.gpus]))
    for host in gpu_hosts[:CANDIDATES_SHOWN]:
        roomiest = max(host.node.gpus, key=lambda device: device.pool.rooms[scope])
        devices = candidates.joinable(host, scope) or [roomiest]
        if len(job.request.rules.gpus) > 1:
            devices = host.node.gpus
        else:
            yield DeviceSet(host.sizer, [host.node], [roomiest], ONE_GPU)
        for frame in candidates.frames(host.sizer, len(devices))[-1:] if devices[1:] else ():
            yield DeviceSet(host.sizer, [host.node], devices, frame)
        if job.request.rules.offload != "never" and candidates.can_offload(host):
            yield from list(candidates.offload_sets(host, devices))[:1]
    cpu_hosts = [host for host in job.cpu_hosts if job.has_files(host.node)]
    cpu_hosts.sort(key=lambda host: -host.node.ram.rooms[scope])
    for host in cpu_hosts[:CANDIDATES_SHOWN]:
        yield DeviceSet(host.sizer, [host.node], [], ON_CPU)
    for source in (candidates.across_gpu_nodes, candidates.across_cpu_nodes):
        for candidate in list(source(job, scope))[-1:]:
            yield from list(candidate.device_sets())[-1:]


def _unreadable_nodes(job: PlanningJob) -> list[str]:
    """The nodes with a failed probe, unless the model is too large even for bare hardware."""
    unreadable = {
        pool: None
        for hosts, gpus in ((job.gpu_hosts, True), (job.cpu_hosts, False))
        for node, _, _ in hosts
        for pool in (node.pools.values() if gpus else [node.ram])
        if not pool.known and job.has_files(node)
    }
    if unreadable and (any(p.view.total_bytes == 0 for p in unreadable) or _fits_bare(job)):
        return sorted({pool.node.view.name for pool in unreadable})
    return []


def _fits_bare(job: PlanningJob) -> bool:
    sources = [*_WHOLE, candidates.across_gpu_nodes, candidates.across_cpu_nodes]
    if job.request.rules.offload != "never":
        sources.append(candidates.offloaded)
    return fits(job, BARE, *sources)


def _unusable_gpus(job: PlanningJob) -> tuple[Obstacle, str] | None:
    """Why the GPUs that the rules name could not run the model even if they were empty."""
    named = list(job.request.rules.gpus)
    if not (named and job.cluster.nodes):
        return None
    if not any(node.gpus for node in job.cluster.nodes):
        return "bad_launch", f"no node has the GPUs of `gpus: {named}`; `roost status` lists them"
    joinable = [
        candidates.frames(host.sizer, len(named))
        for host in job.gpu_hosts
        if len(candidates.joinable(host, BARE)) == len(named) or not named[1:]
    ]
    if job.gpu_hosts and not any(joinable) and not _unreadable_nodes(job):
        return "bad_launch", f"its engine cannot split it over the GPUs of `gpus: {named}`"
    return None


def _obstacle(job: PlanningJob) -> tuple[Obstacle, str]:
    request, views = job.request, [node.view for node in job.cluster.nodes]
    if not views:
        return "no_nodes", ""
    if job.gpu_hosts or job.cpu_hosts:
        return "no_files", ""
    if job.wants_gpu and request.rules.device != "any":
        views = [view for view in views if view.gpus]
    if not views:
        return "no_gpu", ""
    wanted = engines_to_try(request, gpu=job.wants_gpu)
    present = [engine for engine in wanted if any(engine in view.engines for view in views)]
    if not present:
        wanted = wanted or preferred_engines(request.rules.engine, gpu=False)[:1]
        return "no_engine", " or ".join(wanted)
    sizers = [job.sizers[engine] for engine in present]
    if all(request.min_context > sizer.full_context for sizer in sizers):
        return "prompt_too_long", f"{request.min_context} > {sizers[0].full_context}"
    problems = [sizer.problem(ONE_GPU if job.wants_gpu else ON_CPU) for sizer in sizers]
    if all(problems):
        return "bad_launch", problems[0] or ""
    able = [engine for engine, problem in zip(present, problems, strict=True) if not problem]
    return "cpu_only_build" if job.wants_gpu else "gpu_only_build", " and ".join(able)


def _varied(job: PlanningJob, **changes: Any) -> PlanningJob:
    """The same job with some of the model's rules changed."""
    request = replace(job.request, rules=replace(job.request.rules, **changes))
    return PlanningJob(job.cluster, request, job.policy)


def _suggest(job: PlanningJob) -> Suggestion | None:
    """The first change of one setting that would place the model, trying the mildest first."""
    on_all_nodes, rules = job.request, job.request.rules
    request = replace(job.request, nodes=_roomiest_nodes(job))
    job = PlanningJob(job.cluster, request, job.policy)

    def launched(other: PlanningJob) -> NewInstance | None:
        starts = [o.action for o in search(other, EVICTING) if isinstance(o.action, NewInstance)]
        return max(starts, key=lambda start: start.layout.sized.launch.context, default=None)

    least = min([sizer.least_context for sizer in job.sizers.values()])
    if max(LEAST_USEFUL_CONTEXT, request.min_context) < least:
        shorter = _varied(job, context_min=LEAST_USEFUL_CONTEXT, context_max=least, offload="never")
        if start := launched(shorter):
            return Suggestion(key="context", value=start.layout.sized.launch.context)
    if rules.kv_type in ("f16", "bf16"):
        hosts = job.gpu_hosts + job.cpu_hosts
        for kv_type in sorted({host.sizer.description.eight_bit_kv_type for host in hosts}):
            if fits(_varied(job, kv_type=kv_type), EVICTING, *_WHOLE):
                return Suggestion(key="kv_type", value=kv_type)
    if rules.fixes_layers:
        return _looser_layers(job)
    if rules.offload != "eager" and fits(job, EVICTING, candidates.offloaded):
        value = "auto" if launched(_varied(job, offload="auto")) else "eager"
        return Suggestion(key="offload", value=value)
    if rules.offload != "never":
        if (context := _context_with_offload(job, least)) is not None:
            return Suggestion(key="context", value=context)
        if start := launched(_varied(job, min_gpu_share=0.0)):
            sizer = start.device_set.sizer
            share = sizer.description.gpu_share(sizer.shape, start.layout.sized.launch)
            return Suggestion(key="min_gpu_share", value=floor(share * 100) / 100)
    if not (job.policy.split_across_nodes or rules.gpus) and len(job.cluster.nodes) > 1:
        trusting = replace(job.policy, split_across_nodes=True)
        if launched(PlanningJob(job.cluster, on_all_nodes, trusting)):
            return Suggestion(key="policy.trusted_network", value="<your network>")
    held_to_gpus = job.wants_gpu and not rules.gpus
    if held_to_gpus and fits(_varied(job, device="any"), EVICTING, candidates.on_cpu):
        return Suggestion(key="device", value="any")
    return None


def _looser_layers(job: PlanningJob) -> Suggestion | None:
    """The value of `cpu_moe`, or else of `gpu_layers`, that fits and is nearest to the user's."""
    layers = max([sizer.shape.layers for sizer in job.sizers.values()])
    rules = job.request.rules
    choices = {
        "cpu_moe": range((rules.cpu_moe or 0) + 1, layers + 1),
        "gpu_layers": range(min(rules.gpu_layers or layers + 1, layers + 1) - 1, 0, -1),
    }
    for key, values in choices.items():

        def fits_with(value: int, key: str = key) -> bool:
            return fits(_varied(job, **{key: value}), EVICTING, *_WHOLE)

        if (at := bisect_left(values, True, key=fits_with)) < len(values):
            return Suggestion(key=key, value=values[at])
    return None


def _roomiest_nodes(job: PlanningJob) -> frozenset[str]:
    """The nodes to try suggestions on: those with most room on one GPU, on all, and in RAM."""
    rooms = {}
    for node in job.cluster.nodes:
        if job.has_files(node) and node.view.engines:
            gpus = [max(0, pool.rooms[EVICTING]) for pool, _ in node.gpus]
            rooms[node.view.name] = (max(gpus, default=0), sum(gpus), node.ram.rooms[EVICTING])
    if len(rooms) <= 3 * NODES_FOR_A_SUGGESTION:
        return frozenset(rooms)
    return frozenset(
        name
        for measure in range(3)
        for name in sorted(rooms, key=lambda name: -rooms[name][measure])[:NODES_FOR_A_SUGGESTION]
    )


def _context_with_offload(job: PlanningJob, least: int) -> int | None:
    """Halves the context until an offload fits: a long KV cache can crowd out `min_gpu_share`."""
    context = least // 2 // CONTEXT_STEP * CONTEXT_STEP
    while context >= max(4 * LEAST_USEFUL_CONTEXT, job.request.min_context):
        if search(_varied(job, context_min=context, context_max=context), EVICTING):
            return context
        context = context // 2 // CONTEXT_STEP * CONTEXT_STEP
    return None
