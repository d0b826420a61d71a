"""Starts a node's engines and passes requests to them. It imports no Ray.

`node_runner` is the entry point. A request goes through `request_tracker`, which sizes it with
`admission` and sends it as an `engine_request`.
"""
