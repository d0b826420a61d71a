"""`models.yaml`: the models, engines and policy that a user lists."""

from placement.catalogue.schema import Catalogue, EngineSettings, ModelSpec, Policy

__all__ = ["Catalogue", "EngineSettings", "ModelSpec", "Policy"]
