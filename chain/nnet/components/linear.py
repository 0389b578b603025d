"""Components that multiply by a matrix: y[t] = linear_params @ concat(x[t + o] for o in time_offsets) + bias.

They differ in Kaldi's files and defaults but not in their arithmetic, so all have the attributes of
`LinearMap`, holding the values in effect in Kaldi whether or not the type stores them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from chain.nnet.components.base import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    INTS,
    MATRIX,
    VECTOR,
    Codec,
    Component,
    Field,
    Initializer,
    check,
)
from chain.nnet.config_line import ConfigLine, boolean, integer, integers, positive, real
from chain.nnet.descriptor import MAX_TIME

MAX_PARAMETERS = 2**28

UPDATABLE_FIELDS = (
    Field("<LearningRateFactor>", FLOAT, "learning_rate_factor", "changed"),
    Field("<IsGradient>", BOOL, "is_gradient", "changed"),
    Field("<MaxChange>", FLOAT, "max_change", "changed"),
    Field("<L2Regularize>", FLOAT, "l2_regularize", "changed"),
    Field("<LearningRate>", FLOAT, "learning_rate", "always"),
)
AFFINE_FIELDS = (
    Field("<LinearParams>", MATRIX, "linear_params"),
    Field("<BiasParams>", VECTOR, "bias_params"),
)
_CONSTRAINT = Field("<OrthonormalConstraint>", FLOAT, "orthonormal_constraint", "changed")
_HISTORY = Field("<NumSamplesHistory>", FLOAT, "num_samples_history")
_ALPHA = Field("<Alpha>", FLOAT, "alpha_in=alpha_out")
_OPTIONAL_VECTOR = Codec(
    lambda reader: vector if (vector := VECTOR.read(reader)).size else None,
    lambda writer, vector: VECTOR.write(writer, () if vector is None else vector),
)


@dataclass(kw_only=True, eq=False)
class LinearMap(Component):
    """linear_params: float32 (rows, columns); bias_params: float32 (rows,) or None.

    `learning_rate` is the rate in effect: setting a network's rate stores rate * learning_rate_factor here.
    A `max_change` of 0 means no limit. A negative `orthonormal_constraint` lets the scale float.
    The natural gradient forgets over `num_minibatches_history` minibatches if that is positive, else over
    `num_samples_history` rows. A negative rank asks for Kaldi's default.
    """

    updatable: ClassVar[bool] = True

    linear_params: np.ndarray
    bias_params: np.ndarray | None = None
    time_offsets: tuple[int, ...] = (0,)
    learning_rate: float = 0.001
    learning_rate_factor: float = 1.0
    max_change: float = 0.0
    l2_regularize: float = 0.0
    is_gradient: bool = False
    orthonormal_constraint: float = 0.0
    use_natural_gradient: bool = True
    rank_in: int = -1
    rank_out: int = -1
    alpha_in: float = 4.0
    alpha_out: float = 4.0
    num_samples_history: float = 2000.0
    num_minibatches_history: float = 0.0
    update_period: int = 4

    def __post_init__(self) -> None:
        rows, columns = self.linear_params.shape
        offsets = self.time_offsets
        check(rows > 0 and columns > 0, "the parameter matrix is empty")
        check(offsets and len(set(offsets)) == len(offsets), "the time offsets are empty or repeat")
        check(max(map(abs, offsets)) <= MAX_TIME, f"a time offset is beyond {MAX_TIME} frames")
        if self.bias_params is not None:
            check(len(self.bias_params) == rows, f"{len(self.bias_params)} biases for {rows} rows")
        rates = (self.learning_rate, self.learning_rate_factor, self.max_change, self.l2_regularize)
        check(all(rate >= 0 for rate in rates), "a learning rate, max-change or l2-regularize is negative")
        if self.rank_in < 0:
            self.rank_in = min(20, (columns + 1) // 2)
        if self.rank_out < 0:
            self.rank_out = min(80, (rows + 1) // 2)
        check(
            min(self.rank_in, self.rank_out, self.update_period) > 0
            and self.num_samples_history > 0
            and all(value >= 0 for value in (self.alpha_in, self.alpha_out, self.num_minibatches_history)),
            "the natural gradient's ranks, period and history must be positive, and alpha at least 0",
        )

    @property
    def input_dim(self) -> int:
        return int(self.linear_params.shape[1]) // len(self.time_offsets)

    @property
    def output_dim(self) -> int:
        return len(self.linear_params)

    @property
    def input_offsets(self) -> tuple[int, ...]:
        return self.time_offsets

    @property
    def parameters(self) -> list[np.ndarray]:
        return [self.linear_params] if self.bias_params is None else [self.linear_params, self.bias_params]

    def set_to_average(self, components: Sequence[LinearMap], shares: np.ndarray) -> None:
        if self.updatable:
            for index, array in enumerate(self.parameters):
                total = np.zeros(array.shape)
                for component, share in zip(components, shares, strict=True):
                    total += share * component.parameters[index]
                array[...] = total


@dataclass(kw_only=True, eq=False)
class FixedAffineComponent(LinearMap):
    FORMAT = AFFINE_FIELDS
    updatable = False

    learning_rate: float = 0.0
    use_natural_gradient: bool = False

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> FixedAffineComponent:
        return cls(**_initial_parameters(line, initializer, stddev=1.0))


@dataclass(kw_only=True, eq=False)
class AffineComponent(LinearMap):
    """Trained by plain gradient descent."""

    FORMAT = (*UPDATABLE_FIELDS, *AFFINE_FIELDS, _CONSTRAINT)

    use_natural_gradient: bool = False

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> AffineComponent:
        return cls(
            **_initial_parameters(line, initializer),
            **update_settings(line),
            **line.given(orthonormal_constraint=real),
        )


@dataclass(kw_only=True, eq=False)
class NaturalGradientAffineComponent(LinearMap):
    FORMAT = (
        *UPDATABLE_FIELDS,
        *AFFINE_FIELDS,
        Field("<RankIn>", INT, "rank_in"),
        Field("<RankOut>", INT, "rank_out"),
        _CONSTRAINT,
        Field("<UpdatePeriod>", INT, "update_period"),
        _HISTORY,
        _ALPHA,
        Field("<MaxChangePerSample>", FLOAT, "_", "never"),
        Field("<UpdateCount>", DOUBLE, "_", "never"),
        Field("<ActiveScalingCount>", DOUBLE, "_", "never"),
        Field("<MaxChangeScaleStats>", DOUBLE, "_", "never"),
    )

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> NaturalGradientAffineComponent:
        return cls(
            **_initial_parameters(line, initializer), **update_settings(line), **_affine_settings(line)
        )


@dataclass(kw_only=True, eq=False)
class LinearComponent(LinearMap):
    """No bias."""

    FORMAT = (
        *UPDATABLE_FIELDS,
        Field("<Params>", MATRIX, "linear_params"),
        _CONSTRAINT,
        Field("<UseNaturalGradient>", BOOL, "use_natural_gradient"),
        Field("<RankInOut>", INT, "rank_in rank_out"),
        _ALPHA,
        _HISTORY,
        Field("<UpdatePeriod>", INT, "update_period"),
    )

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> LinearComponent:
        return cls(
            **_initial_parameters(line, initializer, bias=False),
            **update_settings(line),
            **_affine_settings(line),
            **line.given(use_natural_gradient=boolean),
        )


@dataclass(kw_only=True, eq=False)
class TdnnComponent(LinearMap):
    """Columns [i * input_dim, (i + 1) * input_dim) multiply the frame at `time_offsets[i]`."""

    FORMAT = (
        *UPDATABLE_FIELDS,
        Field("<TimeOffsets>", INTS, "time_offsets"),
        Field("<LinearParams>", MATRIX, "linear_params"),
        Field("<BiasParams>", _OPTIONAL_VECTOR, "bias_params"),
        _CONSTRAINT._replace(written="required"),
        Field("<UseNaturalGradient>", BOOL, "use_natural_gradient"),
        _HISTORY,
        Field("<AlphaInOut>", FLOAT, "alpha_in alpha_out", "always"),
        _ALPHA._replace(written="never"),
        Field("<RankInOut>", INT, "rank_in rank_out"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        columns, count = self.linear_params.shape[1], len(self.time_offsets)
        check(columns % count == 0, f"{columns} columns cannot be shared among {count} time offsets")

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> TdnnComponent:
        offsets = line.require("time-offsets", integers)
        shape = line.require("output-dim", positive), len(offsets) * line.require("input-dim", positive)
        return cls(
            time_offsets=offsets,
            **random_parameters(line, initializer, shape, bias=line.get("use-bias", boolean, True)),
            **update_settings(line),
            **line.given(orthonormal_constraint=real, use_natural_gradient=boolean, num_samples_history=real),
            **line.given(rank_in=integer, rank_out=integer, alpha_in=real, alpha_out=real),
        )


def update_settings(line: ConfigLine) -> dict[str, Any]:
    return line.given(learning_rate=real, learning_rate_factor=real, max_change=real, l2_regularize=real)


def random_parameters(
    line: ConfigLine,
    initializer: Initializer,
    shape: tuple[int, int],
    *,
    bias: bool = True,
    stddev: float | None = None,
    bias_stddev: float = 1.0,
) -> dict[str, Any]:
    """Gaussian `linear_params` and `bias_params`. By default the product keeps the variance of its input."""
    check(
        shape[0] * shape[1] <= MAX_PARAMETERS, f"{shape[0]} x {shape[1]} is over {MAX_PARAMETERS} parameters"
    )
    stddev = line.get("param-stddev", real, stddev or -1.0)
    stddev = shape[1] ** -0.5 if stddev < 0 else stddev
    mean, bias_stddev = line.get("bias-mean", real, 0.0), line.get("bias-stddev", real, bias_stddev)
    normal = initializer.rng.standard_normal
    return {
        "linear_params": stddev * normal(shape, np.float32),
        "bias_params": mean + bias_stddev * normal(shape[0], np.float32) if bias else None,
    }


def _initial_parameters(
    line: ConfigLine, initializer: Initializer, *, bias: bool = True, stddev: float | None = None
) -> dict[str, Any]:
    """From `matrix=FILE`, whose last column is the bias, or else random."""
    if "matrix" not in line:
        shape = line.require("output-dim", positive), line.require("input-dim", positive)
        return random_parameters(line, initializer, shape, bias=bias, stddev=stddev)
    name = line.require("matrix", str)
    matrix = initializer.read_matrix(name).astype(np.float32)
    linear = matrix[:, :-1].copy() if bias else matrix
    check(linear.size, f"the matrix in {name} is empty")
    for key, found in zip(("output-dim", "input-dim"), linear.shape, strict=True):
        check(
            line.get(key, positive, found) == found, f"{name} has {key} {found}, which differs from the line"
        )
    return {"linear_params": linear, "bias_params": matrix[:, -1].copy() if bias else None}


def _affine_settings(line: ConfigLine) -> dict[str, Any]:
    alpha = line.get("alpha", real, 4.0)
    given = line.given(
        orthonormal_constraint=real,
        rank_in=integer,
        rank_out=integer,
        update_period=positive,
        num_samples_history=real,
    )
    return {"alpha_in": alpha, "alpha_out": alpha, **given}
