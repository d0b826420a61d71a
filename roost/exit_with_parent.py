"""Runs `roost serve` until standard input closes, which it does even if the parent is killed.

`roost.start` runs this module, so that a dead notebook kernel leaves no Roost behind.
"""

import os
import signal
import sys
import threading

from roost.cli import main


def _stop_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.exit(main(["serve", *sys.argv[1:]]))
