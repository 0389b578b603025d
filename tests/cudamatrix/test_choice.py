"""Choosing a device, against a mock of the CUDA runtime."""

import functools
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
        self.current, self.capability, self.version = None, (9, 0), 12090

    def getDeviceCount(self):
        if self.count_status:
            raise CudaError(self.count_status)
        return 2

    def deviceGetPCIBusId(self, index):
        return f"card{index}"

    def setDevice(self, index):
        self.current = index

    def getDeviceProperties(self, index):
        return {"name": b"Card", "major": self.capability[0], "minor": self.capability[1]}

    def runtimeGetVersion(self):
        return self.version

    def free(self, pointer):
        if self.failures:
            raise CudaError(self.failures.pop(0))


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    mock = Runtime()
    monkeypatch.setitem(
        sys.modules, "cudamatrix.gpu", SimpleNamespace(runtime=mock, open_gpu="GPU {}".format)
    )
    monkeypatch.setattr(gpu_choice, "_first_that_opens", gpu_choice._first_that_opens.__wrapped__)
    monkeypatch.setattr(gpu_choice, "_driver", lambda: (12040, [mock.capability]))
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


@pytest.mark.parametrize(
    "driver, cards, extra",
    [(12040, [(9, 0)], "cuda12"), (13000, [(9, 0), (7, 5)], "cuda13"), (13000, [(9, 0), (7, 0)], "cuda12")],
)
def test_missing_cupy_names_the_extra_for_driver_and_cards(runtime, monkeypatch, driver, cards, extra):
    monkeypatch.setattr(gpu_choice, "_driver", lambda: (driver, cards))
    monkeypatch.delitem(sys.modules, "cudamatrix.gpu")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=rf"CuPy is not installed.*\[{extra}\]"):
        select_device("yes")


def test_a_card_that_cannot_be_compiled_for_is_refused(runtime):
    runtime.capability = (7, 0)
    assert select_device("yes", index=0) == "GPU 0"
    runtime.version = 13000
    with pytest.raises(DeviceError, match=r"\[cuda12\]"):
        select_device("yes")
    runtime.capability, runtime.version = (6, 1), 12090
    with pytest.raises(DeviceError, match="Volta or newer"):
        select_device("yes")


def test_a_repeated_choice_makes_its_card_current_again(runtime, monkeypatch):
    monkeypatch.setattr(gpu_choice, "_first_that_opens", functools.cache(gpu_choice._first_that_opens))
    for index, current in (0, 0), (1, 1), (0, 0), (None, 1), (0, 0), (None, 1):
        assert select_device("yes", index=index) == f"GPU {current}"
        assert runtime.current == current
