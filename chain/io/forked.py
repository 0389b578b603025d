"""`map` over bytes in forked processes, for work that holds the interpreter and so cannot use threads."""

import itertools
import os
import struct
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple, NoReturn

from chain.errors import ChainError
from chain.io.files import enlarge_pipe

_FRAME = struct.Struct("<?Q")  # whether an error message follows, and how many bytes


class _Worker(NamedTuple):
    pid: int
    jobs: BinaryIO
    results: BinaryIO


class ForkedPool(ExitStack):
    """Processes that apply `function`. Use it in a `with` block.

    Make it before starting a thread or opening a pipe, since each process is a copy of this one.
    """

    def __init__(self, function: Callable[[bytes], bytes], workers: int) -> None:
        super().__init__()
        self._workers: list[_Worker] = []
        for _ in range(workers):
            self._workers.append(self._fork(function))
            self.callback(_stop, self._workers[-1])

    def map(self, jobs: Iterable[bytes]) -> Generator[bytes, None, None]:
        """The results in order. A worker has one job at a time, so neither side can block the other."""
        busy: deque[_Worker] = deque()
        for job, worker in zip(jobs, itertools.cycle(self._workers)):
            finished = [_result(busy.popleft())] if len(busy) == len(self._workers) else []
            with suppress(BrokenPipeError):  # a dead worker is reported when its result is due
                _send(worker.jobs, job)
            busy.append(worker)
            yield from finished
        yield from map(_result, busy)

    def _fork(self, function: Callable[[bytes], bytes]) -> _Worker:
        (job_source, job_sink), (result_source, result_sink) = _pipe(), _pipe()
        worker = _Worker(os.fork(), job_sink, result_source)
        if worker.pid == 0:
            _serve(function, job_source, result_sink, [*self._workers, worker])
        job_source.close()
        result_sink.close()
        return worker


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    source, sink = os.pipe()
    enlarge_pipe(sink)
    return open(source, "rb"), open(sink, "wb")


def _send(pipe: BinaryIO, data: bytes, is_error: bool = False) -> None:
    pipe.write(_FRAME.pack(is_error, len(data)))
    pipe.write(data)
    pipe.flush()


def _receive(pipe: BinaryIO) -> bytes | None:
    """None if the other side has gone."""
    if len(frame := pipe.read(_FRAME.size)) < _FRAME.size:
        return None
    is_error, size = _FRAME.unpack(frame)
    data = pipe.read(size)
    if is_error:
        raise ChainError(os.fsdecode(data))
    return data if len(data) == size else None


def _result(worker: _Worker) -> bytes:
    if (data := _receive(worker.results)) is None:
        raise ChainError(f"worker process {worker.pid} died; the machine may be out of memory")
    return data


def _serve(
    function: Callable[[bytes], bytes], jobs: BinaryIO, results: BinaryIO, inherited: list[_Worker]
) -> NoReturn:
    try:
        for worker in inherited:  # or no worker would ever see the end of its jobs
            worker.jobs.close()
            worker.results.close()
        while (job := _receive(jobs)) is not None:
            try:
                _send(results, function(job))
            except ChainError as error:
                _send(results, os.fsencode(str(error)), is_error=True)
    except BrokenPipeError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _stop(worker: _Worker) -> None:
    with suppress(BrokenPipeError):
        worker.jobs.close()
    worker.results.close()
    os.waitpid(worker.pid, 0)
