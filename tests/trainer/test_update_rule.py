"""Many steps on one layer, against the update rule written out in float64 with explicit Fisher matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain import ChainTrainingOptions, compute_chain_objf_and_deriv
from chain.nnet.config import nnet_from_config
from chain.trainer.step import StepOptions, Trainer
from support.steps import free_graph, random_minibatch

CHAIN = ChainTrainingOptions(leaky_hmm_coefficient=0.1)
OFFSETS, RATE, L2, MAX_CHANGE = (-3, 0), 0.004, 0.1, 0.12


class Preconditioner:
    """Multiplies rows by the inverse of a smoothed low-rank estimate of their covariance."""

    def __init__(self, x, rank):
        dim = x.shape[1]
        rows = np.array(
            [[(c % rank == r) * (1.1 if c < rank else 1) for c in range(dim)] for r in range(rank)]
        )
        self.rows, self.d, self.rho = (
            rows / np.linalg.norm(rows, axis=1)[:, None],
            np.full(rank, 1e-10),
            1e-10,
        )
        self.calls = 0
        for _ in range(3):
            self.learn(x)

    def fisher(self):
        return self.rows.T * self.d @ self.rows + self.rho * np.eye(self.rows.shape[1])

    def learn(self, x):
        eta = 1 - np.exp(-len(x) / 100)
        target = eta * x.T @ x / len(x) + (1 - eta) * self.fisher()
        _, s, self.rows = np.linalg.svd(self.rows @ target, full_matrices=False)
        rho, floor = (np.trace(target) - s.sum()) / (x.shape[1] - len(s)), max(1e-10, 5e-4 * s[0])
        self.d, self.rho = np.maximum(s - rho, floor), max(rho, floor)

    def __call__(self, x, frozen):
        fisher = self.fisher()
        result = x @ np.linalg.inv(fisher + 4 * np.trace(fisher) / len(fisher) * np.eye(len(fisher)))
        if not frozen and (self.calls <= 10 or self.calls % 4 == 2):
            self.learn(x)
        self.calls += 1
        return result * np.linalg.norm(x) / np.linalg.norm(result)


class Reference:
    def __init__(self, component, graph, opts):
        self.c, self.graph, self.opts = component, graph, opts
        self.w, self.velocity, self.sides = np.column_stack(component.parameters).astype(float), 0, None

    def gradient(self, minibatch, frozen=False):
        features = minibatch.inputs["input"]
        frames = 3 * np.arange(minibatch.supervision.frames_per_sequence) - features.times[0]
        x = np.concatenate([features.values[frames + offset] for offset in OFFSETS], axis=2).astype(float)
        x = np.pad(
            x.reshape(-1, x.shape[2]), [(0, 0), (0, self.c.bias_params is not None)], constant_values=1
        )
        output = (x @ self.w.T).astype("f4")
        dy = compute_chain_objf_and_deriv(CHAIN, self.graph, minibatch.supervision, output).deriv.astype(
            float
        )
        self.sides = self.sides or (Preconditioner(x, self.c.rank_in), Preconditioner(dy, self.c.rank_out))
        return self.sides[1](dy, frozen).T @ self.sides[0](x, frozen)

    def add(self, step, stretch=1.0):
        self.w += step * min(1, stretch * MAX_CHANGE / np.linalg.norm(step))

    def constrain(self, due):
        if due and self.c.orthonormal_constraint:
            m = self.w[:, : self.c.linear_params.shape[1]]
            m = m if len(m) <= m.shape[1] else m.T
            p, target, speed = m @ m.T, self.c.orthonormal_constraint**2, 0.5
            if self.c.orthonormal_constraint < 0:
                target = np.trace(p @ p) / np.trace(p)
                spread = target * len(p) / np.trace(p)
                speed /= 2 ** (int(spread > 1.02) + int(spread > 1.1))
            m -= speed / target * (p - target * np.eye(len(p))) @ m

    def step(self, minibatch, index):
        decay, back = 2 * L2 * minibatch.supervision.num_sequences, self.opts.backstitch_training_scale
        if back:
            self.add(-back * RATE * self.gradient(minibatch, frozen=True), back)
            self.constrain(index % 4 == 2)
            self.add(RATE * ((1 + back) * self.gradient(minibatch) - decay * self.w), 1 + back)
        else:
            self.velocity = self.opts.momentum * self.velocity + RATE * (
                self.gradient(minibatch) - decay * self.w
            )
            self.add((1 - self.opts.momentum) * self.velocity)
            self.constrain(index % 4 == 2)


def check_steps(device, dim, pdfs, bias, ranks, constraint, rule, precision="fp32", tolerance=1e-4):
    nnet = nnet_from_config(f"""
        input-node name=input dim={dim}
        component name=a type=TdnnComponent input-dim={dim} output-dim={pdfs} time-offsets=-3,0 \
            use-bias={bias} rank-in={ranks[0]} rank-out={ranks[1]} num-samples-history=100 \
            max-change={MAX_CHANGE} l2-regularize={L2} orthonormal-constraint={constraint}
        component-node name=a component=a input=input
        output-node name=output input=a""")
    graph, opts, rng = free_graph(pdfs), StepOptions(precision=precision, **rule), np.random.default_rng(0)
    trainer, reference = (
        Trainer(nnet, graph, CHAIN, opts, device),
        Reference(nnet.components["a"], graph, opts),
    )
    start = reference.w.copy()
    for index in range(16):
        minibatch = random_minibatch(nnet, rng)
        trainer.step(trainer.prepare(minibatch), RATE)
        reference.step(minibatch, index)
    actual = np.column_stack(trainer.nnet().components["a"].parameters)
    assert np.linalg.norm(actual - reference.w) < tolerance * np.linalg.norm(reference.w - start)


@settings(max_examples=10)
@given(
    dim=st.sampled_from([3, 8, 21]),
    pdfs=st.sampled_from([7, 16]),
    bias=st.sampled_from(["true", "false"]),
    ranks=st.tuples(st.integers(1, 5), st.integers(1, 4)),
    constraint=st.sampled_from([0, -1, 1.5]),
    rule=st.sampled_from([{}, {"momentum": 0.5}, {"backstitch_training_scale": 0.3}]),
)
def test_steps_follow_the_rule(device, dim, pdfs, bias, ranks, constraint, rule):
    check_steps(device, dim, pdfs, bias, ranks, constraint, rule)


@pytest.mark.parametrize("shared_memory", [4096, 48 * 1024])
def test_a_large_rank_with_little_shared_memory(gpu, monkeypatch, shared_memory):
    monkeypatch.setattr(gpu, "shared_memory_per_block", shared_memory + 4096 * 2)
    check_steps(gpu, 30, 7, "true", (41, 3), 0, {})


@pytest.mark.parametrize("bias, constraint", [("true", 0), ("false", -1)], ids=["spliced", "multiplied"])
def test_steps_in_bfloat16_follow_the_rule(gpu, bias, constraint):
    """Inputs, weights, derivatives and directions are each rounded by up to 2**-9, afresh at every step."""
    check_steps(gpu, 24, 16, bias, (5, 4), constraint, {}, "bf16", tolerance=0.01)
