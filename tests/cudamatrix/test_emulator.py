"""The emulator finds each fault that its README lists."""

from pathlib import Path

import numpy as np
import pytest

from cudamatrix.device import BFLOAT16
from cudamatrix.kernel import load_kernel
from cudamatrix.matrix import CuMatrix

PROBES = Path(__file__).with_name("probes.cu")


@pytest.fixture
def emulator(gpu):
    if gpu.xp.__version__ != "emulated":
        pytest.skip("tests the emulator")
    return gpu


def test_bad_launches(emulator):
    reverse, data = load_kernel(PROBES, "reverse_through_shared"), emulator.zeros(8)
    for arguments in [(data,), (data, 8.0), (data, np.int64(8)), (8, 8)]:
        with pytest.raises(TypeError, match="argument"):
            reverse(1, 32, *arguments, shared_bytes=32)
    for grid, block in [((1, 65536), 32), (1, 256)]:
        with pytest.raises(RuntimeError, match="out of range"):
            reverse(grid, block, data, 8, shared_bytes=32)


def test_bad_accesses(emulator):
    reverse = load_kernel(PROBES, "reverse_through_shared")
    with pytest.raises(RuntimeError, match="past the end of dynamic shared"):
        reverse(1, 32, emulator.zeros(8), 8, shared_bytes=28)
    with pytest.raises(RuntimeError, match="outside an allocation"):
        reverse(1, 32, emulator.zeros(8), 9, shared_bytes=36)
    with pytest.raises(RuntimeError, match=r"misaligned access at common\.cuh"):
        load_kernel(PROBES, "reduce")(1, 32, emulator.zeros(32), emulator.zeros(129)[1:])


def test_bad_barriers(emulator):
    out = emulator.zeros(64)
    load_kernel(PROBES, "racy")(1, 64, out)
    assert np.isnan(emulator.to_host(out)).any()
    with pytest.raises(RuntimeError, match="never comes"):
        load_kernel(PROBES, "divergent")(1, 32, out)


def test_bad_uses_of_arrays(emulator):
    data = emulator.empty(3)
    assert np.isnan(emulator.to_host(data)).all()
    for misuse in [lambda: np.asarray(data), lambda: data + np.ones(3), lambda: data.astype(BFLOAT16) * 2]:
        with pytest.raises(TypeError):
            misuse()


def test_bad_captures(emulator):
    data = emulator.zeros(3)

    def unjoined():
        with emulator.side_stream(0):
            emulator.fill_zero(data)

    for step in [emulator.synchronize, data.get, lambda: data + 1, lambda: emulator.array([1]), unjoined]:
        with pytest.raises(RuntimeError, match="capture"):
            emulator.capture(step)
    with pytest.raises(RuntimeError, match="freed"):
        emulator.capture(lambda: emulator.fill_zero(emulator.empty(3)))()


def test_a_replay_exposes_a_late_join(emulator):
    a, b = CuMatrix(emulator.array(np.ones((1, 1), np.float32))), CuMatrix.zeros(emulator, 1, 1)

    def step():
        with emulator.side_stream(0):
            a.set_zero()
        b.copy_from(a)
        emulator.join(0)

    emulator.capture(step)()
    assert float(b.array[0, 0]) == 1
