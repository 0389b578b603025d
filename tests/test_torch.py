"""`ChainLoss`, on the CPU and on torch's GPU."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from chain import ChainError, ChainTrainingOptions, DenominatorGraph, Supervision, read_chain_examples
from chain.io.stream import Reader, read_object
from support.objective import (
    expected_objective,
    random_den_fst,
    random_numerator,
    random_output,
    random_supervision,
)

torch = pytest.importorskip("torch")

from chain.torch import ChainLoss  # noqa: E402

PDFS, LENGTHS = 23, [7, 3, 6]
OPTS = ChainTrainingOptions(l2_regularize=1e-3, leaky_hmm_coefficient=0.1, xent_regularize=0.25)
RNG = np.random.default_rng(0)
GRAPH = DenominatorGraph(random_den_fst(RNG, 40, PDFS), PDFS)
SUPERVISION = random_supervision(RNG, LENGTHS, PDFS, weight=0.5)
OUTPUT, XENT = random_output(RNG, 2 * 7 * 3, PDFS).reshape(2, 7, 3, PDFS)  # [T, N, pdfs]


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs torch with a GPU")
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param if request.param == "cpu" else request.getfixturevalue("cuda")


def leaf(time_major, where, dtype=torch.float32):
    return torch.tensor(time_major.swapaxes(0, 1).copy(), device=where, dtype=dtype, requires_grad=True)


def gradient(tensor):
    return tensor.grad.float().cpu().numpy().swapaxes(0, 1)


@pytest.mark.parametrize(
    ("system", "examples", "prefix"),
    [
        ("lattice", "merged", "objf"),
        ("lattice", "merged_unconstrained", "objf_unconstrained"),
        ("e2e", "merged", "objf"),
    ],
)
def test_gradients_are_kaldis(golden, where, system, examples, prefix):
    output, deriv, xent_deriv = (
        np.stack(np.split(matrix, len(matrix) // 4))
        for name in ("nnet_output", "nnet_output_deriv", "xent_deriv")
        for matrix in [read_object(golden / system / f"{prefix}_{name}.mat", Reader.matrix)]
    )
    ((_, example),) = read_chain_examples(f"ark:{golden / system / examples}.cegs")
    opts = ChainTrainingOptions(l2_regularize=5e-5, leaky_hmm_coefficient=0.1, xent_regularize=0.1)
    loss = ChainLoss(DenominatorGraph.read(golden / system / "den.fst", output.shape[2]), opts)
    output, xent = leaf(output, where), leaf(output, where)
    loss(output, example.supervision, xent, reduction="sum").backward()
    assert_allclose(-gradient(output), deriv, atol=1e-5)
    assert_allclose(-gradient(xent), 0.1 * xent_deriv, atol=1e-6)


@pytest.mark.parametrize("layout", ["batch-major", "time-major", "extra frames"])
def test_loss_and_gradients_match_the_reference(where, layout):
    expected = expected_objective(
        OPTS, GRAPH.fst, SUPERVISION.e2e_fsts, LENGTHS, OUTPUT.reshape(-1, PDFS), 0.5
    )
    output, xent = leaf(OUTPUT, where), leaf(XENT, where)
    views = {
        "batch-major": lambda x: x,
        "time-major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        "extra frames": lambda x: torch.nn.functional.pad(x, (0, 0, 0, 2), value=torch.nan),
    }
    criterion = ChainLoss(GRAPH, OPTS)
    loss = criterion(views[layout](output), SUPERVISION, views[layout](xent))
    (3 * loss).backward()
    total = expected.objf + expected.l2_term + 0.25 * (expected.xent_deriv.ravel() @ XENT.ravel())
    assert loss.item() == pytest.approx(-total / expected.weight, rel=1e-5)
    assert_allclose(criterion.totals.cpu(), [expected.objf, expected.l2_term, expected.weight, 0], rtol=1e-5)
    assert_allclose(gradient(output).ravel(), -3 / expected.weight * expected.deriv.ravel(), atol=1e-6)
    assert_allclose(gradient(xent).ravel(), -0.75 / expected.weight * expected.xent_deriv.ravel(), atol=1e-6)


def test_a_padded_batch_equals_its_sequences_alone(where):
    criterion, padded = ChainLoss(GRAPH, OPTS), OUTPUT.copy()
    padded[3:, 1] = np.nan
    output, total = leaf(padded, where), 0
    loss = criterion(output, SUPERVISION, output, reduction="sum")
    loss.backward()
    for n, length in enumerate(LENGTHS):
        alone = leaf(OUTPUT[:length, n : n + 1], where)
        supervision = Supervision.per_sequence([SUPERVISION.e2e_fsts[n]], [length], PDFS, weight=0.5)
        part = copy.deepcopy(criterion)(alone, supervision, alone, reduction="sum")
        part.backward()
        total += part.item()
        assert_allclose(gradient(output)[:length, n], gradient(alone)[:, 0], atol=1e-6)
        assert not gradient(output)[length:, n].any()
    assert loss.item() == pytest.approx(total, rel=1e-6)


def test_a_batch_with_every_sequence_dropped_has_zero_loss(where):
    supervision = Supervision.per_sequence([random_numerator(RNG, 60, PDFS)] * 3, LENGTHS, PDFS)
    criterion, output = ChainLoss(GRAPH, OPTS), leaf(OUTPUT, where)
    loss = criterion(output, supervision)
    loss.backward()
    assert loss.item() == 0 and criterion.totals[3] == 3 and not gradient(output).any()


def test_autocast_inputs_are_scored_in_float32(where):
    criterion, half = ChainLoss(GRAPH, OPTS), leaf(OUTPUT, where, torch.bfloat16)
    single = half.detach().float().requires_grad_()
    with torch.autocast(where, torch.bfloat16):
        loss = criterion(half, SUPERVISION, half)
    with torch.no_grad():
        assert loss.dtype == torch.float32 and loss == criterion(single, SUPERVISION, single)
    criterion(half, SUPERVISION).backward()
    criterion(single, SUPERVISION).backward()
    assert torch.equal(half.grad, single.grad.bfloat16())


def test_a_model_learns_under_distributed_data_parallel(where, tmp_path):
    torch.manual_seed(0)
    torch.distributed.init_process_group(
        "gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1
    )
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(PDFS, PDFS).to(where))
        criterion, features, losses = ChainLoss(GRAPH, OPTS), leaf(OUTPUT, where).detach(), []
        for _ in range(10):
            model.zero_grad()
            losses.append(criterion(model(features), SUPERVISION))
            losses[-1].backward()
            for parameter in model.parameters():
                parameter.data -= 0.2 * parameter.grad
    finally:
        torch.distributed.destroy_process_group()
    assert losses[-1] < losses[0] - 1


@pytest.mark.gpu
def test_it_follows_torchs_stream_and_never_waits_for_it(cuda):
    criterion, expected, output = ChainLoss(GRAPH, OPTS), leaf(OUTPUT, cuda), leaf(OUTPUT / 2, cuda)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for scores in (expected, expected):
            scores.grad = None
            criterion(1 * scores, SUPERVISION).backward()
        torch.cuda._sleep(1_000_000_000)  # about half a second
        doubled = (2 * output).detach().requires_grad_()
        criterion(doubled, SUPERVISION).backward()
        assert not stream.query()
    stream.synchronize()
    assert_array_equal(gradient(doubled), gradient(expected))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((7, 3, PDFS), {}, r"needs \[N, T, pdfs\] = \[3, 7, 23\]"),
        ((21, PDFS), {}, "needs"),
        ((3, 7, 24), {}, "24 outputs"),
        ((3, 7, PDFS), {"reduction": "none"}, "choose"),
    ],
)
def test_bad_arguments_are_refused(shape, options, message):
    with pytest.raises(ChainError, match=message):
        ChainLoss(GRAPH)(torch.zeros(shape), SUPERVISION, **options)
