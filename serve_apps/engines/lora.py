"""The request field that names a LoRA variant."""

from serve_apps.engines.request_checks import VARIANT

__all__ = ["VARIANT"]
