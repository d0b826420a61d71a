"""The cluster's policy, as a state machine with no I/O: who waits, what loads, what gives way."""
