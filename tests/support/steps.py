"""Small training problems, and a way to see a step's plain gradient."""

import numpy as np

from chain.train.step import StepOptions, Trainer


def trained_vector(nnet):
    """The parameters of the updatable components."""
    return np.concatenate([p.ravel() for c in nnet.updatable_components().values() for p in c.parameters])


def plain_gradient(nnet, graph, chain_opts, minibatch, device, precision="fp32"):
    """The change that a step makes, per unit of learning rate, once all but the gradient is switched off."""
    nnet, rate = nnet.copy(), 16.0
    for component in nnet.updatable_components().values():
        component.use_natural_gradient, component.max_change, component.learning_rate_factor = False, 0, 1
    opts = StepOptions(
        max_param_change=0,
        l2_regularize_factor=0,
        orthonormal_period=0,
        self_repair=False,
        apply_deriv_weights=False,
        precision=precision,
    )
    trainer = Trainer(nnet, graph, chain_opts, opts, device)
    trainer.step(trainer.prepare(minibatch), rate)
    return (trained_vector(trainer.nnet()) - trained_vector(nnet)) / rate
