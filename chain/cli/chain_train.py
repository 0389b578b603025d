"""chain-train"""

from pathlib import Path

from chain.cli.command import command
from chain.pipeline.options import TrainOptions


@command("chain-train", example="chain-train data/train data/lang exp/chain")
def main(data_dir: Path, lang_dir: Path, exp_dir: Path, *, opts: TrainOptions) -> None:
    """Train a chain model, EXP_DIR/final.mdl, from audio or features and transcripts.

    It aligns the transcripts, grows a tree, and trains a network on chunks. Sizes and rates
    follow the corpus, and are logged. The same command resumes a run that was stopped.
    """
    from chain.pipeline.pipeline import run_pipeline  # slow to import, and --help does not need it

    run_pipeline(data_dir, lang_dir, exp_dir, opts)
