"""The inputs of a simulated run: the catalogue, the nodes, models' true behaviour, and faults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from fit.plan import Placement
from fit.snapshot import NodeView
from fit.units import GiB
from placement.config.catalogue import Catalogue
from placement.models.records import Inspection
from placement.protocol.failures import Failure
from placement.scheduler.tuning import Tuning

DISK_BYTES_S = 2 * GiB
"""An ordinary NVMe drive, for hardware whose file gives no `disk`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """How a model truly behaves. A figure that is None comes from `fit.speed`.

    The scheduler is not told these figures. As on a real cluster, it learns them by measuring.
    """

    start_s: float | None = None
    """Includes reading the files, so the disk is not simulated for this model."""
    wake_s: float | None = None
    park_s: float | None = None
    reload_s: float | None = None
    """A wake after parking without its weights."""
    prefill_token_s: float | None = None
    decode_token_s: float | None = None
    batch_token_s: float | None = None
    """What each further request in a batch adds to a decode step."""
    request_s: float = 0.0
    """A fixed cost for each request, whatever its length."""
    decoders: float = 1.0
    """How many such engines can decode side by side on one device without slowing each other."""
    memory_factor: float = 1.0
    """The model's true memory divided by its estimate."""
    parked_bytes: int | None = None
    """What the model keeps, when parked, on each device that it computes on."""
    load_failure: Failure | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Faults:
    """What goes wrong, drawn from the run's seed. Crashes stop once the last request arrives."""

    delay_s: float = 0.0
    """The mean extra delay of a message. Delays also reorder messages."""
    loss: float = 0.0
    duplicates: float = 0.0
    memory_error: float = 0.0
    """Each model truly takes up to this share more or less than its estimate."""
    attributes_gpu_memory: bool = True
    """False imitates containers in which the driver reports no GPU memory for each process."""
    engine_crashes_per_hour: float = 0.0
    engine_hangs_per_hour: float = 0.0
    node_crashes_per_hour: float = 0.0
    controller_crashes_per_hour: float = 0.0
    downtime_s: float = 10.0
    """The mean time for which a crashed node or controller is down."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """Everything that a run depends on, apart from its trace."""

    catalogue: Catalogue
    inspections: Mapping[str, Inspection]
    nodes: Sequence[NodeView]
    resident: Sequence[Placement] = ()
    """Instances that are loaded before time zero."""
    parked: Sequence[Placement] = ()
    """Instances that are loaded and parked first, while there is still room to start them."""
    demand: Mapping[str, float] = field(default_factory=dict)
    """Each model's requests a second, as the scheduler has counted them by time zero."""
    tuning: Tuning = field(default_factory=Tuning)
    traits: Mapping[str, Traits] | None = None
    faults: Faults = field(default_factory=Faults)
    seed: int = 0
    can_grow: bool = False

    def without_parking(self) -> Self:
        return replace(self, catalogue=with_policy(self.catalogue, parking=False))


def with_policy(catalogue: Catalogue, **keys: object) -> Catalogue:
    policy = type(catalogue.policy)(**catalogue.policy.model_dump() | keys)
    return catalogue.model_copy(update={"policy": policy})
