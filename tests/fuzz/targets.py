"""The parsers under test, each with small valid files to mutate.

A target reads a file and then uses the result, since a value that is let through can fail later.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chain.chainbin.example_tools import CopyOptions, MergeOptions, copy_examples, merge_example_table
from chain.egs.example import CHAIN_EXAMPLE, read_chain_examples
from chain.egs.merging import merge_examples
from chain.egs.minibatch import to_minibatch
from chain.hmm.transition_model import TransitionModel
from chain.hmm.tree import Tree
from chain.io import holders
from chain.io.compressed import CompressedMatrix
from chain.io.fst import Fst, read_fst
from chain.io.lattice import COMPACT_LATTICE, CompactLattice
from chain.io.stream import read_object, to_bytes
from chain.io.table import RandomAccessTable, read_table
from chain.io.text import SymbolTable
from chain.lang.topology import Topology
from chain.nnet.config import nnet_from_config
from chain.nnet.model import AcousticModel, read_nnet
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.supervision.supervision import SUPERVISION
from support.examples import random_example
from support.networks import EVERY_COMPONENT, every_component
from support.numerators import random_system

TDNN_XCONFIG = """\
input dim=4 name=ivector
input dim=8 name=input
idct-layer name=idct input=input dim=8 cepstral-lifter=22
batchnorm-component name=batchnorm0 input=idct
spec-augment-layer name=masks freq-max-proportion=0.5 time-zeroed-proportion=0.2 time-mask-max-frames=20
delta-layer name=delta
no-op-component name=input2 input=Append(delta, Scale(0.4, ReplaceIndex(ivector, t, 0)))
relu-batchnorm-dropout-layer name=tdnn1 dim=12 input=Append(-1,0,1) dropout-proportion=0.0
tdnnf-layer name=tdnnf2 dim=12 bottleneck-dim=4 time-stride=3 bypass-scale=0.66 l2-regularize=0.01
linear-component name=prefinal-l dim=6 orthonormal-constraint=-1.0
prefinal-layer name=prefinal-chain big-dim=12 small-dim=6
output-layer name=output include-log-softmax=false dim=7
output-layer name=output-xent input=prefinal-l dim=7 learning-rate-factor=5.0
"""
CNN_XCONFIG = """\
input dim=8 name=input
linear-component name=extra dim=16 input=input@-1
dim-range-component name=part dim=8 dim-offset=4
combine-feature-maps-layer name=maps input=Append(input, part) num-filters1=1 num-filters2=1 height=8
conv-relu-batchnorm-layer name=cnn height-in=8 height-out=4 height-subsample-out=2 time-offsets=-1,0,1 \
height-offsets=-1,0,1 num-filters-out=4
output-layer name=output include-log-softmax=false dim=7
"""


class Target(NamedTuple):
    """seeds: the content of valid files, or valid files to mutate where they lie.

    names_files: the text may name other files, so a mutation with `|` in it would run a shell.
    """

    seeds: list[bytes] | list[Path]
    use: Callable[[Path], object]
    names_files: bool = False


def archive(holder, values, binary=True):
    file = io.BytesIO()
    for number, value in enumerate(values):
        file.write(b"key%d " % number)
        holder.store(value, file, binary)
    return file.getvalue()


def write_both_ways(value):
    return [b"\0B" + to_bytes(value.write), to_bytes(value.write, binary=False)]


def table(holder, *value_lists):
    def use(path):
        values = [value for _, value in read_table(f"ark:{path}", holder)]
        return archive(holder, values), archive(holder, values, binary=False)

    return Target(
        [archive(holder, values, binary) for values in value_lists for binary in (True, False)], use
    )


def kaldi_object(kind, values, use):
    def read_and_use(path):
        value = read_object(path, kind.read)
        return use(value), write_both_ways(value)

    return Target([data for value in values for data in write_both_ways(value)], read_and_use)


def use_script(path):
    with RandomAccessTable(f"scp,p:{path}", holders.MATRIX) as matrices:
        matrices.get("b")
    return list(read_table(f"scp:{path}", holders.MATRIX))


def use_fst(path):
    fst = read_fst(path)
    assert len(fst.final[fst.arcs["nextstate"]]) == len(fst.sources) == fst.offsets[-1]
    return write_both_ways(fst)


def use_examples(path):
    for key, example in read_chain_examples(f"ark:{path}"):
        graphs = to_minibatch(example, key).supervision.graphs
        assert len(graphs.final[graphs.targets]) == len(graphs.sources)


def use_tools(path):
    copy_examples(f"ark:{path}", ["ark,t:/dev/null"], CopyOptions(frame_shift=2, left_context=1))
    merge_example_table(f"ark:{path}", "ark:/dev/null", MergeOptions("1:3", compress=True))


def use_nnet(nnet):
    return nnet.num_parameters, nnet.context(), to_bytes(nnet.write)


def network_text(parse, *texts):
    return Target(
        [text.encode() for text in texts],
        lambda path: use_nnet(parse(path.read_text(errors="replace"))),
        True,
    )


def make_targets():
    """Name -> target. Scripts refer to a file written to the working directory."""
    matrix = np.arange(27, dtype=np.float32).reshape(9, 3) / 4
    Path("m.ark").write_bytes(archive(holders.MATRIX, [matrix]))
    matrices = [matrix[:2], *(CompressedMatrix.compress(matrix, method) for method in (2, 3, 5))]
    fst = Fst.from_arcs(
        [0, 0, 1, 2], [1, 2, 1, 0], [1, 2, 0, 3], [1, 2, 0, 3], [0.5, 0, 1, 2], [np.inf, 0, 1.5]
    )
    fst_types = ["vector", "const", "compact_acceptor"]
    fst_files = [to_bytes(lambda writer, kind=kind: fst.write(writer, kind)) for kind in fst_types]
    lattice = CompactLattice.from_arcs(
        [0, 1], [1, 2], [7, 8], [0, 1], [3, 2], [1, 2], [5, 3, 4], [np.inf, np.inf, 0]
    )
    chunks = [random_example(seed, 2, 2, 2) for seed in range(3)]
    whole = [
        random_example(seed, 2, 1, 1, compress=False, ivector_dim=2, constrained=False) for seed in range(2)
    ]
    examples = table(CHAIN_EXAMPLE, chunks, whole, [merge_examples(chunks)], [merge_examples(whole)]).seeds
    trees, models = zip(random_system(), random_system(1, 0, long_hmms=True), strict=True)
    return {
        "matrices": table(holders.MATRIX, matrices),
        "vectors": table(holders.VECTOR, matrix[:2]),
        "alignments": table(holders.INT_VECTOR, [[1, 2, 3], [], [4]]),
        "pairs": table(holders.INT_PAIR_VECTOR, [[[1, 2], [3, 4]]]),
        "script": Target([b"a m.ark:5\nb m.ark:5[1:3,0:1]\nc m.ark:5[:,2:2]\n"], use_script, True),
        "symbols": Target([b"<eps> 0\nyes 1\n#0 2\n"], SymbolTable.read),
        "fst": Target([*fst_files, to_bytes(fst.write, binary=False)], use_fst),
        "fst-table": table(holders.FST, [fst, fst]),
        "lattices": table(COMPACT_LATTICE, [lattice, lattice]),
        "topology": kaldi_object(Topology, [model.topology for model in models], lambda value: value.phones),
        "tree": kaldi_object(
            Tree, trees, lambda tree: (tree.num_pdfs, tree.pdfs(np.ones((1, tree.context_width), int), 0))
        ),
        "transition-model": kaldi_object(TransitionModel, models, lambda model: model.pdf.max()),
        "supervision": table(SUPERVISION, [chunks[0].supervision, whole[0].supervision]),
        "examples": Target(examples, use_examples),
        "example-tools": Target(examples[:4], use_tools),
        "model": Target(
            write_both_ways(AcousticModel(models[0], every_component())),
            lambda path: use_nnet(read_nnet(path)),
        ),
        "config": network_text(nnet_from_config, EVERY_COMPONENT),
        "xconfig": network_text(nnet_from_xconfig, TDNN_XCONFIG, CNN_XCONFIG),
    }
