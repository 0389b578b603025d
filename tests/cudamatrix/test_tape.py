"""Recording launches, and replaying them over other memory."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cudamatrix.kernel import load_kernel, struct
from cudamatrix.matrix import CuMatrix
from cudamatrix.tape import Tape

PROBES = Path(__file__).with_name("probes.cu")


def replay(gpu, tape, *arrays):
    scratch = gpu.empty(tape.scratch_bytes, np.uint8)
    tape(0, *(0 if array is None else array.data.ptr for array in (scratch, *arrays)))


def test_operands_and_scratch_move_and_other_arrays_stay(gpu):
    constant = gpu.array(np.float32([[7, 8]]))

    def function(allocate, source, absent, destination):
        assert absent is None
        first, second = (CuMatrix(allocate((1, 5))) for _ in range(2))
        first.copy_from(CuMatrix(source[1:]))
        second.copy_from(CuMatrix(source[:1]))
        load_kernel(PROBES, "reverse_through_shared")(1, 32, first, 5, shared_bytes=20)
        gpu.fill_zero(destination)
        for row, matrix in enumerate((first, second, CuMatrix(constant))):
            CuMatrix(destination[row : row + 1, : matrix.num_cols]).copy_from(matrix)

    tape = Tape(gpu, function, [((2, 5), np.float32), None, ((3, 5), np.float32)])
    sources = np.random.default_rng(0).random((3, 2, 5), np.float32)
    pairs = [(gpu.array(source), gpu.array(np.ones((3, 5), np.float32))) for source in sources]
    for source, destination in pairs:
        replay(gpu, tape, source, None, destination)
    for source, (_, destination) in zip(sources, pairs, strict=True):
        assert_array_equal(gpu.to_host(destination), [source[1, ::-1], source[0], [7, 8, 0, 0, 0]])


@given(
    st.integers(-(2**31), 2**31 - 1),
    st.floats(width=32, allow_nan=False, allow_subnormal=False),
    st.integers(-(2**53), 2**53),
    st.floats(allow_nan=False),
)
def test_no_number_is_taken_for_an_address(gpu, integer, real, wide, double):
    def function(_, out):
        record = struct(integer, np.uint64(np.float64(double).view(np.uint64)))
        load_kernel(PROBES, "echo")(1, 1, out, integer, real, True, np.int64(wide), record, None)

    replay(gpu, Tape(gpu, function, [(7, np.float64)]), out := gpu.empty(7, np.float64))
    assert_array_equal(gpu.to_host(out), [integer, real, 1, wide, integer, double, 1])


def test_a_thread_that_has_not_used_the_gpu_can_replay(gpu):
    tape, array = (
        Tape(gpu, lambda _, a: gpu.fill_zero(a), [(3, np.float32)]),
        gpu.array(np.ones(3, np.float32)),
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tape, 0, 0, array.data.ptr).result()
    assert not gpu.to_host(array).any()


def test_launches_run_again_after_a_recording_fails(gpu):
    with pytest.raises(ZeroDivisionError):
        Tape(gpu, lambda _: 1 / 0, [])
    gpu.fill_zero(array := gpu.array(np.ones(3, np.float32)))
    assert not gpu.to_host(array).any()
