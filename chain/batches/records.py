"""A scratch file of byte records with an index, read at random with memory that does not grow with it.

    records    back to back
    index      a structured array in NumPy's .npy form; its field "offset" says where each record starts
    int64      the offset of the index

Records are read with pread and not mapped, since mapped pages count towards a job's memory limit. One
minibatch takes hundreds of reads, so they are made in one call that releases the interpreter lock.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numba import types

from chain.errors import FormatError
from chain.io.files import open_output
from cudamatrix.jit import jit

_pread = types.ExternalFunction("pread", types.intp(types.int32, types.uintp, types.intp, types.int64))


def write_records(path: Path, fields: list[tuple[str, str]], records: Iterable[tuple[tuple, bytes]]) -> None:
    """Each record is the values of its index `fields`, and its bytes."""
    dtype = np.dtype([("offset", "<i8"), *fields])
    index, offset = bytearray(), 0
    with open_output(path) as file:
        for values, payload in records:
            index += np.array((offset, *values), dtype).tobytes()
            offset += file.write(payload)
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype.descr, "fortran_order": False, "shape": (len(index) // dtype.itemsize,)}
        )
        file.write(index + offset.to_bytes(8, "little"))


class RecordFile:
    """Any number of threads may read at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            try:
                file.seek(-8, os.SEEK_END)
                file.seek(int.from_bytes(file.read(8), "little"))
                self.index: np.ndarray = np.lib.format.read_array(file)
            except (OSError, ValueError, OverflowError):
                raise self._damaged() from None

    def __len__(self) -> int:
        return len(self.index)

    def gather(self, offsets: np.ndarray, counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """`counts[i]` items from byte `offsets[i]` on, for each i in turn."""
        items = np.empty(int(counts.sum()), dtype)
        sizes = counts.astype(np.int64) * dtype.itemsize
        with self.path.open("rb", buffering=0) as file:
            if not _read_ranges(file.fileno(), offsets.astype(np.int64), sizes, items.ctypes.data):
                raise self._damaged()
        return items

    def _damaged(self) -> FormatError:
        return FormatError(f"{self.path}: cannot be read in full; remove it and run the command again")


@jit()
def _read_ranges(descriptor: int, offsets: np.ndarray, sizes: np.ndarray, address: int) -> bool:
    for i in range(len(offsets)):
        done = 0
        while done < sizes[i]:
            count = _pread(descriptor, address + done, sizes[i] - done, offsets[i] + done)
            if count <= 0:
                return False
            done += count
        address += done
    return True
