"""The routes under `/roost`, which describe and operate a running Roost."""
