"""Choosing a device, against a mock of the CUDA runtime."""

import logging
import sys
from types import SimpleNamespace

import pytest

from cudamatrix import gpu_choice
from cudamatrix.device import CPU, select_device
from cudamatrix.errors import DeviceError


class CudaError(RuntimeError):
    def __init__(self, status):
        self.status = status


class Runtime:
    """Two cards, of which the second is the freer. `failures` are the statuses of the next openings."""

    CUDARuntimeError = CudaError

    def __init__(self):
        self.failures, self.count_status = [], 0

    def getDeviceCount(self):
        if self.count_status:
            raise CudaError(self.count_status)
        return 2

    def deviceGetPCIBusId(self, index):
        return f"card{index}"

    def setDevice(self, index):
        pass

    def free(self, pointer):
        if self.failures:
            raise CudaError(self.failures.pop(0))


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    mock = Runtime()
    monkeypatch.setitem(
        sys.modules, "cudamatrix.gpu", SimpleNamespace(runtime=mock, open_gpu="GPU {}".format)
    )
    monkeypatch.setattr(gpu_choice, "choose_gpu", gpu_choice.choose_gpu.__wrapped__)
    monkeypatch.setattr(gpu_choice, "_driver_version", lambda: 12040)
    monkeypatch.setattr(gpu_choice, "_free_bytes", {"card0": 70, "card1": 80}.get)
    monkeypatch.setattr(gpu_choice, "_WAIT_SECONDS", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return mock


def test_spellings(runtime):
    assert select_device("no") is select_device("false") is select_device(False) is CPU
    assert select_device("true", index=0) == select_device("yes", index=2) == "GPU 0"
    with pytest.raises(DeviceError, match="yes, no, optional or wait"):
        select_device("maybe")


def test_concurrent_jobs_spread_from_the_freest(runtime):
    assert [select_device("yes") for _ in range(4)] == ["GPU 1", "GPU 0", "GPU 1", "GPU 0"]


def test_a_nearly_full_card_is_passed_over(tmp_path):
    assert [gpu_choice.take_seat({"full": 5, "empty": 80}, tmp_path) for _ in range(2)] == ["empty"] * 2


def test_busy_cards(runtime):
    runtime.failures = [46]
    assert select_device("yes") == "GPU 0"
    runtime.failures = [46, 2]
    with pytest.raises(DeviceError, match="--use-gpu=wait"):
        select_device("yes")
    runtime.failures = [46] * 7
    assert select_device("wait").startswith("GPU")
    assert not runtime.failures


@pytest.mark.parametrize(
    "status, message, warns", [(35, "CUDA 12.4, too old", True), (100, "no GPU is visible", False)]
)
def test_an_unusable_gpu_is_an_error_unless_optional(runtime, caplog, status, message, warns):
    runtime.count_status = status
    for mode in "yes", "wait":
        with pytest.raises(DeviceError, match=message):
            select_device(mode)
    with caplog.at_level(logging.WARNING):
        assert select_device("optional") is CPU
    assert (message in caplog.text) == warns


def test_missing_cupy_names_the_extra_for_the_driver(runtime, monkeypatch):
    monkeypatch.delitem(sys.modules, "cudamatrix.gpu")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"CuPy is not installed.*\[cuda12\]"):
        select_device("yes")
