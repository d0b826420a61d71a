"""The HTTP front of a node: checks each request, finds its route and relays the answer."""
