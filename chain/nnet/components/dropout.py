"""Components that multiply by a random mask in training."""

from __future__ import annotations

from dataclasses import dataclass

from chain.nnet.components.base import (
    BOOL,
    FLAG,
    FLOAT,
    INT,
    BlockComponent,
    Field,
    Initializer,
    SameDimComponent,
    check,
)
from chain.nnet.config_line import ConfigLine, boolean, integer, positive, real


@dataclass(kw_only=True, eq=False)
class DropoutComponent(SameDimComponent):
    """Zeroes elements, or whole frames, with probability p = `dropout_proportion` and leaves the rest as they
    are. In test mode it multiplies by 1 - p.
    """

    FORMAT = (
        Field("<Dim>", INT, "dim"),
        Field("<DropoutProportion>", FLOAT, "dropout_proportion"),
        Field("<DropoutPerFrame>", BOOL, "dropout_per_frame", "always"),
        Field("<TestMode>", BOOL, "test_mode", "always"),
    )

    dropout_proportion: float
    dropout_per_frame: bool = False
    test_mode: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check(0 <= self.dropout_proportion <= 1, "dropout-proportion must be between 0 and 1")

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> DropoutComponent:
        return cls(
            dim=line.require("dim", positive),
            dropout_proportion=line.require("dropout-proportion", real),
            **line.given(dropout_per_frame=boolean, test_mode=boolean),
        )


@dataclass(kw_only=True, eq=False)
class GeneralDropoutComponent(BlockComponent):
    """One mask of `block_dim` values for each sequence and each `time_period` frames (0: for all frames).

    With p = `dropout_proportion` the mask is 0 with probability p and else 1 / (1 - p), or, if `continuous`,
    uniform in [1 - 2p, 1 + 2p]. A nonzero `specaugment_max_proportion` replaces that by zeroed bands, at most
    `specaugment_max_regions` of them covering at most that share of the columns. The identity in test mode.
    """

    FORMAT = (
        Field("<Dim>", INT, "dim"),
        Field("<BlockDim>", INT, "block_dim"),
        Field("<TimePeriod>", INT, "time_period"),
        Field("<DropoutProportion>", FLOAT, "dropout_proportion"),
        Field("<SpecAugmentMaxProportion>", FLOAT, "specaugment_max_proportion", "changed"),
        Field(
            "<SpecAugmentMaxRegions>",
            INT,
            "specaugment_max_regions",
            lambda component: component.specaugment_max_proportion and component.specaugment_max_regions != 1,
        ),
        Field("<TestMode>", FLAG, "test_mode", "changed"),
        Field("<Continuous>", FLAG, "continuous", "changed"),
    )

    time_period: int = 0
    dropout_proportion: float = 0.5
    specaugment_max_proportion: float = 0.0
    specaugment_max_regions: int = 1
    continuous: bool = False
    test_mode: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check(0 <= self.dropout_proportion <= 1, "dropout-proportion must be between 0 and 1")
        check(0 <= self.specaugment_max_proportion <= 1, "specaugment-max-proportion must be between 0 and 1")
        check(self.specaugment_max_regions > 0, "specaugment-max-regions must be positive")
        check(self.time_period >= 0, "time-period must not be negative")
        check(not (self.continuous and self.specaugment_max_proportion), "SpecAugment cannot be continuous")

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> GeneralDropoutComponent:
        return cls(
            dim=line.require("dim", positive),
            **line.given(
                block_dim=positive, time_period=integer, dropout_proportion=real, continuous=boolean
            ),
            **line.given(
                specaugment_max_proportion=real, specaugment_max_regions=positive, test_mode=boolean
            ),
        )


@dataclass(kw_only=True, eq=False)
class SpecAugmentTimeMaskComponent(SameDimComponent):
    """Zeroes runs of up to `time_mask_max_frames` frames, on average `zeroed_proportion` of each sequence.
    The identity in test mode.
    """

    FORMAT = (
        Field("<Dim>", INT, "dim"),
        Field("<ZeroedProportion>", FLOAT, "zeroed_proportion"),
        Field("<TimeMaskMaxFrames>", INT, "time_mask_max_frames"),
        Field("<TestMode>", FLAG, "test_mode", "changed"),
    )

    zeroed_proportion: float = 0.25
    time_mask_max_frames: int = 10
    test_mode: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check(0 <= self.zeroed_proportion < 1, "zeroed-proportion must be at least 0 and below 1")
        check(self.time_mask_max_frames > 1, "time-mask-max-frames must be at least 2")

    @classmethod
    def from_config(cls, line: ConfigLine, initializer: Initializer) -> SpecAugmentTimeMaskComponent:
        settings = line.given(zeroed_proportion=real, time_mask_max_frames=positive)
        return cls(dim=line.require("dim", positive), **settings)
