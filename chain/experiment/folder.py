"""The experiment folder: all that decoding, alignment, export and fine-tuning need to know about a model.

It uses Kaldi's file names, so one reader opens ours, a Kaldi chain folder and a Vosk model folder.

    experiment.json             ours only: {"format_version": 1, "settings": {...}}
    final.mdl                   transition model and network (Vosk: am/final.mdl)
    tree, phones.txt            (Vosk: am/tree, graph/phones.txt); a missing tree is recovered from graph/
    den.fst, normalization.fst  the denominator graph, and its form for numerators
    frame_subsampling_factor    (Vosk: in conf/model.conf); 3 if absent
    conf/mfcc.conf, cmvn_opts, ivector/    see `chain.feat.front_end`
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from chain.errors import DataError, FormatError
from chain.experiment.record import read_settings
from chain.feat.front_end import FrontEnd
from chain.hmm.recover_tree import recover_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.stream import read_object
from chain.io.text import SymbolTable, read_lines, write_lines
from chain.lang.lang import Lang
from chain.nnet.model import AcousticModel, read_model
from chain.options import read_config

DEFAULT_SUBSAMPLING, MAX_SUBSAMPLING = 3, 16

Part = Literal["model", "transitions", "tree", "phones", "den_fst", "normalization", "features", "ivector"]


class _Place(NamedTuple):
    names: tuple[str, ...]
    remedy: str


_FROM_TRAINING = "copy it from the folder that the model was trained in"
_PLACES: dict[Part, _Place] = {
    "model": _Place(("final.mdl", "am/final.mdl"), "run chain-train to its end"),
    "transitions": _Place(("0.trans_mdl", "final.mdl", "am/final.mdl"), "run chain-train --prepare-only"),
    "tree": _Place(
        ("tree", "am/tree", "graph/HCLr.fst", "graph/HCLG.fst"), f"{_FROM_TRAINING}, or ask its publisher"
    ),
    "phones": _Place(("phones.txt", "graph/phones.txt"), "copy it from the model's lang or graph folder"),
    "den_fst": _Place(("den.fst",), "make it with chain-make-den-fst"),
    "normalization": _Place(("normalization.fst",), "make it with chain-make-den-fst"),
    "features": _Place(
        ("conf/mfcc.conf", "mfcc.conf"), "copy the recipe's conf/mfcc_hires.conf there, or pass --mfcc-config"
    ),
    "ivector": _Place(
        ("ivector", "ivector_extractor"),
        "the model takes i-vectors: copy its extractor's folder there, or pass --ivector-extractor",
    ),
}


@dataclass(frozen=True)
class Experiment:
    """Each file is read when it is first needed. `model_file` is set if a model was named, not its folder."""

    directory: Path
    model_file: Path | None = None

    @classmethod
    def open(cls, path: str | Path, needs: Iterable[Part] = ("model",)) -> "Experiment":
        """Open a folder, or a model file in one. One error lists whatever of `needs` it lacks."""
        path = Path(path)
        if not path.exists():
            raise DataError(f"{path}: no such folder; expected one that chain-train, Kaldi or Vosk made")
        if path.is_dir():
            experiment = cls(path)
        else:
            experiment = cls(path.parent.parent if path.parent.name == "am" else path.parent, path)
        read_settings(experiment.directory)
        experiment.require(needs)
        return experiment

    def require(self, needs: Iterable[Part]) -> None:
        """A model that takes no i-vectors does not need "ivector"."""
        missing = [part for part in needs if self.find(part) is None]
        if "ivector" in missing and not (self.find("model") and "ivector" in self.model.nnet.input_dims()):
            missing.remove("ivector")
        if missing:
            entries = "; ".join(f"{_PLACES[part].names[0]} ({_PLACES[part].remedy})" for part in missing)
            raise DataError(f"{self.directory}: lacks {entries}")

    def find(self, part: Part) -> Path | None:
        if self.model_file is not None and part in ("model", "transitions"):
            return self.model_file
        paths = (self.directory / name for name in _PLACES[part].names)
        return next((path for path in paths if path.exists()), None)

    def path(self, part: Part) -> Path:
        self.require([part])
        return self.find(part) or self.directory / _PLACES[part].names[0]

    @cached_property
    def model(self) -> AcousticModel:
        return read_model(self.path("model"))

    @cached_property
    def transition_model(self) -> TransitionModel:
        """Also of a folder that is prepared but not trained."""
        return read_object(self.path("transitions"), TransitionModel.read)

    @property
    def has_tree_file(self) -> bool:
        return (path := self.find("tree")) is not None and path.name == "tree"

    @cached_property
    def tree(self) -> Tree:
        if not self.has_tree_file:
            return recover_tree(self.path("tree"), self.transition_model)
        tree = read_object(self.path("tree"), Tree.read)
        if tree.num_pdfs != (expected := self.transition_model.num_pdfs):
            raise DataError(
                f"{self.path('tree')}: has {tree.num_pdfs} pdfs, but {self.path('transitions')} has "
                f"{expected}; {_FROM_TRAINING}"
            )
        return tree

    @cached_property
    def front_end(self) -> FrontEnd:
        return FrontEnd.read(self.directory)

    @cached_property
    def frame_subsampling_factor(self) -> int:
        path, vosk_conf = self.directory / "frame_subsampling_factor", self.directory / "conf/model.conf"
        if path.exists():
            text = " ".join(field for _, fields in read_lines(path) for field in fields)
        elif vosk_conf.exists():
            path, text = vosk_conf, read_config(vosk_conf).get("frame-subsampling-factor", "1")
        else:
            return DEFAULT_SUBSAMPLING
        if text not in map(str, range(1, MAX_SUBSAMPLING + 1)):
            raise FormatError(f"{path}: the frame subsampling factor must be from 1 to {MAX_SUBSAMPLING}")
        return int(text)

    def check_phones(self, lang: Lang) -> None:
        """Raise unless the lang folder numbers its phones as the model does."""
        path = self.find("phones")
        remedy = f"make it with chain-prepare-lang --phone-symbol-table={path or 'PHONES_TXT_OF_THE_MODEL'}"
        known = set(self.transition_model.topology.phones)
        symbols = lang.phones if path is None else SymbolTable.read(path)
        for phone in lang.real_phones:
            name = lang.phones.symbol(phone)
            if symbols.get(name) not in known:
                raise DataError(
                    f"{lang.directory}: the model in {self.directory} has no phone {name}; {remedy}"
                )
            if symbols[name] != phone:
                raise DataError(
                    f"{lang.directory}: {name} is phone {phone}, but {symbols[name]} in {path}; {remedy}"
                )


def describe_model(directory: Path, front_end: FrontEnd, lang: Lang, frame_subsampling_factor: int) -> None:
    """Write what the model's own file does not say about its inputs and outputs."""
    front_end.write(directory)
    lang.phones.write(directory / "phones.txt")
    write_lines(directory / "frame_subsampling_factor", [str(frame_subsampling_factor)])
