"""Hand-made events for the node's and the scheduler's machines. Sizes are in GiB."""

from fit.launch import Engine, Launch
from fit.plan import Part, Placement
from fit.snapshot import RAM, Pool
from fit.units import GiB
from placement.hardware.file import HYPOTHETICAL_ENGINES

GPU = "GPU-0"
ENGINES = {Engine.LLAMA_CPP: HYPOTHETICAL_ENGINES[Engine.LLAMA_CPP]}


def gib(**sizes):
    return {RAM if key == "ram" else GPU: int(size * GiB) for key, size in sizes.items()}


def gpu(free):
    free_bytes = None if free is None else int(free * GiB)
    return Pool(key=GPU, total_bytes=24 * GiB, free_bytes=free_bytes, index=0)


def ram(free=60):
    return Pool(key=RAM, total_bytes=64 * GiB, free_bytes=int(free * GiB))


def placement(model, size, parked=None, nodes=("n",), slots=2):
    parts = (
        Part(node=node, gpus=(GPU,), claims=gib(gpu=size), parked_claims=parked) for node in nodes
    )
    launch = Launch(context=8192, slots=slots, gpu_layers=(33,))
    return Placement(model=model, launch=launch, parts=tuple(parts), start_s=4.0)


def only(kind, commands):
    return [command for command in commands if isinstance(command, kind)]
