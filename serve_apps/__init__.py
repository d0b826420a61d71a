"""What runs on each node: the gateway, the runner and the engines that it wraps."""
