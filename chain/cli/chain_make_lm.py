"""chain-make-lm"""

from pathlib import Path

from chain.cli.command import command
from chain.lm.make_lm import LmOptions, make_lm


@command(
    "chain-make-lm", example="chain-make-lm --language=en --dev=data/dev data/train data/new new.arpa.gz"
)
def main(text_or_data_dir: list[Path], arpa: Path, *, opts: LmOptions) -> None:
    """Estimate a modified Kneser-Ney language model from text files and the transcripts of data folders.

    Text is normalised and cut into sentences. With --dev, each text gets a model of its own, and those are
    mixed; without, they count as one text. ARPA is packed if its name ends in .gz, .xz or .bz2.
    """
    make_lm(text_or_data_dir, arpa, opts)
