"""Numba's code for the later stages and for decoding, compiled on the cores that a run leaves free.

Each line of signatures.jsonl is a function and its argument types, in the order in which a run needs them.
A type is `NAME`, `NAME DIMENSIONS LAYOUT [readonly]` for an array, or a list of a tuple's class and members.
tests/pipeline/test_precompile.py writes that file. Whatever it lacks is compiled when it is first called.
"""

import itertools
import json
import logging
import os
import pkgutil
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba

import chain
from chain.io.workers import Workers
from cudamatrix.jit import code_folder
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

SIGNATURES = Path(__file__).with_name("signatures.jsonl")

_LEAST_CORES, _MOST_WORKERS = 4, 8
_NICENESS = 19  # the audio needs all cores, and the stages after it leave most of them free


@contextmanager
def compiling_ahead() -> Iterator[Callable[[], None]]:
    """The second part of `split_signatures` waits until what is yielded is called.

    What is not compiled by the end of the block is left to the next run.
    """
    first, rest = split_signatures()
    lines = first + rest
    versions = chain.__version__, sys.version, numba.__version__, llvmlite.binding.get_host_cpu_name()
    done = (folder := code_folder()) and folder / f"ahead-{zlib.crc32(repr([versions, lines]).encode()):08x}"
    if num_threads() < _LEAST_CORES or done is None or done.exists():
        yield lambda: None
        return
    go_on = threading.Event()

    def in_turn() -> Iterator[str]:
        yield from first
        go_on.wait()
        yield from rest

    def compile_all() -> None:
        try:
            for _ in workers.map(_compile_line, in_turn(), len(lines)):
                pass
            done.touch()
        except Exception as error:  # also when the workers are stopped
            logger.debug("Compiling ahead has ended: %s", error)

    with Workers(min(num_threads() // 2, _MOST_WORKERS)) as workers:
        workers.callback(go_on.set)
        threading.Thread(target=compile_all, name="compiler", daemon=True).start()
        yield go_on.set


def split_signatures() -> tuple[list[str], list[str]]:
    """What a run on a GPU needs, and then the greater part: a CPU's network, graphs and decoding."""
    lines = SIGNATURES.read_text().splitlines()
    first = [*itertools.takewhile(lambda line: not line.startswith('["chain.nnet.'), lines)]
    return first, lines[len(first) :]


def _compile_line(line: str) -> None:
    os.nice(_NICENESS - os.nice(0))
    name, *arguments = json.loads(line)
    pkgutil.resolve_name(name).compile(tuple(map(numba_type, arguments)))


def numba_type(description: str | list) -> Any:
    if isinstance(description, list):
        name, *members = description
        return numba.types.BaseTuple.from_types([*map(numba_type, members)], pkgutil.resolve_name(name))
    name, *array = description.split()
    kind = numba.from_dtype(pkgutil.resolve_name(name)) if ":" in name else getattr(numba.types, name)
    return numba.types.Array(kind, int(array[0]), array[1], readonly="readonly" in array) if array else kind
