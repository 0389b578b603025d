"""The features for models with diagonal Gaussians: a few smooth cepstra, with their first two derivatives."""

import numpy as np

NUM_CEPSTRA = 13
_SLOPE = np.arange(-2, 3) / 10
_FILTERS = np.array([np.eye(9)[4], np.pad(_SLOPE, 2), np.convolve(_SLOPE, _SLOPE)], np.float32)


def principal_axes(centred: np.ndarray) -> np.ndarray:
    """[dim, at most NUM_CEPSTRA]: what stands in for the cepstra in features [n, dim] of an unknown kind."""
    axes = np.linalg.eigh(centred.T.astype(np.float64) @ centred)[1]
    return axes[:, ::-1][:, :NUM_CEPSTRA].astype(np.float32)


def with_deltas(cepstra: np.ndarray) -> np.ndarray:
    """float32 [frames, 3 dim], by regression over five frames. The end frames repeat."""
    reach = _FILTERS.shape[1] // 2
    padded = cepstra[np.arange(-reach, len(cepstra) + reach).clip(0, len(cepstra) - 1)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1, axis=0)
    return (_FILTERS @ windows.swapaxes(1, 2)).reshape(len(cepstra), -1)
