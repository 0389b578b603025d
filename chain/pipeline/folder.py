"""Beginning an experiment's folder, or taking it up again."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from chain.data.check import CheckedData
from chain.experiment.record import Record
from chain.io.files import open_output
from chain.io.folders import output_folder
from chain.io.text import write_lines
from chain.pipeline import migration, settings
from chain.pipeline.recipe import Recipe
from chain.pipeline.run import Run
from chain.search.weights import Weights


@contextmanager
def skipped_list(run: Run) -> Iterator[Path | None]:
    """Where a new run's data check writes its list. If the check fails, the next run knows that as ours."""
    if run.record is not None:
        yield None
        return
    path = run.directory / "skipped.txt"
    with output_folder(run.directory, "model", [], [path.name]):
        pass  # which removes the list of an earlier attempt
    try:
        yield path
    finally:
        if path.exists():
            with output_folder(run.directory, "model", [path.name]) as folder:
                shutil.copyfile(path, folder / path.name)


def stored_xconfig(run: Run) -> str | None:
    """The default network as it was when a resumed run began."""
    path = run.directory / settings.NETWORK
    if run.record is None or run.opts.xconfig or not path.exists():
        return None
    return path.read_text(encoding="utf-8").removesuffix("\n")


def copy_into(run: Run, path: Path) -> None:
    with path.open("rb") as original, open_output(run.directory / path.name) as copy:
        shutil.copyfileobj(original, copy)


def open_folder(
    run: Run,
    record: Record | None,
    recipe: Recipe,
    inputs: Mapping[str, str],
    checked: CheckedData | None,
    xconfig: str,
    weights: Weights,
) -> None:
    """Until this has accepted the inputs, a run changes nothing in its folder."""
    directory, utterances = run.directory, settings.utterance_settings(checked) if checked else {}
    if record is None:
        settings.begin(directory, run.opts, recipe, inputs)
    else:
        lossy = migration.decoded_otherwise(record, checked.data) if checked else set()
        settings.check_inputs(directory, record, inputs, utterances, any_audio=lossy)
        if run.is_finished:
            return
        migration.migrate_folder(directory, record, inputs)
    if not (directory / settings.UTTERANCES).exists():  # it is written last, in case this run is killed
        weights.write(directory)
    if xconfig:
        write_lines(directory / settings.NETWORK, [xconfig])
    write_lines(directory / settings.UTTERANCES, (f"{key} {value}" for key, value in utterances.items()))
