"""Softmax cross-entropy: the loss, its gradient and the count of correct rows, in one pass over memory.

For a row of logits x and labels l, with s = x - max(x), Z = sum(exp(s)), L = sum(l) and D = sum(l * s):

    loss = L * log(Z) - D            gradient = p * L - l,  where p = exp(s) / Z

Nothing overflows, since s <= 0. A term with l = 0 is left out of D, so -inf masks a class, and the terms in L
are left out when L = 0, so a padded row gives zeros whatever its logits. Logits equal to an infinite maximum
share the probability. A row is correct if it has no NaN and its first largest logit has the largest label.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cudamatrix.device import Array, as_array, common_device, describe
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import KERNELS, c_type, ceil_div, load_kernel, vector_width
from cudamatrix.matrix import has_contiguous_rows
from cudamatrix.threads import for_each_chunk

_WARP = 32
_VALUES_PER_THREAD = 16  # and as many labels, in registers
_MAX_GROUP = 1024


def softmax_cross_entropy(
    logits: Any, labels: Any, *, compute_grad: bool = True
) -> tuple[Array, Array, Array]:
    """Returns the summed loss (float64), its gradient (shaped like logits) and the correct rows (int64).

    logits: float32 (rows, classes).
    labels: float32 weights shaped like logits, or int32 or int64 classes (rows,). A negative class marks a
    padded row, and one past the last makes its row NaN. The two sums are 0-d arrays on the device.
    Without `compute_grad` the gradient is None, which saves a third of the traffic.
    """
    logits, labels = as_array(logits), as_array(labels)
    device = common_device(logits, labels)
    _check_inputs(logits, labels)
    rows = len(logits)
    with device.selected():
        logits, labels = (x if has_contiguous_rows(x) else x.copy() for x in (logits, labels))
        grad = device.empty(logits.shape) if compute_grad else None
        losses, verdicts = device.empty(rows), device.empty(rows, np.int32)
        if not device.is_gpu:
            cross_entropy_on_cpu(logits, labels, grad, losses, verdicts)
            return np.asarray(losses.sum(dtype=np.float64)), grad, np.asarray(verdicts.sum(dtype=np.int64))
        _on_gpu(logits, labels, grad, losses, verdicts)
        loss, correct = device.empty((), np.float64), device.empty((), np.int64)
        load_kernel(KERNELS / "loss_totals.cu", "loss_totals")(1, 1024, losses, verdicts, rows, loss, correct)
        return loss, grad, correct


def _check_inputs(logits: Array, labels: Array) -> None:
    if logits.ndim != 2 or logits.dtype != np.float32:
        raise ShapeError(f"logits must be float32 (rows, classes), not {describe(logits)}")
    dense = labels.shape == logits.shape and labels.dtype == np.float32
    if not dense and not (labels.shape == logits.shape[:1] and labels.dtype in (np.int32, np.int64)):
        raise ShapeError(
            f"labels must be {describe(logits)}, or int32 or int64[{len(logits)}], not {describe(labels)}"
        )


def _on_gpu(logits: Array, labels: Array, grad: Array, losses: Array, verdicts: Array) -> None:
    rows, cols = logits.shape
    width = vector_width(logits, labels if labels.ndim == 2 else None, grad)
    group = min(_MAX_GROUP, _WARP * max(1, ceil_div(cols, _WARP * _VALUES_PER_THREAD)))
    items = min(_VALUES_PER_THREAD // width, max(1, ceil_div(cols, group * width)))
    kernel = load_kernel(
        KERNELS / "loss.cu",
        "cross_entropy",
        GROUP=group,
        ITEMS=items,
        WIDTH=width,
        RESIDENT=cols <= group * items * width,
        LABEL=c_type(labels.dtype),
    )
    threads = 4 * _WARP if group == _WARP else group
    strided = [
        y
        for x in (logits, labels, grad)
        for y in (x, np.int64(0 if x is None else x.strides[0] // x.itemsize))
    ]
    kernel(ceil_div(rows * group, threads), threads, *strided, rows, cols, losses, verdicts)


def cross_entropy_on_cpu(
    logits: Array, labels: Array, grad: Array, losses: Array, verdicts: Array = None, weights: Array = None
) -> None:
    """Into arrays by row. `weights` multiply the rows of `grad` alone, which may be `labels` itself."""

    def some_rows(rows: slice) -> None:
        x = logits[rows]
        label, mass = _dense(labels[rows], x.shape[1])
        top = x.max(axis=1, keepdims=True, initial=-np.inf)
        shifted = x - top
        dot = np.vecdot(label, shifted)
        if not np.isfinite(dot).all():
            shifted[x == top] = 0
            dot = np.where(label != 0, label * shifted, 0).sum(axis=1)
        e = np.exp(shifted, out=shifted)
        z = e.sum(axis=1)
        losses[rows] = np.where(mass != 0, mass * np.log(z), 0) - dot
        if verdicts is not None:
            chosen = np.take_along_axis(label, x.argmax(axis=1)[:, None], 1)[:, 0] if x.size else 0
            verdicts[rows] = (z == z) & (chosen > 0) & (chosen == label.max(axis=1, initial=0))
        if grad is not None:
            e *= (mass / z)[:, None]
            e[mass == 0] = 0
            e -= label
            np.multiply(e, 1 if weights is None else weights[rows, None], out=grad[rows])

    for_each_chunk(len(logits), logits.shape[1], some_rows)


def _dense(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Label weights (rows, classes), and their sum in each row."""
    if labels.ndim == 2:
        return labels, labels.sum(axis=1)
    weights = (labels[:, None] == np.arange(classes)).astype(np.float32)
    return weights, np.where(labels >= classes, np.nan, weights.sum(axis=1))
