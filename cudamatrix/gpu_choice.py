"""Finding a GPU for this process, or saying why there is none.

Jobs that start together all see the same free memory, so memory alone would send them to one card. Each job
therefore also holds a lock on a file named after its card and a seat number, and takes seat 0 of any roomy
card before seat 1 of the freest. The lock ends with the process. No card needs exclusive mode.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from cudamatrix.device import Device
from cudamatrix.errors import DeviceError

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 5
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # cudaError_t
_OUT_OF_MEMORY, _DEVICE_UNAVAILABLE = 2, 46
_MAJOR, _MINOR = 75, 76  # CUdevice_attribute
_OLDEST, _OLDEST_FOR_CUDA_13 = (7, 0), (7, 5)  # Volta and Turing


class NoDriverError(DeviceError):
    """The machine has no GPU to offer, so running on the CPU deserves no warning."""


def choose_gpu(index: int | None, *, wait: bool) -> Device:
    """Open GPU `index` (modulo their number) or the freest, and make it current. Raises `DeviceError`."""
    chosen = _first_that_opens(index, wait)
    from cudamatrix.gpu import open_gpu, runtime

    runtime.setDevice(chosen)
    return open_gpu(chosen)


@functools.cache
def _first_that_opens(index: int | None, wait: bool) -> int:
    """A process keeps its choice, and so its seat."""
    count = _count_gpus()
    from cudamatrix.gpu import runtime

    for attempt in itertools.count():
        for candidate in [index % count] if index is not None else _by_preference(count):
            try:
                runtime.setDevice(candidate)
                runtime.free(0)  # creates the context
                _check_card(runtime.getDeviceProperties(candidate), runtime.runtimeGetVersion())
                return candidate
            except runtime.CUDARuntimeError as error:
                if error.status not in (_OUT_OF_MEMORY, _DEVICE_UNAVAILABLE):
                    raise DeviceError(f"GPU {candidate} cannot be opened ({error})") from None
        if not wait:
            break
        if attempt == 0:
            logger.info("Every GPU is full or held by another process; waiting for one")
        time.sleep(_WAIT_SECONDS)
    raise DeviceError("every GPU is full or held by another process; --use-gpu=wait waits for one")


def _check_card(properties: dict[str, Any], cuda_version: int) -> None:
    name, capability = properties["name"].decode(), (properties["major"], properties["minor"])
    if capability < _OLDEST:
        raise DeviceError(f"the {name} is too old; use a Volta or newer card, or --use-gpu=no")
    if capability < _OLDEST_FOR_CUDA_13 and cuda_version >= 13000:
        raise DeviceError(
            f"CUDA 13 cannot compile for the {name}; uninstall cupy-cuda13x and use the [cuda12] extra"
        )


def _count_gpus() -> int:
    driver, capabilities = _driver()
    extra = "cuda13" if driver >= 13000 and all(c >= _OLDEST_FOR_CUDA_13 for c in capabilities) else "cuda12"
    try:
        from cudamatrix.gpu import runtime
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else "cannot be imported"
        raise DeviceError(f"CuPy {reason}; install this package with its [{extra}] extra") from None
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            raise NoDriverError("no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None
        if error.status == _INSUFFICIENT_DRIVER:
            raise DeviceError(
                f"the NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, too old for "
                "the installed CuPy; update the driver, or for CUDA 12 use the [cuda12] extra instead"
            ) from None
        raise DeviceError(f"CUDA cannot start ({error}); check nvidia-smi") from None


def _driver() -> tuple[int, list[tuple[int, int]]]:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor, and each card's compute
    capability. Needs no CuPy.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoDriverError("no NVIDIA driver was found; install one, or use --use-gpu=no") from None

    def ask(function: Any, *arguments: int) -> int:
        answer = ctypes.c_int()
        function(ctypes.byref(answer), *arguments)
        return answer.value

    driver.cuInit(0)
    cards = [ask(driver.cuDeviceGet, index) for index in range(ask(driver.cuDeviceGetCount))]
    attribute = functools.partial(ask, driver.cuDeviceGetAttribute)
    return ask(driver.cuDriverGetVersion), [(attribute(_MAJOR, c), attribute(_MINOR, c)) for c in cards]


def _by_preference(count: int) -> list[int]:
    """All GPUs: the one on which this job has taken a seat, then the others by free memory."""
    if count == 1:
        return [0]
    from cudamatrix.gpu import runtime

    cards = [runtime.deviceGetPCIBusId(index) for index in range(count)]
    free = {card: _free_bytes(card) for card in cards}
    seated = take_seat(free, Path(tempfile.gettempdir()))
    return sorted(range(count), key=lambda index: (cards[index] != seated, -free[cards[index]]))


def take_seat(free_bytes: dict[str, int], folder: Path) -> str:
    """Lock the lowest seat among the cards with at least half the freest one's memory; return the card."""
    import fcntl

    most = max(free_bytes.values())
    roomy = sorted(
        (card for card, free in free_bytes.items() if 2 * free >= most), key=lambda c: -free_bytes[c]
    )
    seats = ((card, seat) for seat in itertools.count() for card in roomy)
    while True:
        card, seat = next(seats)
        path = folder / f"cudamatrix-{os.getuid()}-{card}-{seat}.lock"
        try:
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        except OSError:  # a folder without locks leaves the choice to free memory
            return card
        else:
            return card


def _free_bytes(pci_bus_id: str) -> int:
    """Asks NVML, since asking CUDA would leave a context of several hundred megabytes on every card."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    card, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    nvml.nvmlInit_v2()
    if nvml.nvmlDeviceGetHandleByPciBusId_v2(pci_bus_id.encode(), ctypes.byref(card)) == 0:
        nvml.nvmlDeviceGetMemoryInfo(card, total_free_used)
    nvml.nvmlShutdown()
    return total_free_used[1]
