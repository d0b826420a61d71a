"""`roost doctor`: finds what would make a load fail or run slowly, and says how to fix it."""
