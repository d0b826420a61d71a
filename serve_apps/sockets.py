"""A folder for unix sockets. It is under /tmp, since TMPDIR can exceed their 107-byte limit."""

import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOCKETS_PARENT = Path("/tmp")

# Removes the folder once our end of its pipe closes. It detaches, so that it is not our child.
_SWEEPER = """
trap '' HUP INT TERM
exec 3<&0
{ read -r _ <&3; rm -rf -- "$1"; } &
"""


@contextmanager
def socket_folder() -> Iterator[Path]:
    """A private folder that is removed even if this process is killed."""
    folder = tempfile.mkdtemp(prefix="roost-", dir=SOCKETS_PARENT)
    with subprocess.Popen(
        ["/bin/sh", "-c", _SWEEPER, "roost-sweeper", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    ) as sweeper:
        sweeper.wait()
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def restore_folder(folder: Path) -> str | None:
    """Recreate the socket folder if a /tmp cleaner removed it. Returns the problem, or None."""
    try:
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except FileNotFoundError:
        return None if folder.parent.exists() else f"{folder.parent} is gone"
    except OSError as error:
        return f"{folder} was removed, and cannot be made again ({error.strerror})"
    ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return None if ours else f"{folder} was removed, and another user has taken its name"
