"""chain-make-lexicon"""

from pathlib import Path

from chain.cli.command import command
from chain.g2p.make_lexicon import LexiconOptions, make_lexicon


@command(
    "chain-make-lexicon",
    example="chain-make-lexicon --lexicon=lexicon.txt data/train data/new new_lexicon.txt",
)
def main(text_or_data_dir: list[Path], lexicon: Path, *, opts: LexiconOptions) -> None:
    """Write a pronunciation for each word of text files and of the transcripts of data folders.

    A word that --lexicon lacks is guessed by a model trained on it. Without one, letters are the phones.
    """
    make_lexicon(text_or_data_dir, lexicon, opts)
