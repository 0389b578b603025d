"""Kaldi's `MaxpoolingComponent`, in which every element that ties for the maximum gets the derivative."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from chain.nnet.buffers import View
from chain.nnet.components.convolution import MaxpoolingComponent
from chain.nnet.executor import Executor, Launch, Op
from cudamatrix.row_pooling import RowPooling


@dataclass(eq=False)
class Maxpool(Op):
    target: View
    source: View
    component: MaxpoolingComponent

    @property
    def pooling(self) -> RowPooling:
        component = self.component
        return RowPooling(component.input_shape, component.pool_size[:2], component.pool_step[:2])

    def sources(self) -> list[View]:
        return [self.source]

    def bind(self, executor: Executor) -> Launch:
        return partial(self.pooling.forward, executor.matrix(self.source), executor.matrix(self.target))


@dataclass(eq=False)
class MaxpoolBackward(Op):
    target: View
    deriv: View
    forward: Maxpool

    def bind(self, executor: Executor) -> Launch:
        views = self.forward.source, self.forward.target, self.deriv, self.target
        return partial(self.forward.pooling.backward, *map(executor.matrix, views))
