from pathlib import Path

from chain.cli.command import command
from chain.decode.decode import DecodeOptions, decode


@command(
    "chain-decode", example="chain-decode --dev=data/dev exp/chain exp/chain/graph data/test exp/chain/decode"
)
def main(exp_dir: Path, graph_dir: Path, data_dir: Path, out_dir: Path, *, opts: DecodeOptions) -> None:
    """Recognise a data folder: write OUT_DIR/text and lattices and, given transcripts, print the WER.

    EXP_DIR is a folder of chain-train, Kaldi or Vosk. The LM weight and the insertion penalty are the
    model's own unless they are given or chosen on a development set.
    """
    if (score := decode(exp_dir, graph_dir, data_dir, out_dir, opts)) is not None:
        print("\n".join(score.lines()))
