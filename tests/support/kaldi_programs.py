"""Running the training programs in this process, and a small synthetic task for them."""

import importlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chain.egs.example import CHAIN_EXAMPLE, ChainExample, ExampleInput, ExampleOutput
from chain.egs.merging import merge_examples
from chain.io.fst import Fst, write_fst
from chain.io.table import TableWriter
from chain.nnet.model import write_model
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.supervision.supervision import Supervision

NUM_PDFS, FRAMES = 4, 6
XCONFIG = """\
input name=input dim=$dim
relu-batchnorm-layer name=tdnn1 input=Append(-1,0,1) dim=16
output-layer name=output dim=$pdfs include-log-softmax=false
output-layer name=output-xent input=tdnn1 dim=$pdfs
"""


def call(program, *arguments):
    """The exit status of nnet3-chain-`program`. Its log goes to standard error."""
    module = importlib.import_module(f"chain.cli.nnet3_chain_{program.replace('-', '_')}")
    return module.main([str(argument) for argument in arguments])


def device_options(device):
    return [f"--use-gpu={'yes' if device.is_gpu else 'no'}", "--precision=fp32"]


def overall(log):
    """The numbers in a log's `Overall` lines, by output: the objective and its terms, then the frames."""
    lines = re.findall(r"Overall [a-z -]+ for '(output|output-xent)' is (.*)", log)
    assert lines, log
    return {
        name: [float(number) for number in re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", text)]
        for name, text in lines
    }


class Task(NamedTuple):
    """Each frame's features give its pdf away, and the denominator allows any sequence of pdfs."""

    nnet: Path
    den_fst: Path
    egs: Path


def toy_network(dim=NUM_PDFS, pdfs=NUM_PDFS, xconfig=XCONFIG):
    nnet = nnet_from_xconfig(xconfig, variables={"dim": dim, "pdfs": pdfs})
    nnet.set_learning_rate(0.01)
    return nnet


def toy_example(rng, path_length=FRAMES):
    pdfs = rng.integers(NUM_PDFS, size=FRAMES)
    features = np.eye(NUM_PDFS)[pdfs.repeat(3)] + 0.1 * rng.standard_normal((3 * FRAMES, NUM_PDFS))
    states, labels = np.arange(path_length), pdfs[:path_length] + 1
    final = np.append(np.full(path_length, np.inf), 0)
    path = Fst.from_arcs(states, states + 1, labels, labels, np.full(path_length, np.log(NUM_PDFS)), final)
    supervision = Supervision.per_sequence([path], [FRAMES], NUM_PDFS)
    inputs = (ExampleInput.from_features("input", -1, features.astype(np.float32)),)
    return ChainExample(inputs, (ExampleOutput.from_supervision(supervision, None, 3),))


def write_minibatches(path, minibatches):
    with TableWriter(f"ark:{path}", CHAIN_EXAMPLE) as writer:
        for index, examples in enumerate(minibatches):
            writer.write(f"merged-{index}", merge_examples(examples))


def write_task(folder, minibatches=12):
    task, rng = Task(folder / "0.raw", folder / "den.fst", folder / "train.cegs"), np.random.default_rng(0)
    labels, state = np.arange(1, NUM_PDFS + 1), np.zeros(NUM_PDFS, int)
    write_fst(
        task.den_fst, Fst.from_arcs(state, state, labels, labels, np.full(NUM_PDFS, np.log(NUM_PDFS)), [0.0])
    )
    write_model(task.nnet, toy_network())
    write_minibatches(task.egs, [[toy_example(rng) for _ in range(4)] for _ in range(minibatches)])
    return task
