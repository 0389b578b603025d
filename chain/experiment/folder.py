"""The experiment folder: all that decoding, alignment, export and fine-tuning need to know about a model.

It uses Kaldi's file names, so one reader opens ours, Kaldi's chain and *_online folders, and both of Vosk's
layouts. The flat one has the files of am/, conf/ and graph/ side by side, and no model.conf.

    experiment.json             ours only; see `chain.experiment.record`
    final.mdl                   transition model and network (Vosk: am/final.mdl)
    tree, phones.txt            (Vosk: am/tree, graph/phones.txt); a missing tree is recovered from the graph
    den.fst, normalization.fst  the denominator graph, and its form for numerators
    frame_subsampling_factor    (Vosk: in conf/model.conf); 3 if absent
    weights.conf                the LM weight and the penalty to decode with; 1 and 0 if absent
    graph/                      the model's own decoding graph (or the only graph*/)
    conf/mfcc.conf, cmvn_opts, ivector/    see `chain.feat.front_end`
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from chain.errors import DataError, FormatError
from chain.experiment.record import MANIFEST, read_settings
from chain.feat.front_end import FrontEnd, find_extractor
from chain.hmm.recover_tree import recover_tree
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io.stream import read_object
from chain.io.text import SymbolTable, read_lines, write_lines
from chain.lang.lang import Lang
from chain.nnet.model import AcousticModel, read_model
from chain.options import read_config
from chain.search.weights import WEIGHTS_FILE, Weights

DEFAULT_SUBSAMPLING, MAX_SUBSAMPLING = 3, 16

Part = Literal[
    "model", "transitions", "tree", "phones", "den_fst", "normalization", "features", "ivector", "graph"
]

_GRAPH_FILES = ("HCLG.fst", "HCLr.fst", "Gr.fst")
_FLAT_VOSK_SETTINGS = {  # what Vosk assumes in place of a model.conf
    "acoustic-scale": "1.0",
    "frame-subsampling-factor": "3",
    "endpoint.silence-phones": "1:2:3:4:5:6:7:8:9:10",
    "endpoint.rule2.min-trailing-silence": "0.5",
    "endpoint.rule3.min-trailing-silence": "1.0",
    "endpoint.rule4.min-trailing-silence": "2.0",
}


class _Place(NamedTuple):
    names: tuple[str, ...]
    remedy: str


_FROM_TRAINING = "copy it from the folder that the model was trained in"
_PLACES: dict[Part, _Place] = {
    "model": _Place(("final.mdl", "am/final.mdl"), "run chain-train to its end"),
    "transitions": _Place(("0.trans_mdl", "final.mdl", "am/final.mdl"), "run chain-train --prepare-only"),
    "tree": _Place(
        ("tree", "am/tree", "graph/HCLr.fst", "graph/HCLG.fst", "HCLr.fst", "HCLG.fst"),
        f"{_FROM_TRAINING}, or ask its publisher",
    ),
    "phones": _Place(
        ("phones.txt", "graph/phones.txt"), "copy it from the lang folder that the model was trained with"
    ),
    "den_fst": _Place(("den.fst",), "make it with chain-make-den-fst"),
    "normalization": _Place(("normalization.fst",), "make it with chain-make-den-fst"),
    "features": _Place(
        ("conf/mfcc.conf", "mfcc.conf"), "copy the recipe's conf/mfcc_hires.conf there, or pass --mfcc-config"
    ),
    "ivector": _Place(
        ("ivector",),
        "the model takes i-vectors: copy its extractor's folder there, or pass --ivector-extractor",
    ),
    "graph": _Place(("graph/HCLG.fst",), "make it with chain-make-graph"),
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
            inner = list(path.glob("*/conf/model.conf")) if experiment.find("transitions") is None else []
            if len(inner) == 1 and not (path / MANIFEST).exists():
                raise DataError(f"{path}: is no model, but holds one; name {inner[0].parents[1]}")
        elif path.suffix.lower() in (".zip", ".tar", ".tgz", ".gz", ".xz", ".bz2"):
            raise DataError(f"{path}: is packed; unpack it, and name its folder")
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
        if {"model", "transitions"} & {*missing} and (self.directory / "conf/model.conf").exists():
            raise DataError(f"{self.directory}: lacks am/final.mdl; copy the whole model again")
        if missing:
            entries = "; ".join(f"{_PLACES[part].names[0]} ({_PLACES[part].remedy})" for part in missing)
            raise DataError(f"{self.directory}: lacks {entries}")

    def find(self, part: Part) -> Path | None:
        if self.model_file is not None and part in ("model", "transitions"):
            return self.model_file
        if part == "ivector":
            return find_extractor(self.directory)
        if part == "graph":
            return self._find_graph()
        paths = (self.directory / name for name in _PLACES[part].names)
        return next((path for path in paths if path.exists()), None)

    def path(self, part: Part) -> Path:
        self.require([part])
        return self.find(part) or self.directory / _PLACES[part].names[0]

    def _find_graph(self) -> Path | None:
        for folders in ([self.directory / "graph"], [self.directory], self.directory.glob("graph?*")):
            found = [folder for folder in folders if any((folder / name).exists() for name in _GRAPH_FILES)]
            if len(found) == 1:
                return found[0]
        return None

    @cached_property
    def vosk_settings(self) -> dict[str, str] | None:
        """The options that Vosk decodes with, or None if this is not one of its models."""
        if (self.directory / "conf/model.conf").exists():
            return read_config(self.directory / "conf/model.conf")
        is_flat = (self.directory / "mfcc.conf").exists() and self.find("graph") == self.directory
        return _FLAT_VOSK_SETTINGS if is_flat else None

    @cached_property
    def weights(self) -> Weights:
        return Weights.read(self.directory) if (self.directory / WEIGHTS_FILE).exists() else Weights()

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
        path = self.directory / "frame_subsampling_factor"
        if path.exists():
            text = " ".join(field for _, fields in read_lines(path) for field in fields)
        elif self.vosk_settings is not None or (self.directory / "am/final.mdl").exists():
            path, settings = self.directory / "conf/model.conf", self.vosk_settings or {}
            if not (text := settings.get("frame-subsampling-factor", "")):
                raise FormatError(
                    f"{path}: is missing or cut off: it must give --frame-subsampling-factor, usually 3"
                )
        else:
            return DEFAULT_SUBSAMPLING
        if text not in map(str, range(1, MAX_SUBSAMPLING + 1)):
            raise FormatError(f"{path}: the frame subsampling factor must be from 1 to {MAX_SUBSAMPLING}")
        return int(text)

    @cached_property
    def phones(self) -> SymbolTable:
        table = SymbolTable.read(path := self.path("phones"))
        listed = {phone for name, phone in table.items() if phone and not name.startswith("#")}
        if listed != (known := set(self.transition_model.topology.phones)):
            raise DataError(
                f"{path}: is of another model, since it has {len(listed)} phones, and "
                f"{self.path('transitions')} has {len(known)}; {_FROM_TRAINING}"
            )
        return table

    @cached_property
    def has_phones(self) -> bool:
        """Some released models have no phones.txt, or another model's, since Vosk does not read it."""
        try:
            return bool(self.phones)
        except DataError:
            return False

    def check_phones(self, lang: Lang) -> None:
        """Raise unless the lang folder numbers its phones as the model does, or was recovered from it."""
        origin = lang.directory / "transitions_checksum"
        recovered_from = [fields for _, fields in read_lines(origin)] if origin.exists() else None
        if not self.has_phones and recovered_from == [[self.transition_model.checksum]]:
            return
        symbols, path = self.phones, self.path("phones")
        remedy = f"make it with chain-prepare-lang --phone-symbol-table={path}"
        for phone in lang.real_phones:
            name = lang.phones.symbol(phone)
            if name not in symbols:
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
