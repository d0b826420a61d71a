"""A discrete-event simulator that runs the real scheduler, planner and node state machines."""

from placement.simulator import workloads
from placement.simulator.baselines import POLICIES
from placement.simulator.experiment import simulate
from placement.simulator.requests import Arrival
from placement.simulator.results import Outcome, Result
from placement.simulator.setting import Faults, Traits
from placement.simulator.traces.trace import read_trace, write_trace

__all__ = [
    "POLICIES",
    "Arrival",
    "Faults",
    "Outcome",
    "Result",
    "Traits",
    "read_trace",
    "simulate",
    "workloads",
    "write_trace",
]
