"""`roost serve` that stops when its standard input closes, as it does when a kernel is killed."""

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
