"""A trained model with its front end, checked against each other and against the data."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from chain.data.check import CheckedData, CheckOptions, check_data, check_feature_dim
from chain.data.data_dir import DataDir
from chain.data.features import NetworkInput, RawFeatures
from chain.decode.outputs import FRAMES_PER_CHUNK, OutputComputer
from chain.errors import DataError
from chain.experiment.folder import Experiment, Part
from chain.feat.front_end import FrontEndOptions
from chain.feat.mfcc import MfccOptions
from chain.lang.lang import Lang
from chain.nnet.device_nnet import Precision
from chain.options import UseGpu, group, option
from cudamatrix.device import Device, select_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOptions:
    use_gpu: UseGpu = option("optional", "Whether to use a GPU")
    precision: Precision = option(
        "auto", "Of the network's products on a GPU; auto is bf16 where it has that"
    )
    frames_per_chunk: int = option(FRAMES_PER_CHUNK, "Frames that share an i-vector", minimum=1, maximum=1000)
    srand: int = option(0, "Seed of the dither")
    front_end: FrontEndOptions = group(FrontEndOptions())
    check: CheckOptions = group(CheckOptions())


class Model:
    def __init__(self, exp_dir: Path, opts: ModelOptions, needs: tuple[Part, ...] = ()) -> None:
        """One error lists whatever the folder lacks, of `needs` and of what the options do not supply."""
        self.opts, given = opts, opts.front_end
        parts: list[Part] = ["model", *needs, "ivector"]
        supplied = {
            "features": given.mfcc_config,
            "ivector": given.ivector_extractor or given.online_ivectors,
        }
        self.experiment = Experiment.open(exp_dir, [part for part in parts if not supplied.get(part)])
        self.front_end = self.experiment.front_end.completed_by(given, self.experiment.directory)
        self.nnet, self.transition_model = self.experiment.model.nnet, self.experiment.model.transition_model
        self.factor = self.experiment.frame_subsampling_factor
        self._check_sizes(self.experiment.path("model"))

    def _check_sizes(self, path: Path) -> None:
        dims = self.nnet.input_dims()
        if "input" not in dims or dims.keys() - {"input", "ivector"} or "output" not in self.nnet.nodes:
            raise DataError(
                f"{path}: a model needs the nodes input and output, and no other input but ivector"
            )
        if (found := self.nnet.dim("output")) != self.transition_model.num_pdfs:
            raise DataError(f"{path}: has {found} outputs for {self.transition_model.num_pdfs} pdfs")
        if len(self.experiment.model.priors):
            raise DataError(f"{path}: has priors, so it is not a chain model; decode it with Kaldi")
        if (expected := dims.get("ivector", 0)) != self.front_end.ivector_dim:
            takes = f"i-vectors of {expected} values" if expected else "no i-vectors"
            raise DataError(f"{path}: takes {takes}, but those given have {self.front_end.ivector_dim}")

    @cached_property
    def device(self) -> Device:
        device = select_device(self.opts.use_gpu)
        logger.info("The network runs on: %s", device.name)
        return device

    @cached_property
    def outputs(self) -> OutputComputer:
        return OutputComputer(
            self.nnet, self.device, self.factor, self.opts.frames_per_chunk, precision=self.opts.precision
        )

    @cached_property
    def mfcc(self) -> MfccOptions:
        """The feature settings, of a model that was opened with the need "features"."""
        assert self.front_end.mfcc is not None
        if (found := self.front_end.mfcc.num_ceps) != (expected := self.nnet.dim("input")):
            path = self.opts.front_end.mfcc_config or self.experiment.path("features")
            raise DataError(
                f"{path}: gives {found} features a frame, but the model takes {expected}; use its own"
            )
        check_feature_dim(found, expected, self.front_end)
        return self.front_end.mfcc

    def inputs(
        self, data: DataDir, scratch: Path, lang: Lang | None = None
    ) -> tuple[CheckedData, Iterator[NetworkInput]]:
        """Check the data, and give what the network sees of it. Features wait on the disk of `scratch`."""
        raw = RawFeatures(scratch)
        checked = check_data(
            data,
            self.front_end,
            self.opts.check,
            lang=lang,
            frame_subsampling_factor=self.factor,
            feature_dim=self.nnet.dim("input"),
            keep=raw.add,
            seed=self.opts.srand,
        )
        return checked, raw.network_inputs(checked.front_end)


def needs_of(*folders: DataDir) -> tuple[Part, ...]:
    """Audio can be decoded only if the model's feature settings are known."""
    return () if all(data.has_features for data in folders) else ("features",)
