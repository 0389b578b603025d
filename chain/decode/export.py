"""A model folder that Vosk loads.

    am/final.mdl            and am/tree, which Vosk ignores and fine-tuning needs
    am/global_cmvn.stats    for online normalisation, which Vosk applies if and only if this file exists
    conf/mfcc.conf, conf/model.conf, weights.conf
    graph/                  see `chain.decode.graph_dir`
    ivector/, rescore/, rnnlm/

Vosk has no option for the LM weight or the insertion penalty, and scales the graph costs of its lattices by
0.9. So the penalty is added to the graph's word arcs, and the acoustic scale is 0.9 over the LM weight.
"""

import dataclasses
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.decode.graph_dir import LOOKAHEAD_FILES, PENALTY_FILE, GraphDir, phones_file
from chain.decode.model import Model, ModelOptions
from chain.decode.rescoring import write_rescore_folder
from chain.errors import DataError
from chain.experiment.folder import Experiment
from chain.feat.cmvn import OnlineCmvnOptions
from chain.feat.front_end import FrontEnd, FrontEndOptions, IvectorArchive
from chain.feat.ivector import IvectorExtractor
from chain.io.conf import write_conf
from chain.io.folders import check_output_folder, output_folder
from chain.io.fst import write_fst
from chain.io.fst_lookahead import add_word_cost
from chain.io.stream import write_object
from chain.io.text import read_lines, write_lines
from chain.lang.probabilities import PRONUNCIATIONS
from chain.nnet.model import write_model
from chain.options import format_value, group, list_options, option
from chain.search.weights import WEIGHTS_FILE, WeightOptions, Weights

logger = logging.getLogger(__name__)

_VOSK_GRAPH_SCALE, _VOSK_FRAME_SECONDS = 0.9, 0.03
_SEARCH_DEFAULTS = {"beam": "13.0", "max-active": "7000", "min-active": "200", "lattice-beam": "6.0"}
_ALWAYS = ("am/final.mdl", "conf/mfcc.conf", "conf/model.conf", "graph/words.txt")
_MAYBE = (  # whatever else Vosk or we would take for a part of the model
    *("am/tree", "am/global_cmvn.stats", "conf/pitch.conf", WEIGHTS_FILE, "graph/phones.txt"),
    *("graph/HCLG.fst", "graph/HCLr.fst", "graph/Gr.fst", "graph/G.fst", "graph/phones/word_boundary.int"),
    *("ivector/final.ie", "rescore/G.carpa", "rnnlm/final.raw"),
)
_OF_THE_MODEL = {"final.mdl", "tree", "mfcc.conf", "global_cmvn.stats", "cmvn_opts", "online_cmvn"}
_OF_THE_GRAPH = {"HCLG.fst", "HCLr.fst", "Gr.fst", "G.fst", "words.txt", "phones.txt", "disambig_tid.int"}
_OF_THE_GRAPH |= {"word_boundary.int", "num_pdfs", "transitions_checksum", PENALTY_FILE}


@dataclass(frozen=True)
class VoskSearchOptions:
    beam: float | None = option(None, "Vosk's beam. Default: the model's, or 13", above=0)
    max_active: int | None = option(
        None, "Most states to keep at a frame. Default: the model's, or 7000", minimum=1, maximum=1e9
    )
    min_active: int | None = option(
        None, "Fewest states to keep at a frame. Default: the model's, or 200", minimum=0, maximum=1e9
    )
    lattice_beam: float | None = option(None, "Vosk's lattice beam. Default: the model's, or 6", minimum=0)


@dataclass(frozen=True)
class ExportOptions:
    weights: WeightOptions = group(WeightOptions())
    rescore: Path | None = option(None, "A larger ARPA model, for Vosk to rescore with")
    search: VoskSearchOptions = group(VoskSearchOptions())
    front_end: FrontEndOptions = group(FrontEndOptions())


def export(exp_dir: Path, graph_dir: Path, out_dir: Path, opts: ExportOptions) -> None:
    if any(path.resolve().is_relative_to(out_dir.resolve()) for path in (exp_dir, graph_dir)):
        raise DataError(f"{out_dir}: holds the model or its graph; name another folder")
    with output_folder(out_dir, "export", _ALWAYS, _MAYBE) as folder:
        model = Model(exp_dir, ModelOptions(front_end=opts.front_end), ("features",))
        if reason := _why_vosk_cannot(model.front_end):
            raise DataError(f"{exp_dir}: cannot be exported: {reason}")
        graph, weights = (
            GraphDir.read(graph_dir, model.experiment),
            opts.weights.resolve(model.experiment.weights),
        )
        for name in ("am", "conf", "graph/phones"):
            (folder / name).mkdir(parents=True)
        _write_model(folder, model)
        _write_graph(folder / "graph", graph, model.experiment, weights)
        write_lines(folder / "conf/model.conf", _model_conf(model, graph, weights, opts))
        if weights != Weights():
            weights.write(folder)
        if opts.rescore is not None:
            write_rescore_folder(folder / "rescore", graph, opts.rescore)
        _keep_the_rest(folder, model.experiment, graph)
    if not np.isclose(seconds := model.factor * model.front_end.frame_seconds, _VOSK_FRAME_SECONDS):
        logger.warning(
            "%s: with frame subsampling factor %d an output frame lasts %g ms, and Vosk always assumes 30: "
            "multiply its word times by %g",
            *(exp_dir, model.factor, 1000 * seconds, seconds / _VOSK_FRAME_SECONDS),
        )
    logger.info(
        "Wrote %s, for audio at %g Hz, with LM weight %g and penalty %g",
        *(out_dir, model.mfcc.sample_frequency, weights.lm_weight, weights.word_ins_penalty),
    )


def check_export_folder(out_dir: Path) -> None:
    """Raise if it holds any part of a model that is not an unchanged export."""
    check_output_folder(out_dir, "export", [], [*_ALWAYS, *_MAYBE])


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


def _write_model(folder: Path, model: Model) -> None:
    experiment = model.experiment
    write_model(folder / "am/final.mdl", experiment.model)
    if experiment.has_tree_file:
        shutil.copyfile(experiment.path("tree"), folder / "am/tree")
    elif experiment.find("tree"):  # the export's own graph may show less of the tree than the source's
        try:
            write_object(folder / "am/tree", experiment.tree.write)
        except DataError as error:
            logger.info("The export has no tree, like its source: %s", error)
    write_conf(folder / "conf/mfcc.conf", model.mfcc)
    if (stats := model.front_end.cmvn.global_stats) is not None:
        write_object(folder / "am/global_cmvn.stats", lambda writer: writer.matrix(stats, np.float64))
    if isinstance(model.front_end.ivectors, IvectorExtractor):
        model.front_end.ivectors.write(folder / "ivector")


def _write_graph(folder: Path, graph: GraphDir, experiment: Experiment, weights: Weights) -> None:
    penalty = graph.remaining(weights).word_ins_penalty
    if graph.graph.lookahead is None:
        arcs = graph.graph.fst.arcs.copy()
        arcs["weight"][arcs["olabel"] != 0] += penalty
        write_fst(folder / "HCLG.fst", dataclasses.replace(graph.graph.fst, arcs=arcs), "const")
    else:
        for name in LOOKAHEAD_FILES:
            shutil.copyfile(graph.folder / name, folder / name)
        if penalty:
            add_word_cost(graph.folder / "Gr.fst", folder / "Gr.fst", penalty)
    if weights.word_ins_penalty:
        write_lines(folder / PENALTY_FILE, [f"--word-ins-penalty={weights.word_ins_penalty}"])
    write_lines(folder / "transitions_checksum", [experiment.transition_model.checksum])
    graph.words.write(folder / "words.txt")
    own_phones = graph.folder / "phones.txt"
    tables = {"phones.txt": own_phones if own_phones.exists() else experiment.find("phones")}
    tables |= {
        f"phones/{name}": phones_file(graph.folder, name) for name in ("word_boundary.int", "silence.csl")
    }
    for name, path in tables.items():
        if path is not None:
            write_lines(folder / name, (" ".join(fields) for _, fields in read_lines(path)))


def _model_conf(model: Model, graph: GraphDir, weights: Weights, opts: ExportOptions) -> list[str]:
    source = model.experiment.vosk_settings or {}
    settings = _SEARCH_DEFAULTS | source
    settings |= {o.name: format_value(o.value) for o in list_options(opts.search) if o.value is not None}
    if "acoustic-scale" not in source or opts.weights.lm_weight or opts.weights.weights:
        settings["acoustic-scale"] = f"{_VOSK_GRAPH_SCALE / weights.lm_weight:.6g}"
    settings["frame-subsampling-factor"] = str(model.factor)
    if not (silence := graph.silence_phones(model.experiment)):
        logger.warning(
            "%s/phones/silence.csl is missing, so Vosk will not end utterances at pauses; copy it from the "
            "lang folder",
            graph.folder,
        )
        silence = [max(model.transition_model.topology.phones) + 1]  # Vosk aborts if it is given none
    settings["endpoint.silence-phones"] = ":".join(map(str, silence))
    return [f"--{name}={value}" for name, value in settings.items()]


def _keep_the_rest(folder: Path, experiment: Experiment, graph: GraphDir) -> None:
    """Copy what the graph was made of, the second passes, and all other files of a Vosk model."""
    source = experiment.directory
    copies = {Path("graph", name): graph.folder / name for name in ("G.fst", PRONUNCIATIONS)}
    for name, top in graph.second_passes.items():
        copies |= {name / path.relative_to(top): path for path in top.rglob("*")}
    if experiment.vosk_settings is not None:
        others = [*source.glob("*"), *source.glob("am/*"), *source.glob("conf/*"), *source.glob("ivector/*")]
        replaced = _OF_THE_MODEL | _OF_THE_GRAPH | {WEIGHTS_FILE}
        copies |= {path.relative_to(source): path for path in others if path.name not in replaced}
        if graph.folder.resolve() == (source / "graph").resolve():
            others = [path for path in graph.folder.rglob("*") if path.name != PENALTY_FILE]
            copies |= {"graph" / path.relative_to(graph.folder): path for path in others}
    for name in ("rescore", "rnnlm"):
        if (source / name).is_dir() and name not in graph.second_passes:
            logger.warning(
                "%s/ is left out: it belongs to the model's own graph, not %s", source / name, graph.folder
            )
    for place, path in copies.items():
        if path.is_file() and not path.name.startswith(".") and not (folder / place).exists():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / place)
