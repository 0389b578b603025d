from pathlib import Path

from chain.cli.command import command
from chain.decode.align_folder import align_folder
from chain.decode.model import ModelOptions


@command("chain-align", example="chain-align exp/chain data/lang data/train exp/chain/ali")
def main(exp_dir: Path, lang_dir: Path, data_dir: Path, out_dir: Path, *, opts: ModelOptions) -> None:
    """Align transcripts with their audio: write Kaldi's alignments (ali.1.gz), words.ctm and phones.ctm."""
    align_folder(exp_dir, lang_dir, data_dir, out_dir, opts)
