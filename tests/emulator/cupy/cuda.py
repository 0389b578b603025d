"""Streams, events and graphs. Outside a capture, work is done as it is queued."""

import ctypes
import itertools
import threading
import weakref
from collections import Counter, deque
from types import SimpleNamespace
from typing import ClassVar


class CUDARuntimeError(RuntimeError):
    def __init__(self, message, status=1):
        super().__init__(message)
        self.status = status


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    cudaDevAttrMaxSharedMemoryPerBlockOptin=232448,
    cudaDevAttrMultiProcessorCount=8,
    deviceGetAttribute=lambda attribute, index: attribute,
    free=lambda pointer: None,
    getDevice=lambda: 0,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda index: {"name": b"Emulator", "major": 9, "minor": 0},
    runtimeGetVersion=lambda: 13000,
    setDevice=lambda index: None,
    streamCaptureModeRelaxed=2,
)
nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))


class Device:
    def __init__(self, index=0):
        self.id = index

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


class Stream:
    by_pointer: ClassVar = weakref.WeakValueDictionary()
    _pointers = itertools.count()

    def __init__(self, non_blocking=False, priority=0):
        self.ptr = next(self._pointers)
        self.by_pointer[self.ptr] = self
        self.graph = None  # the capture that this stream is in
        self.clock = Counter()  # how many of each stream's captured steps come before this one's next

    def __enter__(self):
        _thread.streams.append(self)
        return self

    def __exit__(self, *error):
        _thread.streams.pop()

    def submit(self, work):
        if self.graph is None:
            work()
        else:
            self.graph.steps[self].append((self.clock.copy(), work))
            self.clock[self] += 1

    def is_capturing(self):
        return self.graph is not None

    def refuse_in_capture(self, what):
        if self.graph is not None:
            raise CUDARuntimeError(f"{what} during stream capture")

    def synchronize(self):
        self.refuse_in_capture("synchronisation")

    def wait_event(self, event):
        if event.graph is None:
            self.refuse_in_capture("waiting for uncaptured work")
        else:
            self._enter(event.graph)
            self.clock |= event.clock

    def begin_capture(self, mode):
        self.refuse_in_capture("a second capture")
        self._enter(Graph())

    def _enter(self, graph):
        self.graph = graph
        graph.steps.setdefault(self, [])

    def end_capture(self):
        graph, clock = self.graph, self.clock
        for stream in graph.steps:
            stream.graph, stream.clock = None, Counter()
        if any(clock[stream] < len(steps) for stream, steps in graph.steps.items()):
            raise CUDARuntimeError("a side stream was not joined before the capture ended")
        return graph


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.graph = None

    def record(self):
        stream = get_current_stream()
        self.graph, self.clock = stream.graph, stream.clock.copy()

    def synchronize(self):
        if self.graph is not None:
            raise CUDARuntimeError("synchronisation with an event from a stream capture")


class Graph:
    def __init__(self):
        self.steps = {}  # by stream, the capturing one first

    def launch(self, stream=None):
        """Runs each side stream's steps only once something waits for them."""
        (stream or get_current_stream()).refuse_in_capture("a graph launch")
        pending = {stream: deque(steps) for stream, steps in self.steps.items()}

        def advance(stream, count):
            while len(self.steps[stream]) - len(pending[stream]) < count:
                clock, work = pending[stream].popleft()
                for other, needed in clock.items():
                    advance(other, needed)
                work()

        for stream, steps in self.steps.items():
            advance(stream, len(steps))


Stream.null = Stream()


class _Thread(threading.local):
    def __init__(self):
        self.streams = [Stream.null]


_thread = _Thread()


def get_current_stream(device=0):
    return _thread.streams[-1]


def alloc_pinned_memory(size):
    memory = ctypes.create_string_buffer(size)
    ctypes.memset(memory, 0xFF, size)
    return memory
