"""The CPU back end's threads: one persistent pool, for functions that release the GIL.

Idle workers sleep. OpenBLAS's and OpenMP's spin instead, and two such pools on the same cores slow each other
down, so matrix products are divided over this pool too (see `cudamatrix.blas`).
"""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ContextDecorator
from queue import SimpleQueue
from typing import Any

import numpy as np

_CHUNK_ELEMENTS = 1 << 16
_Task = tuple[Callable[[int, int], object], int, int, "SimpleQueue[BaseException | None]"]


@functools.cache
def num_threads() -> int:
    """`OMP_NUM_THREADS` if it is set, or else the number of cores that this process may use."""
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(requested))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_for(n: int, function: Callable[[int, int], object], *, grain: int = 1) -> None:
    """Call `function(start, stop)` on ranges that tile `range(n)`, one a thread, each at least `grain` long.

    The ranges depend only on `n`, `grain` and `num_threads()`. While the pool is in use, by another thread or
    by an enclosing call, the caller works through them alone. Waking a worker takes some 50 microseconds.
    """
    parts = min(num_threads(), n // max(grain, 1))
    if parts <= 1:
        if n > 0:
            function(0, n)
        return
    ranges = [(n * part // parts, n * (part + 1) // parts) for part in range(parts)]
    pool = _pool()
    if not pool.in_use.acquire(blocking=False):
        for start, stop in ranges:
            function(start, stop)
        return
    try:
        pool.run(function, ranges)
    finally:
        pool.in_use.release()


def for_each(n: int, function: Callable[[int], object]) -> None:
    """Call `function` on each of `range(n)`, for items of uneven cost: a free thread takes the next one."""
    remaining = iter(range(n))

    def take_turns(*_: int) -> None:
        try:
            for item in remaining:
                function(item)
        finally:
            deque(remaining, 0)  # after an error or an interrupt, the others stop too

    parallel_for(n, take_turns)


def for_each_chunk(n: int, item_size: int, function: Callable[[slice], object]) -> None:
    """Share out `n` items of `item_size` elements in slices small enough for NumPy's temporaries to stay in
    cache. The slices do not depend on the number of threads. Infinities and NaN raise no warning.
    """
    step = max(1, _CHUNK_ELEMENTS // max(item_size, 1))

    def some_chunks(start: int, stop: int) -> None:
        with np.errstate(all="ignore"):
            for chunk in range(start, stop):
                function(slice(chunk * step, min((chunk + 1) * step, n)))

    parallel_for(-(-n // step), some_chunks)


class _OneBlasThread(ContextDecorator):
    """A context, or decorator, in which NumPy's BLAS has one thread, so that results do not depend on their
    number. The setting is the whole process's: it is put back when the last thread leaves.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0
        self._before: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                self._before = [(blas, n) for blas in _blas_libraries() if (n := blas.num_threads) != 1]
                for blas, _ in self._before:
                    blas.set_num_threads(1)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                for blas, count in self._before:
                    blas.set_num_threads(count)

    def after_fork(self) -> None:
        self._lock = threading.Lock()


one_blas_thread = _OneBlasThread()


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


class _Pool:
    def __init__(self, workers: int) -> None:
        self.in_use = threading.Lock()
        self._tasks: SimpleQueue[_Task] = SimpleQueue()
        for _ in range(workers):
            threading.Thread(target=self._work, name="cudamatrix", daemon=True).start()

    def run(self, function: Callable[[int, int], object], ranges: list[tuple[int, int]]) -> None:
        outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        for start, stop in ranges[1:]:
            self._tasks.put((function, start, stop, outcomes))
        try:
            function(*ranges[0])
        finally:
            errors = [outcomes.get() for _ in ranges[1:]]
        for error in errors:
            if error is not None:
                raise error

    def _work(self) -> None:
        while True:
            self._perform(*self._tasks.get())

    @staticmethod
    def _perform(
        function: Callable[[int, int], object],
        start: int,
        stop: int,
        outcomes: SimpleQueue[BaseException | None],
    ) -> None:
        try:
            function(start, stop)
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)


@functools.cache
def _pool() -> _Pool:
    return _Pool(num_threads() - 1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads
    os.register_at_fork(after_in_child=one_blas_thread.after_fork)
