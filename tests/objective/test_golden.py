"""The objective against what Kaldi computed, and against Kaldi's compiled kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from chain import (
    ChainTrainingOptions,
    DenominatorComputation,
    DenominatorGraph,
    compute_chain_objf_and_deriv,
    read_chain_examples,
)
from chain.io.stream import Reader, read_object
from support.objective import expected_objective, random_den_fst, random_output, random_supervision

MINIBATCHES = [
    ("lattice", "merged", "objf"),
    ("lattice", "merged_unconstrained", "objf_unconstrained"),
    ("e2e", "merged", "objf"),
]


@pytest.fixture
def real_gpu(gpu):
    if "emulat" in gpu.name.lower():
        pytest.skip("needs a real GPU")
    return gpu


@pytest.mark.parametrize(("system", "examples", "prefix"), MINIBATCHES)
def test_objective_and_derivatives_are_kaldis(golden, back_end, system, examples, prefix):
    def matrix(name):
        return read_object(golden / system / f"{prefix}_{name}.mat", Reader.matrix)

    lines = (golden / system / f"{prefix}_values.txt").read_text().splitlines()
    values = {name: float(value) for name, value in map(str.split, lines)}
    ((_, example),) = read_chain_examples(f"ark:{golden / system / examples}.cegs")
    graph = DenominatorGraph.read(golden / system / "den.fst", int(values["label_dim"]))
    output = back_end.array(matrix("nnet_output"))

    opts = ChainTrainingOptions(l2_regularize=5e-5, leaky_hmm_coefficient=0.1)
    result = compute_chain_objf_and_deriv(opts, graph, example.supervision, output)
    for name in ("objf", "l2_term", "weight"):
        assert float(getattr(result, name)) == pytest.approx(values[name], rel=1e-6)
    assert_allclose(
        back_end.to_host(result.deriv), matrix("nnet_output_deriv"), atol=1e-5
    )  # Kaldi's float32 logs
    assert_allclose(back_end.to_host(result.xent_deriv), matrix("xent_deriv"), atol=1e-5)
    log_prob = DenominatorComputation(ChainTrainingOptions(), graph, 4, output).forward()
    assert float(log_prob) == pytest.approx(values["noleak_den_logprob"], rel=1e-6)


@pytest.mark.parametrize(("system", "num_pdfs"), [("lattice", 176), ("e2e", 196)])
def test_initial_probs_are_kaldis(golden, system, num_pdfs):
    expected = read_object(golden / system / "den_initial_probs.vec", Reader.vector)
    assert_allclose(
        DenominatorGraph.read(golden / system / "den.fst", num_pdfs).initial_probs, expected, rtol=1e-5
    )


def test_a_full_size_minibatch_is_right_and_repeats_bit_for_bit(test_data, real_gpu, back_end):
    rng, opts = np.random.default_rng(0), ChainTrainingOptions(l2_regularize=5e-5, leaky_hmm_coefficient=0.1)
    graph = DenominatorGraph.read(test_data / "den-graphs/large/den.fst", 5176)
    supervision, output = (
        random_supervision(rng, rng.integers(40, 51, 127), 5176),
        random_output(rng, 127 * 50, 5176),
    )
    first, *others = (
        compute_chain_objf_and_deriv(opts, graph, supervision, back_end.array(output)) for _ in range(3)
    )
    for other in others:
        for name in ("objf", "l2_term", "deriv", "xent_deriv"):
            assert (getattr(other, name) == getattr(first, name)).all(), name
    for n in (0, 77, 126):
        expected = expected_objective(
            opts, graph.fst, [supervision.e2e_fsts[n]], supervision.lengths[[n]], output[n::127]
        )
        assert_allclose(back_end.to_host(first.deriv[n::127]), expected.deriv, atol=1e-5)
        assert_allclose(back_end.to_host(first.xent_deriv[n::127]), expected.xent_deriv, atol=1e-5)


class KaldiKernels:
    """The denominator, driven frame by frame through the kernels of Kaldi's `chain.ptx`."""

    FORWARD = "_Z23_cuda_chain_hmm_forwardPK9Int32PairPK26DenominatorGraphTransitioniiPKfiS6_Pf"
    BACKWARD = "_Z24_cuda_chain_hmm_backwardPK9Int32PairPK26DenominatorGraphTransitioniiPKfiS6_S6_PfS7_i"
    PENALTY = "_Z22_penalize_out_of_rangeffPKf10MatrixDim_iPf"

    def __init__(self, gpu, path, graph):
        self.xp, self.graph, self.module = gpu.xp, graph, gpu.xp.RawModule(path=str(path))

    def launch(self, name, owner, other, count, *arrays):
        """One frame over the arcs grouped by `owner`. Each integer in `arrays` is a stride."""
        arcs, order, states = self.graph.fst.arcs, np.argsort(owner, kind="stable"), self.graph.num_states
        table = np.stack([np.exp(-arcs["weight"]).view(np.int32), arcs["ilabel"] - 1, other], axis=1)[order]
        spans = np.searchsorted(owner[order], np.arange(states)[:, None] + [0, 1]).astype(np.int32)
        arguments = self.xp.asarray(spans), self.xp.asarray(table), count, states, *arrays
        self.module.get_function(name)(
            (1, states), (32,), tuple(np.int32(a) if isinstance(a, int) else a for a in arguments)
        )

    def forward_backward(self, output, count, leak):
        xp, source, dest = self.xp, self.graph.fst.sources, self.graph.fst.arcs["nextstate"]
        probs = xp.exp(output.clip(-30, 30)).reshape(-1, count, output.shape[1]).transpose(0, 2, 1).copy()
        initial, occupancy = xp.asarray(self.graph.initial_probs)[:, None], xp.zeros_like(probs)
        alphas = xp.zeros((len(probs) + 1, len(initial) + 1, count), np.float32)
        alphas[0, :-1] = initial
        for t, alpha in enumerate(alphas):
            alpha[-1] = alpha[:-1].sum(axis=0)
            alpha[:-1] += leak * initial * alpha[-1]
            if t < len(probs):
                self.launch(self.FORWARD, dest, source, count, probs[t], count, alpha, alphas[t + 1])
        total = alphas[-1, :-1].sum(axis=0)
        beta = xp.ones_like(initial) / total
        for t in reversed(range(len(probs))):
            later = beta + leak * (initial * beta).sum(axis=0)
            self.launch(
                self.BACKWARD,
                source,
                dest,
                count,
                probs[t],
                count,
                alphas[t],
                later,
                beta,
                occupancy[t],
                count,
            )
        log_prob = xp.log(total).sum(dtype=float) + xp.log(alphas[:-1, -1]).sum(dtype=float)
        return float(log_prob), occupancy.transpose(0, 2, 1).reshape(output.shape)

    def penalty(self, output, scale):
        deriv, (rows, cols) = self.xp.zeros_like(output), output.shape
        dimensions = np.array([(rows, cols, cols)], "i4,i4,i4")
        arguments = np.float32(30), np.float32(scale), output, dimensions, np.int32(cols), deriv
        self.module.get_function(self.PENALTY)((cols, rows), (1, 1), arguments)
        return deriv


def test_agreement_with_kaldis_kernels(test_data, real_gpu, back_end):
    rng, leak = np.random.default_rng(0), 0.1
    graph, output = DenominatorGraph(random_den_fst(rng, 50, 60), 60), random_output(rng, 20 * 7, 60)
    output[::9, ::11] *= 15
    kaldi = KaldiKernels(real_gpu, test_data / "reference-kernels/chain.ptx", graph)
    log_prob, occupancy = kaldi.forward_backward(real_gpu.array(output), 7, leak)

    ours, deriv = back_end.array(output), back_end.zeros(output.shape)
    computation = DenominatorComputation(ChainTrainingOptions(leaky_hmm_coefficient=leak), graph, 7, ours)
    assert float(computation.forward()) == pytest.approx(log_prob, rel=1e-6)
    computation.backward(1.0, deriv)
    rounding = 2.0**-14 * np.bincount(
        graph.fst.arcs["ilabel"] - 1, minlength=60
    )  # Kaldi's, for each arc of a pdf
    assert (np.abs(back_end.to_host(deriv) - occupancy.get()) <= rounding + 1e-5).all()

    supervision = random_supervision(rng, [20] * 7, 60)
    with_penalty, without = (
        compute_chain_objf_and_deriv(
            ChainTrainingOptions(out_of_range_regularize=scale), graph, supervision, ours
        ).deriv
        for scale in (0.01, 0)
    )
    assert_allclose(
        back_end.to_host(with_penalty - without), kaldi.penalty(real_gpu.array(output), 0.01).get(), atol=1e-6
    )
