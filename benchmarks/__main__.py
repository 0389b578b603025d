"""Check our results, then time ours and Kaldi's in one run.

    python -m benchmarks [--graphs DIR] [--kaldi DIR] [--baseline DIR] [--only PATTERN...]
                         [--json FILE] [--plot FILE]

The exit status is 1 unless every chosen row passed. A row fails if its result is wrong, its speed-up is below
its "must", or its budget is not kept. One that was not measured, on either side, says so and does not pass.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import objective, step
from benchmarks.budgets import BUDGETS
from benchmarks.case import Budget, Case, NotMeasured, Setup
from benchmarks.graphs import Graphs
from chain.errors import ChainError
from cudamatrix.device import select_device

CASES = [*step.CASES, *objective.CASES]

PASSED, FAILED, NOT_MEASURED = "passed", "failed", "not measured"

Row = dict[str, Any]
T = TypeVar("T", Case, Budget)

_COLUMNS = {
    "ours_ms": ("Ours, ms", "{:.2f}"),
    "kaldi_ms": ("Kaldi, ms", "{:.2f}"),
    "speed_up": ("Speed-up", "{:.1f}x"),
    "must": ("Must", "{:g}x"),
    "aim": ("Aim", "{:g}x"),
    "share_of_limit": ("Of limit", "{:.0%}"),
    "peak_gb": ("Peak, GB", "{:.2f}"),
    "error": ("Error", "{:.0e}"),
}


def main() -> int:
    arguments = _parse()
    device = select_device("optional")
    known: list[Case | Budget] = [*CASES, *BUDGETS]
    wanted = [each for each in known if any(fnmatch(each.name, f"{start}*") for start in arguments.only)]
    if not wanted:
        raise ChainError(f"--only matches no case; they are {', '.join(each.name for each in known)}")
    graphs = "synthetic" if arguments.graphs is None else "given"
    print(f"Device: {device.name}. Graphs: {graphs}.")
    with tempfile.TemporaryDirectory() as scratch:
        files = Graphs(arguments.graphs, Path(scratch))
        setup = Setup(files, arguments.kaldi, device, Path(scratch), arguments.baseline)
        titles = ["Case", *(title for title, _ in _COLUMNS.values())]
        cases = _table(titles, [each for each in wanted if isinstance(each, Case)], _time, setup)
        titles = ["Budget", "Measured", "At least", "At most"]
        budgets = _table(titles, [each for each in wanted if isinstance(each, Budget)], _check, setup)
    if arguments.json:
        results = {"device": device.name, "graphs": graphs, "cases": cases, "budgets": budgets}
        arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.plot:
        plot(cases, device.name.partition(" (")[0], arguments.plot)
    for outcome in FAILED, NOT_MEASURED:
        if names := [row["name"] for row in cases + budgets if row["outcome"] == outcome]:
            print(f"\n{outcome.capitalize()}: {', '.join(names)}")
    return int(any(row["outcome"] != PASSED for row in cases + budgets))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=(__doc__ or "").partition("\n")[0])
    parser.add_argument(
        "--graphs", type=Path, metavar="DIR", help="see benchmarks/graphs.py (default: synthetic ones)"
    )
    parser.add_argument(
        "--kaldi", type=Path, metavar="DIR", help="the folder of nnet3-chain-train and chain-time"
    )
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of version 0.1.0")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="PATTERN", help="how the wanted cases' names start"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the speed-ups, as .svg or .png")
    arguments = parser.parse_args()
    for folder in (
        arguments.graphs,
        arguments.kaldi,
        arguments.baseline,
        *(file and file.parent for file in (arguments.json, arguments.plot)),
    ):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if arguments.plot and not (arguments.kaldi and find_spec("matplotlib")):
        parser.error("--plot needs --kaldi, and matplotlib from the extra `plot`")
    return arguments


def _table(
    titles: list[str], items: list[T], measure: Callable[[T, Setup], tuple[Row, list[str]]], setup: Setup
) -> list[Row]:
    """Print a Markdown table as its rows are measured. A wrong result fails its row, and the rest go on."""
    if items:
        print(
            "", _line(titles[0], titles[1:]), _line("---", ["---:"] * len(titles[1:])), sep="\n", flush=True
        )
    rows = []
    for item in items:
        try:
            if item.needs_gpu and not setup.device.is_gpu:
                raise NotMeasured("needs a GPU")
            row, cells = measure(item, setup)
        except (ChainError, NotMeasured) as error:
            outcome = NOT_MEASURED if isinstance(error, NotMeasured) else FAILED
            row, cells = {"outcome": outcome, "reason": str(error)}, [f"{outcome}: {error}"]
        rows.append({"name": item.name} | row)
        print(_line(item.name, cells), flush=True)
    return rows


def _time(case: Case, setup: Setup) -> tuple[Row, list[str]]:
    result = case.measure(setup)
    speed_up = result.kaldi_ms and result.kaldi_ms / result.ours_ms
    row = asdict(result) | {
        "must": case.must,
        "aim": case.aim,
        "speed_up": speed_up,
        "share_of_limit": result.limit_ms and result.limit_ms / result.ours_ms,
        "peak_gb": result.peak_bytes and result.peak_bytes / 1e9,
        "outcome": NOT_MEASURED if speed_up is None else PASSED if speed_up >= (case.must or 0) else FAILED,
    }
    blanks = {"kaldi_ms": NOT_MEASURED}
    return row, [
        blanks.get(key, "") if row[key] is None else form.format(row[key])
        for key, (_, form) in _COLUMNS.items()
    ]


def _check(budget: Budget, setup: Setup) -> tuple[Row, list[str]]:
    value = budget.measure(setup)
    kept = (budget.least or -math.inf) <= value <= (budget.most or math.inf)
    row = {"value": value, "outcome": PASSED if kept else FAILED}
    return row, ["" if x is None else budget.form.format(x) for x in (value, budget.least, budget.most)]


def _line(name: str, cells: list[str]) -> str:
    return f"| {name:<28} | {' | '.join(cell.rjust(9) for cell in cells)} |"


def plot(rows: list[Row], title: str, path: Path) -> None:
    """One bar for each case that was timed beside Kaldi."""
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.get("speed_up")]
    figure = Figure(figsize=(8, 1.1 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["name"] for row in rows], [row["speed_up"] for row in rows], 0.65, color="#2f6f9f")
    labels = [f"{row['speed_up']:.1f}x  ({row['kaldi_ms']:.4g} to {row['ours_ms']:.3g} ms)" for row in rows]
    axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.axvline(1, color="#555555", linewidth=1, linestyle="--")
    axes.margins(x=0.35)
    axes.set(xlabel="Times faster than Kaldi (dashed: Kaldi)", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ChainError, OSError) as error:
        sys.exit(f"python -m benchmarks: {error}")
