"""Writing lang and graph folders, in which users also keep files of their own."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chain.io.files import atomic_directory


@contextmanager
def updated_directory(path: Path) -> Iterator[Path]:
    """Yield an empty folder whose entries replace their namesakes in `path` once all of them are written."""
    if not path.is_dir():
        with atomic_directory(path) as fresh:
            yield fresh
        return
    with tempfile.TemporaryDirectory(dir=path, prefix=".new-") as folder:
        yield Path(folder)
        for entry in sorted(Path(folder).iterdir()):
            target = path / entry.name
            if target.is_symlink():
                target.unlink()
            elif entry.is_dir() and target.is_dir():
                shutil.rmtree(target)
            entry.replace(target)
