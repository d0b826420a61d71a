"""Any OpenAI-style server that the user gives as a command. Its memory is declared, not derived."""

from fit.engines.description import Description
from fit.launch import Footprint, Launch, Usage
from fit.shape import DeclaredShape, ModelShape
from fit.snapshot import Capabilities
from fit.units import GiB, Transfer


class Command(Description):
    file_format = "any"
    kv_types = ("f16",)
    eight_bit_kv_type = "f16"
    capabilities = Capabilities(gpu=True)
    # Assumed, until a model's first start has been timed.
    cpu_start = Transfer(2.0, 1 * GiB)
    gpu_start = Transfer(20.0, 1 * GiB)

    def footprint(self, shape: ModelShape, launch: Launch) -> Footprint:
        """The declared memory. It `grows`, so a reading before any request cannot lower it."""
        assert isinstance(shape, DeclaredShape)
        gpus = (Usage(weights=shape.gpu_bytes),) * launch.gpu_count
        return Footprint(gpus=gpus, host=Usage(weights=shape.ram_bytes), grows=True)

    def problem(self, shape: ModelShape, launch: Launch) -> str | None:
        return "a command is given one GPU at most" if launch.gpu_count > 1 else None

    def all_layers(self, shape: ModelShape) -> int:
        return 1
