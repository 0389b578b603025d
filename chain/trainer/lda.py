"""Kaldi's LDA-like input transform, with the numerator's pdfs as classes.

With x[t] the transform's input (normally spliced features) and g[t, c] the posterior of pdf c in the
numerator graph alone, the statistics are

    count[c] = sum_t g[t, c]      total[c] = sum_t g[t, c] x[t]
    within   = sum_tc g[t, c] x[t] x[t]' - sum_c total[c] total[c]' / count[c]

LDA gives each direction a variance of 1 within the classes and some b between them. The transform scales that
1 + b down to WITHIN_CLASS_FACTOR + b, so directions that tell nothing all but vanish. It then limits its
singular values to MAX_GAIN, and removes the mean.
"""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from chain.batches.minibatch import Minibatch
from chain.errors import DataError
from chain.io.stream import Writer
from chain.nnet.components.linear import FixedAffineComponent
from chain.nnet.forward import Forward
from chain.nnet.nnet import Nnet
from chain.nnet.nodes import ComponentNode, OutputNode
from chain.objective.batch_shape import BatchShape
from chain.objective.numerator import NumeratorComputation
from chain.objective.numerator_batch import NumeratorBatch
from chain.supervision.supervision import Supervision
from cudamatrix.device import CPU
from cudamatrix.matrix import CuMatrix
from cudamatrix.threads import one_blas_thread

logger = logging.getLogger(__name__)

WITHIN_CLASS_FACTOR, MAX_GAIN = 0.001, 5.0
_ENOUGH_FRAMES = 300_000


class LdaStats:
    def __init__(self, num_classes: int, dim: int) -> None:
        self.count, self.total = np.zeros(num_classes), np.zeros((num_classes, dim))
        self.scatter = np.zeros((dim, dim))

    def add(self, features: np.ndarray, rows: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> None:
        """Count each of these `rows` of `features` towards its class, with its weight."""
        kept = weights > 0
        features, classes, weights = features[rows[kept]], classes[kept], weights[kept]
        weighted = weights[:, None] * features.astype(np.float64)
        np.add.at(self.count, classes, weights)
        np.add.at(self.total, classes, weighted)
        self.scatter += weighted.T @ features

    def within(self) -> np.ndarray:
        seen = self.count > 0
        return self.scatter - (self.total[seen].T / self.count[seen]) @ self.total[seen]

    def transform(self, dim: int) -> np.ndarray:
        """float32 (dim, features + 1), with the offset last."""
        frames = self.count.sum()
        mean, within = self.total.sum(axis=0) / frames, self.within() / frames
        between = self.scatter / frames - np.outer(mean, mean) - within
        variances, axes = np.linalg.eigh(within)
        whiten = (axes / np.sqrt(np.maximum(variances, 1e-10 * max(1, variances[-1])))).T
        ratios, axes = np.linalg.eigh(whiten @ between @ whiten.T)
        ratios = ratios.clip(min=0)
        scaled = (axes * np.sqrt((WITHIN_CLASS_FACTOR + ratios) / (1 + ratios))).T[::-1][:dim]
        left, gains, right = np.linalg.svd(scaled @ whiten, full_matrices=False)
        linear = (left * gains.clip(max=MAX_GAIN)) @ right
        return np.column_stack([linear, -linear @ mean]).astype(np.float32)

    def write(self, writer: Writer) -> None:
        """The file that `sum-lda-accs` and `nnet-get-feature-transform` read."""
        within = self.within()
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


@one_blas_thread
def estimate_lda(nnet: Nnet, minibatches: Callable[[], Iterable[Minibatch]]) -> None:
    """Estimate, in place, the matrices that `nnet_from_xconfig` left at zero, from the first minibatches."""
    for name, node in nnet.nodes.items():
        if not isinstance(node, ComponentNode):
            continue
        component = nnet.components[node.component]
        if isinstance(component, FixedAffineComponent) and not component.linear_params.any():
            before = Nnet(nnet.nodes | {"output": OutputNode(node.input)}, nnet.components)
            stats = _gather(before, nnet.dim("output"), minibatches())
            if not stats.count.any():
                raise DataError(f"no frame has a valid path to estimate the layer {name} from")
            transform = stats.transform(component.output_dim)
            nnet.components[node.component] = FixedAffineComponent(
                linear_params=transform[:, :-1].copy(), bias_params=transform[:, -1].copy()
            )
            logger.info("Estimated the LDA transform of the layer %s from %d frames", name, stats.count.sum())


def _gather(nnet: Nnet, num_pdfs: int, minibatches: Iterable[Minibatch]) -> LdaStats:
    forward, rng, dim = Forward(nnet, CPU), np.random.default_rng(0), nnet.dim("output")
    stats = LdaStats(num_pdfs, dim)
    for minibatch in minibatches:
        times = np.arange(minibatch.supervision.frames_per_sequence) * minibatch.frame_subsampling_factor
        rows, pdfs, weights = numerator_posteriors(minibatch.supervision)
        features = forward(minibatch.inputs, times).reshape(-1, dim)
        stats.add(features, rows, pdfs, randomly_pruned(weights, 0.25, rng))
        if stats.count.sum() >= _ENOUGH_FRAMES:
            break
    return stats


def numerator_posteriors(supervision: Supervision) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The time-major row, pdf and value of each nonzero posterior, when all scores are 0."""
    count, frames = supervision.num_sequences, supervision.frames_per_sequence
    batch = NumeratorBatch.from_supervision(supervision)
    matrix = CuMatrix.zeros(CPU, frames * count, supervision.label_dim)
    numerator = NumeratorComputation(CPU, BatchShape(count, frames), batch.capacity, CPU.empty)
    numerator.run(batch.data, supervision.lengths, matrix)
    numerator.write_posteriors(np.ones(count, np.float32), matrix)
    rows, pdfs = np.nonzero(matrix.array > 0)
    return rows, pdfs, matrix.array[rows, pdfs].astype(np.float64)


def randomly_pruned(weights: np.ndarray, threshold: float, rng: np.random.Generator) -> np.ndarray:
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
