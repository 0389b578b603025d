"""experiment.json: what a folder of `chain-train` was begun with.

    format_version   2
    settings         each option's value as it was used, under --NAME, and digests of the inputs
    given            the options that the command set; the rest were defaults of that release

Format 1 has no "given", and "None" for the options that followed the corpus. See `chain.pipeline.migration`.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from chain.errors import FormatError
from chain.io.text import write_lines

FORMAT_VERSION = 2
MANIFEST = "experiment.json"


@dataclass(frozen=True)
class Record:
    settings: dict[str, str]
    given: frozenset[str] = frozenset()
    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, directory: Path) -> "Record | None":
        """None for a folder that is not ours."""
        path = directory / MANIFEST
        if not path.exists():
            return None
        try:
            manifest = json.loads(path.read_text(encoding="utf-8-sig"))
            if (version := manifest["format_version"]) > FORMAT_VERSION:
                raise FormatError(
                    f"{path}: has format {version}, and this release reads {FORMAT_VERSION}; upgrade it"
                )
            settings = {name: str(value) for name, value in manifest["settings"].items()}
            return cls(settings, frozenset(manifest["given"] if version > 1 else ()), version)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise FormatError(f"{path}: is damaged; restore it, or train again in a new folder") from None

    def write(self, directory: Path) -> None:
        manifest = {"format_version": self.version, "settings": self.settings, "given": sorted(self.given)}
        write_lines(directory / MANIFEST, [json.dumps(manifest, indent=2, sort_keys=True)])


def read_settings(directory: Path) -> dict[str, str] | None:
    return None if (record := Record.read(directory)) is None else record.settings
