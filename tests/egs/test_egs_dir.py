import pytest
from numpy.testing import assert_array_equal

from chain.egs.egs_dir import EgsDir
from chain.errors import ChainError
from support.examples import NUM_PDFS, random_example, write_examples

EXAMPLES = {f"utt{n}": random_example(n, frames=4 + n % 2, ivector_dim=2) for n in range(50)}
KEYS = list(EXAMPLES)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "info").mkdir()
    for name, value in {"num_archives": 4, "feat_dim": 5, "ivector_dim": 2}.items():
        (tmp_path / "info" / name).write_text(f"{value}\n")
    for number in range(4):
        write_examples(tmp_path / f"cegs.{number + 1}.ark", {key: EXAMPLES[key] for key in KEYS[number::4]})
    write_examples(tmp_path / "valid_diagnostic.cegs", {"held-out": random_example(99, ivector_dim=2)})
    return tmp_path


def order(batches):
    return [list(batch.keys) for batch in batches]


def test_the_folder_describes_its_examples(folder):
    egs = EgsDir.read(folder)
    assert (egs.feature_dim, egs.ivector_dim, egs.num_pdfs, egs.frame_subsampling_factor) == (
        5,
        2,
        NUM_PDFS,
        3,
    )
    assert (egs.num_examples, egs.num_frames, egs.left_context, egs.right_context) == (50, 225, 4, 6)
    assert order(egs.validation(8)) == [["held-out"]]


def test_three_epochs_show_every_example_once_with_each_shift(folder):
    egs, seen = EgsDir.read(folder), []
    for epoch in range(3):
        batches = list(egs.minibatches(epoch, 8, seed=0))
        assert len(batches) == egs.num_minibatches(8)
        assert sorted(key for batch in batches for key in batch.keys) == sorted(KEYS)
        for batch in batches:
            for n, key in enumerate(batch.keys):
                seen.append((key, batch.inputs["input"].times[0]))
                assert_array_equal(batch.inputs["input"].values[:, n], EXAMPLES[key].inputs[0].to_array()[0])
                assert_array_equal(batch.deriv_weights[n :: len(batch.keys)], EXAMPLES[key].deriv_weights)
                assert batch.supervision.e2e_fsts[n] == EXAMPLES[key].supervision.fst
    assert sorted(seen) == sorted((key, first) for key in KEYS for first in (-5, -4, -3))


def test_seed_and_epoch_fix_the_order_from_any_start(folder):
    egs = EgsDir.read(folder)
    whole = order(egs.minibatches(1, 4, seed=7))
    assert order(EgsDir.read(folder).minibatches(1, 4, seed=7, start=5)) == whole[5:]
    assert order(egs.minibatches(1, 4, seed=8)) != whole != order(egs.minibatches(2, 4, seed=7))


def test_the_fingerprint_follows_the_content(folder):
    write_examples(folder / "cegs.2.ark", {"a": EXAMPLES["utt0"]})
    before = EgsDir.read(folder).fingerprint()
    write_examples(folder / "cegs.2.ark", {"a": EXAMPLES["utt2"]})
    assert EgsDir.read(folder).fingerprint() != before


@pytest.mark.parametrize(
    "name, damage, cause",
    [
        ("info/num_archives", lambda path: path.unlink(), "has no info/num_archives"),
        ("info/feat_dim", lambda path: path.write_text("40"), "says 40, but the examples have 5"),
        ("cegs.3.ark", lambda path: path.unlink(), r"cegs\.3\.ark: cannot read"),
        ("cegs.3.ark", lambda path: path.write_bytes(b""), "no examples"),
        ("cegs.3.ark", lambda path: path.write_bytes(path.read_bytes()[:-9]), "key utt46: .*ends early"),
        ("cegs.3.ark", lambda path: write_examples(path, {"odd": random_example(0)}), "odd .*do not mix"),
    ],
)
def test_a_faulty_folder_is_refused_before_training(folder, name, damage, cause):
    damage(folder / name)
    with pytest.raises(ChainError, match=cause):
        EgsDir.read(folder)
