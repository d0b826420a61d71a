"""The hop from one node's gateway to another node's runner: plain HTTP, behind a secret."""
