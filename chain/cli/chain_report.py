from pathlib import Path

from chain.cli.command import command
from chain.report.page import write_report


@command("chain-report", example="chain-report exp/chain")
def main(exp_dir: Path, *more_exp_dirs: Path) -> None:
    """Write EXP_DIR/report.html: a run's curves, skipped data and word errors, on one offline page.

    The run may be unfinished. Further experiments are overlaid. Word errors come from the folders that
    chain-decode has written inside each experiment's.
    """
    write_report([exp_dir, *more_exp_dirs])
