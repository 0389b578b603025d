"""The passes that join a layer's ReLU, batchnorm, dropout, bypass sum and product into one `Activation`."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from chain.nnet.buffers import View
from chain.nnet.executor import Op
from chain.nnet.expression import ABSENT, Expression
from chain.nnet.ops import wide_product
from chain.nnet.ops.activation import Activation, ActivationBackward
from chain.nnet.ops.basic import Product
from chain.nnet.ops.combine import Combine
from chain.nnet.ops.linear import SplicedProduct
from chain.nnet.plan import Plan
from cudamatrix.device import Device


def fuse_activations(plan: Plan) -> Plan:
    """An activation joins its reader if it has just one, and runs in that reader's place."""
    views = [*(view for op in plan.ops for view in op.sources()), *plan.outputs.values()]
    readers = Counter(view.buffer for view in views)
    ops: list[Op] = []
    open_ends: dict[View, Activation] = {}
    for op in plan.ops:
        for view in op.sources():
            if (first := open_ends.get(view)) and (fused := _join(first, op)):
                ops.remove(first)
                op = fused
                break
        ops.append(op)
        if isinstance(op, Activation) and readers[op.target.buffer] == 1:
            open_ends[op.target] = op
    return replace(plan, ops=ops)


def absorb_products(ops: list[Op], device: Device) -> list[Op]:
    """Where it can, a pass of batchnorm takes over the product just before it. This comes last of all."""
    absorbed = set()
    for index, (before, op) in enumerate(itertools.pairwise(ops if device.has_boxes else [])):
        product = before.as_product() if isinstance(before, SplicedProduct) else before
        if isinstance(op, Activation | ActivationBackward) and isinstance(product, Product):
            forward, given = (op, op.source) if isinstance(op, Activation) else (op.forward, op.deriv)
            has_sums = forward.batchnorm and forward.batchnorm.batch is not None and forward.fold == 1
            fits = product.transpose_b if op is forward else not (product.transpose_b or forward.mask)
            if has_sums and fits and wide_product.suits(product, given, forward.source):
                op.product = product
                absorbed.add(before)
                if index and isinstance(op, ActivationBackward):
                    op.addend = wide_product.addend_of(ops[index - 1], product)
                    absorbed.update([ops[index - 1]] if op.addend else [])
    return [op for op in ops if op not in absorbed]


def _join(first: Activation, second: Op) -> Activation | None:
    if isinstance(second, Activation) and second.fold == first.fold and first.stages[-1] < second.stages[0]:
        return replace(
            first, target=second.target, batchnorm=first.batchnorm or second.batchnorm, mask=second.mask
        )
    if isinstance(second, Combine) and first.fold == 1 and first.bypass is None:
        return _with_bypass(first, second)
    return None


def _with_bypass(first: Activation, total: Combine) -> Activation | None:
    expression, target = total.expression, total.target
    if len(expression.pieces) != 2 or total.backprop_scale != 1:
        return None
    own, other = sorted(expression.pieces, key=lambda piece: piece.source != first.target)
    alone: Expression = replace(expression, pieces=(own,))
    fits = other.source.cols == target.cols and other.source.dtype == target.dtype == first.target.dtype
    if alone.as_view() != first.target or not fits or ABSENT in other.frames:
        return None
    return replace(first, target=target, bypass=other)
