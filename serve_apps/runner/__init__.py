"""One node's engines and memory: the shell around the node's machine. Imports no Ray."""
