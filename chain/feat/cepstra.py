"""The features for models with diagonal Gaussians: a few smooth cepstra, with their first two derivatives."""

import numpy as np

from cudamatrix.jit import jit

NUM_CEPSTRA = 13
_SLOPE = np.arange(-2, 3) / 10
_FILTERS = np.array([np.eye(9)[4], np.pad(_SLOPE, 2), np.convolve(_SLOPE, _SLOPE)], np.float32)


def principal_axes(centred: np.ndarray) -> np.ndarray:
    """[dim, at most NUM_CEPSTRA]: what stands in for the cepstra in features [n, dim] of an unknown kind."""
    axes = np.linalg.eigh(centred.T.astype(np.float64) @ centred)[1]
    return axes[:, ::-1][:, :NUM_CEPSTRA].astype(np.float32)


def with_deltas(cepstra: np.ndarray) -> np.ndarray:
    """float32 [frames, 3 dim], by regression over five frames. The end frames repeat."""
    filtered = np.zeros((len(cepstra), len(_FILTERS), cepstra.shape[1]), np.float32)
    _filter(np.ascontiguousarray(cepstra, np.float32), filtered)
    return filtered.reshape(len(cepstra), -1)


@jit(_nrt=False)
def _filter(cepstra: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(cepstra)):
        for tap in range(_FILTERS.shape[1]):
            row = cepstra[min(max(t + tap - _FILTERS.shape[1] // 2, 0), len(cepstra) - 1)]
            for order in range(len(_FILTERS)):
                weight = _FILTERS[order, tap]
                for d in range(len(row) if weight else 0):
                    out[t, order, d] += weight * row[d]
