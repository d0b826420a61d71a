"""Roost on Ray: the deployment on each node, the embedded Ray, and joining a cluster."""
