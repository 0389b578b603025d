"""Statistics for Kaldi's LDA-like input transform, from a table of examples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chain.chainbin.inputs import no_examples, read_chain_nnet
from chain.egs.example import ChainExample
from chain.egs.merging import MinibatchRules, group_examples, merge_examples
from chain.egs.minibatch import to_minibatch
from chain.egs.packed import read_packed_examples
from chain.errors import DataError
from chain.io.files import check_writable
from chain.io.stream import write_object
from chain.nnet.forward import Forward
from chain.options import option
from chain.trainer.lda import LdaStats, numerator_posteriors, randomly_pruned
from cudamatrix.device import CPU

logger = logging.getLogger(__name__)

_BATCHES = MinibatchRules.parse("16,4,1")


@dataclass(frozen=True)
class LdaStatsOptions:
    binary: bool = option(True, "Write in binary")
    rand_prune: float = option(0.0, "Round posteriors below this to it or to 0, without bias", minimum=0)


def accumulate_lda_stats(nnet_in: str, examples: str, stats_out: str, opts: LdaStatsOptions) -> None:
    """`examples` are unmerged. Unconstrained ones must carry the alignment that they were made from."""
    check_writable(stats_out)
    nnet = read_chain_nnet(nnet_in)
    forward, rng = Forward(nnet, CPU), np.random.default_rng(0)
    stats, num_examples = None, 0
    for packed in group_examples(read_packed_examples(examples), _BATCHES):
        group = [(key, example.unpack(f"{examples}: {key}")) for key, example in packed]
        keys, members = zip(*group, strict=True)
        minibatch = to_minibatch(merge_examples(members), keys)
        supervision = minibatch.supervision
        stats = stats or LdaStats(supervision.label_dim, nnet.dim("output"))
        if supervision.label_dim != len(stats.count):
            raise DataError(
                f"example {keys[0]} has {supervision.label_dim} pdfs, but others have {len(stats.count)}"
            )
        times = np.arange(supervision.frames_per_sequence) * minibatch.frame_subsampling_factor
        features = forward(minibatch.inputs, times).reshape(-1, nnet.dim("output"))
        rows, pdfs, weights = (
            _aligned(group) if supervision.is_end_to_end else numerator_posteriors(supervision)
        )
        stats.add(features, rows, pdfs, randomly_pruned(weights, opts.rand_prune, rng))
        num_examples += len(group)
    if stats is None:
        raise no_examples(examples)
    logger.info("Processed %d examples.", num_examples)
    if not stats.count.any():
        raise DataError(f"{examples}: no frame is left to accumulate; lower --rand-prune")
    write_object(stats_out, stats.write, opts.binary)
    logger.info("Accumulated stats, soft frame count = %g.  Wrote to %s", stats.count.sum(), stats_out)


def _aligned(group: Sequence[tuple[str, ChainExample]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    for key, example in group:
        supervision, pdfs = example.supervision, example.supervision.alignment_pdfs
        if (
            len(pdfs) != supervision.frames_per_sequence
            or pdfs.min() < 0
            or pdfs.max() >= supervision.label_dim
        ):
            raise DataError(
                f"example {key} has no usable alignment; flat-start examples cannot give an LDA transform, "
                "so use an idct-layer and batchnorm instead"
            )
    pdfs = np.stack([example.supervision.alignment_pdfs for _, example in group], axis=1).ravel()
    return np.arange(len(pdfs)), pdfs, np.ones(len(pdfs))
