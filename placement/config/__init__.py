"""What users write: the catalogue in `models.yaml`, YAML files, and sizes and durations."""
