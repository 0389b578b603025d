"""Plain binary matrices and vectors, through kaldi-io. No other module imports that library.

Its traps, and how each is contained:

- Importing it sets KALDI_ROOT, prepends to PATH and may print a banner and syntax warnings: it is imported on
  first use, silently, and the environment is put back.
- It trusts size fields, misses failed pipes and misreads ranges and compressed matrices: it never sees a
  file name or a stream, only one uncompressed record whose length has been checked.
"""

import functools
import io
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

_importing = threading.Lock()


@functools.cache
def _library() -> Any:
    with _importing, warnings.catch_warnings(action="ignore"):
        saved = {name: os.environ.get(name) for name in ("KALDI_ROOT", "PATH")}
        os.environ["KALDI_ROOT"] = os.path.dirname(__file__)  # any folder that exists silences the banner
        try:
            import kaldi_io
        finally:
            for name, value in saved.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
    return kaldi_io


class _Record:
    """Serves a header, then the values in one piece, so that the array needs no copy."""

    def __init__(self, header: bytes, values: np.ndarray) -> None:
        self._header, self._values = io.BytesIO(b"\0B" + header), values

    def read(self, size: int) -> Any:
        return self._header.read(size) or self._values.data


class _Sink:
    """Passes on all but the first write, the binary marker, which a matrix inside an object lacks."""

    mode = "wb"

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._started = write, False

    def write(self, data: bytes) -> None:
        if self._started:
            self._write(data)
        self._started = True


def decode(header: bytes, values: np.ndarray) -> np.ndarray:
    """The array of a record. header: `FM `, `DM `, `FV ` or `DV ` and the sizes; values: its uint8 data."""
    read = _library().read_mat if header[1:2] == b"M" else _library().read_vec_flt
    return np.asarray(read(_Record(header, values)))


def encode(array: np.ndarray, write: Callable[[bytes], object]) -> None:
    """Write a float32 or float64 matrix or vector as a record."""
    (_library().write_mat if array.ndim == 2 else _library().write_vec_flt)(_Sink(write), array)
