"""Loading and launching kernels, and the helpers of common.cuh."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cudamatrix.kernel import kernel_source, load_kernel, vector_width

PROBES = Path(__file__).with_name("probes.cu")
RECORD = np.dtype([("count", "i4"), ("scale", "f8")], align=True)


def test_headers_are_pasted_once_with_their_line_numbers(tmp_path):
    (tmp_path / "a.cuh").write_text('#pragma once\n#include "common.cuh"\nint from_a;\n')
    (tmp_path / "k.cu").write_text('#include "a.cuh"\n#include "common.cuh"\nint third_line;\n')
    source = kernel_source(tmp_path / "k.cu", FLAG=True, TYPE="bf16")
    assert source.startswith("#define FLAG 1\n#define TYPE bf16\n")
    assert source.count("struct bf16") == source.count("from_a") == 1
    assert "#include" not in source
    assert source.endswith('#line 3 "k.cu"\nint third_line;\n')


def test_arguments_arrive_with_their_types(gpu):
    out = gpu.empty(7, np.float64)
    record = np.array((5, 0.1), RECORD)[()]
    load_kernel(PROBES, "echo")(1, 1, out, -3, 0.5, True, np.int64(2**40), record, None)
    assert_array_equal(gpu.to_host(out), [-3, 0.5, 1, 2**40, 5, 0.1, 1])


def test_host_arrays_and_oversized_integers_are_refused(gpu):
    kernel = load_kernel(PROBES, "reverse_through_shared")
    with pytest.raises(TypeError, match="host array"):
        kernel(1, 1, np.zeros(1, np.float32), 1)
    with pytest.raises(OverflowError):
        kernel(1, 1, gpu.zeros(1), 2**31)


def test_all_of_shared_memory_can_be_used(gpu):
    host = np.arange(gpu.shared_memory_per_block // 4, dtype=np.float32)
    data = gpu.array(host)
    load_kernel(PROBES, "reverse_through_shared")(1, 96, data, host.size, shared_bytes=host.nbytes)
    assert_array_equal(gpu.to_host(data), host[::-1])


@pytest.mark.parametrize("block", [(32, 1), (8, 12), (1024, 1)])
def test_every_thread_gets_the_reductions(gpu, block):
    host = np.random.default_rng(0).standard_normal((3, block[0] * block[1]), np.float32) - 5
    out = gpu.empty((*host.shape, 4))
    load_kernel(PROBES, "reduce")(3, block, gpu.array(host), out)
    warps = host.reshape(3, -1, 32)
    expected = [
        warps.sum(2).repeat(32, 1),
        warps.max(2).repeat(32, 1),
        host.sum(1)[:, None],
        host.max(1)[:, None],
    ]
    assert_allclose(gpu.to_host(out), np.stack(np.broadcast_arrays(*expected), -1), rtol=1e-6)  # float32 sums


def test_vector_width_sees_offsets_strides_and_lengths(gpu):
    data = gpu.empty((4, 24))
    assert vector_width(data, None, limit=8) == 8
    assert (
        vector_width(data[:, 2:10])
        == vector_width(data[:, :6])
        == vector_width(gpu.empty((4, 6))[:, :4])
        == 2
    )
    assert vector_width(data, data[:, 1:5]) == 1


def test_a_new_process_loads_from_the_disk_cache(gpu, command_env, tmp_path):
    script = (
        "import sys, pathlib, cudamatrix.device as d, cudamatrix.kernel as k; d.select_device('yes');"
        "k.load_kernel(pathlib.Path(sys.argv[1]), 'echo')._function"
    )
    env = command_env | {"CUPY_CACHE_DIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    listings = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script, PROBES], env=env, check=True)
        listings.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()})
    assert listings[0] and listings[0] == listings[1]
