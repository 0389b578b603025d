"""Work done ahead of its consumer, on threads. Order is kept, memory is bounded and errors propagate."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """Iterate over `items` on another thread, at most `depth` items ahead."""
    ready: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()
    room, abandoned = threading.Semaphore(depth), threading.Event()

    def produce() -> None:
        iterator = None
        try:
            iterator = iter(items)
            while room.acquire() and not abandoned.is_set():
                ready.put((True, next(iterator)))
        except BaseException as error:  # StopIteration too
            ready.put((False, error))
        finally:
            if isinstance(iterator, Generator):
                iterator.close()

    # A daemon, and joined only briefly: it may be waiting on a pipe that never delivers.
    thread = threading.Thread(target=produce, name="prefetch", daemon=True)
    thread.start()
    try:
        while True:
            is_item, value = ready.get()
            if not is_item:
                if isinstance(value, StopIteration):
                    return
                raise value
            room.release()
            yield value
    finally:
        abandoned.set()
        room.release()
        if thread is not threading.current_thread():
            thread.join(timeout=2)


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int, depth: int
) -> Generator[R, None, None]:
    """`map(function, items)` on `workers` threads, with at most `depth` results under way or waiting."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
