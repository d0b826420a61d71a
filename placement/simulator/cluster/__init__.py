"""The simulated cluster. `world` builds it from a controller, a gateway and nodes."""
