"""`models.yaml`: the models, engines and policy that a user lists."""

from placement.catalogue.loading import catalogue_of, load_catalogue
from placement.catalogue.schema import Catalogue, EngineSettings, ModelSpec, Policy

__all__ = ["Catalogue", "EngineSettings", "ModelSpec", "Policy", "catalogue_of", "load_catalogue"]
