"""From texts as people write them to an ARPA file."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from chain.errors import DataError, OptionError
from chain.io.folders import output_file
from chain.lang.lexicon import read_lexicon
from chain.lm.arpa import write_arpa
from chain.lm.estimate import estimate
from chain.lm.mix import fit_weights, mix
from chain.lm.ngram import EOS, NgramModel
from chain.lm.prune import prune
from chain.options import group, option
from chain.text.normalize import Normalizer, TextOptions, is_said
from chain.text.sentences import read_sentences, transcript_words

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_SHARE = 0.9


@dataclass(frozen=True)
class LmOptions:
    order: int = option(3, "Words in the longest n-grams", minimum=1, maximum=9)
    max_ngrams: int | None = option(None, "Prune to this many n-grams; every word stays", minimum=1)
    dev: Path | None = option(None, "Text or data folder on which to fit a weight for each text")
    lexicon: Path | None = option(None, "Take the words from this lexicon; others count as the unknown word")
    text: TextOptions = group(TextOptions())


def make_lm(sources: Sequence[Path], arpa: Path, opts: LmOptions) -> NgramModel:
    """Each source is a text file or a data folder. Without `opts.dev`, they count as one text."""
    if opts.dev and len(sources) > 1 and opts.dev.resolve() in map(Path.resolve, sources):
        raise OptionError(f"--dev={opts.dev}: is also one of the texts, so it would take all the weight")
    with output_file(arpa) as place:
        vocabulary = {entry.word for entry in read_lexicon(opts.lexicon)} if opts.lexicon else None
        normalizer = Normalizer(opts.text.language, vocabulary or filter(is_said, transcript_words(sources)))
        dev = list(read_sentences(opts.dev, normalizer)) if opts.dev else []
        models = [
            estimate(_sentences(part, normalizer, opts.lexicon), opts.order, vocabulary, is_word=is_said)
            for part in ([[source] for source in sources] if dev else [sources])
        ]
        if len(models) > 1:
            weights = fit_weights(models, dev)
            for source, weight in zip(sources, weights, strict=True):
                logger.info("%s has the weight %.3f", source, weight)
            models = [mix(models, weights)]
        model = prune(models.pop(), opts.max_ngrams) if opts.max_ngrams else models.pop()
        write_arpa(place, model)
    sizes = (f"{level.stop - level.start} {n}-grams" for n, level in enumerate(model.levels, 1))
    logger.info("Wrote %s: %s", arpa, ", ".join(sizes))
    if dev:
        logger.info(
            "%s has the perplexity %.1f, without the %.2f%% of unknown words",
            opts.dev,
            *perplexity(model, dev),
        )
    return model


def perplexity(model: NgramModel, sentences: Sequence[Sequence[str]]) -> tuple[float, float]:
    """That of the known words and the ends of sentences; and the percentage of words that are unknown."""
    ids = model.ids(chain.from_iterable((*sentence, EOS) for sentence in sentences))
    known = ids != model.unknown
    unknown = 100 * np.count_nonzero(~known) / (len(ids) - len(sentences))
    return float(np.exp(model.costs(ids)[known].mean())), float(unknown)


def _sentences(sources: Sequence[Path], normalizer: Normalizer, lexicon: Path | None) -> Iterator[list[str]]:
    """Those of all the sources, with a count of the words that the lexicon lacks."""
    for source in sources:
        total = known = 0
        for sentence in read_sentences(source, normalizer):
            total += len(sentence)
            known += sum(map(normalizer.vocabulary.__contains__, sentence)) if lexicon else len(sentence)
            yield sentence
        if total - known > _MAX_UNKNOWN_SHARE * total:
            raise DataError(
                f"{source}: {lexicon} has only {known} of its {total} words; check their language"
            )
        logger.info(
            "%s: %d words%s",
            source,
            total,
            f", of which the lexicon lacks {total - known}" if lexicon else "",
        )
