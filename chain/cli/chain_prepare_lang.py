"""chain-prepare-lang"""

from pathlib import Path

from chain.cli.command import command
from chain.lang.prepare_lang import LangOptions, prepare_lang


@command("chain-prepare-lang", example="chain-prepare-lang lexicon.txt data/lang")
def main(lexicon_or_dict_dir: Path, lang_dir: Path, *, opts: LangOptions) -> None:
    """Make a lang folder from a pronunciation lexicon or a Kaldi dict folder.

    Each line of a lexicon is a word, an optional probability and the word's phones. A silence phone and an
    unknown word are added if the lexicon has none.
    """
    prepare_lang(lexicon_or_dict_dir, lang_dir, opts)
