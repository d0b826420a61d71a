"""The shared memory that a killed vLLM leaves in /dev/shm, where it would hold RAM for good."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_SHM = Path("/dev/shm")


def shared_segments(pids: Iterable[int]) -> set[Path]:
    """The segments and semaphores of Python's multiprocessing that these processes have mapped."""
    inodes = set()
    for pid in pids:
        with suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes |= {int(line.split()[4]) for line in lines if b" /dev/shm/" in line}
    found = set()
    # By inode, because a semaphore is mapped under a name that it had only while being made.
    for path in (*_SHM.glob("psm_*"), *_SHM.glob("sem.mp-*")):
        with suppress(OSError):
            if path.stat().st_ino in inodes:
                found.add(path)
    return found
