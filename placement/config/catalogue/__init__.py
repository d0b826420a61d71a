"""The catalogue: the models, profiles, engines and policy that a user lists in `models.yaml`."""

from placement.config.catalogue.loading import catalogue_of, load_catalogue
from placement.config.catalogue.schema import Catalogue, EngineSettings, ModelSpec, Policy

__all__ = ["Catalogue", "EngineSettings", "ModelSpec", "Policy", "catalogue_of", "load_catalogue"]
