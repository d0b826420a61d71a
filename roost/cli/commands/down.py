"""`roost down`: stop a running Roost, and wait until it has let go of its port."""

import argparse
import time

from placement.errors import RoostError
from roost.client import Client, add_url_argument

WAIT_S = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    client = Client(args.url)
    client.down()
    deadline = time.monotonic() + WAIT_S
    while client.listening():
        if time.monotonic() > deadline:
            raise RoostError(f"{client.url} still answers {WAIT_S:.0f} s after it was told to stop")
        time.sleep(0.05)
    print("Roost has stopped.")
    return 0
