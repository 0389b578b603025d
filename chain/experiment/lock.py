"""One run at a time in a folder. The kernel holds the lock, so it never outlives its process."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chain.errors import ChainError

LOCK = ".lock"


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Create the folder if need be, and hold it for the block."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / LOCK).open("a+", errors="replace") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            holder = file.read(200).strip() or "another process"
            raise ChainError(
                f"{directory}: in use by {holder}; wait for it, or train in another folder"
            ) from None
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        yield
