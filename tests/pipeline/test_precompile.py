"""To write the list of signatures again:  PYTHONPATH=.:tests python tests/pipeline/test_precompile.py"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numba
import numpy as np

from chain.decode.decode import DecodeOptions, decode
from chain.decode.model import ModelOptions
from chain.experiment.folder import Experiment
from chain.graph.hclg import GraphOptions, make_graph
from chain.lang.lang import Lang
from chain.objective import den_shared
from chain.objective.den_graph import DenominatorGraph
from chain.pipeline import precompile
from cudamatrix import jit
from support.objective import random_den_fst
from support.tiny import make_tiny_corpus, train_tiny


def describe(kind):
    if isinstance(kind, numba.types.BaseTuple):
        cls = getattr(kind, "instance_class", tuple)
        return [f"{cls.__module__}:{cls.__name__}", *map(describe, kind)]
    if isinstance(kind, numba.types.Array):
        return f"{describe(kind.dtype)} {kind.ndim} {kind.layout}" + " readonly" * (not kind.mutable)
    if isinstance(kind, numba.types.Record):
        return min(
            (len(name), f"{name}:{attribute}")
            for name, module in sys.modules.items()
            if name.startswith("chain.")
            for attribute, value in vars(module).items()
            if isinstance(value, np.dtype) and value == kind.dtype
        )[1]
    return {"bool": "boolean"}.get(kind.name, kind.name)


def run_a_recipe(folder):
    """From audio to words with the default stages, and a graph as a GPU's kernels would want it."""
    corpus = make_tiny_corpus(folder)
    train_tiny(corpus, folder / "prepared", noisy_copies=1, prepare_only=True)
    graph = DenominatorGraph(random_den_fst(np.random.default_rng(0)), 23).factored
    _, (pairs, _), _ = den_shared._arrange(graph, den_shared.Shape(1, 128, 2, den_shared.PADDING, 128))
    den_shared.arc_stream(pairs, 4, 32, 2)
    exp = train_tiny(corpus, folder / "exp", epochs=1, noisy_copies=1)
    model, opts = Experiment.open(exp), DecodeOptions(tune=True, model=ModelOptions(use_gpu="no"))
    for lookahead in (False, True):
        graph, settings = exp / f"graph_{lookahead}", GraphOptions(lookahead=lookahead)
        make_graph(
            Lang.read(corpus.lang), corpus.arpa, model.tree, model.transition_model, graph, settings, exp
        )
        decode(exp, graph, corpus.test, exp / f"decode_{lookahead}", opts)


def signatures_used():
    """The calls from Python, in the order of the first of each. Those from compiled code come with them."""
    calls, load = [], jit._Cache.load_overload

    def noting(cache, signature, context):
        if not numba.core.registry.cpu_target.typing_context.callstack:
            assert tuple(precompile.numba_type(describe(kind)) for kind in signature) == signature
            calls.append((cache._function, signature))
        return load(cache, signature, context)

    jit._Cache.load_overload = noting
    with tempfile.TemporaryDirectory() as folder:
        run_a_recipe(Path(folder))
    return [json.dumps([f"{f.__module__}:{f.__name__}", *map(describe, types)]) for f, types in calls]


def test_the_list_has_what_a_recipe_compiles(command_env, tmp_path):
    path = os.pathsep.join([str(Path(__file__).parents[1]), command_env["PYTHONPATH"]])
    words = [sys.executable, __file__, tmp_path / "used"]
    subprocess.run(words, env=command_env | {"PYTHONPATH": path}, check=True)
    assert {*(tmp_path / "used").read_text().splitlines()} == {
        *precompile.SIGNATURES.read_text().splitlines()
    }


def test_other_processes_fill_the_cache_once(tmp_path, monkeypatch):
    lines = precompile.SIGNATURES.read_text().splitlines()
    (tmp_path / "list").write_text("\n".join(x for x in lines if "_add_runs" in x or "_add_piece" in x))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := tmp_path / "cache"))
    cache.mkdir()
    monkeypatch.setattr(precompile, "SIGNATURES", tmp_path / "list")
    monkeypatch.setattr(precompile, "code_folder", lambda: cache)
    monkeypatch.setattr(precompile, "num_threads", lambda: 4)
    with precompile.compiling_ahead() as compile_the_rest:
        compile_the_rest()
        next(thread for thread in threading.enumerate() if thread.name == "compiler").join()
    assert sorted(path.name.partition("-")[0] for path in cache.iterdir()) == [
        "ahead",
        "chain.hmm.tree_stats._add_runs",
        "chain.nnet.ops.combine._add_piece",
    ]
    monkeypatch.delattr(precompile, "Workers")
    with precompile.compiling_ahead():
        pass


def test_what_a_gpu_needs_before_training_comes_before_the_rest():
    first, rest = map("".join, precompile.split_signatures())
    assert all(name in first for name in ("banks:_match", "viterbi:_forward", ":_chunks", ":_write_batch"))
    assert all(name in rest and name not in first for name in ("_cpu:", "chain.search.", "chain.lm."))


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else precompile.SIGNATURES
    precompile.SIGNATURES.touch()
    target.write_text("".join(f"{line}\n" for line in signatures_used()))
