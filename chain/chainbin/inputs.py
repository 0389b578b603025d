"""What Kaldi's training programs take: a network, a denominator graph and a table of merged examples."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from chain.chainbin.example_tools import NoExamplesError
from chain.egs.denominator import check_denominator
from chain.egs.example import ChainExample, read_chain_examples
from chain.egs.minibatch import to_minibatch
from chain.errors import DataError
from chain.io.background import ordered_map, prefetch
from chain.io.collector import many_objects
from chain.nnet.model import read_nnet
from chain.nnet.nnet import Nnet
from chain.objective.den_graph import DenominatorGraph
from chain.supervision.supervision import Supervision
from chain.trainer.memory import Job, Splitter
from cudamatrix.device import Device, select_device

Examples = Iterable[tuple[str, ChainExample]]

_READ_AHEAD = 4
_PREPARERS = min(3, os.cpu_count() or 1)  # more would only wait for the interpreter


def read_chain_nnet(name: str) -> Nnet:
    nnet = read_nnet(name)
    if "output" not in nnet.nodes:
        raise DataError(f"{name}: the network has no output named 'output'")
    return nnet


def load(nnet_in: str, den_fst: str, use_gpu: str) -> tuple[Nnet, DenominatorGraph, Device]:
    """The files are read while the device starts, which takes about as long."""

    def read() -> tuple[Nnet, DenominatorGraph]:
        nnet = read_chain_nnet(nnet_in)
        return nnet, DenominatorGraph.read(den_fst, nnet.dim("output"))

    with many_objects(), ThreadPoolExecutor(1) as pool:
        files = pool.submit(read)
        device = select_device(use_gpu)
        return *files.result(), device


@contextmanager
def open_examples(rspecifier: str) -> Iterator[Examples]:
    """Starts reading at once, so that a recipe's shuffling pipe fills while the model loads.

    The iteration raises NoExamplesError if the table turns out to be empty.
    """

    def read() -> Generator[Any, None, None]:
        yield None  # taking this starts the thread
        with closing(read_chain_examples(rspecifier)) as examples:
            if (first := next(examples, None)) is None:
                raise no_examples(rspecifier)
            yield first
            yield from examples

    with closing(prefetch(read(), _READ_AHEAD)) as examples:
        next(examples)
        yield examples


def checked(examples: Examples, graph: DenominatorGraph) -> Examples:
    """The same examples, once the first few have shown that `graph` can be their denominator."""
    rest, taken = iter(examples), []

    def supervisions() -> Iterator[Supervision]:
        for key, example in rest:
            taken.append((key, example))
            yield to_minibatch(example, key).supervision

    check_denominator(graph, supervisions())
    return itertools.chain(taken, rest)


def no_examples(rspecifier: str) -> NoExamplesError:
    return NoExamplesError(f"{rspecifier}: no examples; if they are merged, allow a smaller --minibatch-size")


def prepare_jobs(splitter: Splitter, examples: Examples) -> Generator[Job, None, None]:
    """The examples, in order, decoded and uploaded by background threads."""

    def prepare(entry: tuple[str, ChainExample]) -> Job:
        key, example = entry
        return splitter.prepare(to_minibatch(example, key))

    return prefetch(ordered_map(prepare, examples, _PREPARERS, 2 * _PREPARERS))
