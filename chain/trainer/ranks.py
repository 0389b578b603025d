"""The processes of one training job: one alone, or those that `mpirun` or `srun` has started.

Only this module imports mpi4py, and only under such a launcher.
"""

import functools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from chain.errors import ChainError

T = TypeVar("T")

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")  # the innermost launcher first
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 0.1
_EXIT_FAILURE = 255


class Ranks:
    """A job of one process, and the interface of every job. All ranks make the same calls in the same order.

    gpu: which of its machine's GPUs a rank takes, modulo their number; None for the freest.
    """

    rank, size = 0, 1
    gpu: int | None = None

    @property
    def is_first(self) -> bool:
        """Rank 0 prepares the data, and does all the writing."""
        return self.rank == 0

    def share(self, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def add_up(self, array: np.ndarray) -> None:
        """Replace the array by the sum of all ranks' arrays."""

    def copy_first(self, array: np.ndarray) -> None:
        """Replace the array by rank 0's."""


ALONE = Ranks()


class _MpiRanks(Ranks):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._world = mpi, mpi.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self.gpu = self._world.Split_type(mpi.COMM_TYPE_SHARED).rank

    def share(self, value: Any) -> Any:
        self._meet()
        return self._world.bcast(value)

    def gather(self, value: T) -> list[T]:
        self._meet()
        return self._world.allgather(value)

    def add_up(self, array: np.ndarray) -> None:
        self._world.Allreduce(self._mpi.IN_PLACE, array)

    def copy_first(self, array: np.ndarray) -> None:
        self._world.Bcast(array)

    def _meet(self) -> None:
        """A barrier that sleeps. MPI's own spins, on a core that the rank being waited for may need."""
        arrival, began = self._world.Ibarrier(), time.monotonic()
        while not arrival.Test():
            time.sleep(min(max((time.monotonic() - began) / 20, _SHORTEST_NAP), _LONGEST_NAP))


@contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """This process's job. An exception on one rank ends all of them, once it has been reported."""
    ranks = _find_ranks()
    try:
        yield ranks
    except BaseException:
        if ranks is not ALONE:
            from mpi4py.run import set_abort_status

            set_abort_status(_EXIT_FAILURE)
        raise


def _size_variable() -> str | None:
    """The variable in which a launcher gives the number of ranks.

    `srun --pty bash` sets its own for a shell that runs alone. Ranks that srun starts from there have no
    terminal, and those of MPICH's mpirun have MPI_LOCALNRANKS.
    """
    names: tuple[str, ...] = _SIZE_VARIABLES
    if "SLURM_PTY_PORT" in os.environ and "MPI_LOCALNRANKS" not in os.environ and _has_terminal():
        names = names[:1]
    return next((name for name in names if name in os.environ), None)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return os.isatty(0)
    return True


@functools.cache
def _find_ranks() -> Ranks:
    variable = _size_variable()
    if variable is None or os.environ[variable] == "1":
        return ALONE
    launch = f"{variable}={os.environ[variable]} says that this is one of several ranks"
    try:
        import mpi4py

        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ChainError(
            f"{launch}, but MPI is missing ({reason}); install MPI and the [mpi] extra"
        ) from None
    if MPI.COMM_WORLD.size == 1:
        raise ChainError(
            f"{launch}, but MPI finds no others; "
            "use the mpirun of the MPI that mpi4py loads, or srun --mpi=pmix"
        )
    return _MpiRanks(MPI)
