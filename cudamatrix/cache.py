"""Where compiled code is kept between runs."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def cache_folder(variable: str, name: str) -> Path | None:
    """The first that can be written of: the folder that the environment's `variable` names, `name` in the
    user's cache, and `name` in a private temporary folder. None if there is none.
    """
    if (chosen := os.environ.get(variable)) and _is_writable(Path(chosen)):
        return Path(chosen)
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cudamatrix", name)
    if user.is_absolute() and _is_writable(user):
        return user
    with suppress(OSError):
        private = Path(tempfile.gettempdir(), f"cudamatrix-{os.getuid()}")
        private.mkdir(0o700, exist_ok=True)
        # What the cache holds is run, so nobody else may have put it there.
        found = private.lstat()
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
        if is_ours and _is_writable(private / name):
            return private / name
    return None


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
