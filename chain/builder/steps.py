"""Which steps of `chain-build` have to run.

A step runs when its output is missing or its inputs have changed. Both are compared by content, with the
checksums in the hidden file .build.json, so a step that gives the same bytes leaves the later ones alone.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from chain.data.importers.entries import BUILD_RECORD
from chain.errors import FormatError
from chain.experiment.record import MANIFEST
from chain.io.text import write_lines

logger = logging.getLogger(__name__)


class Steps:
    def __init__(self, out_dir: Path) -> None:
        self._top, self._path = out_dir, out_dir / BUILD_RECORD
        self._records: dict[str, tuple[str, str]] = {}
        if not self._path.exists():
            write_lines(self._path, ["{}"])
        try:
            self._records = {name: (a, b) for name, (a, b) in json.loads(self._path.read_bytes()).items()}
        except (ValueError, TypeError, AttributeError):
            raise FormatError(f"{self._path}: is damaged; remove it") from None

    def has_made(self, path: Path) -> bool:
        return self._name(path) in self._records

    def run(
        self,
        outputs: Sequence[Path],
        inputs: Sequence[object],
        action: Callable[[], object],
        *,
        editable: bool = False,
    ) -> None:
        """The first output tells whether the step has run. An `editable` one stays if it is the user's."""
        first, given = outputs[0], checksum(inputs)
        before, made = self._records.get(self._name(first), (None, None))
        if first.exists() and before == given:
            return
        if first.exists() and editable and made != checksum(outputs):
            level = logging.WARNING if made else logging.INFO
            logger.log(level, "%s is yours, and stays; remove it to have it made from today's inputs", first)
            return
        logger.info("Making %s", first)
        action()
        self._record(first, given, checksum(outputs))

    def train(self, folder: Path, inputs: Sequence[object], lang: Path, action: Callable[[], object]) -> None:
        """A finished model serves any lexicon of its phones. A run of other inputs is set aside."""
        given, of_lang = checksum([*inputs, lang / "phones.txt"]), checksum([lang])
        before, began_with = self._records.get(self._name(folder), (None, None))
        is_finished = (folder / "final.mdl").exists()
        if before == given and is_finished:
            if began_with != of_lang:
                logger.info(
                    "The lexicon has changed since %s was trained; remove that to train again", folder
                )
            return
        if before and (before, began_with) != (given, of_lang) and (folder / MANIFEST).exists():
            names = (folder.with_name(f"{folder.name}_old{number}") for number in itertools.count(1))
            aside = folder.rename(next(name for name in names if not name.exists()))
            logger.warning("The data, phones or options have changed, so training starts anew; see %s", aside)
        if (
            before or not (folder / MANIFEST).exists()
        ):  # another's run is ours once chain-train has accepted it
            self._record(folder, given, of_lang)
        logger.info("Training %s", folder)
        action()
        self._record(folder, given, of_lang)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._top).as_posix()

    def _record(self, path: Path, inputs: str, outputs: str) -> None:
        self._records[self._name(path)] = inputs, outputs
        write_lines(self._path, [json.dumps(self._records, indent=1, sort_keys=True)])


def checksum(values: Sequence[object]) -> str:
    """A path stands for its file, or for the files under it."""
    total = hashlib.sha256()
    for value in values:
        if not isinstance(value, Path):
            total.update(ascii(value).encode())
            continue
        for path in sorted(value.rglob("[!.]*")) if value.is_dir() else [value]:
            if path.is_file():
                with path.open("rb") as file:
                    total.update(
                        bytes(path.relative_to(value)) + hashlib.file_digest(file, "sha256").digest()
                    )
        total.update(b"\0")
    return total.hexdigest()[:16]
