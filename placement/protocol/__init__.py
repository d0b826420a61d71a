"""The messages that pass between the controller and the nodes."""
