"""`map` in new Python processes, for work that holds the interpreter too often for threads.

The processes are not forked, since the caller may have threads, a GPU or MPI, and they do not import the
caller's script, as those of `multiprocessing` would. One ends when its socket closes, so none outlives a
killed parent. What a job logs goes to the caller's log.
"""

import itertools
import logging
import operator
import os
import pickle
import queue
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from logging.handlers import QueueHandler
from typing import Any, TypeVar

from chain.errors import ChainError
from chain.io.background import ordered_map

T = TypeVar("T")
R = TypeVar("R")

_BATCH_SIZE = 16
_PROGRAM = (
    "import gc, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); sys.path[:] = sys.argv[3:]; "
    "gc.disable(); from chain.io.workers import serve; __import__(sys.argv[2]); gc.freeze(); gc.enable(); "
    "serve(int(sys.argv[1]))"
)
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": f"{32 << 20}",  # or each of NumPy's temporaries gets fresh pages
    "MALLOC_TRIM_THRESHOLD_": f"{128 << 20}",
}


class Workers(ExitStack):
    """Use it in a `with` block. With no processes, the calling one does the work.

    Each process imports `module` at once, so that its first job need not wait for that.
    """

    def __init__(self, count: int, module: str = __name__) -> None:
        super().__init__()
        self.count = count
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for _ in range(count):
            self.callback((worker := _Worker(module)).stop)
            self._idle.put(worker)

    def map(self, function: Callable[[T], R], items: Iterable[T], depth: int) -> Generator[R, None, None]:
        """The results in order, `depth` ahead at most. Each process is sent `function` once."""
        if not self.count:
            yield from map(function, items)
            return
        pickled = pickle.dumps(function, pickle.HIGHEST_PROTOCOL)

        def call(item: T) -> R:
            worker = self._idle.get()
            try:
                return worker.call(pickled, item)
            finally:
                self._idle.put(worker)

        yield from ordered_map(call, items, self.count, depth)

    def start(self, job: Callable[[], R]) -> Callable[[], R]:
        """Begin a job in one of the processes. What is returned waits for its result."""
        if not self.count:
            return job
        thread = ThreadPoolExecutor(1)
        future = thread.submit(list, self.map(operator.call, [job], 1))
        thread.shutdown(wait=False)
        return lambda: future.result()[0]

    def map_in_batches(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`map` for items that take so little time that sending each alone would keep this process busy."""
        rest = iter(items)
        batches = iter(lambda: _Batch(itertools.islice(rest, _BATCH_SIZE)), [])
        for results in self.map(partial(_map_batch, function), batches, 2 * self.count):
            yield from results


class _Batch(list):
    def __str__(self) -> str:
        return f"a batch of {len(self)} jobs"


def _map_batch(function: Callable[[T], R], items: list[T]) -> list[R]:
    return [*map(function, items)]


class _Worker:
    def __init__(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            arguments = map(str, [theirs.fileno(), module, *sys.path])
            command = [sys.executable, "-P", "-c", _PROGRAM, *arguments]
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=os.environ | _ENVIRONMENT
            )
            self._channel = ours.makefile("rwb")
        self._function: bytes | None = None

    def call(self, function: bytes, item: object) -> Any:
        try:
            _send(self._channel, (None if function is self._function else function, item))
            self._function = function
            result, error, records = pickle.load(self._channel)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise ChainError(f"{item}: its worker process died; the machine may be out of memory") from None
        for record in records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._channel.close()


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[QueueHandler(records)])
    with suppress(EOFError, OSError, pickle.UnpicklingError), socket.socket(fileno=descriptor) as connection:
        channel = connection.makefile("rwb")
        while True:
            pickled, item = pickle.load(channel)
            if pickled is not None:
                function = pickle.loads(pickled)
            try:
                outcome: tuple = function(item), None
            except Exception as error:
                error.add_note(traceback.format_exc())
                outcome = None, error
            _send(channel, (*outcome, [records.get() for _ in range(records.qsize())]))
    os._exit(0)


def _send(channel: Any, value: object) -> None:
    pickle.dump(value, channel, pickle.HIGHEST_PROTOCOL)
    channel.flush()
