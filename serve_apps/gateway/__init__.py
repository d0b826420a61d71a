"""A node's HTTP server: checks each request, finds its route and relays the answer."""
