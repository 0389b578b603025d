import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cudamatrix import CuMatrix, avg_pool2d, avg_pool2d_backward, max_pool2d, max_pool2d_backward, pooling
from cudamatrix.device import BFLOAT16
from cudamatrix.errors import ShapeError
from cudamatrix.row_pooling import RowPooling
from support.matrices import Embedded, normal

# Each with an input width that allows vectors, and one that does not.
WINDOWS = [
    ({"kernel": (3, 3), "stride": (2, 2), "padding": (1, 1)}, [16, 13]),
    ({"kernel": (2, 5), "stride": (3, 1), "padding": (0, 2)}, [8]),
    ({"kernel": (2, 2), "stride": (1, 3), "padding": (3, 3)}, [8, 9]),  # gaps, and windows of padding alone
    ({"kernel": (4, 11), "stride": (1, 1), "padding": (2, 1)}, [12]),  # too large to unroll
]
CASES = [(window, width) for window, widths in WINDOWS for width in widths]


def windows(shape, kernel, stride, padding):
    """Yields each output's (i, j), and the positions in a plane of its taps, in scan order."""
    axes = [
        [range(max(start, 0), min(start + k, size)) for start in range(-p, size + p - k + 1, s)]
        for size, k, s, p in zip(shape[2:], kernel, stride, padding, strict=True)
    ]
    for (i, rows), (j, cols) in itertools.product(*map(enumerate, axes)):
        yield (i, j), [row * shape[3] + col for row in rows for col in cols]


def max_reference(x, dy, window):
    y, index, dx = np.full(dy.shape, -np.inf), np.full(dy.shape, -1), np.zeros(x.shape)
    for plane, (output, taps) in itertools.product(np.ndindex(x.shape[:2]), windows(x.shape, **window)):
        if taps:
            values, at = x[plane].flat[taps], plane + output
            winner = np.flatnonzero(np.isnan(values))[-1] if np.isnan(values).any() else values.argmax()
            y[at], index[at] = values[winner], taps[winner]
            dx[plane].flat[taps[winner]] += dy[at]
    return y, index, dx


def average_reference(x, dy, window, count_include_pad):
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    for plane, (output, taps) in itertools.product(np.ndindex(x.shape[:2]), windows(x.shape, **window)):
        count = np.prod(window["kernel"]) if count_include_pad else max(len(taps), 1)
        y[plane + output] = x[plane].flat[taps].sum(dtype=float) / count
        dx[plane].flat[taps] += float(dy[plane + output]) / count
    return y, dx


@pytest.mark.parametrize("window, width", CASES)
@settings(max_examples=8)
@given(batch=st.integers(0, 2), height=st.integers(2, 9), margin=st.integers(0, 1), seed=st.integers(0, 99))
def test_max_pooling(device, window, width, batch, height, margin, seed):
    values, odds = (
        np.float32([-np.inf, -3.4028235e38, -1, 0, 1, 2, np.nan]),
        [0.4, 0.2, 0.1, 0.1, 0.1, 0.08, 0.02],
    )
    x = np.random.default_rng(seed).choice(values, (batch, 3, height, width), p=odds)
    y, index = max_pool2d(Embedded(device, x, margin).view, **window)
    dy = normal(seed, y.shape)
    dx = max_pool2d_backward(Embedded(device, dy, margin).view, index, x.shape, **window)
    expected = max_reference(x, dy, window)
    assert y.shape[2:] == tuple(n + 1 for n in max(windows(x.shape, **window))[0])
    assert_array_equal(device.to_host(y), expected[0])
    assert_array_equal(device.to_host(index), expected[1])
    assert_allclose(device.to_host(dx), expected[2], atol=5e-6)  # float32 sums of up to 44 terms


@pytest.mark.parametrize("window, width", CASES)
@settings(max_examples=8)
@given(batch=st.integers(0, 2), height=st.integers(2, 9), include=st.booleans(), seed=st.integers(0, 99))
def test_average_pooling(device, window, width, batch, height, include, seed):
    x = normal(seed, (batch, 3, height, width))
    x[:, 0, 0, 0], x[:, 1, -1, -1] = np.nan, np.inf
    y = avg_pool2d(device.array(x), **window, count_include_pad=include)
    dy = normal(seed + 1, y.shape)
    dy[:, 0, 0, 0] = np.nan
    dx = avg_pool2d_backward(device.array(dy), x.shape, **window, count_include_pad=include)
    for actual, expected in zip((y, dx), average_reference(x, dy, window, include), strict=True):
        assert_allclose(device.to_host(actual), expected, atol=1e-6)


def test_backward_passes_give_the_same_bits_on_both_devices(gpu):
    window = WINDOWS[0][0]
    x, dy = normal(0, (3, 5, 31, 32)), normal(1, (3, 5, 16, 16))
    index = max_pool2d(x, **window)[1]
    assert_array_equal(
        gpu.to_host(max_pool2d_backward(gpu.array(dy), gpu.array(index), x.shape, **window)),
        max_pool2d_backward(dy, index, x.shape, **window),
    )
    on_gpu = gpu.to_host(avg_pool2d_backward(gpu.array(dy), x.shape, **window))
    assert_array_equal(on_gpu, avg_pool2d_backward(dy, x.shape, **window))


def test_many_planes_are_divided_among_launches(gpu, monkeypatch):
    monkeypatch.setattr(pooling, "_MAX_INDEX", 200)
    x = normal(0, (5, 9, 8, 16))
    y, index = max_pool2d(gpu.array(x), **WINDOWS[0][0])
    for actual, expected in zip((y, index), max_pool2d(x, **WINDOWS[0][0]), strict=True):
        assert_array_equal(gpu.to_host(actual), expected)


def test_an_index_outside_its_window_is_ignored(device):
    index = device.array(np.int32([[[[2**31 - 1, 0], [-5, 15]]]]))
    dx = max_pool2d_backward(device.array(np.ones((1, 1, 2, 2), np.float32)), index, (1, 1, 4, 4), kernel=2)
    assert_array_equal(np.flatnonzero(device.to_host(dx)), [15])


def test_misfits_are_refused(device):
    x = device.zeros((1, 1, 4, 4))
    for misuse, message in [
        (lambda: max_pool2d(x[0], kernel=2), "x must be float32"),
        (lambda: avg_pool2d(device.zeros(x.shape, float), kernel=2), "x must be float32"),
        (lambda: max_pool2d(x, kernel=(5, 1)), "does not fit"),
        (lambda: max_pool2d(x, kernel=2, stride=0), "stride must be"),
        (lambda: max_pool2d(x, kernel=(1, 2, 3)), "kernel must be"),
        (lambda: avg_pool2d(x, kernel=2, padding=-1), "padding must be"),
        (lambda: avg_pool2d(x, kernel=2, padding=2**16), "too large"),
        (lambda: avg_pool2d_backward(x, x.shape, kernel=2), r"gives \[1, 1, 2, 2\]"),
        (lambda: max_pool2d_backward(x, x, x.shape, kernel=1), "index must be int32"),
        (lambda: RowPooling((2, 2, 1), (3, 1), (1, 1)), "must fit"),
        (lambda: RowPooling((2, 2, 1), (2, 1), (1, 1)).forward(*[CuMatrix(x[0, 0])] * 2), "needs"),
    ]:
        with pytest.raises(ShapeError, match=message):
            misuse()


@pytest.mark.parametrize("dtype, channels", [(np.float32, 3), (np.float32, 8), (BFLOAT16, 4)])
@given(rows=st.integers(0, 4), sizes=st.tuples(*[st.integers(1, 3)] * 6))
def test_row_pooling_gives_every_tie_the_gradient(device, dtype, channels, rows, sizes):
    kernel, stride = sizes[:2], sizes[2:4]
    pool = RowPooling((kernel[0] + sizes[4] - 1, kernel[1] + 2 * sizes[5], channels), kernel, stride)
    x, dy = normal(0, (rows, *pool.image)).round(), normal(1, (rows, *pool.pooled)).round(0)
    y, dx = np.zeros_like(dy), np.zeros_like(x)
    for i, j in np.ndindex(pool.pooled[:2]):
        taps = np.s_[:, i * stride[0] : i * stride[0] + kernel[0], j * stride[1] : j * stride[1] + kernel[1]]
        y[:, i, j] = x[taps].max(axis=(1, 2))
        dx[taps] += (x[taps] == y[:, i, j, None, None]) * dy[:, i, j, None, None]
    flat = [a.reshape(rows, np.prod(a.shape[1:])) for a in (x, y, dy, dx)]
    held = [
        Embedded(device, (a + is_output).astype(dtype), 4, 4)
        for a, is_output in zip(flat, [0, 9, 0, 9], strict=True)
    ]
    matrices = [CuMatrix(item.view) for item in held]
    device.capture(lambda: (pool.forward(*matrices[:2]), pool.backward(*matrices)))()
    for item, expected in zip(held, flat, strict=True):
        assert_array_equal(item.result().astype(float), expected)
