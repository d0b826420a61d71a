"""The model store: finds, inspects, downloads, converts and verifies a model's files."""
