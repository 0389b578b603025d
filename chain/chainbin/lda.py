"""Statistics for Kaldi's LDA-like input transform, with the numerator's pdfs as classes.

With x[t] the network's output (normally just spliced features) and g[t, c] the posterior of pdf c in the
numerator graph alone, the file that `sum-lda-accs` and `nnet-get-feature-transform` read holds

    count[c] = sum_t g[t, c]      total[c] = sum_t g[t, c] x[t]
    within   = sum_tc g[t, c] x[t] x[t]' - sum_c total[c] total[c]' / count[c]      (its lower triangle)
"""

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
from chain.io.stream import Writer, write_object
from chain.nnet.forward import Forward
from chain.objective.batch_shape import BatchShape
from chain.objective.numerator import NumeratorComputation
from chain.objective.numerator_batch import NumeratorBatch
from chain.options import option
from chain.supervision.supervision import Supervision
from cudamatrix.device import CPU
from cudamatrix.matrix import CuMatrix

logger = logging.getLogger(__name__)

_BATCHES = MinibatchRules.parse("16,4,1")


@dataclass(frozen=True)
class LdaStatsOptions:
    binary: bool = option(True, "Write in binary")
    rand_prune: float = option(0.0, "Round posteriors below this to it or to 0, without bias", minimum=0)


class LdaStats:
    def __init__(self, num_classes: int, dim: int) -> None:
        self.count, self.total = np.zeros(num_classes), np.zeros((num_classes, dim))
        self.scatter = np.zeros((dim, dim))

    def add(self, features: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> None:
        """features: (n, dim); classes, weights: (n,)."""
        weighted = weights[:, None] * features.astype(np.float64)
        np.add.at(self.count, classes, weights)
        np.add.at(self.total, classes, weighted)
        self.scatter += weighted.T @ features

    def write(self, writer: Writer) -> None:
        seen = self.count > 0
        within = self.scatter - (self.total[seen].T / self.count[seen]) @ self.total[seen]
        writer.token("<LDAACCS>", "<VECSIZE>")
        writer.int32(len(within))
        writer.token("<NUMCLASSES>")
        writer.int32(len(self.count))
        writer.token("<ZERO_ACCS>")
        writer.vector(self.count)
        writer.token("<FIRST_ACCS>")
        writer.matrix(self.total)
        writer.token("<SECOND_ACCS>")
        _write_lower_triangle(writer, within.astype(np.float32))
        writer.token("</LDAACCS>")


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
        rows, pdfs, weights = _aligned(group) if supervision.is_end_to_end else _posteriors(supervision)
        weights = _randomly_pruned(weights, opts.rand_prune, rng)
        kept = weights > 0
        stats.add(features[rows[kept]], pdfs[kept], weights[kept])
        num_examples += len(group)
    if stats is None:
        raise no_examples(examples)
    logger.info("Processed %d examples.", num_examples)
    if not stats.count.any():
        raise DataError(f"{examples}: no frame is left to accumulate; lower --rand-prune")
    write_object(stats_out, stats.write, opts.binary)
    logger.info("Accumulated stats, soft frame count = %g.  Wrote to %s", stats.count.sum(), stats_out)


def _posteriors(supervision: Supervision) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The time-major row, pdf and value of each nonzero posterior, when all scores are 0."""
    count, frames = supervision.num_sequences, supervision.frames_per_sequence
    batch = NumeratorBatch.from_supervision(supervision)
    matrix = CuMatrix.zeros(CPU, frames * count, supervision.label_dim)
    numerator = NumeratorComputation(CPU, BatchShape(count, frames), batch.capacity, CPU.empty)
    numerator.run(batch.data, supervision.lengths, matrix)
    numerator.write_posteriors(np.ones(count, np.float32), matrix)
    rows, pdfs = np.nonzero(matrix.array > 0)
    return rows, pdfs, matrix.array[rows, pdfs].astype(np.float64)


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


def _randomly_pruned(weights: np.ndarray, threshold: float, rng: np.random.Generator) -> np.ndarray:
    rounded = threshold * (threshold * rng.random(len(weights)) < weights)
    return np.where(weights < threshold, rounded, weights)


def _write_lower_triangle(writer: Writer, matrix: np.ndarray) -> None:
    if writer.binary:
        writer.token("FP")
        writer.int32(len(matrix))
        writer.raw(matrix[np.tril_indices(len(matrix))].tobytes())
    else:
        rows = ("".join(f"{value:.7g} " for value in row[: i + 1]) for i, row in enumerate(matrix.tolist()))
        writer.text("[\n" + "\n".join(rows) + "]\n")
