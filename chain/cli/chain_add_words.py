"""chain-add-words"""

from pathlib import Path

from chain.cli.command import command
from chain.decode.add_words import AddWordsOptions, add_words


@command("chain-add-words", example="chain-add-words --text=data/new model lexicon.txt my-model")
def main(model: Path, words: Path, out_model: Path, *, opts: AddWordsOptions) -> None:
    """Copy a model, such as one of Vosk's, and teach the copy new words.

    WORDS has a word on each line, alone or with its phones. Pronunciations that are guessed are printed in
    the same form, so that they can be corrected and given again. A known word becomes likelier.
    """
    for entry in add_words(model, words, out_model, opts):
        print(entry.word, *entry.phones)
