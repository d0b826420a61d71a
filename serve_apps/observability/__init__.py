"""What operators see of a running Roost: the dashboard, metrics, the trace and the request log."""
