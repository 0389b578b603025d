"""One self-contained page, with no script and nothing to fetch."""

import logging
import os
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from chain import __version__
from chain.io.folders import output_folder
from chain.report.history import History
from chain.report.markup import MISSING, Content, duration, note, number, table, tag
from chain.report.recognition import recognition
from chain.report.training import named, stage_charts

logger = logging.getLogger(__name__)

_COLOURS = 8  # as many as style.css has
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_FINAL_STAGE = "training"


def write_report(exp_dirs: Sequence[Path]) -> None:
    """Write report.html in the first folder, with all of them overlaid."""
    folders = {os.path.abspath(folder): folder for folder in exp_dirs}
    parent = os.path.commonpath([os.path.dirname(place) for place in folders])
    histories = [
        History.read(folder, os.path.relpath(place, parent), f"c{position % _COLOURS}")
        for position, (place, folder) in enumerate(folders.items())
    ]
    with output_folder(exp_dirs[0], "report", ["report.html"]) as folder:
        page = f"<!DOCTYPE html>\n{tostring(_page(histories), 'unicode', 'html')}\n"
        (folder / "report.html").write_bytes(page.encode(errors="replace"))
    logger.info("Wrote %s", exp_dirs[0] / "report.html")


def _page(histories: Sequence[History]) -> Element:
    title = "Training report: " + ", ".join(history.name for history in histories)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", Path(__file__).with_name("style.css").read_text(encoding="utf-8")),
    )
    stages = {stage: None for history in histories for stage in reversed(history.rounds)}
    order = sorted(stages, key=lambda stage: stage != _FINAL_STAGE)
    charts = [
        _section(stage.capitalize(), stage_charts(stage, histories), stage == order[0]) for stage in order
    ]
    body = tag(
        "body",
        tag("h1", "Training report"),
        *map(_overview, histories),
        *charts[:1],
        _section("Recognition", recognition(histories)),
        _section("Skipped data", [_skipped(histories)]),
        _section("Stages", [_stages(history, len(histories) > 1) for history in histories]),
        *charts[1:],
        _section("Settings", _settings(histories), len(histories) > 1),
        note(f"chain-report {__version__}"),
    )
    return tag("html", head, body, lang="en")


def _section(title: str, content: Sequence[Content], is_open: bool = True) -> Element:
    return tag("details", tag("summary", tag("h2", title)), *content, open="" if is_open else None)


def _overview(history: History) -> Element:
    facts = {f"WER, {decode.name}": f"{decode.totals.wer:.2f}%" for decode in history.decodes}
    if rounds := history.rounds.get(_FINAL_STAGE):
        facts["Last train objective"] = number(rounds[-1].train_objective, ".4f")
        facts["Last validation objective"] = number(rounds[-1].valid_objective, ".4f")
        facts["Median frames/s"] = number(statistics.median(record.frames_per_second for record in rounds))
    details = {
        key: value for stage in ("data", _FINAL_STAGE) for key, value in _details(history, stage).items()
    }
    facts |= {
        "Hours of speech": details.get("hours", MISSING),
        "Parameters": details.get("parameters", MISSING),
    }
    facts["Time in stages"] = duration(sum(history.seconds.values()))
    items = (tag("div", tag("dt", key), tag("dd", text)) for key, text in facts.items() if text != MISSING)
    state = tag("span", _state(history), cls="note" if history.is_finished else "warning")
    return tag("section", tag("header", named(history), state), tag("dl", *items), cls="overview")


def _state(history: History) -> str:
    if history.is_finished:
        device = _details(history, _FINAL_STAGE).get("device")
        return f"Trained on {device}" if device else "Trained"
    for stage, rounds in history.rounds.items():
        if stage not in history.stages:
            last, ends = rounds[-1], [(0.0, 0), *((each.seconds, each.step) for each in rounds)]
            paces = [(later - t) / max(after - step, 1) for (t, step), (later, after) in pairwise(ends)]
            left = duration(statistics.median_low(paces) * (last.num_steps - last.step))
            return (
                f"Unfinished: {stage} is at step {last.step:,} of {last.num_steps:,}, with about {left} left"
            )
    return "No final model" + "".join(f"; the last stage done is {name}" for name in [*history.stages][-1:])


def _details(history: History, stage: str) -> dict[str, str]:
    details = history.stages[stage].details if stage in history.stages else {}
    return {
        key.replace("_", "-"): value
        if isinstance(value, str)
        else number(value, "," if type(value) is int else "g")
        for key, value in details.items()
    }


def _skipped(histories: Sequence[History]) -> Element:
    rows: list[list[Content]] = []
    for history in histories:
        found = [
            (r.stage, r.reason, r.count, f"{r.count / max(r.total, 1):.2%} of {r.total:,} {r.unit}")
            for r in history.skipped
        ]
        for stage, rounds in history.rounds.items():
            steps, dropped = sum(r.skipped_steps for r in rounds), sum(r.dropped_sequences for r in rounds)
            share = f"{steps / max(rounds[-1].step, 1):.2%} of {rounds[-1].step:,} steps"
            found.append((stage, "steps with a gradient that was not finite", steps, share))
            found.append(
                (stage, "sequences with no valid path or an output that was not finite", dropped, "")
            )
        for decode in history.decodes:
            missing, total = decode.totals.missing_utterances, decode.totals.utterances
            share = f"{missing / max(total, 1):.2%} of {total:,} utterances"
            found.append(
                (decode.name, "utterances not decoded, whose words count as deletions", missing, share)
            )
        rows += [
            [named(history), stage, why, number(count), share] for stage, why, count, share in found if count
        ]
    if not rows:
        return note("Nothing was skipped.")
    first = int(len(histories) == 1)
    heads = ["Experiment", "Stage", "What", "Count", "Share"][first:]
    return table(heads, (row[first:] for row in rows), numeric=[3 - first])


def _stages(history: History, is_overlay: bool) -> Element:
    seconds = history.seconds
    longest = max([1e-9, *seconds.values()])
    rows: list[list[Content]] = [
        [
            tag("span", stage, cls="unbroken"),
            duration(time) if time else MISSING,
            tag(
                "svg",
                tag("rect", width=f"{max(time, 0) / longest:.1%}", height=12, y=4),
                cls=f"bar {history.colour}",
            ),
            tag("span", ", ".join(_results(history, stage)), cls="note"),
        ]
        for stage, time in seconds.items()
    ]
    heading = tag("h3", named(history)) if is_overlay else None
    return tag("div", heading, table(["Stage", "Time", "", "Result"], rows, numeric=[1]))


def _results(history: History, stage: str) -> list[str]:
    """Less the options that the stage chose, which are among the settings."""
    details = _details(history, stage).items()
    return [f"{key} {text}" for key, text in details if stage != "data" or f"--{key}" not in history.settings]


def _settings(histories: Sequence[History]) -> list[Content]:
    """Of several experiments, first the settings in which they differ."""
    names = sorted({name for history in histories for name in history.settings})
    rows = [[name, *(_setting(history, name) for history in histories)] for name in names]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = table(
        ["Setting", "Value"], (row[:2] for row in rows if row not in differing and row[1] != MISSING)
    )
    if len(histories) == 1:
        return [shared]
    heads = ["Setting", *(history.name for history in histories)]
    return [
        table(heads, differing) if differing else note("The experiments have the same settings."),
        tag("details", tag("summary", "Shared settings"), shared),
    ]


def _setting(history: History, name: str) -> str:
    """An option that was left to follow the corpus has the value chosen."""
    value = str(history.settings.get(name))
    return _details(history, "data").get(name.removeprefix("--"), MISSING) if value in ("None", "") else value
