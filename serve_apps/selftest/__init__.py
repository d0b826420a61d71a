"""`roost selftest`: measures this machine's engine on stand-in models, without Ray or a network."""
