"""`ChainLoss`, on the CPU and on torch's GPU; `ChainDataset`; and the AN4 recipe's use of both."""

import copy
import importlib
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from chain import ChainError, ChainTrainingOptions, DenominatorGraph, Supervision, read_chain_examples
from chain.data.data_dir import DataDir
from chain.experiment.folder import Experiment
from chain.io.holders import MATRIX
from chain.io.stream import Reader, read_object
from chain.io.table import TableWriter, read_table
from chain.io.text import read_keyed
from chain.objective.numerator_batch import NumeratorBatch
from support.audio import network_inputs, write_files
from support.objective import (
    expected_objective,
    random_den_fst,
    random_numerator,
    random_output,
    random_supervision,
)
from support.tiny import train_tiny

torch = pytest.importorskip("torch")

from chain.torch import ChainDataset, ChainLoss  # noqa: E402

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


def test_the_two_outputs_may_differ_in_layout_and_either_may_be_frozen(where):
    criterion, both = ChainLoss(GRAPH, OPTS), (leaf(OUTPUT, where), leaf(XENT, where))
    expected = criterion(both[0], SUPERVISION, both[1])
    expected.backward()
    for n in (0, 1):
        inputs = [tensor.detach() for tensor in both]
        inputs[n] = inputs[n].transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
        loss = criterion(inputs[0], SUPERVISION, inputs[1])
        loss.backward()
        assert loss == expected and torch.equal(inputs[n].grad, both[n].grad)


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


def test_the_mean_is_over_the_frames_kept_and_a_retained_graph_gives_the_same_again(where):
    broken = OUTPUT.copy()
    broken[2, 1, 5] = np.nan
    criterion, output, summed = ChainLoss(GRAPH, OPTS), leaf(broken, where), leaf(broken, where)
    criterion(summed, SUPERVISION, summed, reduction="sum").backward()
    loss = 3 * criterion(output, SUPERVISION, output)
    for passes in (1, 2):
        loss.backward(retain_graph=True)
        assert_allclose(gradient(output), passes * 3 / (0.5 * 13) * gradient(summed), atol=1e-6)
    assert gradient(output).any()


def test_a_second_derivative_is_refused(where):
    output = leaf(OUTPUT, where)
    with pytest.raises(ChainError, match="without create_graph"):
        torch.autograd.grad(ChainLoss(GRAPH, OPTS)(output, SUPERVISION), output, create_graph=True)


def test_a_batch_with_every_sequence_dropped_has_zero_loss(where):
    supervision = Supervision.per_sequence([random_numerator(RNG, 60, PDFS)] * 3, LENGTHS, PDFS)
    criterion, output = ChainLoss(GRAPH, OPTS), leaf(OUTPUT, where)
    loss = criterion(output, supervision)
    loss.backward()
    assert loss.item() == 0 and criterion.totals[3] == 3 and not gradient(output).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_inputs_are_scored_in_float32(where, dtype):
    criterion, half = ChainLoss(GRAPH, OPTS), leaf(OUTPUT, where, dtype)
    single = half.detach().float().requires_grad_()
    with torch.autocast(where, dtype):
        loss = criterion(half, SUPERVISION, half)
    with torch.no_grad():
        assert loss.dtype == torch.float32 and loss == criterion(single, SUPERVISION, single)
    criterion(half, SUPERVISION).backward()
    criterion(single, SUPERVISION).backward()
    assert torch.equal(half.grad, single.grad.to(dtype))


def test_one_graph_serves_changing_minibatches_and_losses_that_are_pending_together(where):
    rng, criterion, pending = np.random.default_rng(1), ChainLoss(copy.deepcopy(GRAPH), OPTS), []
    for lengths in ([7, 3, 6], [2, 7, 7], [5, 4], [9], [7, 7, 1], [5, 5]):
        supervision = random_supervision(rng, lengths, PDFS, weight=float(rng.choice([0.5, 2])))
        scores = random_output(rng, max(lengths) * len(lengths), PDFS)
        expected = expected_objective(
            OPTS, GRAPH.fst, supervision.e2e_fsts, lengths, scores, supervision.weight
        )
        output = leaf(scores.reshape(-1, len(lengths), PDFS), where)
        pending.append((criterion(output, supervision), output, expected))
    sum(loss for loss, _, _ in pending).backward()
    for loss, output, expected in pending:
        assert loss.item() == pytest.approx(-(expected.objf + expected.l2_term) / expected.weight, rel=1e-5)
        assert_allclose(gradient(output).ravel(), -expected.deriv.ravel() / expected.weight, atol=1e-6)


def test_calls_that_come_again_follow_their_arguments(where):
    """A GPU replays those with the same addresses."""
    rng, output = np.random.default_rng(3), leaf(OUTPUT, where)
    plain = ChainTrainingOptions(leaky_hmm_coefficient=0.2)
    for number, opts in enumerate([OPTS] * 8 + [plain] * 4 + [OPTS]):
        lengths, scores = [7, *rng.integers(1, 8, 2)], random_output(rng, 7 * 3, PDFS)
        supervision = random_supervision(rng, lengths, PDFS, weight=1 + number)
        expected = expected_objective(opts, GRAPH.fst, supervision.e2e_fsts, lengths, scores, 1 + number)
        output.data.copy_(leaf(scores.reshape(7, 3, PDFS), where))
        output.grad = None
        loss = ChainLoss(GRAPH, opts)(output, supervision)
        (number * loss).backward()
        assert loss.item() == pytest.approx(-(expected.objf + expected.l2_term) / expected.weight, rel=1e-5)
        assert_allclose(
            gradient(output).ravel(), -number * expected.deriv.ravel() / expected.weight, atol=1e-5
        )
        del loss


def test_equal_lengths_with_another_weight_reduction_or_padding(where):
    """A GPU keeps what it has been sent of those."""
    fsts, padded = SUPERVISION.e2e_fsts, np.pad(OUTPUT, ((0, 1), (0, 0), (0, 0)))
    for weight, reduction, frames in 2 * [(0.5, "mean", 7), (2, "mean", 7), (2, "sum", 7), (2, "sum", 8)]:
        supervision = Supervision.per_sequence(fsts, LENGTHS, PDFS, frames_per_sequence=frames, weight=weight)
        expected = expected_objective(OPTS, GRAPH.fst, fsts, LENGTHS, OUTPUT.reshape(-1, PDFS), weight)
        output = leaf(padded[:frames], where)
        ChainLoss(GRAPH, OPTS)(output, supervision, reduction=reduction).backward()
        scale = -1 / expected.weight if reduction == "mean" else -1
        assert_allclose(gradient(output)[:7].ravel(), scale * expected.deriv.ravel(), atol=1e-5)
        assert not gradient(output)[7:].any()


@pytest.mark.gpu
def test_minibatches_that_queue_up_keep_their_own_numerators(cuda):
    rng, criterion, output = np.random.default_rng(2), ChainLoss(GRAPH, OPTS), leaf(OUTPUT, cuda)
    supervisions = [random_supervision(rng, [7, n, 8 - n], PDFS) for n in range(1, 8)]
    expected = [criterion(output, supervision).item() for supervision in supervisions]
    torch.cuda._sleep(200_000_000)
    queued = [criterion(output, supervision) for supervision in supervisions]
    assert [loss.item() for loss in queued] == expected


@pytest.mark.gpu
def test_it_follows_torchs_stream_and_never_waits_for_it(cuda):
    criterion, expected, output = ChainLoss(GRAPH, OPTS), leaf(OUTPUT, cuda), leaf(OUTPUT / 2, cuda)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):  # loads every kernel, and fills torch's pools
            expected.grad = None
            criterion(1 * expected, SUPERVISION, expected).backward()
        stream.synchronize()
        torch.cuda._sleep(1_000_000_000)  # about half a second
        doubled = (2 * output).detach().requires_grad_()
        criterion(doubled, SUPERVISION, doubled).backward()
        assert not stream.query()
    stream.synchronize()
    assert_array_equal(gradient(doubled), gradient(expected))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((7, 3, PDFS), {}, r"needs \[N, T, pdfs\] = \[3, 7, 23\]"),
        ((21, PDFS), {}, "needs"),
        ((3, 7, 24), {}, "24 outputs"),
        ((3, 7, PDFS), {"xent_output": torch.zeros(3, 7, 24)}, r"tensor \[3, 7, 24\]"),
        ((3, 7, PDFS), {"xent_output": torch.zeros(3, 7, PDFS, device="meta")}, "is on meta"),
        ((3, 7, PDFS), {"reduction": "none"}, "choose"),
    ],
)
def test_bad_arguments_are_refused(shape, options, message):
    with pytest.raises(ChainError, match=message):
        ChainLoss(GRAPH)(torch.zeros(shape), SUPERVISION, **options)


@pytest.fixture(scope="module")
def prepared(tiny_corpus, tmp_path_factory):
    options = {"flat_start_only": True, "leaves": None, "flat_start_epochs": None, "speed_perturb": False}
    return train_tiny(
        tiny_corpus, tmp_path_factory.mktemp("exp"), prepare_only=True, cmvn="speaker", **options
    )


@pytest.fixture(scope="module")
def dataset(tiny_corpus, prepared):
    return ChainDataset(tiny_corpus.data, tiny_corpus.lang, prepared, max_frames=500)


def features_by_key(batches):
    return {
        key: matrix[:length].numpy()
        for keys, features, lengths, _ in batches
        for key, matrix, length in zip(keys, features, lengths, strict=True)
    }


def test_batches_hold_each_utterance_once_as_the_toolkit_sees_it(dataset, tiny_corpus, prepared):
    inputs = network_inputs(DataDir.read(tiny_corpus.data), Experiment(prepared).front_end)
    expected, text = (
        {item.utterance.key: item.features for item in inputs},
        read_keyed(tiny_corpus.data / "text"),
    )
    assert len(dataset) > 2
    for keys, features, lengths, supervision in dataset:
        assert features.shape == (len(keys), lengths.max(), dataset.feature_dim)
        assert len(keys) * lengths.max() <= 500
        for n, (key, length) in enumerate(zip(keys, lengths.tolist(), strict=True)):
            assert_array_equal(features[n, :length], expected.pop(key))
            assert not features[n, length:].any()
            alone = dataset.compiler.compile(text[key], -(-length // 3))
            assert supervision.lengths[n] == alone.frames_per_sequence
            assert_array_equal(supervision.e2e_fsts[n].arcs, alone.e2e_fsts[0].arcs)
    assert not expected


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* is multi-threaded")
def test_workers_give_the_same_batches_in_a_new_order_each_epoch(dataset):
    copied, generator = pickle.loads(pickle.dumps(dataset)), torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(
        copied, batch_size=None, shuffle=True, generator=generator, num_workers=2, persistent_workers=True
    )
    first, second = list(loader), list(loader)
    assert [batch.keys for batch in first] != [batch.keys for batch in second]
    for batches in (first, second):
        np.testing.assert_equal(features_by_key(batches), features_by_key(dataset))
    criterion, batch = ChainLoss(dataset.den_graph), first[0]
    criterion(torch.zeros(*batch.features.shape[:2], dataset.den_graph.num_pdfs), batch.supervision)
    assert criterion.totals[2:].tolist() == [batch.supervision.lengths.sum(), 0]


@pytest.mark.parametrize("weight", [1.0, 0.25])
def test_a_batch_that_comes_packed_gives_the_loss_of_its_graphs(dataset, where, weight, monkeypatch):
    packed, pdfs = pickle.loads(pickle.dumps(dataset[0].supervision)), dataset.den_graph.num_pdfs
    plain = Supervision.per_sequence(packed.e2e_fsts, packed.lengths, pdfs, weight=weight)
    packed.weight = weight
    scores = torch.randn(plain.num_sequences, plain.frames_per_sequence, pdfs, generator=torch.manual_seed(0))

    def evaluate(supervision):
        output = scores.to(where, copy=True).requires_grad_()
        (loss := ChainLoss(dataset.den_graph)(output, supervision, reduction="sum")).backward()
        return loss.item(), output.grad.cpu().numpy()

    expected = evaluate(plain)
    monkeypatch.delattr(NumeratorBatch, "from_supervision")
    np.testing.assert_equal(evaluate(packed), expected)


def test_perturbation_adds_slower_and_faster_copies(tiny_corpus, prepared):
    found = features_by_key(ChainDataset(tiny_corpus.test, tiny_corpus.lang, prepared, perturb=True))
    assert len(found) == 3 * 8
    assert len(found["sp0.9-u00"]) > len(found["u00"]) > len(found["sp1.1-u00"])


def test_given_features_without_transcripts(prepared, tmp_path):
    matrices = {"long": random_output(RNG, 30, 40), "short": random_output(RNG, 4, 40)}
    with TableWriter(f"ark,scp:{tmp_path}/feats.ark,{tmp_path}/feats.scp", MATRIX) as writer:
        for key, matrix in matrices.items():
            writer.write(key, matrix)
    batches = list(ChainDataset(tmp_path, None, prepared, max_frames=10))
    assert [(batch.keys, batch.supervision) for batch in batches] == [(["long"], None), (["short"], None)]
    for key, features in features_by_key(batches).items():
        assert_allclose(features, matrices[key] - matrices[key].mean(axis=0), atol=1e-5)
    with pytest.raises(ChainError, match="perturbation needs audio"):
        ChainDataset(tmp_path, None, prepared, perturb=True)


def test_a_transcript_that_the_phone_lm_forbids_is_dropped_by_the_loss(tiny_corpus, prepared, tmp_path):
    audio = read_keyed(tiny_corpus.data / "wav.scp")["u00"]
    write_files(tmp_path, {"wav.scp": [f"a {audio}", f"b {audio}"], "text": ["a am", "b <unk>"]})
    dataset = ChainDataset(tmp_path, tiny_corpus.lang, prepared)
    ((_, features, _, supervision),), criterion = dataset, ChainLoss(dataset.den_graph)
    assert criterion(torch.zeros(*features.shape[:2], dataset.den_graph.num_pdfs), supervision).isfinite()
    assert criterion.totals[2:].tolist() == [supervision.lengths[0], 1]


def test_bad_folders_are_refused_by_name(tiny_corpus, prepared, tmp_path):
    with pytest.raises(ChainError, match="run chain-train --prepare-only"):
        ChainDataset(tiny_corpus.data, tiny_corpus.lang, tmp_path)
    with pytest.raises(ChainError, match="max_frames=0"):
        ChainDataset(tiny_corpus.data, tiny_corpus.lang, prepared, max_frames=0)
    other = shutil.copytree(prepared, tmp_path / "other")
    (other / "phones.txt").write_text((prepared / "phones.txt").read_text().replace("a_", "z_"))
    with pytest.raises(ChainError, match="has no phone a_"):
        ChainDataset(tiny_corpus.data, tiny_corpus.lang, other)


RANK_SCRIPT = """
import sys, torch
from pathlib import Path
from chain.torch import ChainLoss

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dataset, model = torch.load(folder / "job.pt", weights_only=False)
torch.distributed.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=2)
parallel = torch.nn.parallel.DistributedDataParallel(model)
criterion, steps = ChainLoss(dataset.den_graph), []
for index in torch.utils.data.DistributedSampler(torch.utils.data.Subset(dataset, range(5))):
    _, features, _, supervision = dataset[index]
    model.zero_grad()
    criterion(parallel(features[:, ::3]), supervision).backward()
    steps.append((index, model.weight.grad.clone()))
torch.save(steps, folder / f"{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_two_ranks_take_equal_steps_with_the_mean_gradient(dataset, command_env, tmp_path):
    """Over five batches, which two ranks cannot share out evenly."""
    torch.manual_seed(0)
    model = torch.nn.Linear(dataset.feature_dim, dataset.den_graph.num_pdfs)
    torch.save((dataset, model), tmp_path / "job.pt")
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK_SCRIPT, tmp_path, n], env=command_env) for n in "01"
    ]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{n}.pt", weights_only=True) for n in "01")
    assert {index for index, _ in first + second} == set(range(5))
    for (one, gradient_of_one), (other, gradient_of_other) in zip(first, second, strict=True):
        model.zero_grad()
        for _, features, _, supervision in (dataset[one], dataset[other]):
            (ChainLoss(dataset.den_graph)(model(features[:, ::3]), supervision) / 2).backward()
        assert torch.equal(gradient_of_one, gradient_of_other)
        assert_allclose(gradient_of_one, model.weight.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_recipes_encoder_learns_and_its_scores_can_be_read(
    tiny_corpus, prepared, where, monkeypatch, tmp_path, capsys
):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()

    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "egs/an4/local")
    exp, use_gpu = shutil.copytree(prepared, tmp_path / "exp"), "no" if where == "cpu" else "yes"
    run_script("train_encoder", f"--use-gpu={use_gpu}", "--epochs=4", tiny_corpus.data, tiny_corpus.lang, exp)
    run_script("write_scores", exp, tiny_corpus.test, exp / "scores.ark")
    first, *_, last = map(float, re.findall(r"objective (\S+) a frame, 0 dropped", capsys.readouterr().out))
    assert last > first + 0.1
    dataset = ChainDataset(tiny_corpus.test, None, exp)
    assert {key: scores.shape for key, scores in read_table(f"ark:{exp}/scores.ark", MATRIX)} == {
        key: (-(-len(features) // 3), dataset.den_graph.num_pdfs)
        for key, features in features_by_key(dataset).items()
    }
