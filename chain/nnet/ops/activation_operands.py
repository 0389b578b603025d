"""What both back ends of the fused activation are given."""

from typing import NamedTuple

import numpy as np

from chain.nnet.expression import Piece
from chain.nnet.ops.basic import Product
from cudamatrix.device import Array
from cudamatrix.matrix import CuMatrix

# Rows of `Operands.coefficients`
MEAN, SCALE, INVERSE_VARIANCE, REPAIR, MEAN_DERIV, SLOPE = range(NUM_COEFFICIENTS := 6)


class Rectifier(NamedTuple):
    """A ReLU. Its statistics (`chain.nnet.statistics`) are gathered into `batch`, unless that is None."""

    batch: Array | None
    running: Array
    lower_threshold: float
    upper_threshold: float
    repair_scale: float


class BatchNorm(NamedTuple):
    """Uses the minibatch's statistics and records them in `batch`; if that is None, uses `running`."""

    batch: Array | None
    running: Array
    epsilon: float
    target_rms: float


class Operands(NamedTuple):
    target: CuMatrix
    source: CuMatrix
    coefficients: Array
    rows_per_frame: int
    fold: int
    relu: Rectifier | None
    batchnorm: BatchNorm | None
    mask: CuMatrix | None
    mask_frames: np.ndarray
    norms: CuMatrix | None
    product: Product | None
    addend: Piece | None

    @property
    def num_frames(self) -> int:
        return self.source.num_rows // self.rows_per_frame

    @property
    def floor(self) -> float:
        return 0.0 if self.relu else -np.inf

    @property
    def uses_batch_statistics(self) -> bool:
        return self.batchnorm is not None and self.batchnorm.batch is not None

    @property
    def gathers_statistics(self) -> bool:
        return self.uses_batch_statistics or (self.relu is not None and self.relu.batch is not None)
