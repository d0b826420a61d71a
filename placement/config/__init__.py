"""Reads what users write: `models.yaml`, other YAML files, and sizes and durations."""
