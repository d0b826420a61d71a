"""`roost serve`: starting Roost, watching over it, and stopping it."""
