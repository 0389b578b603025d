import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cudamatrix import add_maximum_grad
from cudamatrix.device import BFLOAT16
from cudamatrix.errors import ShapeError
from support.matrices import Embedded, normal


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 2**-22), (BFLOAT16, 2**-8)])
@given(
    shape=st.sampled_from([(0,), (1,), (4099,), (70000,), (3, 0), (33, 24), (5, 301), (2, 3, 8)]),
    margin=st.sampled_from([0, 1, 8]),
    slope=st.sampled_from([0, 0.2, -3]),
)
def test_matches_float64(device, dtype, rtol, shape, margin, slope):
    a, b = normal(0, shape, dtype), normal(1, shape, dtype)
    c, d = (normal(seed, shape).round().astype(dtype) for seed in (2, 3))  # many ties
    out = add_maximum_grad(*(Embedded(device, x, margin).view for x in (a, b, c, d)), slope=slope)
    expected = (a.astype(float) + b.astype(float)) * np.where(d <= c, slope, 1)
    assert_allclose(device.to_host(out).astype(float), expected, rtol=rtol, strict=True)


def test_special_values(device):
    a, b, c, d = map(
        device.array,
        np.float32([[np.inf, 1, 1, -0.0], [1, 1, 1, -0.0], [1, np.nan, 1, 0], [0, 0, np.nan, 1]]),
    )
    out = device.to_host(add_maximum_grad(a, b, c, d))
    assert_array_equal(out, [np.inf, 2, 2, 0])
    assert np.signbit(out[3])
    assert device.to_host(add_maximum_grad(a, b, c, d, slope=0))[0] == 0


def test_a_relu_is_captured_in_place(device):
    a, b, y = (normal(seed, (7, 16)) for seed in range(3))
    first, second, output = (Embedded(device, x, 4, 4) for x in (a, b, np.maximum(y, 0)))
    device.capture(
        lambda: add_maximum_grad(first.view, second.view, None, output.view, slope=0, out=first.view)
    )()
    assert_array_equal(first.result(), (a + b) * (y > 0))


def test_misfits_are_refused(device):
    x = device.zeros(4)
    for other in device.zeros(5), device.zeros(4, BFLOAT16):
        with pytest.raises(ShapeError, match="one kind"):
            add_maximum_grad(x, x, x, other)
    with pytest.raises(ShapeError, match="not float64"):
        add_maximum_grad(*[device.zeros(4, float)] * 4)
    with pytest.raises(ShapeError, match="out must be"):
        add_maximum_grad(x, x, x, x, out=device.zeros(8)[::2])
