"""How a gateway sends a request to another node's runner: plain HTTP, with a shared secret."""
