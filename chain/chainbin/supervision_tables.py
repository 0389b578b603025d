"""Tables of numerators: from alignments or lattices, and from training graphs."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from chain.chainbin.tally import BAD_ALIGNMENT, NO_PATH, TOO_MANY_PHONES, Skip, Tally
from chain.errors import DataError
from chain.fst.builder import to_fst
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.holders import FST, INT_PAIR_VECTOR
from chain.io.lattice import COMPACT_LATTICE, CompactLattice
from chain.io.table import Holder, TableWriter, read_table
from chain.options import group, option
from chain.supervision.chunk_supervision import SupervisionOptions, Unroller
from chain.supervision.normalization import Normalizer, training_graph_to_pdfs
from chain.supervision.phone_lattice import PhoneLattice
from chain.supervision.supervision import SUPERVISION, Supervision

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GetSupervisionOptions:
    lattice_input: bool = option(False, "Read phone lattices instead of phones with their durations")
    tolerance: SupervisionOptions = group(SupervisionOptions())
    weight: float = option(1.0, "Weight of this data in the objective", above=0, maximum=1e9)
    lm_scale: float = option(0.0, "Keep the lattices' graph costs at this scale", minimum=0, maximum=1)
    convert_to_pdfs: bool = option(
        True, "Label arcs with pdf + 1; unconstrained examples need transition-ids"
    )


def write_supervision(
    tree: Tree,
    transition_model: TransitionModel,
    rspecifier: str,
    wspecifier: str,
    opts: GetSupervisionOptions,
) -> None:
    """The constrained supervision of each whole utterance."""
    unroller = Unroller(tree, transition_model, opts.tolerance, opts.convert_to_pdfs)
    holder: Holder[Any] = COMPACT_LATTICE if opts.lattice_input else INT_PAIR_VECTOR
    tally = Tally("utterances")
    with TableWriter(wspecifier, SUPERVISION) as writer:
        for key, entry in read_table(rspecifier, holder):
            try:
                lattice = _phone_lattice(entry, opts.lm_scale)
                fst = to_fst(unroller.unroll(lattice, f"{rspecifier}: key {key}"))
                num_frames = unroller.num_frames(lattice)
                if not fst.num_states:
                    raise Skip(TOO_MANY_PHONES, f"it has {num_frames} output frames")
            except Skip as skip:
                tally.skip(key, skip)
                continue
            writer.write(
                key, Supervision.constrained(fst, num_frames, unroller.label_dim, weight=opts.weight)
            )
            tally.num_done += 1
        logger.info(
            "Generated chain supervision information for %d utterances, errors on %d",
            *(tally.num_done, tally.num_skipped),
        )
        tally.finish(rspecifier)


def _phone_lattice(entry: CompactLattice | np.ndarray, lm_scale: float) -> PhoneLattice:
    try:
        if isinstance(entry, CompactLattice):
            return PhoneLattice.from_phones(entry, lm_scale)
        return PhoneLattice.from_alignment(entry[:, 0], entry[:, 1])
    except DataError as error:
        raise Skip(BAD_ALIGNMENT, str(error)) from None


def write_numerators(
    transition_model: TransitionModel, normalizer: Normalizer, rspecifier: str, wspecifier: str
) -> None:
    """Training graphs on transition-ids, as normalised acceptors of pdf + 1."""
    normalizer.check(transition_model.num_pdfs)
    tally = Tally("graphs")
    with TableWriter(wspecifier, FST) as writer:
        for key, fst in read_table(rspecifier, FST):
            graph = normalizer.intersect(
                training_graph_to_pdfs(fst, transition_model, f"{rspecifier}: key {key}")
            )
            if len(graph.final):
                writer.write(key, to_fst(graph))
                tally.num_done += 1
            else:
                tally.skip(key, Skip(NO_PATH))
        tally.finish(rspecifier)
    logger.info("Converted %d Fsts with transition-id to Fsts with pdf-id and normalized.", tally.num_done)
