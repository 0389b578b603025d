"""Components that see a frame as an image: convolution over time and height, and max-pooling."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from chain.io.stream import Reader, Writer
from chain.nnet.components.base import (
    BOOL,
    FLAG,
    FLOAT,
    INT,
    INTS,
    Codec,
    Component,
    Field,
    Initializer,
    check,
)
from chain.nnet.components.linear import (
    AFFINE_FIELDS,
    UPDATABLE_FIELDS,
    LinearMap,
    random_parameters,
    update_settings,
)
from chain.nnet.config_line import ConfigLine, boolean, integer, integers, positive, real

Offsets = tuple[tuple[int, int], ...]


def _read_offsets(reader: Reader) -> Offsets:
    return tuple((time, height) for time, height in reader.int_pair_vector().tolist())


def _offset_pairs(text: str) -> Offsets:
    """pairs time,height separated by semicolons"""
    return tuple(sorted((time, height) for time, height in map(integers, text.split(";"))))


@dataclass(kw_only=True, eq=False)
class TimeHeightConvolutionComponent(LinearMap):
    """A frame is (height, filters), filters varying fastest. With (dt, dh) = offsets[i],

        y[t, h, :] = bias + sum over i of W_i @ x[t + dt, h * height_subsample_out + dh, :]

    where W_i is the i-th group of `num_filters_in` columns of `linear_params`, and x is 0 outside the
    heights [0, height_in). `time_offsets` are the distinct dt, ascending.
    """

    FORMAT = (
        *UPDATABLE_FIELDS,
        Field("<Model>", FLAG, "_"),
        Field("<ConvolutionModel>", FLAG, "_"),
        Field("<NumFiltersIn>", INT, "num_filters_in"),
        Field("<NumFiltersOut>", INT, "num_filters_out"),
        Field("<HeightIn>", INT, "height_in"),
        Field("<HeightOut>", INT, "height_out"),
        Field("<HeightSubsampleOut>", INT, "height_subsample_out"),
        Field("<Offsets>", Codec(_read_offsets, Writer.int_pair_vector), "offsets"),
        Field("<RequiredTimeOffsets>", INTS, "time_offsets"),
        Field("</ConvolutionModel>", FLAG, "_"),
        *AFFINE_FIELDS,
        Field("<MaxMemoryMb>", FLOAT, "max_memory_mb"),
        Field("<UseNaturalGradient>", BOOL, "use_natural_gradient"),
        Field("<NumMinibatchesHistory>", FLOAT, "num_minibatches_history"),
        Field("<AlphaInOut>", FLOAT, "alpha_in alpha_out"),
        Field("<RankInOut>", INT, "rank_in rank_out"),
    )

    num_filters_in: int
    num_filters_out: int
    height_in: int
    height_out: int
    height_subsample_out: int = 1
    offsets: Offsets
    max_memory_mb: float = 200.0
    num_minibatches_history: float = 4.0
    update_period: int = 1

    def __post_init__(self) -> None:
        if self.rank_in < 0:
            self.rank_in = min(80, self.linear_params.shape[1] // 2 + 1)
        super().__post_init__()
        check(min(self.height_in, self.height_out, self.height_subsample_out) > 0, "a height is not positive")
        check(list(self.offsets) == sorted(set(self.offsets)), "the offsets must be sorted and distinct")
        check(
            self.time_offsets == tuple(sorted({time for time, _ in self.offsets})),
            "padding in time is not supported: required-time-offsets must list all the time offsets",
        )
        shape = self.num_filters_out, self.num_filters_in * len(self.offsets)
        check(
            self.linear_params.shape == shape, f"the parameters are {self.linear_params.shape}, not {shape}"
        )
        top = (self.height_out - 1) * self.height_subsample_out + min(height for _, height in self.offsets)
        check(top < self.height_in, f"height-out {self.height_out} reaches past height-in {self.height_in}")

    @property
    def input_dim(self) -> int:
        return self.height_in * self.num_filters_in

    @property
    def output_dim(self) -> int:
        return self.height_out * self.num_filters_out

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> TimeHeightConvolutionComponent:
        if "offsets" in line:
            offsets = line.require("offsets", _offset_pairs)
        else:
            times, heights = line.require("time-offsets", integers), line.require("height-offsets", integers)
            check(len(times) * len(heights) <= 10_000, "a filter of more than 10000 offsets")
            offsets = tuple((time, height) for time in times for height in heights)
        filters_in, filters_out = (line.require(f"num-filters-{side}", positive) for side in ("in", "out"))
        shape = filters_out, filters_in * len(offsets)
        return cls(
            num_filters_in=filters_in,
            num_filters_out=filters_out,
            height_in=line.require("height-in", positive),
            height_out=line.require("height-out", positive),
            offsets=offsets,
            time_offsets=line.get("required-time-offsets", integers, tuple(sorted({t for t, _ in offsets}))),
            **random_parameters(line, initializer, shape, bias_stddev=0.0),
            **update_settings(line),
            **line.given(height_subsample_out=positive, max_memory_mb=real, use_natural_gradient=boolean),
            **line.given(rank_in=integer, rank_out=integer, alpha_in=real, alpha_out=real),
            **line.given(num_minibatches_history=real),
        )


@dataclass(kw_only=True, eq=False)
class MaxpoolingComponent(Component):
    """A frame is (x, y, z), z varying fastest, and so is the output. Windows never leave the frame."""

    FORMAT = (
        *(Field(f"<Input{axis.upper()}Dim>", INT, f"input_{axis}_dim") for axis in "xyz"),
        *(Field(f"<Pool{axis.upper()}Size>", INT, f"pool_{axis}_size") for axis in "xyz"),
        *(Field(f"<Pool{axis.upper()}Step>", INT, f"pool_{axis}_step") for axis in "xyz"),
    )

    input_x_dim: int
    input_y_dim: int
    input_z_dim: int
    pool_x_size: int
    pool_y_size: int
    pool_z_size: int
    pool_x_step: int
    pool_y_step: int
    pool_z_step: int

    def __post_init__(self) -> None:
        for dim, size, step in zip(self.input_shape, self.pool_size, self.pool_step, strict=True):
            tiles = 0 < step <= size <= dim and (dim - size) % step == 0
            check(tiles, f"pools of {size} every {step} do not tile a dimension of {dim}")

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.input_x_dim, self.input_y_dim, self.input_z_dim

    @property
    def pool_size(self) -> tuple[int, int, int]:
        return self.pool_x_size, self.pool_y_size, self.pool_z_size

    @property
    def pool_step(self) -> tuple[int, int, int]:
        return self.pool_x_step, self.pool_y_step, self.pool_z_step

    @property
    def output_shape(self) -> tuple[int, ...]:
        axes = zip(self.input_shape, self.pool_size, self.pool_step, strict=True)
        return tuple(1 + (dim - size) // step for dim, size, step in axes)

    @property
    def input_dim(self) -> int:
        return math.prod(self.input_shape)

    @property
    def output_dim(self) -> int:
        return math.prod(self.output_shape)

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> MaxpoolingComponent:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: line.require(name.replace("_", "-"), positive) for name in names})
