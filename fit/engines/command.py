"""Any OpenAI-style server that the user gives as a command. Its memory is declared, not derived."""

from fit.engines.description import Description
from fit.launch import Footprint, Frame, Launch, Step, Usage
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
        """It `grows`, since a reading taken before any request says nothing of the peak."""
        assert isinstance(shape, DeclaredShape)
        gpus = (Usage(weights=shape.gpu_bytes),) * launch.gpu_count
        return Footprint(gpus=gpus, host=Usage(weights=shape.ram_bytes), grows=True)

    def problem(self, shape: ModelShape, launch: Launch) -> str | None:
        return "a command is given one GPU at most" if launch.gpu_count > 1 else None

    def adjusted(self, shape: ModelShape, launch: Launch) -> Launch:
        return launch

    def all_layers(self, shape: ModelShape) -> int:
        return 1

    def offload_steps(
        self, shape: ModelShape, context: int, frame: Frame, least_share: float, experts: bool
    ) -> list[Step]:
        return []

    def gpu_share(self, shape: ModelShape, launch: Launch) -> float:
        return 1.0

    def later_host_bytes(self, launch: Launch, first_host_bytes: int) -> int:
        return 0
