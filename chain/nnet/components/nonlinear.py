"""Nonlinearities and normalisations. Statistics are kept as the file has them: means and their counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from chain.nnet.components.base import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    VECTOR,
    BlockComponent,
    C,
    Field,
    Initializer,
    check,
    empty_vector,
    weighted_mean,
)
from chain.nnet.config_line import ConfigLine, boolean, positive, real

STATISTICS_FIELDS = (
    Field("<ValueAvg>", VECTOR, "value_avg"),
    Field("<DerivAvg>", VECTOR, "deriv_avg"),
    Field("<Count>", DOUBLE, "count"),
    Field("<OderivRms>", VECTOR, "oderiv_rms", "always"),
    Field("<OderivCount>", DOUBLE, "oderiv_count", "always"),
    Field("<NumDimsSelfRepaired>", DOUBLE, "num_dims_self_repaired", "always"),
    Field("<NumDimsProcessed>", DOUBLE, "num_dims_processed", "always"),
)
DISCARDED_STATISTICS_FIELDS = tuple(item._replace(names="_", written="never") for item in STATISTICS_FIELDS)
_BLOCK_DIM = Field("<BlockDim>", INT, "block_dim", lambda component: component.block_dim != component.dim)


@dataclass(kw_only=True, eq=False)
class NonlinearComponent(BlockComponent):
    """value_avg, deriv_avg: means over `count` frames of the output and of its slope. oderiv_rms: root mean
    square over `oderiv_count` frames of the derivative that arrives. Each is float32 (dim,), or empty.
    """

    FORMAT = (
        Field("<Dim>", INT, "dim"),
        _BLOCK_DIM,
        *STATISTICS_FIELDS,
        Field("<SelfRepairLowerThreshold>", FLOAT, "self_repair_lower_threshold", "changed"),
        Field("<SelfRepairUpperThreshold>", FLOAT, "self_repair_upper_threshold", "changed"),
        Field("<SelfRepairScale>", FLOAT, "self_repair_scale", "changed"),
    )

    value_avg: np.ndarray = field(default_factory=empty_vector)
    deriv_avg: np.ndarray = field(default_factory=empty_vector)
    count: float = 0.0
    oderiv_rms: np.ndarray = field(default_factory=empty_vector)
    oderiv_count: float = 0.0
    num_dims_self_repaired: float = 0.0
    num_dims_processed: float = 0.0
    self_repair_lower_threshold: float | None = None
    self_repair_upper_threshold: float | None = None
    self_repair_scale: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {len(self.value_avg), len(self.deriv_avg), len(self.oderiv_rms)}
        check(sizes <= {0, self.dim}, f"the statistics do not have the dimension {self.dim}")

    @classmethod
    def from_config(cls: type[C], line: ConfigLine, initializer: Initializer) -> C:
        thresholds = line.given(self_repair_lower_threshold=real, self_repair_upper_threshold=real)
        return cls(**line.given(dim=positive, block_dim=positive, self_repair_scale=real), **thresholds)

    def set_to_average(self, components: Sequence[NonlinearComponent], shares: np.ndarray) -> None:
        counts = shares * [c.count for c in components]
        oderiv_counts = shares * [c.oderiv_count for c in components]
        self.value_avg = weighted_mean([c.value_avg for c in components], counts).astype(np.float32)
        self.deriv_avg = weighted_mean([c.deriv_avg for c in components], counts).astype(np.float32)
        squares = weighted_mean([c.oderiv_rms**2 for c in components], oderiv_counts)
        self.oderiv_rms = np.sqrt(squares).astype(np.float32)
        self.count, self.oderiv_count = float(counts.sum()), float(oderiv_counts.sum())
        self.num_dims_self_repaired = float(shares @ [c.num_dims_self_repaired for c in components])
        self.num_dims_processed = float(shares @ [c.num_dims_processed for c in components])


class RectifiedLinearComponent(NonlinearComponent):
    """max(x, 0)."""

    @property
    def self_repair_thresholds(self) -> tuple[float, float]:
        """Self-repair nudges units that are active on a share of the frames outside this range."""
        lower, upper = self.self_repair_lower_threshold, self.self_repair_upper_threshold
        return 0.05 if lower is None else lower, 0.95 if upper is None else upper


class LogSoftmaxComponent(NonlinearComponent):
    """x - log(sum(exp(x))) over the whole row."""


@dataclass(kw_only=True, eq=False)
class BatchNormComponent(BlockComponent):
    """(x - mean) * target_rms / sqrt(variance + epsilon), with no learned scale or offset.

    stats_mean, stats_var: float32 (block_dim,), over `count` rows. With `test_mode` set they are used in
    training too, and stay as they are.
    """

    FORMAT = (
        Field("<Dim>", INT, "dim"),
        Field("<BlockDim>", INT, "block_dim"),
        Field("<Epsilon>", FLOAT, "epsilon"),
        Field("<TargetRms>", FLOAT, "target_rms"),
        Field("<TestMode>", BOOL, "test_mode"),
        Field("<Count>", DOUBLE, "count"),
        Field("<StatsMean>", VECTOR, "stats_mean"),
        Field("<StatsVar>", VECTOR, "stats_var"),
    )

    epsilon: float = 0.001
    target_rms: float = 1.0
    test_mode: bool = False
    count: float = 0.0
    stats_mean: np.ndarray
    stats_var: np.ndarray

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self.epsilon > 0 and self.target_rms > 0, "epsilon and target-rms must be positive")
        sizes = {len(self.stats_mean), len(self.stats_var)}
        check(sizes == {self.block_dim}, f"the statistics do not have the dimension {self.block_dim}")

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> BatchNormComponent:
        dim = line.require("dim", positive)
        block_dim = line.get("block-dim", positive, dim)
        mean, variance = np.zeros((2, block_dim), np.float32)
        settings = line.given(epsilon=real, target_rms=real, test_mode=boolean)
        return cls(dim=dim, block_dim=block_dim, stats_mean=mean, stats_var=variance, **settings)

    def set_to_average(self, components: Sequence[BatchNormComponent], shares: np.ndarray) -> None:
        counts = shares * [c.count for c in components]
        mean = weighted_mean([c.stats_mean for c in components], counts)
        variance = weighted_mean([c.stats_var + (c.stats_mean - mean) ** 2 for c in components], counts)
        self.stats_mean, self.stats_var = mean.astype(np.float32), variance.astype(np.float32)
        self.count = float(counts.sum())


@dataclass(kw_only=True, eq=False)
class NormalizeComponent(BlockComponent):
    """Scales each block of a row to the root mean square `target_rms`.

    With `add_log_stddev`, each block is followed by the log of its root mean square before scaling.
    """

    FORMAT = (
        Field("<InputDim>", INT, "dim", "always"),
        Field("<Dim>", INT, "dim", "never"),
        _BLOCK_DIM,
        Field("<TargetRms>", FLOAT, "target_rms", "always"),
        Field("<AddLogStddev>", BOOL, "add_log_stddev", "always"),
        *DISCARDED_STATISTICS_FIELDS,
    )

    target_rms: float = 1.0
    add_log_stddev: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self.target_rms > 0, "target-rms must be positive")

    @property
    def output_dim(self) -> int:
        return self.dim + (self.dim // self.block_dim if self.add_log_stddev else 0)

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> NormalizeComponent:
        dim = line.require("input-dim" if "input-dim" in line else "dim", positive)
        return cls(dim=dim, **line.given(block_dim=positive, target_rms=real, add_log_stddev=boolean))
