"""Builds a model's possible launches under one engine, and works out the memory of each."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from fit.engines import DESCRIPTIONS, preferred_engines
from fit.estimate import estimate, launch_problem
from fit.launch import Engine, Footprint, Frame, Launch, Step
from fit.request import FitRequest, ModelRules
from fit.shape import ModelShape

CONTEXT_STEP = 256
DEFAULT_BAND = (4096, 32768)
DEFAULT_ONE_BATCH_BAND = (512, 2048)
"""For `_takes_one_batch` models: llama.cpp keeps a float per vocabulary entry and batch token."""
GPU_UBATCH = 512
CPU_UBATCH = 256
SIZERS_KEPT = 256
SIZES_KEPT = 512


def context_band(shape: ModelShape, rules: ModelRules) -> tuple[int, int]:
    """The least and the full context. A default never exceeds the model's training context."""
    low, high = DEFAULT_ONE_BATCH_BAND if _takes_one_batch(shape) else DEFAULT_BAND
    high = rules.context_max or max(min(high, shape.train_context or high), rules.context_min or 0)
    return min(high, rules.context_min or low), high


def _takes_one_batch(shape: ModelShape) -> bool:
    """Whether an embedder or reranker must read its whole input in one batch.

    An input can be cut into batches only if the result is read at the last token, and a full KV
    cache carries the text there. `shape.causal` would also accept a window or a recurrent state.
    """
    return shape.encoder and not (
        shape.pooling in ("last", "rank") and shape.before[-1].full_layers
    )


class Sized(NamedTuple):
    """A launch's claims: the estimate, corrected by what has been measured."""

    launch: Launch
    footprint: Footprint
    device_bytes: tuple[int, ...]
    host_bytes: int


def _on_devices(launch: Launch) -> Launch:
    """A launch without the settings that touch host RAM alone."""
    return replace(launch, repack=False, prompt_cache_bytes=0)


MeasuredBytes = tuple[Launch, tuple[int, ...] | None, int | None]
"""A launch, with its measured GPU and host bytes."""


def sizer_for(engine: Engine, request: FitRequest, gpu_excess_bytes: int = 0) -> "Sizer":
    wanted = -(-request.min_context // CONTEXT_STEP) * CONTEXT_STEP
    own = {launch: seen for launch, seen in request.measured.items() if launch.engine is engine}
    measured = frozenset((launch, seen.gpu_bytes, seen.host_bytes) for launch, seen in own.items())
    kv_scale = max([seen.kv_scale or 1.0 for seen in own.values()], default=1.0)
    ubatch = max([seen.ubatch or 0 for seen in own.values()], default=0)
    shape, rules = request.shapes[engine], request.rules
    if ubatch > (rules.ubatch or 0):
        rules = replace(rules, ubatch=ubatch)
    return _cached_sizer(engine, shape, rules, wanted, measured, gpu_excess_bytes, kv_scale)


def whole_gpu_bytes(model: FitRequest) -> int:
    """What a model would take on one GPU at its full context, under the engine that it prefers."""
    for engine in preferred_engines(model.rules.engine, gpu=True):
        if engine in model.shapes:
            sizer, frame = sizer_for(engine, model), Frame(stages=1)
            if not sizer.problem(frame):
                return sum(sizer.whole(frame).device_bytes)
    return max((shape.weight_bytes for shape in model.shapes.values()), default=0)


class Sizer:
    """Sizes one model's launches. Results depend only on the arguments, so sizers are cached."""

    def __init__(
        self,
        engine: Engine,
        shape: ModelShape,
        rules: ModelRules,
        min_context: int,
        measured: frozenset[MeasuredBytes],
        gpu_excess_bytes: int,
        kv_scale: float,
    ) -> None:
        self.engine = engine
        self.rules = rules
        self.shape = shape
        self.description = DESCRIPTIONS[engine]
        self.all_layers = self.description.all_layers(shape)
        self.gpu_layers = min(rules.gpu_layers or self.all_layers, self.all_layers)
        self.cpu_moe = min(rules.cpu_moe or 0, shape.layers) if shape.expert_bytes else 0
        """These two define "whole on GPUs": the entire model, unless the user fixed less."""
        low, self.full_context = context_band(shape, rules)
        self.least_context = max(low, min(min_context, self.full_context))
        self._between = range(
            (self.full_context - 1) // CONTEXT_STEP * CONTEXT_STEP,
            self.least_context,
            -CONTEXT_STEP,
        )
        self.contexts = 1 + len(self._between) + (self.least_context < self.full_context)
        self._sized: dict[tuple[Step, Frame, tuple[int, ...] | None], Sized] = {}
        self._with_extras: dict[Launch, Sized] = {}
        self._offload_steps: dict[tuple[int, Frame, bool], list[Step]] = {}
        self._problems: dict[Frame, str | None] = {}
        self._gpu_excess = gpu_excess_bytes
        self._kv_scale = kv_scale
        self._learn(measured)

    def _learn(self, measured: frozenset[MeasuredBytes]) -> None:
        """Records how far measured launches exceeded their estimates, to add that to all others.

        Otherwise a launch that ran out of memory would be retried with only 256 tokens less.
        """
        self._gpu_bytes: dict[Launch, tuple[int, ...]] = {}
        self._host_excess = {False: 0, True: 0}
        for launch, gpu_bytes, host_bytes in measured:
            if launch_problem(self.shape, launch):
                continue
            footprint = estimate(self.shape, launch)
            if host_bytes is not None:
                on_devices = bool(launch.gpu_layers)
                excess = host_bytes - footprint.host.total
                self._host_excess[on_devices] = max(self._host_excess[on_devices], excess)
            if gpu_bytes and len(gpu_bytes) == len(footprint.gpus):
                key = _on_devices(launch)
                earlier = self._gpu_bytes.get(key, gpu_bytes)
                self._gpu_bytes[key] = tuple(map(max, earlier, gpu_bytes))
                for size, usage in zip(gpu_bytes, footprint.gpus, strict=True):
                    self._gpu_excess = max(self._gpu_excess, size - usage.total)

    def whole_step(self, level: int, frame: Frame) -> Step:
        """With no offload. Level 0 has the full context, and level `contexts - 1` the least."""
        if level == 0:
            context = self.full_context
        else:
            context = self._between[level - 1] if level < self.contexts - 1 else self.least_context
        if frame.stages and not frame.cpu_devices:
            return Step(context, self.gpu_layers, self.cpu_moe)
        return Step(context, self.all_layers if frame.stages else 0)

    def whole(self, frame: Frame, level: int = 0) -> Sized:
        return self.size(self.whole_step(level, frame), frame)

    def offload_steps(self, context: int, frame: Frame, experts: bool) -> list[Step]:
        key = (context, frame, experts)
        if key not in self._offload_steps:
            least_share = 0.0 if frame.cpu_devices else self.rules.min_gpu_share
            self._offload_steps[key] = self.description.offload_steps(
                self.shape, context, frame, least_share, experts
            )
        return self._offload_steps[key]

    def problem(self, frame: Frame) -> str | None:
        if frame not in self._problems:
            step = self.whole_step(0, frame)
            if frame.stages > min(self.shape.layers, step.layers):
                self._problems[frame] = "there are more devices than layers"
            else:
                self._problems[frame] = launch_problem(self.shape, self._launch(step, frame, None))
        return self._problems[frame]

    def size(self, step: Step, frame: Frame, layers: tuple[int, ...] | None = None) -> Sized:
        """`layers` is the count for each stage. By default they are divided evenly."""
        key = (step, frame, layers)
        if (sized := self._sized.get(key)) is None:
            if len(self._sized) >= SIZES_KEPT:
                self._sized.clear()
                self._with_extras.clear()
            sized = self._sized[key] = self._size(self._launch(step, frame, layers))
        return sized

    def with_extras(self, launch: Launch) -> Sized:
        """Sizes a launch from `size` after `fit.planner.extras` has changed its settings."""
        if (sized := self._with_extras.get(launch)) is None:
            sized = self._with_extras[launch] = self._size(launch)
        return sized

    def _size(self, launch: Launch) -> Sized:
        footprint = estimate(self.shape, launch)
        seen = self._gpu_bytes.get(_on_devices(launch)) if self._gpu_bytes else None
        devices = tuple([usage.total + self._gpu_excess for usage in footprint.gpus])
        if seen:
            devices = tuple(map(max, seen, devices)) if footprint.grows else seen
        host = footprint.host.total + self._host_excess[bool(launch.gpu_layers)]
        return Sized(launch, footprint, devices, host)

    def _launch(self, step: Step, frame: Frame, layers: tuple[int, ...] | None) -> Launch:
        """Builds the launch with every optional use of memory off, unless the user set it."""
        rules = self.rules
        if layers is None:
            each, extra = divmod(step.layers, frame.stages or 1)
            layers = (each,) * (frame.stages - extra) + (each + 1,) * extra
        launch = Launch(
            engine=self.engine,
            context=step.context,
            slots=rules.slots,
            kv_type=rules.kv_type,
            flash_attn=rules.flash_attn,
            ubatch=rules.ubatch or self._ubatch(step.context, frame),
            gpu_layers=layers,
            cpu_devices=frame.cpu_devices,
            cpu_moe=step.cpu_moe,
            tensor_parallel=frame.tensor_parallel,
            cpu_offload_bytes=step.cpu_offload_bytes,
            kv_scale=self._kv_scale,
            repack=bool(rules.repack),
            prompt_cache_bytes=rules.prompt_cache_bytes or 0,
        )
        return self.description.adjusted(self.shape, launch)

    @property
    def any_batch(self) -> bool:
        """The planner may choose `ubatch`: neither the user nor the model fixes it."""
        return not (self.rules.ubatch or self.shape.projector or _takes_one_batch(self.shape))

    def _ubatch(self, context: int, frame: Frame) -> int:
        """An encoder's input, and an image's tokens, must each fit in one batch."""
        if _takes_one_batch(self.shape):
            return context
        on_gpu = frame.stages and not frame.cpu_devices
        return GPU_UBATCH if on_gpu or self.shape.projector else CPU_UBATCH


_cached_sizer = lru_cache(maxsize=SIZERS_KEPT)(Sizer)
