"""Adapters that run llama.cpp, llama-cpp-python and vLLM behind one interface. No Ray."""

from serve_apps.engines.host import EngineHost
from serve_apps.engines.interface import (
    EngineFailed,
    EngineOrder,
    EngineProcess,
    Progress,
    Unsupported,
)
from serve_apps.engines.registry import check_settings, discover

__all__ = [
    "EngineFailed",
    "EngineHost",
    "EngineOrder",
    "EngineProcess",
    "Progress",
    "Unsupported",
    "check_settings",
    "discover",
]
