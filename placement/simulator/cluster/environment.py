"""What every part of a simulated cluster shares: the clock, the network, the models and the log."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from random import Random
from typing import Any

from fit.launch import Launch
from fit.plan import Part, Placement
from fit.planner.sizing import context_band
from placement.scheduler.commands import Decision
from placement.simulator.cluster.clock import Clock
from placement.simulator.cluster.compute import Device
from placement.simulator.cluster.engine import GroundTruth, ground_truth_of
from placement.simulator.results import StateSpan
from placement.simulator.setting import Setting, Traits

MESSAGE_S = 0.001
PRELOAD_S = 1e6
"""The clock starts this long before time zero, which leaves time to load the resident models."""


class Environment:
    def __init__(self, setting: Setting) -> None:
        self.catalogue = setting.catalogue
        self.inspections = setting.inspections
        self.faults = faults = setting.faults
        self.reliable_network = not (faults.delay_s or faults.loss or faults.duplicates)
        self.clock = Clock(-PRELOAD_S)
        self.random = Random(setting.seed)
        self.next_number = count(1).__next__
        self.views = {node.name: node for node in setting.nodes}
        self.devices: defaultdict[tuple[str, str], Device] = defaultdict(dict)
        """By node and pool key. An instance that is split computes on other nodes' devices too."""
        self.spans: list[StateSpan] = []
        self.decisions: list[Decision] = []
        self.active_at = 0.0
        """When an engine last changed state or had work."""
        self.traits = defaultdict(Traits, setting.traits or {})
        if error := faults.memory_error:
            for name in self.catalogue.models:
                factor = self.random.uniform(1 - error, 1 + error)
                self.traits[name] = replace(self.traits[name], memory_factor=factor)
        self._estimates: dict[tuple[str, Launch], Placement] = {}
        self._least_contexts: dict[str, int] = {}

    def send(self, receive: Callable[[Any], object], message: object) -> None:
        """Deliver a message over the network, which may delay, lose or repeat it."""
        if self.reliable_network:
            self.clock.after(MESSAGE_S, receive, message)
            return
        for _ in range(1 + (self.random.random() < self.faults.duplicates)):
            if self.random.random() >= self.faults.loss:
                self.clock.after(self.network_delay_s(), receive, message)

    def network_delay_s(self) -> float:
        mean_s = self.faults.delay_s
        return MESSAGE_S + (self.random.expovariate(1 / mean_s) if mean_s else 0.0)

    def ground_truth(self, placement: Placement, part: Part) -> GroundTruth:
        """Derived from the launch's first plan, so that measuring a model does not change it."""
        model = placement.model
        estimated = self._estimates.setdefault((model, placement.launch), placement)
        if _outline(estimated) != _outline(placement):
            estimated = placement  # The same launch on another kind of node, or with other tiers.
        shape = self.inspections[model].shapes[placement.launch.engine]
        return ground_truth_of(shape, placement, estimated, part, self.views, self.traits[model])

    def least_context(self, model: str) -> int:
        """The smallest context that any instance of the model can have."""
        if model not in self._least_contexts:
            shapes, rules = self.inspections[model].shapes, self.catalogue.models[model].rules
            contexts = (context_band(shape, rules)[0] for shape in shapes.values())
            self._least_contexts[model] = min(contexts, default=0)
        return self._least_contexts[model]


def _outline(placement: Placement) -> object:
    tiers = {tier.drops_weights for tier in placement.tiers}
    return [(len(part.claims), len(part.gpus)) for part in placement.parts], tiers
