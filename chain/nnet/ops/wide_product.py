"""Launches kernels/wide_product.cu, in place of a product and of the sums over its result."""

import numpy as np

from chain.nnet.buffers import VECTOR, View
from chain.nnet.executor import KERNELS, Executor, Launch, Op
from chain.nnet.expression import Piece
from chain.nnet.ops.activation_operands import Operands
from chain.nnet.ops.basic import Product
from chain.nnet.ops.combine import Combine
from cudamatrix.boxes import BOX, most_boxes, shared_bytes, tensor_map
from cudamatrix.device import BFLOAT16
from cudamatrix.kernel import ceil_div, load_kernel, struct

_GROUPS, _THREADS = 3, 512  # as in the kernel
_MAX_NARROW_COLS = 6 * BOX  # whose weights fit in the registers


def suits(product: Product, result: View, source: View) -> bool:
    """Whether it is a plain product of a view and a layer's weights, gives `result`, and fits the kernel."""
    narrow = product.a
    if not (isinstance(narrow, View) and isinstance(product.target, View) and product.target == result):
        return False
    is_aligned = all(map(_is_aligned, (narrow, result, source)))
    is_plain = product.alpha == 1 and not product.transpose_a and product.stream is None
    return is_aligned and is_plain and narrow.cols <= _MAX_NARROW_COLS


def addend_of(op: Op, product: Product) -> Piece | None:
    """The matrix whose boxes `op` spreads over what `product` adds to, if that is all that it does."""
    if not (isinstance(op, Combine) and op.target == product.target and product.beta == 1):
        return None
    (piece, *others), expression = op.expression.pieces, op.expression
    is_whole = not (others or expression.constant.any()) and piece.source.cols == expression.dim
    return piece if is_whole and expression.num_sequences % BOX == 0 and _is_aligned(piece.source) else None


def _is_aligned(view: View) -> bool:
    return view.dtype == BFLOAT16 and not (view.col | view.cols | view.buffer.stride) % VECTOR


def bind(executor: Executor, operands: Operands, *statistics: np.ndarray) -> Launch:
    """The forward pass gives its `Statistics`."""
    device, product, is_backward = executor.device, operands.product, not statistics
    assert product is not None
    narrow, weights, result = map(executor.matrix, (product.a, product.b, product.target))
    depth, slot = ceil_div(narrow.num_cols, BOX), _GROUPS * (1 + is_backward)
    # The forward pass only stores from its slots, and the backward pass loads into them too.
    slots = min(3, (most_boxes(device) - 2 * depth) // slot) if is_backward else 2
    stages = min(4, (most_boxes(device) - slots * slot) // depth)
    tiles, steps = ceil_div(result.num_cols, _GROUPS * BOX), ceil_div(narrow.num_cols, 16)
    defines = {"STEPS": steps, "STAGES": stages, "SLOTS": slots, "PAIRED": tiles % 2 == 0}
    kernel = load_kernel(KERNELS / "wide_product.cu", "wide_product", BACKWARD=is_backward, **defines)

    slabs = min(max(1, device.num_multiprocessors // tiles), ceil_div(result.num_rows, BOX))
    partials = executor.allocate((tiles, slabs, 3, _GROUPS * BOX))
    addend, rows, beta = result, None, product.beta
    if piece := operands.addend:
        addend, beta, n = executor.matrix(piece.source), piece.scale, operands.rows_per_frame
        rows = device.array((piece.frames[:, None] * n + np.arange(0, n, BOX)).astype(np.int32))
    arrivals, numbers = device.zeros(tiles, np.uint32), (float(operands.floor), float(beta))
    maps = map(tensor_map, (narrow, weights, result, addend, operands.source))
    problem = struct(operands.coefficients, partials, arrivals, rows, *result.shape, *numbers)
    arguments = *maps, problem, *statistics
    size = shared_bytes(stages * depth + slots * slot)

    def launch(_keep_alive: object = (arrivals, rows)) -> None:
        kernel((tiles, slabs), _THREADS, *arguments, shared_bytes=size)

    return launch
