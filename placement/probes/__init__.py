"""Measures a node's free memory, and the memory that each engine holds."""

from placement.probes.prober import Prober
from placement.probes.sample import Sample

__all__ = ["Prober", "Sample"]
