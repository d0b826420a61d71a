"""An engine's operating-system process: its group, log, environment and cores."""
