"""Small training problems, and a way to see a step's plain gradient."""

import numpy as np

from chain import DenominatorGraph, Supervision
from chain.batches.minibatch import Minibatch
from chain.io.fst import Fst
from chain.nnet.inputs import NnetInput
from chain.trainer.step import StepOptions, Trainer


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


def free_graph(num_pdfs):
    """A denominator that allows every sequence of pdfs."""
    zeros, labels = np.zeros(num_pdfs, int), np.arange(1, num_pdfs + 1)
    fst = Fst.from_arcs(zeros, zeros, labels, labels, np.full(num_pdfs, np.log(num_pdfs)), np.zeros(1))
    return DenominatorGraph(fst, num_pdfs)


def random_minibatch(nnet, rng, frames=6, sequences=8, context=12):
    """Correlated features, and one path a sequence whose pdfs can be read off them."""
    num_pdfs, dim = nnet.dim("output"), nnet.dim("input")
    times = np.arange(-context, 3 * frames + context)
    mixing = np.random.default_rng(0).normal(size=(dim, dim)) * 0.7 ** np.arange(dim)[:, None]
    features = rng.normal(size=(len(times), sequences, dim)) @ mixing + 0.5
    labels = 1 + np.digitize(features[context::3, :, 0][:frames], np.linspace(-1, 2, num_pdfs - 1))
    steps, final = np.arange(frames), np.append(np.full(frames, np.inf), 0)
    paths = [Fst.from_arcs(steps, steps + 1, path, path, np.zeros(frames), final) for path in labels.T]
    supervision = Supervision.per_sequence(paths, [frames] * sequences, num_pdfs)
    keys = [f"utt{n}" for n in range(sequences)]
    return Minibatch({"input": NnetInput(times, features.astype("f4"))}, supervision, keys=keys)
