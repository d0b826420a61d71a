"""Pure planning: model shapes, memory estimates, `plan_fit` and refusals. No I/O, no clock."""

from fit.explain import as_json, describe
from fit.launch import Engine, Footprint, Launch, Measured, Usage
from fit.plan import Cost, Part, Placement, Plan, Refusal, Shortfall, Suggestion, Victim
from fit.planner import context_band, plan_fit
from fit.request import FitPolicy, FitRequest, ModelRules
from fit.shape import ModelShape
from fit.snapshot import RAM, Abilities, NodeView, Pool, Resident, Snapshot

__all__ = [
    "RAM",
    "Abilities",
    "Cost",
    "Engine",
    "FitPolicy",
    "FitRequest",
    "Footprint",
    "Launch",
    "Measured",
    "ModelRules",
    "ModelShape",
    "NodeView",
    "Part",
    "Placement",
    "Plan",
    "Pool",
    "Refusal",
    "Resident",
    "Shortfall",
    "Snapshot",
    "Suggestion",
    "Usage",
    "Victim",
    "as_json",
    "context_band",
    "describe",
    "plan_fit",
]
