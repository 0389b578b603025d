"""Agreement with the compiled reference kernels, on inputs where they are sound. Needs a real GPU."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cudamatrix
from benchmarks.ops_originals import Originals
from support.matrices import normal


@pytest.fixture(scope="module")
def originals(gpu, test_data):
    if gpu.xp.__version__ == "emulated":
        pytest.skip("the emulator cannot run PTX")
    return Originals(gpu, test_data / "reference-kernels")


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (3, 2, 17, 23)])
@pytest.mark.parametrize("kernel, stride, padding", [((3, 3), (2, 2), (1, 1)), ((2, 5), (3, 1), (0, 2))])
def test_pooling(gpu, originals, shape, kernel, stride, padding):
    window = {"kernel": kernel, "stride": stride, "padding": padding}
    x = gpu.array(normal(0, shape).round(1))
    y, index = cudamatrix.max_pool2d(x, **window)
    dy = gpu.array(normal(1, y.shape))
    pool = originals.pooling(shape, y.shape, **window, count_include_pad=False)
    their_y, their_index = pool.max(x)
    assert_array_equal(y.get(), their_y.get())
    assert_array_equal(index.get(), their_index.get() % (shape[2] * shape[3]))
    dx = cudamatrix.max_pool2d_backward(dy, index, shape, **window)
    assert_allclose(dx.get(), pool.max_backward(dy, their_index).get(), atol=1e-6)  # their order varies
    for include in False, True:
        pool = originals.pooling(shape, y.shape, **window, count_include_pad=include)
        y = cudamatrix.avg_pool2d(x, **window, count_include_pad=include)
        assert_array_equal(y.get(), pool.average(x).get())
        dx = cudamatrix.avg_pool2d_backward(dy, shape, **window, count_include_pad=include)
        assert_allclose(dx.get(), pool.average_backward(dy).get(), atol=1e-6)


def test_cross_entropy(gpu, originals):
    one_hot = np.eye(1001, dtype=np.float32)[:300]
    logits, labels = gpu.array(normal(0, one_hot.shape) + 3 * one_hot), gpu.array(one_hot)
    loss, grad, correct = cudamatrix.softmax_cross_entropy(logits, labels)
    assert_allclose(grad.get(), originals.cross_entropy_grad(logits, labels).get(), atol=1e-6)
    assert_allclose(
        float(loss), float(originals.cross_entropy_loss(logits, labels)), rtol=1e-5
    )  # float32 atomics
    assert 0 < int(correct) == int(originals.cross_entropy_correct(logits, labels)) < 300


def test_maximum_grad(gpu, originals):
    inputs = [gpu.array(normal(seed, 8192).round(1)) for seed in range(4)]
    assert_array_equal(cudamatrix.add_maximum_grad(*inputs).get(), originals.add_maximum_grad(*inputs).get())


@pytest.mark.parametrize("highlights", ["blend", "rescale"])
def test_color(gpu, originals, highlights):
    matrix = [
        [1.6, -0.4, -0.2, 0.002],
        [-0.3, 1.5, -0.2, 0.002],
        [0.1, -0.7, 1.6, 0.002],
    ]  # max(v) stays above 0
    for difference, square, interleaved in itertools.product([False, True], repeat=3):
        mode = {"difference": difference, "square": square, "highlights": highlights}
        opts = cudamatrix.ColorOptions(matrix=matrix, gain=2, clip=(0.9, 0.5, 0.7), blend=0.6, **mode)
        shape = (100, 120, 3) if interleaved else (3, 100, 120)
        image = gpu.array(np.random.default_rng(0).integers(0, 65536, shape, np.uint16))
        ours = cudamatrix.color_matrix(image, opts, interleaved=interleaved)
        originals.color_in_place(image, opts, interleaved)
        assert_allclose(ours.get().astype(int), image.get().astype(int), atol=2, rtol=0)
