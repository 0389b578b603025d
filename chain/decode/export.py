"""A model folder that Vosk loads.

    am/final.mdl            and am/tree, which Vosk ignores and fine-tuning needs
    am/global_cmvn.stats    for online normalisation, which Vosk applies if and only if this file exists
    conf/mfcc.conf, conf/model.conf
    graph/HCLG.fst, graph/words.txt, graph/phones.txt, graph/phones/word_boundary.int
    ivector/

Vosk has no option for the LM weight or the insertion penalty, and scales the graph costs of its lattices by
0.9. So the penalty is added to the graph's word arcs, and the acoustic scale is 0.9 over the LM weight.
"""

import dataclasses
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.decode.graph_dir import GraphDir
from chain.decode.model import Model, ModelOptions
from chain.errors import DataError, FormatError
from chain.feat.cmvn import OnlineCmvnOptions
from chain.feat.front_end import FrontEnd, FrontEndOptions, IvectorArchive
from chain.feat.ivector import IvectorExtractor
from chain.io.conf import write_conf
from chain.io.files import atomic_directory
from chain.io.fst import write_fst
from chain.io.stream import write_object
from chain.io.text import read_lines, write_lines
from chain.nnet.model import write_model
from chain.options import format_value, group, list_options
from chain.search.search import SearchOptions
from chain.search.weights import WeightOptions, Weights

logger = logging.getLogger(__name__)

_VOSK_GRAPH_SCALE = 0.9
_GRAPH_EXTRAS = ("phones.txt", "phones/word_boundary.int", "phones/silence.csl")


@dataclass(frozen=True)
class ExportOptions:
    weights: WeightOptions = group(WeightOptions())
    search: SearchOptions = group(SearchOptions(beam=13.0, lattice_beam=6.0))
    front_end: FrontEndOptions = group(FrontEndOptions())


def export(exp_dir: Path, graph_dir: Path, out_dir: Path, opts: ExportOptions) -> None:
    model, weights = (
        Model(exp_dir, ModelOptions(front_end=opts.front_end), ("features",)),
        opts.weights.resolve(),
    )
    if reason := _why_vosk_cannot(model.front_end):
        raise DataError(f"{exp_dir}: cannot be exported: {reason}")
    graph = GraphDir.read(graph_dir, model.transition_model)
    _check_replaceable(out_dir, [exp_dir, graph_dir])
    with atomic_directory(out_dir) as folder:
        for name in ("am", "conf", "graph/phones"):
            (folder / name).mkdir(parents=True)
        _write_model(folder, model)
        _write_graph(folder / "graph", graph, graph_dir, weights)
        write_lines(folder / "conf/model.conf", _model_conf(model, graph_dir, weights, opts.search))
    logger.info(
        "Wrote %s, for audio at %g Hz, with LM weight %g and penalty %g",
        *(out_dir, model.mfcc.sample_frequency, weights.lm_weight, weights.word_ins_penalty),
    )


def _why_vosk_cannot(front_end: FrontEnd) -> str | None:
    cmvn, ivectors = front_end.cmvn, front_end.ivectors
    remedy = "train or fine-tune it with --cmvn=none or --cmvn=online"
    if cmvn.mode in ("speaker", "utterance"):
        return f"it subtracts each {cmvn.mode}'s mean, which Vosk cannot know while it streams; {remedy}"
    if cmvn.mode == "online" and (cmvn.opts != OnlineCmvnOptions() or cmvn.global_stats is None):
        return f"Vosk normalises online only with global_cmvn.stats and Kaldi's default settings; {remedy}"
    if isinstance(ivectors, IvectorArchive):
        return "Vosk computes i-vectors itself; give --ivector-extractor in place of --online-ivectors"
    if isinstance(ivectors, IvectorExtractor) and ivectors.models_normalised_features:
        return "its i-vector extractor models normalised features (online_cmvn_iextractor), and Vosk's cannot"
    return None


def _check_replaceable(out_dir: Path, inputs: list[Path]) -> None:
    """The folder is replaced as a whole, so it may hold only an earlier export."""
    if any(path.resolve().is_relative_to(out_dir.resolve()) for path in inputs):
        raise DataError(f"{out_dir}: holds the model or its graph; name another folder")
    names = {entry.name for entry in out_dir.iterdir()} if out_dir.is_dir() else set()
    if names and not (names <= {"am", "conf", "graph", "ivector"} and (out_dir / "conf/model.conf").exists()):
        raise DataError(f"{out_dir}: holds files that are not an earlier export; name a new or empty folder")


def _write_model(folder: Path, model: Model) -> None:
    write_model(folder / "am/final.mdl", model.experiment.model)
    if model.experiment.has_tree_file:
        shutil.copyfile(model.experiment.path("tree"), folder / "am/tree")
    write_conf(folder / "conf/mfcc.conf", model.mfcc)
    if (stats := model.front_end.cmvn.global_stats) is not None:
        write_object(folder / "am/global_cmvn.stats", lambda writer: writer.matrix(stats, np.float64))
    if isinstance(model.front_end.ivectors, IvectorExtractor):
        model.front_end.ivectors.write(folder / "ivector")


def _write_graph(folder: Path, graph: GraphDir, graph_dir: Path, weights: Weights) -> None:
    arcs = graph.graph.fst.arcs.copy()
    arcs["weight"][arcs["olabel"] != 0] += weights.word_ins_penalty
    write_fst(folder / "HCLG.fst", dataclasses.replace(graph.graph.fst, arcs=arcs), "const")
    graph.words.write(folder / "words.txt")
    for name in _GRAPH_EXTRAS:
        if (graph_dir / name).exists():
            write_lines(folder / name, (" ".join(fields) for _, fields in read_lines(graph_dir / name)))


def _model_conf(model: Model, graph_dir: Path, weights: Weights, search: SearchOptions) -> list[str]:
    lines = [f"--{entry.name}={format_value(entry.value)}" for entry in list_options(search)]
    lines += [
        f"--acoustic-scale={_VOSK_GRAPH_SCALE / weights.lm_weight:.6g}",
        f"--frame-subsampling-factor={model.factor}",
    ]
    if (silence := graph_dir / "phones/silence.csl").exists():
        phones = ":".join(field for _, fields in read_lines(silence) for field in fields)
        if re.fullmatch("[0-9]+(:[0-9]+)*", phones):
            return [*lines, f"--endpoint.silence-phones={phones}"]
        raise FormatError(f"{silence}: expected phone ids such as 1:2:3; copy it from the lang folder")
    logger.warning(
        "%s is missing, so Vosk will not end utterances at pauses; copy it from the lang folder", silence
    )
    no_phone = max(model.transition_model.topology.phones) + 1  # Vosk aborts if it is given none
    return [*lines, f"--endpoint.silence-phones={no_phone}"]
