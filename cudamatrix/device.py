"""Where arrays live and work runs: the CPU (NumPy) or one GPU (CuPy).

`Device` is the CPU, on which streams, events and capture are trivial; `cudamatrix.gpu.Gpu` overrides it.
Nothing here imports CuPy unless a GPU is asked for and a driver is present.
"""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cudamatrix.errors import DeviceError, ShapeError

logger = logging.getLogger(__name__)

Array: TypeAlias = Any  # a NumPy or CuPy array
Shape: TypeAlias = int | tuple[int, ...]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_USE_GPU = {"yes": "yes", "true": "yes", "no": "no", "false": "no", "optional": "optional", "wait": "wait"}


class Event(Protocol):
    def synchronize(self) -> None:
        """Block the host until the work queued before the event is done."""


class Device:
    """The CPU, and the interface of every device. The limits are plain attributes that a test may lower."""

    is_gpu = False
    name = "CPU"
    xp: Any = np
    out_of_memory: tuple[type[Exception], ...] = (MemoryError,)

    shared_memory_per_block = 0  # bytes, static and dynamic together, with the opt-in
    num_multiprocessors = 0
    compute_capability = (0, 0)
    has_bfloat16 = False  # whether bfloat16 products run on tensor cores
    has_boxes = False  # whether kernels may use kernels/boxes.cuh

    def __repr__(self) -> str:
        return self.name

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        with self.selected():
            return self.xp.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        with self.selected():
            return self.xp.zeros(shape, dtype)

    def array(self, host: ArrayLike) -> Array:
        """A contiguous copy of `host` on this device."""
        return np.array(host, order="C")

    def stage(self, *hosts: np.ndarray) -> list[Array]:
        """As `array`, for a background thread: it neither waits for queued work nor disturbs a capture.

        Keep the results alive until the work that reads them is done. The CPU may return `hosts` themselves.
        """
        return [np.asarray(host, order="C") for host in hosts]

    def to_host(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """A contiguous NumPy copy of `array`, once the current stream has finished. It may go into `out`."""
        if out is None:
            return np.array(array, order="C")
        out[...] = array
        return out

    def pinned(self, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
        """An uninitialised host array that `upload` can send without waiting. Any thread may call this."""
        return np.empty(shape, dtype)

    def upload(self, destination: Array, host: np.ndarray) -> None:
        """Queue a copy between contiguous arrays of one size and dtype.

        A pinned `host` must stay alive and unchanged until a later `event()` has passed.
        """
        if destination.size != host.size or destination.dtype != host.dtype:
            raise ShapeError(f"cannot upload {describe(host)} into {describe(destination)}")
        if not (destination.flags.c_contiguous and host.flags.c_contiguous):
            raise ShapeError("upload takes contiguous arrays")
        self._upload(destination, host)

    def _upload(self, destination: Array, host: np.ndarray) -> None:
        destination[...] = host.reshape(destination.shape)

    def fill_zero(self, array: Array) -> None:
        """Clear an array that is contiguous or has contiguous rows. Capturable."""
        array.fill(0)

    def synchronize(self) -> None:
        """Block the host until the current stream has finished."""

    def event(self) -> Event:
        """Mark the present point of the current stream."""
        return self

    def selected(self) -> AbstractContextManager[Any]:
        """A context in which this thread's kernels go to this device.

        The thread that called `select_device` is always in it.
        """
        return nullcontext()

    def side_stream(self, name: Hashable, after: Event | None = None) -> AbstractContextManager[Any]:
        """A context whose work follows what the current stream holds now, and overlaps what it gets later.

        Given an earlier `event`, it follows only that. In a capture, side streams give way to the main one.
        """
        return nullcontext()

    def join(self, name: Hashable) -> None:
        """Make the current stream wait for a side stream. Does nothing if that has not been entered."""

    def capture(self, function: Callable[[], object]) -> Callable[[], object]:
        """Record the work that `function` queues, without doing it, and return a callable that does it.

        On a GPU the addresses and scalars are frozen, so the caller keeps the arrays alive. `function` must
        not synchronise, must not free what it allocates, and must join each side stream that it enters.
        """
        return function

    def repeat(self, key: Hashable, function: Callable[[], object]) -> None:
        """Queue the work of a capturable `function`, which `key` must fix with all its addresses.

        Work that comes again is captured, since a GPU then runs a row of short kernels closer together.
        """
        function()


CPU = Device()


def select_device(use_gpu: str | bool = "optional", *, index: int | None = None) -> Device:
    """Choose the device, and make it this thread's current one.

    use_gpu: `no`; `yes` (an error without a GPU); `optional` (the CPU without one); or `wait` (as `yes`, but
    wait while all are busy). `true` and `false` mean `yes` and `no`.
    index: a local rank, which takes that GPU modulo their number. By default a job takes the freest.
    """
    mode = _USE_GPU.get(str(use_gpu).lower())
    if mode is None:
        raise DeviceError(f"--use-gpu={use_gpu} is not valid; use yes, no, optional or wait")
    if mode == "no":
        return CPU
    from cudamatrix.gpu_choice import NoDriverError, choose_gpu

    try:
        return choose_gpu(index, wait=mode == "wait")
    except DeviceError as error:
        if mode != "optional":
            raise DeviceError(f"--use-gpu={mode}, but {error}") from None
        if not isinstance(error, NoDriverError):
            logger.warning("Not using a GPU: %s", error)
        return CPU


def device_of(array: Any) -> Device:
    """The device that holds a NumPy array, a CuPy array or a `CuMatrix`."""
    array = getattr(array, "array", array)
    if isinstance(array, np.ndarray):
        return CPU
    if _is_cupy(array):
        return _gpu(array.data.device_id)
    raise ShapeError(f"expected a NumPy array, a CuPy array or a CuMatrix, not {type(array).__name__}")


def common_device(*arrays: Any) -> Device:
    """The one device that holds all of `arrays`. None is skipped."""
    devices = {device_of(array) for array in arrays if array is not None}
    if len(devices) > 1:
        names = " and ".join(sorted(device.name for device in devices))
        raise DeviceError(f"the arguments are on different devices ({names}); move them to one")
    return devices.pop()


def as_array(data: Any) -> Array:
    """The NumPy or CuPy array over the memory of an array, a `CuMatrix` or any DLPack tensor."""
    data = getattr(data, "array", data)
    if isinstance(data, np.ndarray) or _is_cupy(data):
        return data
    if not hasattr(data, "__dlpack_device__"):
        raise ShapeError(f"expected a NumPy, CuPy or DLPack array, not {type(data).__name__}")
    kind, index = data.__dlpack_device__()
    if kind in (1, 3):  # DLPack's codes for ordinary and pinned host memory
        return np.from_dlpack(data)
    gpu = _gpu(index)
    with gpu.selected():
        return gpu.xp.from_dlpack(data)


def describe(array: Array) -> str:
    """An array's type and shape, for messages: `float32[3, 4]`."""
    return f"{array.dtype}{list(array.shape)}"


@functools.cache
def _gpu(index: int) -> Device:
    from cudamatrix.gpu import open_gpu

    return open_gpu(index)


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
