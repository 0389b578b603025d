"""The pass that joins ReLU, batchnorm, dropout and the bypass sum of a layer into one `Activation`."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from chain.nnet.buffers import View
from chain.nnet.executor import Op
from chain.nnet.expression import ABSENT, Expression
from chain.nnet.ops.activation import Activation
from chain.nnet.ops.combine import Combine
from chain.nnet.plan import Plan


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
