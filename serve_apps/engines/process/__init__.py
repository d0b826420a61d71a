"""An engine's operating-system process: its group, guard, log, environment and failures."""
