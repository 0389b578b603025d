"""Compiling CPU loops with Numba."""

from typing import Any

import numba


def jit(**options: Any) -> Any:
    """A decorator like `numba.njit`. The function releases the GIL, and its code is kept between runs."""
    return numba.njit(cache=True, nogil=True, **options)
