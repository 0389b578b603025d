"""A model's front end: everything between audio and the network's input.

A model's folder records it in the files that Kaldi and Vosk use. All are optional:

    conf/mfcc.conf       the MFCC settings (or mfcc.conf)
    cmvn_opts            --norm-means and --norm-vars. Statistics are per speaker unless one of these exists:
    utterance_cmvn       empty; statistics are per utterance
    online_cmvn          empty; normalisation is online, and starts from global_cmvn.stats
    ivector/             the i-vector extractor (or ivector_extractor/)
    final.ie.id          Kaldi's mark of the extractor, which is then looked for among the recipe's folders
    conf/online.conf     in Kaldi's *_online folders: names the MFCC settings and any online normalisation

Vosk has no cmvn_opts: it normalises online if and only if global_cmvn.stats lies beside final.mdl.
"""

import dataclasses
import filecmp
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from chain.errors import DataError, OptionError
from chain.feat.cmvn import CmvnOptions, OnlineCmvnOptions, read_cmvn_stats
from chain.feat.ivector import PERIOD, POSTERIOR_SCALE, IvectorExtractor
from chain.feat.ivector_ubm import MIN_POSTERIOR, NUM_GSELECT
from chain.feat.mfcc import MfccOptions
from chain.io.conf import read_conf, write_conf
from chain.io.holders import MATRIX
from chain.io.stream import write_object
from chain.io.table import RandomAccessTable, read_table
from chain.io.text import read_lines, write_lines
from chain.options import format_value, list_options, option, read_config, with_options

T = TypeVar("T")
CmvnMode = Literal["none", "speaker", "utterance", "online"]

_ONLINE_CONF = "conf/online.conf"
_OTHER_FEATURES = ("fbank", "plp", "pitch")


@dataclass(frozen=True)
class FrontEndOptions:
    """For a new model, and for what the folder of a Kaldi model does not say."""

    mfcc_config: Path | None = option(None, "Kaldi's mfcc.conf. Default: the model's, or 40 MFCCs")
    cmvn: CmvnMode | None = option(
        None, "Whose mean to subtract from features. Default: the model's, or online for a new one"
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
class _OnlineConf:
    """What conf/online.conf says about features."""

    feature_type: str = option("mfcc", "")
    add_pitch: bool = option(False, "")
    mfcc_config: Path | None = option(None, "")
    cmvn_config: Path | None = option(None, "")
    global_cmvn_stats: Path | None = option(None, "")


@dataclass(frozen=True)
class _ExtractionConf:
    num_gselect: int = option(NUM_GSELECT, "")
    min_post: float = option(MIN_POSTERIOR, "")
    posterior_scale: float = option(POSTERIOR_SCALE, "")
    online_cmvn_iextractor: bool = option(False, "")


@dataclass(frozen=True)
class _CmvnFile(OnlineCmvnOptions):
    config: Path | None = option(None, "A file of further settings, which these override")


@dataclass(frozen=True)
class Cmvn:
    """`global_stats` are the training set's, for the mode "online". `source` is the file that records it."""

    mode: CmvnMode = "none"
    opts: OnlineCmvnOptions = dataclasses.field(default_factory=OnlineCmvnOptions)
    global_stats: np.ndarray | None = None
    source: Path | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Cmvn":
        online, stats = _settings_in(folder / _ONLINE_CONF, _OnlineConf()), folder / "global_cmvn.stats"
        if online.cmvn_config is not None:
            opts = OnlineCmvnOptions.read(_named_file(online.cmvn_config, folder, _ONLINE_CONF))
            stats = _named_file(online.global_cmvn_stats or stats, folder, _ONLINE_CONF)
            return cls("online", opts, read_cmvn_stats(stats), folder / _ONLINE_CONF)
        if (source := folder / "am/global_cmvn.stats").exists():
            return cls("online", global_stats=read_cmvn_stats(source), source=source)
        if (source := folder / "cmvn_opts").exists():
            if not (opts := _read_cmvn_opts(folder)).norm_means:
                return cls(source=source)
            if (folder / "online_cmvn").exists():
                return cls("online", opts, read_cmvn_stats(stats), source)
            return cls("utterance" if (folder / "utterance_cmvn").exists() else "speaker", opts, None, source)
        if (folder / "online_cmvn").exists() or (stats.exists() and (folder / "mfcc.conf").exists()):
            return cls("online", global_stats=read_cmvn_stats(stats), source=stats)
        return cls(source=_first(folder, _ONLINE_CONF, "conf/model.conf"))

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
        online = _settings_in(folder / _ONLINE_CONF, _OnlineConf())
        others = {name: _first(folder, f"conf/{name}.conf", f"{name}.conf") for name in _OTHER_FEATURES}
        if online.add_pitch or online.feature_type != "mfcc":
            others["pitch" if online.add_pitch else online.feature_type] = folder / _ONLINE_CONF
        for name, path in others.items():
            if path is not None:
                raise DataError(
                    f"{path}: the model takes {name} features, and only MFCCs are computed here; use Kaldi's "
                    "training folder of it, and a data folder with feats.scp"
                )
        conf = _first(folder, "conf/mfcc.conf", "mfcc.conf")
        if online.mfcc_config is not None:
            conf = _named_file(online.mfcc_config, folder, _ONLINE_CONF)
        extractor = None if (place := find_extractor(folder)) is None else IvectorExtractor(place)
        if extractor is not None:
            _check_extraction(folder, extractor)
        return cls(None if conf is None else MfccOptions.read(conf), Cmvn.read(folder), extractor)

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

    def completed_by(self, opts: FrontEndOptions, folder: Path) -> "FrontEnd":
        """For running the model of `folder`: options may supply what it does not record, but not differ."""
        given, ours = self.with_options(opts), self.ivectors
        if self.mfcc and given.mfcc and not self.mfcc.same_features(given.mfcc):
            raise _contradiction(f"--mfcc-config={opts.mfcc_config}", folder, "other MFCC settings")
        if {given.cmvn.mode, self.cmvn.mode} == {"speaker", "utterance"}:  # only whose statistics differ
            given = dataclasses.replace(given, cmvn=Cmvn(given.cmvn.mode, self.cmvn.opts))
        elif self.cmvn.source is not None and given.cmvn.mode != self.cmvn.mode:
            raise _contradiction(f"--cmvn={opts.cmvn}", self.cmvn.source, f"--cmvn={self.cmvn.mode}")
        if (other := opts.ivector_extractor) is not None:
            same_model = not isinstance(ours, IvectorExtractor) or filecmp.cmp(
                ours.folder / "final.ie", other / "final.ie", shallow=False
            )
            if not same_model or len({_extractor_id(folder), _extractor_id(other)} - {None}) > 1:
                raise _contradiction(f"--ivector-extractor={other}", folder, "another extractor")
        return given

    @property
    def ivector_dim(self) -> int:
        return 0 if self.ivectors is None else self.ivectors.dim

    @property
    def frame_seconds(self) -> float:
        return (self.mfcc or MfccOptions()).frame_shift / 1000


def find_extractor(folder: Path) -> Path | None:
    """A model's own, or the one with its final.ie.id where Kaldi's recipes keep it: exp/nnet3/extractor."""
    if (own := _first(folder, "ivector", "ivector_extractor")) or not (wanted := _extractor_id(folder)):
        return own
    places = (path for top in folder.resolve().parents[:2] for path in sorted(top.glob("*/*/final.ie")))
    return next((path.parent for path in places if _extractor_id(path.parent) == wanted), None)


def _check_extraction(folder: Path, extractor: IvectorExtractor) -> None:
    """An *_online folder's settings for i-vectors must be those that they are computed with."""
    used = _ExtractionConf(online_cmvn_iextractor=extractor.models_normalised_features)
    asked = _settings_in(path := folder / "conf/ivector_extractor.conf", used)
    for ours, theirs in zip(list_options(used), list_options(asked), strict=True):
        if ours != theirs:
            raise DataError(
                f"{path}: i-vectors are computed here with --{ours.name}={format_value(ours.value)} only; "
                "extract them with Kaldi, and use its training folder with --online-ivectors"
            )


def _settings_in(path: Path, defaults: T) -> T:
    """From a config file of Kaldi's that may be absent, and may also hold settings that are not ours."""
    values = read_config(path) if path.exists() else {}
    try:
        return with_options(defaults, values)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def _extractor_id(folder: Path) -> str | None:
    path = folder / "final.ie.id"
    return next((fields[0] for _, fields in read_lines(path)), None) if path.exists() else None


def _contradiction(given: str, record: Path, found: str) -> OptionError:
    return OptionError(f"{given}: the model was trained with {found}, as {record} records; omit the option")


def _first(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _read_cmvn_opts(folder: Path) -> OnlineCmvnOptions:
    path, opts = folder / "cmvn_opts", OnlineCmvnOptions()
    if (included := read_conf(path, _CmvnFile(), ignored=("speaker-frames",)).config) is not None:
        opts = OnlineCmvnOptions.read(_named_file(included, folder, path.name))
    return read_conf(path, opts, ignored=("speaker-frames", "config"))


def _named_file(name: Path, folder: Path, named_in: str) -> Path:
    """Kaldi writes paths from the root or from the recipe's folder, and a model may have moved since."""
    places = [folder / name.parent.name / name.name, folder / name.name]
    places += [*(parent / name for parent in folder.absolute().parents), name]
    if (found := next((path for path in places if os.path.isfile(path)), None)) is None:
        raise DataError(f"{folder / named_in}: names {name}, which is missing; copy that file into {folder}")
    return found
