"""A CUDA device, through CuPy. Importing this module imports CuPy."""

from __future__ import annotations

import functools
import importlib
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cudamatrix.cache import cache_folder
from cudamatrix.device import Array, Device, Event, Shape, describe
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import KERNELS, ceil_div, load_kernel


def _import_cupy() -> Any:
    """CuPy makes its cache folder as it is imported, and fails if it cannot."""
    if folder := cache_folder("CUPY_CACHE_DIR", "cupy"):
        os.environ["CUPY_CACHE_DIR"] = str(folder)
    else:
        os.environ.update(CUPY_CACHE_DIR=os.sep, CUPY_CACHE_IN_MEMORY="1")
    return importlib.import_module("cupy")


cupy = _import_cupy()
runtime = cupy.cuda.runtime


class Gpu(Device):
    """See `Device` for what each method promises."""

    is_gpu = True
    xp = cupy

    def __init__(self, index: int) -> None:
        def attribute(name: str) -> int:
            return runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), index)

        properties = runtime.getDeviceProperties(index)
        self.index = index
        self.name = f"{properties['name'].decode()} (GPU {index})"
        self.compute_capability = (properties["major"], properties["minor"])
        self.shared_memory_per_block = attribute("MaxSharedMemoryPerBlockOptin")
        self.num_multiprocessors = attribute("MultiProcessorCount")
        self.has_bfloat16 = self.compute_capability >= (8, 0)
        # An older NVRTC does not let our choice of architecture go before CuPy's.
        self.has_boxes = self.compute_capability == (9, 0) and cupy.cuda.nvrtc.getVersion() >= (12, 9)
        # Streams that do not wait for the default stream, which other threads may use during a capture.
        stream = functools.partial(cupy.cuda.Stream, non_blocking=True)
        with self.selected():
            self._staging_stream, self._capture_stream = stream(), stream(priority=-1)
        self._streams: dict[Hashable, Any] = defaultdict(stream)
        self._entered: set[Hashable] = set()
        self._capturing = threading.Lock()

    def array(self, host: ArrayLike) -> Array:
        host = np.asarray(host, order="C")
        array = self.empty(host.shape, host.dtype)
        with self.selected():
            self._upload(array, host)
            self.synchronize()
        return array

    def stage(self, *hosts: np.ndarray) -> list[Array]:
        with self.selected(), self._staging_stream:
            copies = [self.pinned(host.shape, host.dtype) for host in hosts]
            arrays = [self.empty(host.shape, host.dtype) for host in hosts]
            for host, pinned, array in zip(hosts, copies, arrays, strict=True):
                pinned[...] = host
                self._upload(array, pinned)
            self.event().synchronize()
        return arrays

    def to_host(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        return array.get(out=out)

    def pinned(self, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
        size = math.prod(shape) if isinstance(shape, tuple) else shape
        with self.selected():
            memory = cupy.cuda.alloc_pinned_memory(max(1, size * np.dtype(dtype).itemsize))
        return np.frombuffer(memory, dtype, size).reshape(shape)

    def _upload(self, destination: Array, host: np.ndarray) -> None:
        destination.data.copy_from_host_async(host.ctypes.data, host.nbytes)

    def fill_zero(self, array: Array) -> None:
        if array.flags.c_contiguous:
            array.data.memset_async(0, array.nbytes)
            return
        if array.ndim > 3 or (array.shape[-1] > 1 and array.strides[-1] != array.itemsize):
            raise ShapeError(f"cannot clear {describe(array)} with strides {array.strides}")
        _, rows, cols = (1, *array.shape)[-3:]
        strides, row_bytes = (0, *array.strides)[-3:-1], cols * array.itemsize
        word = math.gcd(16, array.data.ptr, row_bytes, *strides)
        words = array.nbytes // word
        kernel = load_kernel(KERNELS / "clear.cu", "clear_rows", WORD_BYTES=word)
        sizes = map(np.int64, (words, rows, row_bytes // word, *strides))
        kernel(ceil_div(words, 256), 256, array, *sizes)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream(self.index).synchronize()

    def event(self) -> Event:
        event = cupy.cuda.Event(block=True, disable_timing=True)  # a waiting thread sleeps
        event.record()
        return event

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext() if runtime.getDevice() == self.index else cupy.cuda.Device(self.index)

    def borrow(self, address: int, size: int, dtype: np.dtype) -> Array:
        """A vector over another library's memory, which the caller keeps alive."""
        memory = cupy.cuda.UnownedMemory(address, size * dtype.itemsize, None, self.index)
        return cupy.ndarray(size, dtype, cupy.cuda.MemoryPointer(memory, 0))

    @contextmanager
    def side_stream(self, name: Hashable, after: Event | None = None) -> Iterator[None]:
        stream = self._streams[name]
        stream.wait_event(after or self.event())
        self._entered.add(name)
        with stream:
            yield

    def join(self, name: Hashable) -> None:
        if name in self._entered:
            with self._streams[name]:
                event = self.event()
            cupy.cuda.get_current_stream().wait_event(event)

    def capture(self, function: Callable[[], object]) -> Callable[[], object]:
        with self._capturing, self._capture_stream as stream:
            # A capture may wait only for streams that it has entered itself.
            entered, self._entered = self._entered, set()
            # Relaxed: any thread may allocate, and kernels may be compiled and loaded, meanwhile.
            stream.begin_capture(runtime.streamCaptureModeRelaxed)
            try:
                function()
            except BaseException:
                with suppress(runtime.CUDARuntimeError):
                    stream.end_capture()
                raise
            finally:
                self._entered = entered
            return stream.end_capture().launch

    def repeat(self, key: Hashable, function: Callable[[], object]) -> None:
        if not cupy.cuda.get_current_stream().is_capturing():
            work = _recent_work(self, key)
            if work.has_run and not work.replay:
                work.replay = self.capture(function)
            work.has_run, function = True, work.replay or function
        function()

    def repeat_on(self, pointer: int, key: Hashable, function: Callable[[], object]) -> None:
        """`repeat` on another library's stream, from any thread."""
        stream, replay = _foreign_stream(self.index, pointer), _recent_work(self, key).replay
        if replay and runtime.getDevice() == self.index and not stream.is_capturing():
            replay(stream)  # entering the device and the stream would take longer than this launch
            return
        with self.selected():
            runtime.setDevice(self.index)  # a new thread has no context yet
            with stream:
                self.repeat(key, function)


@dataclass
class _Work:
    has_run: bool = False
    replay: Callable[..., object] | None = None


@functools.lru_cache(512)
def _recent_work(gpu: Gpu, key: Hashable) -> _Work:
    return _Work()


@functools.cache
def _foreign_stream(gpu: int, pointer: int) -> Any:
    if pointer == 0:
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))


@functools.cache
def open_gpu(index: int) -> Gpu:
    """The one `Gpu` object for a CUDA device index."""
    return Gpu(index)
