"""Adapters that run each engine behind one interface, without Ray.

Start with interface.py (what the runner sees), adapter.py (what an engine implements) and
registry.py (the list of engines). This file imports nothing, because the engines' own processes
load modules of this package and must stay small.
"""
