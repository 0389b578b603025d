from dataclasses import dataclass

from chain.nnet.executor import Op


@dataclass(eq=False)
class Maxpool(Op):
    target: object
    source: object
    component: object


@dataclass(eq=False)
class MaxpoolBackward(Op):
    target: object
    deriv: object
    forward: object
