"""Many products in one launch, and projections with their energies, on whole numbers whose sums are exact."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chain.nnet.buffers import Arena, Buffer, padded
from chain.nnet.executor import Executor
from chain.nnet.ops.basic import Product
from chain.nnet.ops.outer_products import OuterProducts, Stack
from chain.nnet.ops.preconditioner import ENERGY_PARTS, ROWS, MeasureEnergies, Samples
from cudamatrix.device import BFLOAT16


def whole_numbers(device, rng, rows, cols, dtype=BFLOAT16):
    """On the host, and on the device with NaN between the rows."""
    host = np.full((rows, padded(cols) + 8), np.nan)
    host[:, :cols] = rng.integers(-2, 3, (rows, cols))
    return host[:, :cols], device.array(host.astype(dtype))[:, :cols]


def check_products(device, shapes, dtype):
    rng, products, expected = np.random.default_rng(0), [], []
    for rows, left, right in shapes:
        (a, on_left), (b, on_right) = (whole_numbers(device, rng, rows, n, dtype) for n in (left, right))
        products.append(Product(device.zeros((left, right + 3))[:, :right], on_left, on_right, True))
        expected.append(a.T @ b)
    executor = Executor(device, Arena(device), tf32=False)
    launch = executor.bind([OuterProducts(products)])
    for _ in range(2):  # the counters of the first launch must serve the second
        launch()
        for product, wanted in zip(products, expected, strict=True):
            assert_array_equal(device.to_host(product.target), wanted)
            device.fill_zero(product.target)


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 140), st.integers(1, 32)), min_size=1, max_size=3)
)
def test_narrow_products(device, shapes):
    shapes += [(rows, right, left) for rows, left, right in shapes[:1]]
    check_products(device, shapes, BFLOAT16 if device.is_gpu else np.float32)


@pytest.mark.parametrize("has_boxes", [False, True])
def test_wide_products_and_long_ones_in_runs(gpu, monkeypatch, has_boxes):
    monkeypatch.setattr(gpu, "has_boxes", has_boxes and gpu.has_boxes)
    check_products(gpu, [(70, 328, 340), (1500, 72, 90), (17, 360, 356), (9, 400, 392)], BFLOAT16)


@pytest.mark.parametrize(("count", "rows", "cols"), [(1, 5, 16), (2, 16, 136), (3, 48, 8), (2, 13, 24)])
def test_a_stack_goes_to_its_parts_alone(device, count, rows, cols):
    rng, dtype = np.random.default_rng(0), BFLOAT16 if device.is_gpu else np.float32
    (a, left), (b, right) = (whole_numbers(device, rng, 70, n, dtype) for n in (count * padded(rows), cols))
    target, expected = device.zeros((rows + 1, count, cols + 3)), np.zeros((rows + 1, count, cols + 3))
    expected[:rows, :, :cols] = (a.T @ b).reshape(count, -1, cols)[:, :rows].swapaxes(0, 1)
    stack = Stack([target[:rows, k, :cols] for k in range(count)], left, right)
    Executor(device, Arena(device), tf32=False).bind([OuterProducts([stack])])()
    assert_array_equal(device.to_host(target), expected)


@pytest.mark.parametrize("rows, cols, rank", [(1, 8, 8), (300, 72, 24), (45, 40, 96), (45, 13, 8)])
def test_projection_and_energies(gpu, rows, cols, rank):
    rng, executor = np.random.default_rng(0), Executor(gpu, Arena(gpu), tf32=False)
    (x, values), (w, directions) = (whole_numbers(gpu, rng, n, cols) for n in (rows, rank))
    weights, h = rng.integers(1, 3, rank), Buffer(rows, rank, BFLOAT16).whole
    side = SimpleNamespace(
        weights=gpu.array(weights.astype("f4")),
        energies=gpu.array(np.ones((2, ENERGY_PARTS), "f4")),
        summary=gpu.zeros(4, "f8"),
    )
    executor.bind([MeasureEnergies([Samples(side, [values], [h], (values, directions))])])()
    assert_array_equal(gpu.to_host(executor.array(h)).astype(float), x @ w.T)
    assert gpu.to_host(side.energies).sum(1).tolist() == [(x**2).sum(), ((x @ w.T) ** 2 * weights).sum()]
    assert gpu.to_host(side.summary)[ROWS] == rows
