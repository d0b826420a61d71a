"""Estimates the memory of one launch from a model's headers, for the command and the Python API.

Both describe the launch with the same argparse options, so both accept and refuse the same input.
"""

import argparse
from dataclasses import asdict, replace
from typing import Any

from pydantic import ValidationError

from fit.engines import BUILT_IN, DESCRIPTIONS, preferred_engines
from fit.estimate import estimate, launch_problem
from fit.launch import Engine, Footprint, Frame, Launch, Usage
from fit.planner.extras import fastest_on_cpu
from fit.planner.sizing import Sizer, sizer_for
from fit.request import FitPolicy, FitRequest
from fit.room import headroom_bytes
from fit.shape import ModelShape
from placement.config.catalogue import Catalogue, ModelSpec
from placement.config.yaml_file import problem_of
from placement.errors import InputError
from placement.hardware.named_models import hypothetical_inspection
from placement.models.records import Inspection
from serve_apps.engines.registry import config_reader

_SPEC_KEYS = (
    *("source", "context", "slots", "kv_type", "flash_attn", "ubatch", "repack", "prompt_cache"),
    *("projector", "draft", "lora", "task"),
)
_SWITCH = {"on": True, "off": False}


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="PATH", help="a .gguf file, a folder with config.json, or hf://org/repo")
    add("--engine", type=str.lower, choices=[engine.value for engine in BUILT_IN])
    add("--context", type=_positive, metavar="N", help="the tokens that one request may use")
    add("--slots", type=_positive, metavar="N", help="requests that share the context (default 4)")
    add("--gpu-layers", type=_count, metavar="N", help="default: all; 0 means CPU only")
    add("--cpu-moe", type=_count, default=0, metavar="N", help="layers whose experts stay in RAM")
    add("--kv-type", metavar="T", help="such as f16 (the default), q8_0 or, for vllm, fp8")
    add("--flash-attn", type=str.lower, choices=_SWITCH, help="default: on")
    add("--ubatch", type=_positive, metavar="N", help="tokens in one step of a prompt")
    add("--tensor-parallel", type=_positive, default=1, metavar="N", help="vllm: GPUs")
    add("--repack", type=str.lower, choices=_SWITCH, help="default: as `serve` would do here")
    add("--prompt-cache", metavar="SIZE", help="RAM for saved conversations (default 0)")
    add("--projector", metavar="PATH", help="an mmproj file")
    add("--draft", metavar="PATH", help="a draft model")
    add("--lora", metavar="PATH", action="append", help="a LoRA adapter; may be repeated")
    add("--task", help="generate, embed or rerank; default: what the model declares")


def estimate_json(args: argparse.Namespace) -> dict[str, Any]:
    """The document that `roost estimate --json` prints."""
    spec = _spec(args)
    inspection = hypothetical_inspection(spec, config_reader({}))
    engine = _engine(args, spec, inspection)
    shape = inspection.shapes[engine]
    request = FitRequest(model=spec.source, shapes={engine: shape}, rules=spec.rules)
    sizer = sizer_for(engine, request)
    launch = _launch(args, sizer)
    if problem := launch_problem(shape, launch):
        raise InputError(f"{args.source}: {problem}")
    if not launch.gpu_layers:
        launch = _tuned_for_this_cpu(sizer, launch)
    return _as_json(shape, launch, estimate(shape, launch))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**31 - 1}")
    return int(text)


def _positive(text: str) -> int:
    if _count(text) == 0:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def _spec(args: argparse.Namespace) -> ModelSpec:
    given = {key: value for key in _SPEC_KEYS if (value := getattr(args, key)) is not None}
    switches = {key: _SWITCH[given[key]] for key in ("flash_attn", "repack") if key in given}
    try:
        return ModelSpec.model_validate(given | switches)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [str(key).replace("_", "-") for key in first["loc"][:1] if key != "source"]
        option = "".join(f"--{key}: " for key in keys)
        raise InputError(option + problem_of(first, ModelSpec)) from None


def _engine(args: argparse.Namespace, spec: ModelSpec, inspection: Inspection) -> Engine:
    """The engine that a GPU node would choose, unless the options only suit another one."""
    wanted = preferred_engines(Engine(args.engine) if args.engine else None, gpu=True)
    if args.tensor_parallel > 1:
        wanted = [engine for engine in wanted if DESCRIPTIONS[engine].tensor_parallel] or wanted
    elif _is_for_gguf(args, spec):
        wanted.sort(key=lambda engine: DESCRIPTIONS[engine].file_format != "gguf")
    wanted.sort(key=lambda engine: spec.kv_type not in DESCRIPTIONS[engine].kv_types)
    for engine in wanted:
        if engine in inspection.shapes:
            return engine
    raise InputError(inspection.unusable[wanted[0]])


def _is_for_gguf(args: argparse.Namespace, spec: ModelSpec) -> bool:
    return (
        args.gpu_layers is not None
        or any((args.cpu_moe, args.ubatch, args.repack, args.prompt_cache, args.projector))
        or not spec.flash_attn
    )


def _launch(args: argparse.Namespace, sizer: Sizer) -> Launch:
    """The launch that the options describe. The planner's defaults fill in the rest."""
    layers = sizer.all_layers if args.gpu_layers is None else min(args.gpu_layers, sizer.all_layers)
    frame = Frame(1 if layers else 0)
    if problem := sizer.problem(frame):
        raise InputError(f"{args.source}: {problem}")
    return replace(
        sizer.size(sizer.whole_step(0, frame), frame).launch,
        gpu_layers=(layers,) if layers else (),
        cpu_moe=min(args.cpu_moe, sizer.shape.layers),
        tensor_parallel=args.tensor_parallel,
    )


def _tuned_for_this_cpu(sizer: Sizer, launch: Launch) -> Launch:
    """Adds the repacking and batch size that `roost serve` would choose on this machine's CPU."""
    from roost.planning import this_machine

    (node,) = this_machine(Catalogue(models={})).nodes
    lean = sizer.with_extras(launch)
    spare = (node.ram.free_bytes or 0) - headroom_bytes(node.ram, FitPolicy()) - lean.host_bytes
    return fastest_on_cpu(sizer, lean, node, spare).launch


def _as_json(shape: ModelShape, launch: Launch, footprint: Footprint) -> dict[str, Any]:
    gpu = footprint.gpus[0] if footprint.gpus else Usage()
    return {
        "gpu": asdict(gpu) | {"total": gpu.total},
        "host": asdict(footprint.host) | {"total": footprint.host.total},
        "gpu_count": launch.gpu_count,
        "cautious": footprint.cautious or shape.weights_from == "guess",
        "architecture": shape.architecture,
        "layers": shape.layers,
        "train_context": shape.train_context,
        "launch": asdict(launch),
        "summary": (
            f"{shape.architecture}, {shape.layers} layers, on {launch.engine}: "
            f"context {launch.context:,}, slots {launch.slots}, {launch.kv_type} KV"
        ),
        "notes": _notes(shape, launch, footprint),
    }


def _notes(shape: ModelShape, launch: Launch, footprint: Footprint) -> list[str]:
    notes = []
    if footprint.cautious:
        notes.append("Roost does not know this architecture, so the estimate is cautious.")
    if shape.weights_from == "guess":
        notes.append(
            "The size of the weights is a guess from config.json, and errs high. "
            "Name a folder or a repository that has the weights for an exact one."
        )
    elif shape.weights_from == "config" and DESCRIPTIONS[launch.engine].file_format != "gguf":
        kind = shape.quantization or "16 bits, as it names no quantisation"
        notes.append(f"The weights are worked out from the config, as {kind}.")
    if launch.context > shape.train_context:
        notes.append(f"The model was trained on a context of {shape.train_context:,}.")
    if launch.repack:
        notes.append("The overhead holds a repacked copy of the weights; see --repack off.")
    caches = DESCRIPTIONS[launch.engine].prompt_cache and not shape.encoder
    if caches and not launch.prompt_cache_bytes:
        notes.append("With RAM to spare, `serve` adds a prompt cache; see --prompt-cache.")
    return notes
