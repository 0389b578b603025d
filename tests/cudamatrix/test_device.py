"""Transfers, streams and capture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cudamatrix.blas import gemm
from cudamatrix.device import BFLOAT16, CPU, common_device, device_of
from cudamatrix.errors import DeviceError, ShapeError
from cudamatrix.workspace import Need, Workspace
from support.matrices import Embedded, normal


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, BFLOAT16])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_round_trips(device, dtype, shape):
    host = np.abs(normal(0, shape) * 9).astype(dtype)
    pinned, uploaded = device.pinned(shape, dtype), device.empty(shape, dtype)
    pinned[...] = host
    device.upload(uploaded, pinned)
    device.event().synchronize()
    for array in device.array(host), uploaded, *device.stage(np.asarray(host)):
        assert device_of(array) is device
        assert_array_equal(device.to_host(array), host, strict=True)
    assert not device.to_host(device.zeros(shape, dtype)).any()


def test_strided_arrays_travel_both_ways(device):
    host = normal(0, (4, 6), BFLOAT16)
    assert_array_equal(device.to_host(device.array(host.T)[1:, ::2]), host.T[1:, ::2])


def test_upload_refuses_a_mismatch(device):
    for destination in device.empty(5), device.empty(4, np.int32), device.empty(8)[::2]:
        with pytest.raises(ShapeError):
            device.upload(destination, np.zeros(4, np.float32))


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize(
    "shape, before", [((300,), 1), ((7, 5), 1), ((7, 16), 8), ((3, 70, 4), 2), ((0, 4), 1)]
)
def test_fill_zero_clears_only_the_view(device, dtype, shape, before):
    data = Embedded(device, normal(0, shape, dtype), before, 8)
    device.fill_zero(data.view)
    assert not data.result().any()


def test_arguments_on_two_devices_are_refused(gpu):
    with pytest.raises(DeviceError, match="different devices"):
        common_device(gpu.empty(1), CPU.empty(1))


def test_out_of_memory_is_recognised(device):
    with pytest.raises(device.out_of_memory):
        device.empty(2**48)


def test_a_captured_step_with_side_streams_replays(device):
    x, left, right = (device.array(np.eye(40, dtype=np.float32)) for _ in range(3))
    eye = device.array(np.eye(40, dtype=np.float32))
    with device.side_stream(13):  # entered outside the capture alone, so joining it inside does nothing
        pass

    def step():  # x = 2x + 3x, on streams whose first product is the captured one
        for stream, (part, alpha) in enumerate([(left, 2), (right, 3)], 11):
            with device.side_stream(stream):
                gemm(part, x, eye, alpha=alpha)
        for stream in 11, 12, 13:
            device.join(stream)
        device.fill_zero(x)
        gemm(x, left, eye, beta=1)
        gemm(x, right, eye, beta=1)

    replay = device.capture(step)
    assert_array_equal(device.to_host(x), np.eye(40))
    replay(), step(), replay()
    assert_array_equal(device.to_host(x), 125 * np.eye(40))


def test_repeated_work_is_done_each_time_and_captured_once(device):
    x, eye = (device.array(np.eye(40, dtype=np.float32)) for _ in range(2))
    key, calls = object(), []

    def add_one():
        calls.append(gemm(x, eye, eye, beta=1))

    for _ in range(4):
        device.repeat(key, add_one)
    assert len(calls) == (2 if device.is_gpu else 4)
    device.capture(lambda: device.repeat(key, add_one))()
    assert_array_equal(device.to_host(x), 6 * np.eye(40))


def test_any_thread_may_repeat_work_on_another_librarys_stream(gpu):
    x, eye = (gpu.array(np.eye(40, dtype=np.float32)) for _ in range(2))
    key, calls = object(), []
    for _ in range(4):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gpu.repeat_on, 0, key, lambda: calls.append(gemm(x, eye, eye, beta=1))).result()
    assert len(calls) == 2
    assert_array_equal(gpu.to_host(x), 5 * np.eye(40))


def test_a_workspace_is_one_allocation_once_its_need_is_known(gpu):
    need, memory, asked = Need(), gpu.empty(768, np.uint8), []

    def allocate(shape, dtype):
        asked.append(shape)
        return gpu.empty(shape, dtype)

    def run():
        workspace = Workspace(gpu, need, memory if need.size else None, allocate)

        def work():
            asked.append("work")
            workspace.allocate(3, np.int32)
            gpu.fill_zero(workspace.allocate((5, 8), np.float64))

        workspace.repeat(work)

    for _ in range(4):
        memory.fill(1)
        run()
    assert asked == ["work", 3, (5, 8), "work", "work"]
    assert need.size == 768
    assert_array_equal(gpu.to_host(memory), np.repeat([1, 0, 1], [256, 320, 192]))


def test_other_threads_may_allocate_and_stage_during_a_capture(gpu):
    host, data = normal(0, 3_000_017), gpu.array(np.ones(4, np.float32))
    staged = []

    def step():
        gpu.fill_zero(data[:2])
        with ThreadPoolExecutor(1) as pool:
            staged.extend(pool.submit(gpu.stage, host).result())
            pool.submit(gpu.pinned, 5_000_011).result()
        gpu.fill_zero(data[3:])

    gpu.capture(step)()
    assert_array_equal(gpu.to_host(data), [0, 0, 1, 0])
    assert_array_equal(gpu.to_host(staged[0]), host)


def test_a_failed_capture_leaves_the_device_usable(gpu):
    data = gpu.array(np.ones(4, np.float32))

    def step():
        with gpu.side_stream(0):
            gpu.fill_zero(data)
        raise threading.BrokenBarrierError

    with pytest.raises(threading.BrokenBarrierError):
        gpu.capture(step)

    def second_step():
        with gpu.side_stream(0):
            gpu.fill_zero(data[1:])
        gpu.join(0)

    gpu.capture(second_step)()
    assert_array_equal(gpu.to_host(data), [1, 0, 0, 0])
