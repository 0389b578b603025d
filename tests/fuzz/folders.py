"""The parsers of folders and of text that people type. One file of a valid folder is mutated at a time."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import soundfile
from fuzz.targets import Target

from chain.data.check import CheckOptions, check_data
from chain.data.data_dir import DataDir
from chain.decode.graph_dir import GraphDir
from chain.decode.word_times import timed_words
from chain.egs.egs_dir import EgsDir
from chain.experiment.folder import Experiment
from chain.experiment.record import Record
from chain.feat.audio import read_audio
from chain.feat.cmvn import apply_online_cmvn
from chain.feat.front_end import Cmvn, FrontEnd
from chain.feat.ivector import IvectorExtractor
from chain.feat.mfcc import MfccOptions, compute_mfcc
from chain.graph.hclg import GraphOptions, make_graph, make_hclg
from chain.hmm.flat_tree import monophone_tree
from chain.hmm.transition_model import TransitionModel
from chain.io.conf import write_conf
from chain.io.fst import read_fst, write_fst
from chain.io.holders import MATRIX
from chain.io.stream import write_object
from chain.io.table import TableWriter
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from chain.lang.topology import chain_topology
from chain.lm.grammar import read_grammar
from chain.lm.phone_lm import PhoneLmOptions, estimate_phone_lm
from chain.objective.den_graph import DenominatorGraph
from chain.options import read_config, with_options
from chain.pipeline.options import TrainOptions
from chain.report.page import write_report
from chain.search.search import SearchOptions
from chain.search.weights import Weights
from chain.supervision.compiler import SupervisionCompiler
from chain.supervision.den_fst import make_den_fst, make_normalization_fst
from chain.trainer.checkpoint import Checkpoint
from support.audio import sound, write_files
from support.examples import random_example, write_examples
from support.histories import whole_history
from support.ivectors import write_random_extractor

TEXT_FILES = {
    "lexicon.txt": [";;; words", "am 1.0 a m", "am(2) 0.5 a a m", "ma 1.0 m a # comment", "три 1.0 a"],
    "dict/lexicon.txt": ["am a0 m", "ma m a1", "!SIL SIL", "<UNK> SPN"],
    "dict/silence_phones.txt": ["SIL", "SPN"],
    "dict/nonsilence_phones.txt": ["a0 a1", "m"],
    "dict/optional_silence.txt": ["SIL"],
    "dict/extra_questions.txt": ["SIL SPN", "a0 m"],
    "lm.arpa": [
        *("\\data\\", "ngram 1=4", "ngram 2=3", "ngram 3=1"),
        *("\\1-grams:", "-99 <s> -0.3", "-0.5 </s>", "-0.5 am -0.2", "-0.6 ma -0.1"),
        *("\\2-grams:", "-0.2 <s> am -0.1", "-0.3 am ma", "-0.4 ma </s>"),
        *("\\3-grams:", "-0.1 <s> am ma", "\\end\\"),
    ],
    "audio/wav.scp": ["r1 1.wav", "r2 2.flac"],
    "audio/segments": ["u1 r1 0 0.1", "u2 r1 0.1 -1", "u3 r2 0.00 0.20"],
    "audio/text": ["u1 am", "u2 три", "u3 ma"],
    "audio/utt2spk": ["u1 s1", "u2 s1", "u3 s2"],
    "feats/text": ["u1 am", "u2 ma"],
    "feats/conf/mfcc.conf": ["--num-ceps=3 # few", "--frame-shift=10"],
    "train.conf": ["--epochs=4 # few", "--use-gpu=no", "--dropout=0.2", "--chunk-width=150"],
    "exp/conf/online.conf": [
        "--feature-type=mfcc",
        "--mfcc-config=/moved/conf/mfcc.conf",
        "--add-pitch=false",
    ],
    "exp/frame_subsampling_factor": ["3"],
    "egs/info/num_archives": ["1"],
    "egs/info/feat_dim": ["2"],
}
VOSK_FILES = {
    "conf/model.conf": ["--frame-subsampling-factor=3", "--endpoint.silence-phones=1:2:3"],
    "weights.conf": ["--lm-weight=0.8", "--word-ins-penalty=0.5"],
    "graph/word_ins_penalty": ["--word-ins-penalty=0.5"],
}
VOSK_GRAPH_FILES = "graph/HCLr.fst graph/Gr.fst graph/disambig_tid.int graph/phones/word_boundary.int"
LANG_FILES = "phones.txt words.txt oov.txt L.fst phones/align_lexicon.int phones/sets.int phones/silence.int"
LANG_FILES += " phones/optional_silence.int phones/extra_questions.int phones/word_boundary.int"
FEATURES = np.random.default_rng(0).normal(size=(25, 3)).astype(np.float32)


def files(folder, names):
    return [Path(folder, name) for name in names.split()]


def graph_targets():
    lang = prepare_lang(Path("lexicon.txt"), Path("lang"))
    shutil.copytree("lang", "other_lang")
    tree = monophone_tree(lang.phone_sets)
    model = TransitionModel.from_tree(tree, chain_topology(lang.real_phones))
    Path("lm.arpa.gz").write_bytes(gzip.compress(Path("lm.arpa").read_bytes(), mtime=0))
    write_fst(Path("G.fst"), grammar := read_grammar(Path("lm.arpa"), lang.words))
    make_graph(lang, Path("G.fst"), tree, model, Path("graph"), GraphOptions())
    sentences = [np.int32(variant.phones) for word in lang.pronunciations.values() for variant in word]
    write_fst(Path("phone_lm.fst"), phone_lm := estimate_phone_lm(sentences, PhoneLmOptions()))
    write_fst(Path("den.fst"), den_fst := make_den_fst(tree, model, phone_lm))
    write_fst(Path("normalization.fst"), make_normalization_fst(den_fst))
    scores = np.random.default_rng(0).normal(size=(9, model.num_pdfs))

    Path("model").mkdir()
    write_object(Path("model/0.trans_mdl"), model.write)
    write_object(Path("model/tree"), tree.write)
    lang.phones.write(Path("model/phones.txt"))
    experiment = Experiment(Path("model"))

    shutil.copytree("model", "vosk")
    make_graph(lang, Path("G.fst"), tree, model, Path("vosk/graph"), GraphOptions(lookahead=True))
    write_files(Path("vosk"), VOSK_FILES)

    def use_vosk(path):
        vosk = Experiment.open("vosk", ["graph"])
        graph = GraphDir.read(vosk.path("graph"), vosk)
        lattice, silence = graph.graph.search(scores, SearchOptions()), graph.silence_phones(vosk)
        words = lattice and timed_words(
            lattice, graph.remaining(vosk.weights), model, graph.word_boundary, silence
        )
        return words, vosk.frame_subsampling_factor

    def use_lang(path):
        other = Lang.read("other_lang")
        if path.name == "L_disambig.fst":
            return make_hclg(other, grammar, tree, model)
        lists = other.phone_sets, other.silence_phones, other.extra_questions, other.word_boundary
        return lists, SupervisionCompiler(other, tree, model).compile(["am", "unheard", "три"], 20)

    def use_graph(path):
        graph = GraphDir.read(Path("graph"), experiment)
        lattice = graph.graph.search(scores, SearchOptions())
        return lattice and graph.best_words(lattice, Weights())

    return {
        "lexicon": Target(
            [Path("lexicon.txt"), *sorted(Path("dict").iterdir())],
            lambda path: prepare_lang(Path(path.parts[0]), Path("new_lang")),
        ),
        "lang": Target(files("other_lang", f"{LANG_FILES} L_disambig.fst"), use_lang),
        "grammar": Target(
            files("", "lm.arpa lm.arpa lm.arpa.gz G.fst"),
            lambda path: make_hclg(lang, read_grammar(path, lang.words), tree, model),
        ),
        "graph": Target(files("graph", "HCLG.fst HCLG.fst words.txt num_pdfs phones.txt"), use_graph),
        "vosk-folder": Target(files("vosk", " ".join([*VOSK_FILES, VOSK_GRAPH_FILES])), use_vosk),
        "phone-lm": Target(
            [Path("phone_lm.fst")],
            lambda path: make_normalization_fst(make_den_fst(tree, model, read_fst(path))),
        ),
        "den-fst": Target([Path("den.fst")], lambda path: DenominatorGraph.read(path, model.num_pdfs)),
        "normalization": Target(
            [Path("normalization.fst")],
            lambda path: SupervisionCompiler(lang, tree, model, read_fst(path)).compile(["am"], 9),
        ),
    }


def use_data(path):
    checked = check_data(
        DataDir.read(Path(path.parts[0])), FrontEnd(), CheckOptions(), lang=Lang.read("lang")
    )
    return checked.hours


def use_experiment(path):
    experiment = Experiment.open("exp", needs=())
    front_end, samples = experiment.front_end, sound(0.05).astype(np.float32)
    if front_end.cmvn.mode == "online" and front_end.cmvn.global_stats.shape[1] == 4:
        apply_online_cmvn(FEATURES, front_end.cmvn.global_stats, front_end.cmvn.opts)
    return compute_mfcc(
        samples, front_end.mfcc, np.random.default_rng(0)
    ), experiment.frame_subsampling_factor


def use_extractor(path):
    extractor = IvectorExtractor(Path("ivector"))
    assert np.isfinite(extractor.extract(np.resize(FEATURES, (25, extractor.feature_dim)))).all()


def make_folder_targets():
    """Name -> target. Their files are written to the working directory."""
    write_files(Path(), TEXT_FILES)
    for name, seconds in {"1.wav": 0.2, "2.flac": 0.2, "a.wav": 0.005, "a.flac": 0.005}.items():
        soundfile.write(name, sound(seconds, 8000), 8000)
    soundfile.write("b.wav", sound(0.005, 8000) / 32768, 8000, subtype="FLOAT")
    soundfile.write("a.sph", sound(0.005, 8000), 8000, format="NIST")
    with TableWriter("ark,scp:feats/feats.ark,feats/feats.scp", MATRIX) as writer:
        writer.write("u1", FEATURES[:9])
        writer.write("u2", FEATURES[9:])
    FrontEnd(MfccOptions(), Cmvn("online", global_stats=np.ones((2, 4)))).write(Path("exp"))
    Record({"--epochs": "4"}).write(Path("exp"))
    write_random_extractor(Path("ivector"), 3, 2)
    write_conf(Path("ivector/online_cmvn.conf"), Cmvn().opts)
    write_examples("egs/cegs.1.ark", {f"eg{seed}": random_example(seed, 2, 2, 2) for seed in range(3)})
    Checkpoint(4, 1.5, 1, {"a": FEATURES[0]}, FEATURES[1], FEATURES[2]).save(Path("checkpoint.npz"))
    data_files = [
        *files("audio", "wav.scp segments text utt2spk"),
        *files("feats", "feats.scp conf/mfcc.conf"),
    ]
    settings = "experiment.json frame_subsampling_factor conf/mfcc.conf cmvn_opts global_cmvn.stats"
    settings += " conf/online.conf"
    return graph_targets() | {
        "audio": Target(files("", "a.wav b.wav a.flac a.sph"), read_audio),
        "data": Target(data_files, use_data, names_files=True),
        "options": Target([Path("train.conf")], lambda path: with_options(TrainOptions(), read_config(path))),
        "experiment": Target(files("exp", settings), use_experiment),
        "extractor": Target(sorted(Path("ivector").iterdir()), use_extractor),
        "egs-folder": Target(
            files("egs", "cegs.1.ark cegs.1.ark info/num_archives info/feat_dim"),
            lambda path: list(EgsDir.read(Path("egs")).minibatches(0, 2, 0)),
        ),
        "report": Target(
            files(whole_history(Path("run")), "metrics.jsonl metrics.jsonl decode/wer.json decode/per_utt"),
            lambda path: write_report([Path("run")]),
        ),
        "checkpoint": Target([Path("checkpoint.npz")], Checkpoint.load),
    }
