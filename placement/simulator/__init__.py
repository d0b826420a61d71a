"""A discrete-event world that drives the production scheduler and node machines."""

from placement.simulator import workloads
from placement.simulator.baselines import POLICIES
from placement.simulator.cluster.faults import Faults
from placement.simulator.cluster.world import Stay
from placement.simulator.experiment import simulate
from placement.simulator.requests import Arrival
from placement.simulator.results import Outcome, Result
from placement.simulator.traces.trace import read_trace, write_trace
from placement.simulator.traits import Traits

__all__ = [
    "POLICIES",
    "Arrival",
    "Faults",
    "Outcome",
    "Result",
    "Stay",
    "Traits",
    "read_trace",
    "simulate",
    "workloads",
    "write_trace",
]
