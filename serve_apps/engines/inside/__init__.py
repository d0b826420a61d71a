"""Code that runs inside an engine's process. It imports little: every parked engine pays for it."""
