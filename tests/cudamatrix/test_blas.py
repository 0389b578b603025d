import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cudamatrix import blas, threads
from cudamatrix.blas import gemm
from cudamatrix.device import BFLOAT16, CPU
from cudamatrix.errors import ShapeError
from support.matrices import Embedded, normal

sizes = st.integers(0, 45)


def check_product(
    device, dtypes, batch, m, n, k, transposes, beta, margin, tolerance, share_b=False, **options
):
    a = normal(0, (*batch, k, m) if transposes[0] else (*batch, m, k), dtypes[0])
    b = normal(1, (() if share_b else batch) + ((n, k) if transposes[1] else (k, n)), dtypes[0])
    c = normal(2, (*batch, m, n), dtypes[1]) if beta else np.full((*batch, m, n), np.nan, dtypes[1])
    views = [Embedded(device, x, margin, margin) for x in (c, a, b)]
    options |= {"transpose_a": transposes[0], "transpose_b": transposes[1]}
    gemm(*(x.view for x in views), alpha=0.5, beta=beta, **options)
    left, right = (
        x.astype(float).mT if t else x.astype(float) for x, t in zip((a, b), transposes, strict=True)
    )
    expected = 0.5 * left @ right + (beta * c.astype(float) if beta else 0)
    assert_allclose(views[0].result().astype(float), expected, **tolerance)


@pytest.mark.parametrize(
    "dtypes, tolerance",
    [
        ((np.float32, np.float32), {"atol": 2e-5}),  # float32 sums of 45 terms
        ((BFLOAT16, np.float32), {"atol": 2e-5}),
        ((BFLOAT16, BFLOAT16), {"atol": 2e-5, "rtol": 2**-8}),  # and one rounding
        ((np.float64, np.float64), {"atol": 1e-13}),
    ],
)
@given(
    shape=st.tuples(st.sampled_from([(), (1,), (3,)]), sizes, sizes, sizes),
    transposes=st.tuples(st.booleans(), st.booleans()),
    beta=st.sampled_from([0, 1, -0.25]),
    margin=st.sampled_from([0, 1, 8]),
    share_b=st.booleans(),
)
def test_product_matches_float64(device, dtypes, tolerance, shape, transposes, beta, margin, share_b):
    check_product(device, dtypes, *shape, transposes, beta, margin, tolerance, share_b)


def test_long_bfloat16_sums_are_rounded_once(device):
    tolerance = {"atol": 5e-3, "rtol": 2**-8}  # partial sums rounded to bfloat16 would be off by 0.1
    check_product(device, (BFLOAT16, BFLOAT16), (), 16, 16, 32768, (True, False), 0, 0, tolerance)


def test_tf32_is_used_only_on_request(gpu):
    arguments = gpu, (np.float32, np.float32), (), 256, 256, 256, (False, False), 0, 0
    check_product(*arguments, {"atol": 1e-4})
    check_product(*arguments, {"atol": 5e-2}, tf32=True)  # 11-bit inputs


@pytest.mark.parametrize("shape", [((), 31, 7, 5), ((), 7, 31, 5), ((4,), 3, 3, 3)])
@pytest.mark.parametrize("transposes", [(False, True), (True, False)])
def test_the_cpu_divides_a_product_among_threads(monkeypatch, shape, transposes):
    pool = threads._Pool(2)
    monkeypatch.setattr(threads, "num_threads", lambda: 3)
    monkeypatch.setattr(threads, "_pool", lambda: pool)
    monkeypatch.setattr(blas, "_MULTIPLIES_PER_THREAD", 0)
    check_product(CPU, (np.float32, np.float32), *shape, transposes, 2, 3, {"atol": 1e-5})


def test_the_cpu_takes_no_temporaries():
    c, a, b = (np.ones((300, 310), np.float32)[:, 5:305] for _ in range(3))
    gemm(c, a, b)
    tracemalloc.start()
    gemm(c, a, b, alpha=2, beta=1, transpose_a=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < c.nbytes / 10
    assert_array_equal(c, 900)


def test_misfits_are_refused(device):
    square = device.zeros((4, 4))
    for c, a, message in [
        (square, device.zeros((4, 3)), r"float32\[4, 3\] @ float32\[4, 4\] does not give"),
        (square, device.zeros((2, 4, 4)), "does not give"),
        (square, device.zeros(4), "2-D or 3-D"),
        (square, square.T, "not contiguous"),
        (square, device.zeros((4, 4), BFLOAT16), "convert them"),
        (device.zeros((4, 4), BFLOAT16), square, "convert them"),
    ]:
        with pytest.raises(ShapeError, match=message):
            gemm(c, a, square)
