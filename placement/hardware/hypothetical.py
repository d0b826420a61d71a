"""Builds a snapshot from a hardware file, with the models that it lists as running."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from fit.explain import describe
from fit.launch import Engine
from fit.plan import Placement, Plan, Refusal
from fit.planner import plan_fit
from fit.planner.sizing import context_band
from fit.request import FitPolicy, FitRequest, Offload
from fit.shape import ModelShape
from fit.snapshot import RAM, NodeView, Pool, Resident, Snapshot
from placement.config.catalogue import Catalogue
from placement.errors import InputError
from placement.hardware.file import Hardware, NodeSpec, RunningSpec

ShapesOf = Callable[[str], Mapping[Engine, ModelShape]]


class _DoesNotRunError(Exception):
    def __init__(self, at: int, key: str, problem: str) -> None:
        super().__init__(f"running[{at}].{key}: {problem}")


def hypothetical_policy(catalogue: Catalogue) -> FitPolicy:
    """Hypothetical hardware counts as a trusted network."""
    return replace(catalogue.policy.fit, split_across_nodes=True)


def hypothetical_snapshot(
    hardware: Hardware, catalogue: Catalogue, shapes_of: ShapesOf, file: str = "hardware"
) -> Snapshot:
    """`shapes_of` takes a key of `catalogue.models`. Raises InputError, which names `file`."""
    nodes: list[NodeView] = []
    for at, spec in enumerate(hardware.nodes):
        try:
            nodes += [_occupied(spec, name, catalogue, shapes_of) for name in spec.names]
        except _DoesNotRunError as error:
            raise InputError(f"{file}: nodes[{at}].{error}") from None
    return Snapshot(nodes=tuple(nodes))


def _occupied(spec: NodeSpec, name: str, catalogue: Catalogue, shapes_of: ShapesOf) -> NodeView:
    """A node with its `running` models placed.

    The file says that they do run, so before it is rejected they are tried without headroom, at
    their least context, and offloaded.
    """
    policy = catalogue.policy.fit
    no_headroom = replace(policy, gpu_headroom_bytes=0, ram_headroom_bytes=0)
    requests = list(_requests(spec, catalogue, shapes_of))

    def filled(policy: FitPolicy, *, least: bool, offload: Offload) -> NodeView:
        node = spec.view(name)
        # Parked models go first: each needed its full room once, before the others started.
        for at in sorted(range(len(requests)), key=lambda at: not spec.running[at].parked):
            request = _squeezed(requests[at], least=least, offload=offload)
            outcome = _planned(node, spec.running[at], request, policy)
            if isinstance(outcome, Refusal):
                problem = f"{describe(outcome)} Give the node more memory, or remove the entry."
                raise _DoesNotRunError(at, "model", problem)
            node = _with_resident(node, at, spec.running[at], request, outcome.placement)
        return node

    with suppress(_DoesNotRunError):
        return filled(policy, least=False, offload="never")
    with suppress(_DoesNotRunError):
        return filled(no_headroom, least=False, offload="never")
    with suppress(_DoesNotRunError):
        return filled(no_headroom, least=True, offload="never")
    with suppress(_DoesNotRunError):
        return filled(policy, least=False, offload="auto")
    return filled(no_headroom, least=True, offload="auto")


def _squeezed(request: FitRequest, *, least: bool, offload: Offload) -> FitRequest:
    rules = request.rules
    rules = replace(rules, offload="never" if rules.offload == "never" else offload)
    if least:
        rules = replace(
            rules,
            context_max=min(context_band(shape, rules)[0] for shape in request.shapes.values()),
            repack=rules.repack or False,
            prompt_cache_bytes=rules.prompt_cache_bytes or 0,
        )
    return replace(request, rules=rules)


def _requests(spec: NodeSpec, catalogue: Catalogue, shapes_of: ShapesOf) -> Iterator[FitRequest]:
    for at, running in enumerate(spec.running):
        if (model := catalogue.resolve(running.model)) is None:
            advice = catalogue.advice_on(running.model)
            problem = f"{running.model!r} is not in the catalogue; {advice}"
            raise _DoesNotRunError(at, "model", problem)
        rules = catalogue.models[model].rules
        if running.context:
            rules = replace(rules, context_min=running.context, context_max=running.context)
        if running.gpus is not None:
            rules = replace(rules, device="gpu" if running.gpus else "cpu")
        yield FitRequest(
            model=model,
            shapes=shapes_of(model),
            rules=rules,
            min_gpus=max(1, len(running.gpus or ())),
            may_evict=False,
        )


def _planned(
    node: NodeView, running: RunningSpec, request: FitRequest, policy: FitPolicy
) -> Plan | Refusal:
    """Plans one running model. Earlier ones count as other programs, so that none is moved."""
    gpus = node.gpus if running.gpus is None else tuple(node.gpus[i] for i in running.gpus)
    # A GPU marked `unknown` is taken to have been empty when the model started.
    gpus = tuple(
        replace(gpu, free_bytes=gpu.total_bytes) if gpu.free_bytes is None else gpu for gpu in gpus
    )
    return plan_fit(Snapshot(nodes=(replace(node, gpus=gpus, residents=()),)), request, policy)


def _with_resident(
    node: NodeView, at: int, running: RunningSpec, request: FitRequest, placement: Placement
) -> NodeView:
    part = placement.parts[0]
    claims = part.parked_claims if running.parked else part.claims
    if claims is None:
        problem = f"{placement.launch.engine} cannot park {request.model} there; remove the key"
        raise _DoesNotRunError(at, "parked", problem)
    resident = Resident(
        id=f"{request.model}@{node.name}#{at}",
        placement=placement,
        claims=claims,
        seen=claims,
        parked=running.parked,
        priority=request.rules.priority,
        pinned=request.rules.pinned,
        drain_s=running.drain if running.busy else 0.0,
        idle_s=0.0 if running.busy else running.idle,
        requests_per_s=running.requests_per_minute / 60,
        cache_s=running.prompt_cache,
    )

    def less(pool: Pool, key: str) -> Pool:
        if pool.free_bytes is None:
            return pool
        return replace(pool, free_bytes=max(0, pool.free_bytes - claims.get(key, 0)))

    return replace(
        node,
        ram=less(node.ram, RAM),
        gpus=tuple(less(gpu, RAM if node.unified else gpu.key) for gpu in node.gpus),
        residents=(*node.residents, resident),
    )
