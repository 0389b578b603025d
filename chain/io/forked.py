"""`map` over bytes in forked processes, for work that holds the interpreter and so cannot use threads.

A pipe's two copies take turns, and would cost the parent more than all its other work. So each job and each
result is a file in memory, and only its descriptor is sent. Linux only.
"""

import itertools
import os
import socket
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple, NoReturn

from chain.errors import ChainError

Function = Callable[[bytes, BinaryIO], object]

_DATA, _ERROR = b"d", b"e"


class _Worker(NamedTuple):
    pid: int
    channel: socket.socket


class ForkedPool(ExitStack):
    """Processes in which `function(job, file)` writes a job's result. Use it in a `with` block.

    Make it before starting a thread or opening a pipe, since each process is a copy of this one.
    """

    def __init__(self, function: Function, workers: int) -> None:
        super().__init__()
        self._workers: list[_Worker] = []
        for _ in range(workers):
            self._workers.append(self._fork(function))
            self.callback(_stop, self._workers[-1])

    def map(self, jobs: Iterable[bytes]) -> Generator[BinaryIO, None, None]:
        """The results in order, each open until the next is asked for. A worker has one job at a time."""
        busy: deque[_Worker] = deque()
        for job, worker in zip(jobs, itertools.cycle(self._workers)):
            with ExitStack() as files:
                finished = [files.enter_context(_result(busy.popleft()))] if worker in busy else []
                # A dead worker is reported when its result is due.
                with suppress(ConnectionError), _sending(worker.channel, _DATA) as file:
                    file.write(job)
                busy.append(worker)
                yield from finished
        for worker in busy:
            with _result(worker) as result:
                yield result

    def _fork(self, function: Function) -> _Worker:
        ours, theirs = socket.socketpair()
        worker = _Worker(os.fork(), ours)
        if worker.pid == 0:
            _serve(function, theirs, [*self._workers, worker])
        theirs.close()
        return worker


@contextmanager
def _sending(channel: socket.socket, kind: bytes) -> Iterator[BinaryIO]:
    with open(os.memfd_create("chain"), "wb") as file:
        yield file
        file.seek(0)
        socket.send_fds(channel, [kind], [file.fileno()])


def _receive(channel: socket.socket) -> BinaryIO | None:
    """None if the other side has gone."""
    try:
        kind, descriptors, *_ = socket.recv_fds(channel, 1, 1)
    except ConnectionError:
        return None
    if kind == _ERROR:
        with open(descriptors[0], "rb") as message:
            raise ChainError(os.fsdecode(message.read()))
    return open(descriptors[0], "rb") if descriptors else None


def _result(worker: _Worker) -> BinaryIO:
    if (file := _receive(worker.channel)) is None:
        raise ChainError(f"worker process {worker.pid} died; the machine may be out of memory")
    return file


def _serve(function: Function, channel: socket.socket, inherited: list[_Worker]) -> NoReturn:
    try:
        for worker in inherited:  # or no worker would ever see the end of its jobs
            worker.channel.close()
        while job := _receive(channel):
            try:
                with job, _sending(channel, _DATA) as file:
                    function(job.read(), file)
            except ChainError as error:
                with _sending(channel, _ERROR) as file:
                    file.write(os.fsencode(str(error)))
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _stop(worker: _Worker) -> None:
    worker.channel.close()
    os.waitpid(worker.pid, 0)
