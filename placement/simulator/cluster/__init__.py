"""The simulated cluster: nodes, engines, a gateway and a controller on one clock."""
