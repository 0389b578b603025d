"""Writing output folders, in which users also keep files of their own."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chain.errors import DataError
from chain.io.files import atomic_directory

# The first file that a folder has tells its kind. Alignments come with a copy of their model.
_KINDS = {
    "words.ctm": "alignment",
    "final.mdl": "model",
    "am/final.mdl": "model",
    "experiment.json": "model",
    "wav.scp": "data",
    "feats.scp": "data",
    "L.fst": "lang",
    "HCLG.fst": "graph",
}


def check_output_folder(path: Path, kind: str) -> None:
    """Refuse a folder of another kind, such as arguments in the wrong order name, to save its files."""
    name = next((name for name in _KINDS if (path / name).exists()), None)
    if name is not None and _KINDS[name] != kind:
        raise DataError(
            f"{path}: has {name}, so it is a folder of another kind; name a new one for the output"
        )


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
