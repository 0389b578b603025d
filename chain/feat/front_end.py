"""A model's front end: everything between audio and the network's input.

A model's folder records it in the files that Kaldi and Vosk use. All are optional:

    conf/mfcc.conf       the MFCC settings (or mfcc.conf)
    cmvn_opts            --norm-means and --norm-vars. Statistics are per speaker unless one of these exists:
    utterance_cmvn       empty; statistics are per utterance
    global_cmvn.stats    online normalisation, with the marker online_cmvn (or am/global_cmvn.stats alone)
    ivector/             the i-vector extractor (or ivector_extractor/)
"""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from chain.errors import DataError, OptionError
from chain.feat.cmvn import CmvnOptions, OnlineCmvnOptions, read_cmvn_stats
from chain.feat.ivector import PERIOD, IvectorExtractor
from chain.feat.mfcc import MfccOptions
from chain.io.conf import write_conf
from chain.io.holders import MATRIX
from chain.io.stream import write_object
from chain.io.table import RandomAccessTable, read_table
from chain.io.text import write_lines
from chain.options import option

CmvnMode = Literal["none", "speaker", "utterance", "online"]


@dataclass(frozen=True)
class FrontEndOptions:
    """For a new model, and for what the folder of a Kaldi model does not say."""

    mfcc_config: Path | None = option(None, "Kaldi's mfcc.conf. Default: the model's, or 40 MFCCs")
    cmvn: CmvnMode | None = option(
        None, "Whose mean to subtract from features. Default: the model's, or none"
    )
    ivector_extractor: Path | None = option(None, "Folder with final.ie. Default: the model's ivector/")
    online_ivectors: str | None = option(
        None, "Read i-vectors from this table, such as scp:ivector_online.scp"
    )
    online_ivector_period: int = option(PERIOD, "Frames between the rows of --online-ivectors", minimum=1)


@dataclass(frozen=True)
class IvectorArchive:
    """Online i-vectors that were computed before: a matrix an utterance, with a row every `period` frames."""

    rspecifier: str
    period: int

    @functools.cached_property
    def dim(self) -> int:
        for _, matrix in read_table(self.rspecifier, MATRIX):
            return matrix.shape[1]
        raise DataError(f"{self.rspecifier}: holds no i-vectors")

    def open(self) -> RandomAccessTable[np.ndarray]:
        return RandomAccessTable(self.rspecifier, MATRIX)


@dataclass(frozen=True)
class Cmvn:
    """`global_stats` are those of the training set, for the mode "online"."""

    mode: CmvnMode = "none"
    opts: OnlineCmvnOptions = dataclasses.field(default_factory=OnlineCmvnOptions)
    global_stats: np.ndarray | None = None

    @classmethod
    def read(cls, folder: Path) -> "Cmvn":
        if (folder / "am/global_cmvn.stats").exists():
            return cls("online", global_stats=read_cmvn_stats(folder / "am/global_cmvn.stats"))
        if not (folder / "cmvn_opts").exists():
            return cls()
        opts = OnlineCmvnOptions.read(folder / "cmvn_opts")
        if not opts.norm_means:
            return cls()
        if (folder / "online_cmvn").exists():
            return cls("online", opts, read_cmvn_stats(folder / "global_cmvn.stats"))
        return cls("utterance" if (folder / "utterance_cmvn").exists() else "speaker", opts)

    def write(self, folder: Path) -> None:
        for mode in ("utterance", "online"):
            (folder / f"{mode}_cmvn").unlink(missing_ok=True)
        if self.mode in ("utterance", "online"):
            write_lines(folder / f"{self.mode}_cmvn", [])
        if (stats := self.global_stats) is not None:
            write_object(folder / "global_cmvn.stats", lambda writer: writer.matrix(stats, np.float64))
        plain = CmvnOptions(self.mode != "none", self.opts.norm_vars)
        write_conf(folder / "cmvn_opts", self.opts if self.mode == "online" else plain, separator=" ")


@dataclass(frozen=True)
class FrontEnd:
    """`mfcc` is None where it is not known: before training, or for a model trained on given features."""

    mfcc: MfccOptions | None = None
    cmvn: Cmvn = Cmvn()
    ivectors: IvectorExtractor | IvectorArchive | None = None

    @classmethod
    def read(cls, folder: Path) -> "FrontEnd":
        for name in ("conf/fbank.conf", "fbank.conf", "conf/pitch.conf", "pitch.conf"):
            if (folder / name).exists():
                raise DataError(
                    f"{folder / name}: only MFCCs are computed here; remove it and supply feats.scp"
                )
        confs = [folder / name for name in ("conf/mfcc.conf", "mfcc.conf")]
        extractors = [folder / name for name in ("ivector", "ivector_extractor")]
        return cls(
            next((MfccOptions.read(path) for path in confs if path.exists()), None),
            Cmvn.read(folder),
            next((IvectorExtractor(path) for path in extractors if path.is_dir()), None),
        )

    def write(self, folder: Path) -> None:
        if self.mfcc is not None:
            (folder / "conf").mkdir(exist_ok=True)
            write_conf(folder / "conf/mfcc.conf", self.mfcc)
        self.cmvn.write(folder)
        if isinstance(self.ivectors, IvectorExtractor):
            self.ivectors.write(folder / "ivector")

    def with_options(self, opts: FrontEndOptions) -> "FrontEnd":
        mfcc, cmvn, ivectors = self.mfcc, self.cmvn, self.ivectors
        if opts.mfcc_config is not None:
            mfcc = MfccOptions.read(opts.mfcc_config)
        if opts.cmvn not in (None, cmvn.mode):
            cmvn = Cmvn(opts.cmvn or "none")
        if opts.ivector_extractor is not None and opts.online_ivectors is not None:
            raise OptionError("--ivector-extractor and --online-ivectors are alternatives; give one of them")
        if opts.ivector_extractor is not None:
            ivectors = IvectorExtractor(opts.ivector_extractor)
        if opts.online_ivectors is not None:
            ivectors = IvectorArchive(opts.online_ivectors, opts.online_ivector_period)
        return dataclasses.replace(self, mfcc=mfcc, cmvn=cmvn, ivectors=ivectors)

    @property
    def ivector_dim(self) -> int:
        return 0 if self.ivectors is None else self.ivectors.dim

    @property
    def frame_seconds(self) -> float:
        return (self.mfcc or MfccOptions()).frame_shift / 1000
