"""Components that copy, reorder, scale or shift columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chain.nnet.components.base import FLOAT, INT, INTS, VECTOR, Field, Initializer, SameDimComponent, check
from chain.nnet.components.nonlinear import DISCARDED_STATISTICS_FIELDS
from chain.nnet.config_line import ConfigLine, integers, positive, real


@dataclass(kw_only=True, eq=False)
class NoOpComponent(SameDimComponent):
    """y = x. The derivative is multiplied by `backprop_scale` on its way back."""

    FORMAT = (
        Field("<Dim>", INT, "dim"),
        Field("<BackpropScale>", FLOAT, "backprop_scale", "always"),
        *DISCARDED_STATISTICS_FIELDS,
    )

    backprop_scale: float = 1.0

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> NoOpComponent:
        return cls(dim=line.require("dim", positive), **line.given(backprop_scale=real))


@dataclass(kw_only=True, eq=False)
class PermuteComponent(SameDimComponent):
    """y[i] = x[column_map[i]]."""

    FORMAT = (Field("<ColumnMap>", INTS, "column_map"),)

    column_map: tuple[int, ...]

    def __post_init__(self) -> None:
        self.dim = len(self.column_map)
        super().__post_init__()
        check(sorted(self.column_map) == list(range(self.dim)), "the column map is not a permutation")

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> PermuteComponent:
        return cls(column_map=line.require("column-map", integers))


@dataclass(kw_only=True, eq=False)
class FixedScaleComponent(SameDimComponent):
    """y = scales * x."""

    FORMAT = (Field("<Scales>", VECTOR, "scales"),)

    scales: np.ndarray

    def __post_init__(self) -> None:
        self.dim = len(self.scales)
        super().__post_init__()

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> FixedScaleComponent:
        if "scales" in line:
            return cls(scales=initializer.read_vector(line.require("scales", str)))
        return cls(scales=np.full(line.require("dim", positive), line.require("scale", real), np.float32))


@dataclass(kw_only=True, eq=False)
class FixedBiasComponent(SameDimComponent):
    """y = x + bias."""

    FORMAT = (Field("<Bias>", VECTOR, "bias"),)

    bias: np.ndarray

    def __post_init__(self) -> None:
        self.dim = len(self.bias)
        super().__post_init__()

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> FixedBiasComponent:
        return cls(bias=initializer.read_vector(line.require("bias", str)))
