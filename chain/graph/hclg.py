"""The decoding graph, built as Kaldi's `mkgraph.sh --self-loop-scale 1.0` builds it:

    HCLG = self-loops(min(erase-disambig(det(H o C o push(min(det(L o G)))))))

G is the grammar, L the lexicon, C adds phonetic context and H maps transition-ids to phones in context.
"""

import copy
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.errors import DataError
from chain.fst import fst_ops
from chain.graph.hmm_fst import add_self_loops, erase_disambig, with_hmms
from chain.graph.lookahead import make_hcl, ngram_tables, renumbered_words
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.collector import many_objects
from chain.io.files import open_input
from chain.io.folders import output_folder
from chain.io.fst import MAGIC, Fst, write_fst
from chain.io.fst_lookahead import read_symbols, write_grammar, write_lookahead
from chain.io.text import SymbolTable, write_lines
from chain.lang.lang import Lang
from chain.lang.lexicon_fst import Silence, make_disambiguated_fst
from chain.lang.probabilities import PRONUNCIATIONS, with_probabilities
from chain.lm.grammar import grammar_model, read_grammar
from chain.options import option

logger = logging.getLogger(__name__)

Lexicon = tuple[Fst, list[int]]  # L with disambiguation symbols, and those symbols

_NO_SENTENCE = "the grammar accepts no sentence that the lexicon can pronounce"
_GRAPH_FILES = ("HCLG.fst", "HCLr.fst", "Gr.fst", "disambig_tid.int")
_PUSH_TOLERANCE = 0.01  # it moves costs along paths, and changes none
_COPIED = (
    *(
        f"{name}.{form}"
        for name in ("word_boundary", "align_lexicon", "optional_silence", "disambig")
        for form in ("txt", "int")
    ),
    "optional_silence.csl",
    "silence.csl",
)


@dataclass(frozen=True)
class GraphOptions:
    lookahead: bool = option(
        False, "Write HCLr.fst and Gr.fst, which are smaller and take Vosk's run-time grammars"
    )
    remove_oov: bool = option(
        False, "Leave the unknown word out of the graph, so that it is never recognised"
    )
    pron_probs: bool = option(
        True, "Use the pronunciation and silence probabilities that training has learnt"
    )


@many_objects()
def make_graph(
    lang: Lang,
    grammar_path: Path,
    tree: Tree,
    model: TransitionModel,
    directory: Path,
    opts: GraphOptions,
    experiment: Path | None = None,
) -> None:
    """Write a graph folder: the graph, and the files of `lang` that decoding and scoring need.

    `experiment` is the model's folder, which may have learnt pronunciation and silence probabilities.
    """
    learnt = experiment / PRONUNCIATIONS if experiment and opts.pron_probs else None
    learnt = learnt if learnt and learnt.exists() else None
    is_lang = directory.resolve() == lang.directory.resolve()
    if is_lang and opts.lookahead:
        raise DataError(f"{directory}: a look-ahead graph numbers its words anew; name a folder of its own")
    beside = (
        []
        if is_lang
        else ["words.txt", "phones.txt", "G.fst", PRONUNCIATIONS, *(f"phones/{name}" for name in _COPIED)]
    )
    always = ["HCLr.fst" if opts.lookahead else "HCLG.fst", "num_pdfs"]
    with output_folder(directory, "graph", always, [*_GRAPH_FILES, *beside]) as folder:
        grammar = _read_grammar(grammar_path, lang)
        if opts.remove_oov and lang.oov is not None:
            grammar = fst_ops.keep_arcs(grammar, grammar.arcs["ilabel"] != lang.oov)
        _report_missing_words(grammar, lang)
        lexicon = decoding_lexicon(lang, learnt)
        try:
            write = write_lookahead_graph if opts.lookahead else write_static_graph
            graph, grammar, words = write(folder, lang, grammar, tree, model, lexicon)
        except DataError as error:
            raise DataError(f"{grammar_path} with {lang.directory}: {error}") from None
        write_lines(folder / "num_pdfs", [str(model.num_pdfs)])
        write_lines(folder / "transitions_checksum", [model.checksum])
        if not is_lang:
            write_fst(folder / "G.fst", grammar)
            words.write(folder / "words.txt")
            lang.phones.write(folder / "phones.txt")
            if learnt and lang.is_plain and not opts.lookahead:  # HCLG does not give them back
                shutil.copyfile(learnt, folder / PRONUNCIATIONS)
            (folder / "phones").mkdir()
            for name in _COPIED:
                has_old_ids = opts.lookahead and name == "align_lexicon.int"
                if (lang.directory / "phones" / name).exists() and not has_old_ids:
                    shutil.copyfile(lang.directory / "phones" / name, folder / "phones" / name)
    logger.info("Wrote %s: %d states, %d arcs", directory / always[0], graph.num_states, graph.num_arcs)


def _read_grammar(path: Path, lang: Lang) -> Fst:
    """An FST has the lang folder's ids, unless it has a table inside or is from a graph folder."""
    is_fst = False
    if path.is_file():  # a pipe can be read only once
        with open_input(path) as file:
            is_fst = file.read(len(MAGIC)) == MAGIC
    own = read_symbols(path) if is_fst else None
    if is_fst and own is None and (path.parent / "num_pdfs").exists():
        own = SymbolTable.read(path.parent / "words.txt")
    if own is None or own == lang.words:
        return read_grammar(path, lang.words, lang.oov)
    if lacking := sorted(own.keys() - lang.words.keys()):
        logger.warning(
            "%s: skipped %d words that the lexicon lacks, such as: %s",
            path,
            len(lacking),
            " ".join(lacking[:10]),
        )
    return renumbered(read_grammar(path, own), own, lang.words)


def renumbered(grammar: Fst, old: SymbolTable, new: SymbolTable) -> Fst:
    """As an acceptor with #0 on its back-off arcs, and without the words that `new` lacks."""
    ids, which = np.unique(grammar.arcs["olabel"], return_inverse=True)
    labels = np.array([new.get(old.symbol(id), -1) if id else 0 for id in ids.tolist()], np.int32)[which]
    grammar = fst_ops.with_arcs(grammar, ilabel=np.where(labels, labels, new.get("#0", 0)), olabel=labels)
    return fst_ops.arc_sort(fst_ops.keep_arcs(grammar, labels >= 0))


def write_static_graph(
    folder: Path, lang: Lang, grammar: Fst, tree: Tree, model: TransitionModel, lexicon: Lexicon
) -> tuple[Fst, Fst, SymbolTable]:
    """Write HCLG.fst. Returns it, and the grammar and the words as it numbers them."""
    write_fst(folder / "HCLG.fst", graph := make_hclg(lang, grammar, tree, model, lexicon), "const")
    return graph, grammar, lang.words


def write_lookahead_graph(
    folder: Path, lang: Lang, grammar: Fst, tree: Tree, model: TransitionModel, lexicon: Lexicon
) -> tuple[Fst, Fst, SymbolTable]:
    """As `write_static_graph`, for HCLr.fst, Gr.fst and disambig_tid.int."""
    words, labels = renumbered_words(lang)
    (fst, disambig), end = lexicon, len(lang.pronunciations) + 1
    graph = make_hcl(fst_ops.with_arcs(fst, olabel=labels[fst.arcs["olabel"]]), disambig, tree, model, end)
    write_lookahead(folder / "HCLr.fst", graph)
    first = model.num_transition_ids + 1
    write_lines(folder / "disambig_tid.int", map(str, range(first, first + len(disambig))))

    inputs, outputs = labels[grammar.arcs["ilabel"]], labels[grammar.arcs["olabel"]]
    grammar = fst_ops.with_arcs(grammar, ilabel=inputs, olabel=outputs)
    inputs = np.where(inputs == words.get("#0"), 0, inputs)
    plain = fst_ops.with_arcs(grammar, ilabel=inputs, olabel=np.where(outputs == words.get("#0"), 0, outputs))
    plain = fst_ops.arc_sort(fst_ops.connect(fst_ops.keep_arcs(plain, inputs < end)))
    if plain.num_states == 0:
        raise DataError(_NO_SENTENCE)
    try:
        write_grammar(folder / "Gr.fst", ngram_tables(grammar_model(plain, words), words), words)
    except DataError:  # it is no n-gram model
        write_grammar(folder / "Gr.fst", plain, words)
    return graph.fst, fst_ops.arc_sort(grammar), words


def decoding_lexicon(lang: Lang, learnt: Path | None = None) -> Lexicon:
    """With what the file `learnt` holds, unless the lexicon has silence probabilities of its own."""
    if learnt is None or not lang.is_plain:
        return lang.lexicon_fst(disambig=True), lang.disambig_phones
    silence = Silence(lang.phones.symbol(lang.optional_silence), lang.silence_probability)
    phones = copy.deepcopy(lang.phones)
    fst = make_disambiguated_fst(*with_probabilities(lang.entries(), silence, learnt), phones, lang.words)
    return fst, [phone for name, phone in phones.items() if name.startswith("#")]


def make_hclg(
    lang: Lang, grammar: Fst, tree: Tree, model: TransitionModel, lexicon: Lexicon | None = None
) -> Fst:
    """Transition-ids to words."""
    graph, disambig = lexicon or decoding_lexicon(lang)
    graph = _logged("L o G", fst_ops.connect(fst_ops.compose(graph, _deterministic(grammar, lang))))
    if graph.num_states == 0:
        raise DataError(_NO_SENTENCE)
    graph = fst_ops.minimize_encoded(fst_ops.determinize(graph))
    graph = with_hmms(_logged("LG", fst_ops.push_special(graph, _PUSH_TOLERANCE)), disambig, tree, model)
    graph = fst_ops.remove_local_epsilons(erase_disambig(_logged("H o CLG", graph), model))
    return add_self_loops(fst_ops.minimize_encoded(graph), model)


def _deterministic(grammar: Fst, lang: Lang) -> Fst:
    """The grammar with no two arcs of a state alike in input, so that determinizing L o G is sure to end.

    Epsilons count as back-off arcs. A grammar that is still ambiguous is determinized alone, where failure
    shows quickly as growth.
    """
    labels = grammar.arcs["ilabel"]
    marked = fst_ops.with_arcs(grammar, ilabel=np.where(labels == 0, lang.words.get("#0", 0), labels))
    choices = marked.sources.astype(np.int64) << 32 | marked.arcs["ilabel"]
    if np.diff(np.sort(choices)).all():
        return marked
    return fst_ops.determinize(fst_ops.remove_epsilons(grammar, add_paths=True))


def _logged(name: str, fst: Fst) -> Fst:
    logger.debug("%s has %d states and %d arcs", name, fst.num_states, fst.num_arcs)
    return fst


def _report_missing_words(grammar: Fst, lang: Lang) -> None:
    present = {lang.oov, *np.unique(grammar.arcs["ilabel"]).tolist()}
    missing = [word for word, id in lang.words.items() if id not in present]
    if missing := [word for word in missing if word not in ("<eps>", "#0", "<s>", "</s>")]:
        logger.info(
            "%d words of the lexicon are not in the grammar and cannot be recognised, such as: %s",
            *(len(missing), " ".join(missing[:10])),
        )
