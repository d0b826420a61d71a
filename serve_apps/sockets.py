"""A place for unix sockets, whose paths are limited to 107 bytes. TMPDIR may be too long."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# In the background, so that it is nobody's child. It waits for its pipe to close.
_SWEEPER = """
trap '' HUP INT TERM
exec 3<&0
{ read -r _ <&3; rm -rf -- "$1"; } &
"""


@contextmanager
def socket_folder() -> Iterator[Path]:
    """A private folder that is removed even if this process is killed."""
    folder = tempfile.mkdtemp(prefix="roost-", dir="/tmp")
    with subprocess.Popen(
        ["/bin/sh", "-c", _SWEEPER, "roost-sweeper", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={},
        start_new_session=True,
    ) as sweeper:
        sweeper.wait()
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
