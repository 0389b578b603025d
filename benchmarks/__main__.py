"""Check our results, then time ours and Kaldi's in one run.

    python -m benchmarks [--graphs DIR] [--kaldi DIR] [--only PATTERN...] [--json FILE] [--plot FILE]

The exit status is 1 if a result is wrong, or a speed-up is below its "must".
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import objective
from benchmarks.case import Case, Setup
from benchmarks.graphs import Graphs
from chain.errors import ChainError
from cudamatrix.device import select_device

CASES = [*objective.CASES]

Row = dict[str, Any]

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
    cases = [case for case in CASES if any(fnmatch(case.name, f"{pattern}*") for pattern in arguments.only)]
    if not cases:
        raise ChainError(f"--only matches no case; they are {', '.join(case.name for case in CASES)}")
    graphs = "synthetic" if arguments.graphs is None else str(arguments.graphs)
    print(f"Device: {device.name}. Graphs: {graphs}.\n")
    print(_line("Case", [title for title, _ in _COLUMNS.values()]))
    print(_line("---", ["---:"] * len(_COLUMNS)), flush=True)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(Graphs(arguments.graphs, Path(scratch)), arguments.kaldi, device, Path(scratch))
        for case in cases:
            if device.is_gpu or not case.needs_gpu:
                rows.append(row := _measure(case, setup))
                cells = [
                    "" if row[key] is None else form.format(row[key]) for key, (_, form) in _COLUMNS.items()
                ]
                print(_line(case.name, cells), flush=True)
    if len(rows) < len(cases):
        print(f"\nSkipped {len(cases) - len(rows)} cases that need a GPU.")
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"device": device.name, "graphs": graphs, "cases": rows}, indent=1)
        )
    if arguments.plot:
        plot(rows, f"{device.name}, {'given' if arguments.graphs else 'synthetic'} graphs", arguments.plot)
    return int(any(row["speed_up"] < row["must"] for row in rows if row["speed_up"] and row["must"]))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=(__doc__ or "").partition("\n")[0])
    parser.add_argument(
        "--graphs", type=Path, metavar="DIR", help="see benchmarks/graphs.py (default: synthetic ones)"
    )
    parser.add_argument(
        "--kaldi", type=Path, metavar="DIR", help="the folder of nnet3-chain-train and chain-time"
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="PATTERN", help="how the wanted cases' names start"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the speed-ups, as .svg or .png")
    arguments = parser.parse_args()
    for folder in (
        arguments.graphs,
        arguments.kaldi,
        *(file and file.parent for file in (arguments.json, arguments.plot)),
    ):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if arguments.plot and not (arguments.kaldi and find_spec("matplotlib")):
        parser.error("--plot needs --kaldi, and matplotlib from the extra `plot`")
    if arguments.kaldi and not (arguments.kaldi / "chain-time").exists():
        print(
            f"{arguments.kaldi} has no chain-time, so Kaldi's objective goes untimed; see docs/objective.md."
        )
    return arguments


def _measure(case: Case, setup: Setup) -> Row:
    result = case.measure(setup)
    return {
        "name": case.name,
        **asdict(result),
        "must": case.must,
        "aim": case.aim,
        "speed_up": result.kaldi_ms and result.kaldi_ms / result.ours_ms,
        "share_of_limit": result.limit_ms and result.limit_ms / result.ours_ms,
        "peak_gb": result.peak_bytes and result.peak_bytes / 1e9,
    }


def _line(name: str, cells: list[str]) -> str:
    return f"| {name:<28} | {' | '.join(cell.rjust(9) for cell in cells)} |"


def plot(rows: list[Row], title: str, path: Path) -> None:
    """One bar for each case that was timed beside Kaldi."""
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row["speed_up"]]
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
