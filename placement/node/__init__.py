"""One node's authority over its memory and requests, as a state machine with no I/O."""
