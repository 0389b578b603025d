"""A folder with the files that the manual's examples name, all made from the tiny corpus."""

import gzip
import importlib
import shutil
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

import numpy as np

from chain.egs.example import read_chain_examples
from chain.experiment.folder import Experiment
from chain.io import holders
from chain.io.stream import write_object
from chain.io.table import TableWriter, read_table
from chain.io.text import read_keyed, read_lines
from chain.lang.lang import Lang
from chain.supervision.compiler import SupervisionCompiler
from support.examples import write_examples

COMMANDS = sorted(path.name for path in (Path(__file__).parents[2] / "bin").iterdir())

_COPIES = {"exp/chain": "model exp/prepared", "data/train": "data/new recordings", "data/test": "data/dev"}
_EXAMPLE_STEPS = """
chain-get-supervision --frame-subsampling-factor=3 tree 0.trans_mdl ark:durations.txt ark:supervision.ark
nnet3-chain-get-egs --left-context=9 --right-context=9 --num-frames=30 --frame-subsampling-factor=3 \
scp:feats.scp ark:supervision.ark ark:raw.cegs
nnet3-chain-normalize-egs normalization.fst ark:raw.cegs ark:valid.cegs
nnet3-chain-merge-egs --minibatch-size=8 ark:valid.cegs ark:merged.cegs
"""


def load_command(name):
    return importlib.import_module(f"chain.cli.{name.replace('-', '_')}").main


def make_workspace(folder, corpus, exp_dir):
    with chdir(folder):
        sources = {"data/train": corpus.data, "data/test": corpus.test, "data/lang": corpus.lang}
        for name, source in (sources | {"exp/chain": exp_dir}).items():
            shutil.copytree(source, name)
        shutil.copy(corpus.lexicon, "lexicon.txt")
        Path("words.txt").write_text("mike m i k\n")
        shutil.copy(corpus.test / "u00.wav", "call.wav")
        Path("lm.arpa.gz").write_bytes(gzip.compress(corpus.arpa.read_bytes()))
        _run("chain-make-graph data/lang lm.arpa.gz exp/chain exp/chain/graph")
        for source, names in _COPIES.items():
            for name in names.split():
                shutil.copytree(source, name)
        _run("chain-decode exp/chain exp/chain/graph data/test exp/chain/decode")
        _add_kaldi_files(Experiment.open("exp/chain"), Lang.read("data/lang"))
    return folder


def _run(lines):
    for name, *words in map(str.split, lines.strip().splitlines()):
        assert load_command(name)(words) == 0, name


def _write(name, holder, items):
    with TableWriter(f"ark{',t' * name.endswith('.txt')}:{name}", holder) as writer:
        for key, value in items:
            writer.write(key, value)


def _add_kaldi_files(experiment, lang):
    """What a Kaldi recipe would have at hand."""
    _run(
        f"chain-compute-feats data/train {Path.cwd()}/features\nchain-align exp/chain data/lang features ali"
    )
    shutil.copy("features/feats.scp", ".")
    for name in ("tree", "0.trans_mdl", "final.mdl", "phone_lm.fst", "den.fst", "normalization.fst"):
        shutil.copy(experiment.directory / name, name)
    for name in ("init", "1", "36", "37", "38"):
        write_object(f"{name}.raw", experiment.model.nnet.write)
    phones = defaultdict(list)
    for _, (key, _, _, seconds, phone) in read_lines("ali/phones.ctm"):
        phones[key].append([lang.phones[phone], round(100 * float(seconds))])
    for key, features in read_table("scp:feats.scp", holders.MATRIX):
        phones[key][-1][1] += len(features) - sum(frames for _, frames in phones[key])
    _write("durations.txt", holders.INT_PAIR_VECTOR, phones.items())
    _write("phones.txt", holders.INT_VECTOR, ((key, np.int32(pairs)[:, 0]) for key, pairs in phones.items()))
    compiler = SupervisionCompiler(lang, experiment.tree, experiment.transition_model)
    text = read_keyed("data/train/text")
    _write("graphs.fsts", holders.FST, ((key, compiler.training_graph(text[key])) for key in text))
    scores = np.zeros((20, experiment.tree.num_pdfs), np.float32)
    _write("outputs.ark", holders.MATRIX, ((key, scores) for key in read_keyed("data/test/text")))
    _run(_EXAMPLE_STEPS)
    shutil.copy("merged.cegs", "combine.cegs")
    examples = [example for _, example in read_chain_examples("ark:valid.cegs")]
    write_examples("cegs.1.ark", {f"eg{number}": examples[number % len(examples)] for number in range(256)})
