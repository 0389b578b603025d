"""The lexicon and the language model of `chain-build`. An adapted model keeps its words and its sentences."""

import dataclasses
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from chain.g2p.make_lexicon import LexiconOptions, make_lexicon
from chain.io.folders import output_file
from chain.io.fst import read_fst
from chain.io.text import SymbolTable
from chain.lang.lexicon import Entry, read_lexicon, write_lexicon
from chain.lm.arpa import write_arpa
from chain.lm.grammar import grammar_model
from chain.lm.make_lm import LmOptions, make_lm
from chain.lm.mix import fit_weights, mix
from chain.text.normalize import Normalizer
from chain.text.sentences import read_sentences

logger = logging.getLogger(__name__)

_OWN_WEIGHTS = (0.05, 0.9)  # a few sentences of dev must not silence either model


def build_lexicon(texts: Sequence[Path], path: Path, opts: LexiconOptions, init_lang: Path | None) -> None:
    """`init_lang` is the lang folder of the model that is adapted. `opts.lexicon` overrules its words."""
    if init_lang is None:
        make_lexicon(texts, path, opts)
        return
    known = _joined(
        read_lexicon(opts.lexicon) if opts.lexicon else [], read_lexicon(init_lang / "lexicon.txt")
    )
    with output_file(path) as place, tempfile.TemporaryDirectory(dir=place.parent) as scratch:
        write_lexicon(listed := Path(scratch, "known"), known)
        found = make_lexicon(texts, Path(scratch, "new"), dataclasses.replace(opts, lexicon=listed))
        write_lexicon(place, _joined(known, found))


def build_lm(texts: Sequence[Path], path: Path, opts: LmOptions, init_lang: Path | None) -> None:
    if init_lang is None or not (init_lang / "G.fst").exists():
        if init_lang is not None:
            logger.warning("The model's graph has no G.fst, so the language model comes from your text alone")
        make_lm(texts, path, opts)
        return
    theirs = grammar_model(read_fst(init_lang / "G.fst"), SymbolTable.read(init_lang / "words.txt"))
    with output_file(path) as place, tempfile.TemporaryDirectory(dir=place.parent) as scratch:
        models, weight = [make_lm(texts, Path(scratch, "own"), opts), theirs], 0.5
        if opts.dev is not None:
            dev = list(read_sentences(opts.dev, Normalizer(opts.text.language, models[0].words)))
            weight = float(np.clip(fit_weights(models, dev)[0], *_OWN_WEIGHTS))
        logger.info("Your text has the weight %.2f, and the model's own language model the rest", weight)
        write_arpa(place, mix(models, [weight, 1 - weight]))


def _joined(first: list[Entry], second: list[Entry]) -> list[Entry]:
    words = {entry.word for entry in first}
    return sorted(first + [entry for entry in second if entry.word not in words])
