from pathlib import Path

from chain.cleanup.clean import CleanOptions, clean
from chain.cli.command import command


@command("chain-clean", example="chain-clean exp/chain data/train data/train_clean")
def main(model: Path, data_dir: Path, out_data_dir: Path, *, opts: CleanOptions) -> None:
    """Cut long recordings into segments for training, and set aside speech whose transcript is wrong.

    MODEL is a folder of chain-train, Kaldi or Vosk that holds a graph. OUT_DATA_DIR/to_check.tsv lists what
    was set aside.
    """
    clean(model, data_dir, out_data_dir, opts)
