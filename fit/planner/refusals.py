"""Why there is no plan: the obstacle or the blockers, the figures, and a setting that would fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import floor
from typing import Any

from fit.engines import preferred_engines
from fit.plan import Obstacle, Refusal, RefusalKind, ShapeKind, Shortfall, Suggestion
from fit.planner import candidates as prospects
from fit.planner.device_set import DeviceSet, Rooms
from fit.planner.job import ON_CPU, ONE_GPU, PlanningJob, engines_to_try
from fit.planner.search import Offer, Start, fits, search
from fit.planner.sizing import CONTEXT_STEP
from fit.planner.state import BARE, EMPTIED, EVICTING, ResidentCost
from fit.planner.victims import Clearing, MemoryNeed

CANDIDATES_SHOWN = 6
NODES_FOR_A_SUGGESTION = 2
LEAST_USEFUL_CONTEXT = 2 * CONTEXT_STEP
_WHOLE = (prospects.on_one_gpu, prospects.on_several_gpus, prospects.on_cpu)


def wait_for(job: PlanningJob, offer: Offer) -> Refusal:
    """`offer` needs residents that are protected for the moment. The room is what the rest give."""
    others = Clearing(tuple([move for move in offer.clearing.moves if not move.holder.hold]))
    rooms = others.rooms([account for need in offer.needs for account in need.accounts])
    return replace(_blocked(job, [_miss(offer, rooms)], _blockers(offer)), transient=True)


def refuse(job: PlanningJob) -> Refusal:
    hosts = job.gpu_hosts + job.cpu_hosts
    unusable = _unusable_gpus(job)
    if unusable or not any(job.has_files(host.books) for host in hosts):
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
    if offers := search(job, EMPTIED):
        if blockers := _blockers(offers[0]):
            rooms = {a: a.rooms[EVICTING] for need in offers[0].needs for a in need.accounts}
            refusal = _blocked(job, [_miss(offers[0], rooms)], blockers)
        else:
            # The offer is a fallback, withheld because only fixed residents keep it from bare room.
            fixed = [holder for holder in job.ledger.holders.values() if holder.outlook == EMPTIED]
            refusal = _blocked(job, _shortfalls(job, EVICTING), fixed)
    elif unread := _unread_nodes(job):
        refusal = _short(job, "unknown", _shortfalls(job, EVICTING))
        return replace(refusal, obstacle="probe_failed", detail=", ".join(unread))
    else:
        refusal = replace(_short(job, "never", _shortfalls(job, EMPTIED)), foreign=_fits_bare(job))
    return replace(refusal, suggestion=_suggest(job))


def _blockers(offer: Offer) -> list[ResidentCost]:
    return [move.holder for move in offer.clearing.moves if move.holder.hold]


def _miss(offer: Offer, rooms: Rooms) -> Shortfall:
    if isinstance(offer.action, Start):
        site, fitting = offer.action
        return _tightest(site.kind, fitting.sized.launch.context, offer.needs, rooms)
    return _tightest("wake", offer.action.resident.placement.launch.context, offer.needs, rooms)


def _blocked(
    job: PlanningJob, candidates: Sequence[Shortfall], blockers: Sequence[ResidentCost]
) -> Refusal:
    holds = dict(sorted({(holder.model, holder.hold) for holder in blockers if holder.hold}))
    refusal = _short(job, "blocked", candidates)
    return replace(refusal, blockers=tuple(holds), holds=tuple(holds.values()))


def _short(job: PlanningJob, kind: RefusalKind, candidates: Sequence[Shortfall]) -> Refusal:
    return Refusal(
        model=job.request.model,
        kind=kind,
        need_bytes=candidates[0].need_bytes,
        room_bytes=candidates[0].room_bytes,
        candidates=tuple(candidates[:CANDIDATES_SHOWN]),
    )


def _tightest(
    kind: ShapeKind, context: int, needs: Sequence[MemoryNeed], rooms: Rooms
) -> Shortfall:
    def room_bytes(need: MemoryNeed) -> int:
        return sum([max(0, rooms[account]) for account in need.accounts])

    need = max(needs, key=lambda need: need.size_bytes - room_bytes(need))
    return Shortfall(
        shape=kind,
        pools=tuple([(account.books.node.name, account.pool.key) for account in need.accounts]),
        context=context,
        need_bytes=need.size_bytes,
        room_bytes=room_bytes(need),
    )


def _shortfalls(job: PlanningJob, outlook: int) -> list[Shortfall]:
    """The closest miss of a whole launch comes first, then the closest of each other shape."""
    misses = []
    for site in _widest_sites(job, outlook):
        grade, rooms = site.grades - 1, site.rooms(outlook)
        if site.offload is not None:
            grade = min(grade, site.first_grade(rooms))
        miss = _tightest(site.kind, site.step(grade).context, site.needs(grade), rooms)
        if miss.need_bytes <= miss.room_bytes and site.frame.stages > 1:
            # The pooled room is enough, but each device leaves part of a layer unused.
            waste = len(site.devices) * miss.need_bytes // site.step(grade).layers
            miss = replace(miss, need_bytes=miss.need_bytes + waste)
        if miss.need_bytes <= miss.room_bytes and len(job.request.rules.gpus) > 1:
            # Each of the GPUs that the rules name must take a share, and one has no room for any.
            needs = zip(site.devices, site.even(grade).device_bytes, strict=True)
            shares = [MemoryNeed((device.account,), size) for device, size in needs]
            miss = _tightest(site.kind, miss.context, shares, rooms)
        misses.append((site.offload is not None, miss))
    misses.sort(key=lambda m: (m[0], (m[1].need_bytes <= m[1].room_bytes), _gap(m[1])))
    firsts = {miss.shape: miss for _, miss in reversed(misses)}
    ordered = [miss for _, miss in misses if miss is firsts[miss.shape]]
    return ordered + [miss for _, miss in misses if miss is not firsts[miss.shape]]


def _gap(miss: Shortfall) -> int:
    return miss.need_bytes - miss.room_bytes


def _widest_sites(job: PlanningJob, outlook: int) -> Iterator[DeviceSet]:
    """Each shape's best chance on the nodes with the most room."""
    gpu_hosts = [host for host in job.gpu_hosts if job.has_files(host.books)]
    gpu_hosts.sort(key=lambda host: -sum([max(0, a.rooms[outlook]) for a, _ in host.books.gpus]))
    for host in gpu_hosts[:CANDIDATES_SHOWN]:
        roomiest = max(host.books.gpus, key=lambda device: device.account.rooms[outlook])
        devices = prospects.joinable(host, outlook) or [roomiest]
        if len(job.request.rules.gpus) > 1:
            devices = host.books.gpus
        else:
            yield DeviceSet(host.sizer, [host.books], [roomiest], ONE_GPU)
        for frame in prospects.frames(host.sizer, len(devices))[-1:] if devices[1:] else ():
            yield DeviceSet(host.sizer, [host.books], devices, frame)
        if job.request.rules.offload != "never" and prospects.can_offload(host):
            yield from list(prospects.offload_sites(host, devices))[:1]
    cpu_hosts = [host for host in job.cpu_hosts if job.has_files(host.books)]
    cpu_hosts.sort(key=lambda host: -host.books.ram.rooms[outlook])
    for host in cpu_hosts[:CANDIDATES_SHOWN]:
        yield DeviceSet(host.sizer, [host.books], [], ON_CPU)
    for family in (prospects.across_gpu_nodes, prospects.across_cpu_nodes):
        for prospect in list(family(job, outlook))[-1:]:
            yield from list(prospect.sites())[-1:]


def _unread_nodes(job: PlanningJob) -> list[str]:
    """The nodes with a failed probe, unless the model is too large even for bare hardware."""
    unread = {
        account: None
        for hosts, gpus in ((job.gpu_hosts, True), (job.cpu_hosts, False))
        for books, _, _ in hosts
        for account in (books.accounts.values() if gpus else [books.ram])
        if not account.known and job.has_files(books)
    }
    if unread and (any(a.pool.total_bytes == 0 for a in unread) or _fits_bare(job)):
        return sorted({account.books.node.name for account in unread})
    return []


def _fits_bare(job: PlanningJob) -> bool:
    families = [*_WHOLE, prospects.across_gpu_nodes, prospects.across_cpu_nodes]
    if job.request.rules.offload != "never":
        families.append(prospects.offloaded)
    return fits(job, BARE, *families)


def _unusable_gpus(job: PlanningJob) -> tuple[Obstacle, str] | None:
    """Why the GPUs that the rules name could not run the model even if they were empty."""
    named = list(job.request.rules.gpus)
    if not (named and job.ledger.books):
        return None
    if not any(books.gpus for books in job.ledger.books):
        return "bad_launch", f"no node has the GPUs of `gpus: {named}`; `roost status` lists them"
    joinable = [
        prospects.frames(host.sizer, len(named))
        for host in job.gpu_hosts
        if len(prospects.joinable(host, BARE)) == len(named) or not named[1:]
    ]
    if job.gpu_hosts and not any(joinable) and not _unread_nodes(job):
        return "bad_launch", f"its engine cannot split it over the GPUs of `gpus: {named}`"
    return None


def _obstacle(job: PlanningJob) -> tuple[Obstacle, str]:
    request, nodes = job.request, [books.node for books in job.ledger.books]
    if not nodes:
        return "no_nodes", ""
    if job.gpu_hosts or job.cpu_hosts:
        return "no_files", ""
    if job.wants_gpu and request.rules.device != "any":
        nodes = [node for node in nodes if node.gpus]
    if not nodes:
        return "no_gpu", ""
    wanted = engines_to_try(request, gpu=job.wants_gpu)
    present = [engine for engine in wanted if any(engine in node.engines for node in nodes)]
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


def _suggest(job: PlanningJob) -> Suggestion | None:
    """Changes are tried from the mildest to the most drastic."""
    whole_job, rules = job, job.request.rules
    request = replace(job.request, nodes=_roomiest_nodes(job))
    job = PlanningJob(job.ledger, request, job.policy)

    def varied(**changes: Any) -> PlanningJob:
        return PlanningJob(
            job.ledger, replace(request, rules=replace(rules, **changes)), job.policy
        )

    def launched(other: PlanningJob) -> Start | None:
        starts = [o.action for o in search(other, EVICTING) if isinstance(o.action, Start)]
        return max(starts, key=lambda start: start.fitting.sized.launch.context, default=None)

    least = min([sizer.least_context for sizer in job.sizers.values()])
    if max(LEAST_USEFUL_CONTEXT, request.min_context) < least:
        shorter = varied(context_min=LEAST_USEFUL_CONTEXT, context_max=least, offload="never")
        if start := launched(shorter):
            return Suggestion(key="context", value=start.fitting.sized.launch.context)
    if rules.kv_type in ("f16", "bf16"):
        hosts = job.gpu_hosts + job.cpu_hosts
        for kv_type in sorted({host.sizer.description.eight_bit_kv_type for host in hosts}):
            if fits(varied(kv_type=kv_type), EVICTING, *_WHOLE):
                return Suggestion(key="kv_type", value=kv_type)
    if rules.fixes_layers:
        return _looser_layers(job, varied)
    if rules.offload != "eager" and fits(job, EVICTING, prospects.offloaded):
        value = "auto" if launched(varied(offload="auto")) else "eager"
        return Suggestion(key="offload", value=value)
    if rules.offload != "never":
        if (context := _context_with_offload(job, least)) is not None:
            return Suggestion(key="context", value=context)
        if start := launched(varied(min_gpu_share=0.0)):
            sizer = start.site.sizer
            share = sizer.description.gpu_share(sizer.shape, start.fitting.sized.launch)
            return Suggestion(key="min_gpu_share", value=floor(share * 100) / 100)
    if not (job.policy.split_across_nodes or rules.gpus) and len(job.ledger.books) > 1:
        trusting = PlanningJob(
            job.ledger, whole_job.request, replace(job.policy, split_across_nodes=True)
        )
        if launched(trusting):
            return Suggestion(key="policy.trusted_network", value="<your network>")
    if job.wants_gpu and not rules.gpus and fits(varied(device="any"), EVICTING, prospects.on_cpu):
        return Suggestion(key="device", value="any")
    return None


def _looser_layers(job: PlanningJob, varied: Callable[..., PlanningJob]) -> Suggestion | None:
    """The nearest `cpu_moe`, or else `gpu_layers`, to the one that the user fixed."""
    layers = max([sizer.shape.layers for sizer in job.sizers.values()])
    rules = job.request.rules
    choices = {
        "cpu_moe": range((rules.cpu_moe or 0) + 1, layers + 1),
        "gpu_layers": range(min(rules.gpu_layers or layers + 1, layers + 1) - 1, 0, -1),
    }
    for key, values in choices.items():

        def fitting(value: int, key: str = key) -> bool:
            return fits(varied(**{key: value}), EVICTING, *_WHOLE)

        if (at := bisect_left(values, True, key=fitting)) < len(values):
            return Suggestion(key=key, value=values[at])
    return None


def _roomiest_nodes(job: PlanningJob) -> frozenset[str]:
    """Where a changed setting stands the best chance: by one GPU, by all of them, and by RAM."""
    rooms = {}
    for books in job.ledger.books:
        if job.has_files(books) and books.node.engines:
            gpus = [max(0, account.rooms[EVICTING]) for account, _ in books.gpus]
            rooms[books.node.name] = (max(gpus, default=0), sum(gpus), books.ram.rooms[EVICTING])
    if len(rooms) <= 3 * NODES_FOR_A_SUGGESTION:
        return frozenset(rooms)
    return frozenset(
        name
        for measure in range(3)
        for name in sorted(rooms, key=lambda name: -rooms[name][measure])[:NODES_FOR_A_SUGGESTION]
    )


def _context_with_offload(job: PlanningJob, least: int) -> int | None:
    """Halving, because a long context's KV cache can crowd out the least share of weights."""
    request = job.request
    context = least // 2 // CONTEXT_STEP * CONTEXT_STEP
    while context >= max(4 * LEAST_USEFUL_CONTEXT, request.min_context):
        rules = replace(request.rules, context_min=context, context_max=context)
        if search(PlanningJob(job.ledger, replace(request, rules=rules), job.policy), EVICTING):
            return context
        context = context // 2 // CONTEXT_STEP * CONTEXT_STEP
    return None
