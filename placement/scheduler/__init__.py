"""The cluster's policy, as a state machine with no I/O: what loads next, and what is evicted.

Start at `machine`, which takes `events`, updates `state` and returns `commands`. It calls
`wait_queue` for models that requests wait for, and `reconcile`, `preload` and `fleet` on each tick.
All of those get a plan from `plan_search`, and send it to the nodes through `plan_orders`.
"""
