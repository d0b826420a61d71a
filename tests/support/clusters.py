"""Hypothetical models, nodes and residents for the planner, with sizes in GiB."""

from dataclasses import replace
from functools import cache

from fit import FitRequest, Snapshot, speed
from fit.engines import DESCRIPTIONS
from fit.estimate import estimate
from fit.launch import Engine, Launch
from fit.plan import Part, Placement
from fit.request import ModelRules
from fit.snapshot import RAM, NodeView, Pool, Resident
from fit.units import GiB
from placement.hardware.file import HYPOTHETICAL_ENGINES
from placement.headers import read_safetensors, shape_as_gguf


def llama_config(layers, width, heads, ffn, **more):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "intermediate_size": ffn,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "torch_dtype": "bfloat16",
    } | more


CONFIGS = {
    "1b": llama_config(16, 2048, 32, 8192, tie_word_embeddings=True),
    "3b": llama_config(28, 3072, 24, 8192, tie_word_embeddings=True),
    "8b": llama_config(32, 4096, 32, 14336),
    "32b": llama_config(64, 5120, 40, 27648),
    "70b": llama_config(80, 8192, 64, 28672),
    "30b-moe": llama_config(
        48,
        2048,
        32,
        6144,
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
}


@cache
def gguf(size, weight_type="Q4_K_M"):
    shape = shape_as_gguf(CONFIGS[size], weight_type)
    return {Engine.LLAMA_CPP: shape, Engine.LLAMA_CPP_PYTHON: shape}


@cache
def safetensors(size):
    return {Engine.VLLM: read_safetensors(CONFIGS[size], []), **gguf(size, "BF16")}


def ask(shapes, context=4096, *, model="new", **settings):
    """`context` is one number, a (least, full) band, or None. Settings go where they belong."""
    low, high = context if isinstance(context, tuple) else (context, context)
    rules = {key: settings.pop(key) for key in list(settings) if key in ModelRules.__slots__}
    rules = ModelRules(context_min=low, context_max=high, **rules)
    return FitRequest(model=model, shapes=shapes, rules=rules, **settings)


def gpu_need(shapes, context=4096, engine=Engine.LLAMA_CPP):
    """GiB for the whole model on one GPU."""
    shape = shapes[engine]
    layers = shape.layers + (engine is not Engine.VLLM)
    launch = Launch(engine=engine, context=context, gpu_layers=(layers,))
    return estimate(shape, launch).gpus[0].total / GiB


def in_bytes(sizes):
    """From GiB by GPU index or "ram" to bytes by pool key."""
    return {key if key == RAM else f"gpu{key}": round(size * GiB) for key, size in sizes.items()}


def resident(model, sizes, *, parks_to=None, parked=False, node="a", start_s=None, **state):
    """It holds `sizes`, or `parks_to` if parked. Its times are those of llama.cpp on a GPU."""
    claims, parked_claims = in_bytes(sizes), in_bytes(parks_to) if parks_to else None
    gpus = tuple(key for key in claims if key != RAM)
    move_s = speed.GPU_PARK_OR_WAKE.seconds(sum(claims.values()))
    placement = Placement(
        model=model,
        launch=Launch(context=state.pop("context", 4096), gpu_layers=(200,) * len(gpus)),
        parts=(Part(node=node, gpus=gpus, claims=claims, parked_claims=parked_claims),),
        start_s=start_s or DESCRIPTIONS[Engine.LLAMA_CPP].gpu_start.seconds(sum(claims.values())),
        wake_s=move_s,
        park_s=move_s,
    )
    held = parked_claims if parked else claims
    state = {"id": model, "idle_s": 30.0, "seen": held} | state
    return Resident(placement=placement, claims=held, parked=parked, **state)


def node(gpus=(), residents=(), *, name="a", ram=256, limit=None, unified=False, engines=None):
    """A GPU is its size, or (size, held by other programs), where None stands for unknown."""

    def pool(key, size, **more):
        size, foreign = size if isinstance(size, tuple) else (size, 0)
        seen = sum(each.seen.get(RAM if unified else key, 0) for each in residents)
        free = None if foreign is None else round((size - foreign) * GiB) - seen
        return Pool(key=key, total_bytes=round(size * GiB), free_bytes=free, **more)

    return NodeView(
        name=name,
        ram=pool(RAM, ram, limit_bytes=limit and round(limit * GiB)),
        gpus=tuple(
            pool(f"gpu{index}", size, index=index)
            for index, size in enumerate([ram] if unified else gpus)
        ),
        unified=unified,
        cores=16,
        engines=HYPOTHETICAL_ENGINES if engines is None else engines,
        residents=tuple(residents),
    )


def cluster(*nodes):
    return Snapshot(nodes=nodes)


def only(engine, **abilities):
    """One engine, with some abilities changed."""
    return {engine: replace(HYPOTHETICAL_ENGINES[engine], **abilities)}
