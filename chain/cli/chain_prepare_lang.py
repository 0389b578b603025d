"""chain-prepare-lang"""

from pathlib import Path

from chain.cli.command import command
from chain.errors import OptionError
from chain.lang.prepare_lang import LangOptions, prepare_lang


@command("chain-prepare-lang", example="chain-prepare-lang lexicon.txt data/lang")
def main(lexicon_dict_dir_or_model: Path, lang_dir: Path, *, opts: LangOptions) -> None:
    """Make a lang folder from a pronunciation lexicon, a Kaldi dict folder, or a model's own graph.

    Each line of a lexicon is a word, an optional probability and the word's phones. A silence phone and an
    unknown word are added if the lexicon has none. From a model, such as one of Vosk's, LANG_DIR also gets
    the lexicon as lexicon.txt and the language model as G.fst.
    """
    source = lexicon_dict_dir_or_model
    if not any((source / name).exists() for name in ("final.mdl", "am", "graph")) or any(
        source.glob("lexicon*.txt")
    ):
        prepare_lang(source, lang_dir, opts)
        return
    if opts != LangOptions():
        raise OptionError(
            f"{source}: is a model, which settles the phones and silence itself; give no options"
        )
    from chain.decode.recover import recover_lang  # which would slow the start of every other run

    recover_lang(source, lang_dir)
