"""experiment.json: what a folder of `chain-train` was begun with."""

import json
from collections.abc import Mapping
from pathlib import Path

from chain.errors import FormatError
from chain.io.text import write_lines

FORMAT_VERSION = 1
MANIFEST = "experiment.json"


def read_settings(directory: Path) -> dict[str, str] | None:
    """What `write_settings` recorded; None for a folder that is not ours."""
    path = directory / MANIFEST
    if not path.exists():
        return None
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise FormatError(
                f"{path}: has format {version}, and this release reads {FORMAT_VERSION}; upgrade it"
            )
        return dict(manifest["settings"])
    except (ValueError, KeyError, TypeError):
        raise FormatError(f"{path}: is damaged; restore it, or train again in a new folder") from None


def write_settings(directory: Path, settings: Mapping[str, str]) -> None:
    manifest = {"format_version": FORMAT_VERSION, "settings": settings}
    write_lines(directory / MANIFEST, [json.dumps(manifest, indent=2, sort_keys=True)])
