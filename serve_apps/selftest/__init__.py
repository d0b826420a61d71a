"""`roost selftest`: measures this machine's engine on stand-in models, without Ray or a network."""

from serve_apps.selftest.run import selftest, tune

__all__ = ["selftest", "tune"]
