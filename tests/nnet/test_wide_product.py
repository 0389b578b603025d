"""Products that find batchnorm's sums, against BLAS and the separate sums."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain import ChainTrainingOptions
from chain.nnet.buffers import Arena, Buffer
from chain.nnet.executor import Executor
from chain.nnet.expression import ABSENT
from chain.nnet.fusion import absorb_products
from chain.nnet.ops import wide_product
from chain.nnet.ops.activation import Activation, ActivationBackward
from chain.nnet.ops.activation_operands import BatchNorm, Rectifier
from chain.nnet.ops.basic import Product
from chain.nnet.xconfig.network import nnet_from_xconfig
from cudamatrix.device import BFLOAT16
from cudamatrix.kernel import load_kernel
from support.steps import free_graph, plain_gradient, random_minibatch


def filled(executor, rng, rows, cols):
    view = Buffer(rows, cols, BFLOAT16, dense=True).whole
    executor.device.upload(executor.array(view), rng.integers(-1, 2, (rows, cols)).astype(BFLOAT16))
    executor.device.synchronize()
    return view


def both_passes(gpu, rows, narrow, wide, beta, relu, *, absorb):
    """x and dy, which are exact, and then what follows from their sums."""
    rng, executor = np.random.default_rng(0), Executor(gpu, Arena(gpu), tf32=False)
    statistics = [gpu.zeros((3, wide), "f8") for _ in range(4)]

    s, dp, x, y, dy, dx = (
        filled(executor, rng, rows, cols) for cols in (narrow, narrow, wide, wide, wide, wide)
    )
    forward = Activation(y, x, rows, batchnorm=BatchNorm(*statistics[:2], 1e-3, 1))
    forward.relu = Rectifier(*statistics[2:], 0.45, 0.55, 0.01) if relu else None
    ops = [
        Product(x, s, executor.array(filled(executor, rng, wide, narrow)), transpose_b=True),
        forward,
        Product(dy, dp, executor.array(filled(executor, rng, narrow, wide)), beta=beta),
        ActivationBackward(dx, dy, forward),
    ]
    ops = absorb_products(ops, gpu) if absorb else ops
    assert len(ops) == (2 if absorb else 4)
    launch = executor.bind(ops)
    for _ in range(2):  # the counters of the first launch must serve the second
        launch()
    results = *map(executor.array, (x, dy, forward.coefficients.whole)), *statistics
    return [gpu.to_host(array).astype(float) for array in results]


def check(gpu, *shape):
    if not gpu.has_boxes:
        pytest.skip("needs a Hopper GPU")
    ours, theirs = (both_passes(gpu, *shape, absorb=absorb) for absorb in (True, False))
    assert_array_equal(ours[:2], theirs[:2])
    for actual, expected in zip(ours[2:], theirs[2:], strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@settings(max_examples=6)
@given(st.integers(2, 200), st.integers(1, 4), st.integers(1, 30), st.sampled_from([0, 0.75]), st.booleans())
def test_small_products(gpu, rows, narrow, wide, beta, relu):
    check(gpu, rows, 8 * narrow, 8 * wide, beta, relu)


@pytest.mark.parametrize("narrow", [200, 384])
def test_a_block_goes_round_its_buffers(gpu, monkeypatch, narrow):
    monkeypatch.setattr(gpu, "num_multiprocessors", 2)
    check(gpu, 650, narrow, 136, 0.5, True)


def test_weights_are_read_before_their_buffer_is_filled_again(gpu, monkeypatch):
    """With three stages, the other groups' products can hold up the last one's reading of them."""
    if not gpu.has_boxes or gpu.xp.__version__ == "emulated":
        pytest.skip("needs a real Hopper GPU")
    monkeypatch.setattr(wide_product, "most_boxes", lambda _: 27)
    executor, rng = Executor(gpu, Arena(gpu), tf32=False), np.random.default_rng(0)
    shapes = (8192, 320), (320, 1536), *[(8192, 1536)] * 4
    dp, weights, x, y, dy, dx = (filled(executor, rng, *shape) for shape in shapes)
    statistics = (gpu.zeros((3, 1536), "f8") for _ in range(2))
    executor.bind([forward := Activation(y, x, 128, batchnorm=BatchNorm(*statistics, 1e-3, 1))])()
    ops = [Product(dy, dp, executor.array(weights), beta=0.75), ActivationBackward(dx, dy, forward)]
    launch, result = executor.bind(absorb_products(ops, gpu)), executor.array(dy).view("u2")
    start, sums = result.copy(), set()
    for _ in range(2000):
        result[...] = start
        launch()
        sums.add(gpu.to_host(executor.array(forward.coefficients.whole)).tobytes())
    assert len(sums) == 1


def small_problem(gpu, sequences):
    if not gpu.has_boxes:
        pytest.skip("needs a Hopper GPU")
    layers = [f"tdnnf-layer name=f{n} dim=256 bottleneck-dim=16 time-stride={n}" for n in (1, 0, 3)]
    head = "input dim=8 name=input", "relu-batchnorm-layer name=first input=Append(-1,0,1) dim=256"
    tail = "output-layer name=output include-log-softmax=false dim=5 param-stddev=0.1"
    nnet = nnet_from_xconfig("\n".join([*head, *layers, tail]), 0)
    minibatch = random_minibatch(nnet, np.random.default_rng(0), frames=2, sequences=sequences)
    return nnet, free_graph(5), ChainTrainingOptions(), minibatch, gpu


def test_a_network_trains_the_same_without_hoppers_instructions(gpu, monkeypatch):
    """Both round alike but add in another order, which flips a few ReLUs."""
    problem, kernels = small_problem(gpu, 20), []

    def counted(path, name, **defines):
        kernels.append(defines["BACKWARD"])
        return load_kernel(path, name, **defines)

    monkeypatch.setattr(wide_product, "load_kernel", counted)
    ours = plain_gradient(*problem, "bf16")
    assert sorted(kernels) == [False] * 4 + [True] * 3
    monkeypatch.setattr(gpu, "has_boxes", False)
    theirs = plain_gradient(*problem, "bf16")
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


def test_a_subsampled_bypass_is_added_where_it_lies(gpu, monkeypatch):
    """Spreading it first rounds it once more, by at most one part in 256."""
    problem, addend_of, found = small_problem(gpu, 64), wide_product.addend_of, []
    monkeypatch.setattr(wide_product, "addend_of", lambda *ops: found.append(addend_of(*ops)) or found[-1])
    ours = plain_gradient(*problem, "bf16")
    assert any(piece and (piece.frames == ABSENT).any() for piece in found)
    monkeypatch.setattr(wide_product, "addend_of", lambda *_: None)
    theirs = plain_gradient(*problem, "bf16")
    assert 0 < np.linalg.norm(ours - theirs) < np.linalg.norm(theirs) / 256
