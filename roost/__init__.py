"""Roost: serve more models than fit in memory behind one endpoint."""
