"""What a node really has free, and what each engine really holds."""

from placement.probes.prober import Prober
from placement.probes.sample import Sample

__all__ = ["Prober", "Sample"]
