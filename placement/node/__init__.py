"""One node's authority over its memory and requests, as a state machine with no I/O.

Start at `machine`. `lifecycle` moves each `instance` through its phases as `memory` allows, and
`admission` decides which of an instance's requests run.
"""
