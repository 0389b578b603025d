"""The programs that make supervision and examples, against golden files and live Kaldi."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from chain.cli import (
    chain_get_supervision,
    chain_make_den_fst,
    chain_make_num_fst_e2e,
    nnet3_chain_e2e_get_egs,
    nnet3_chain_get_egs,
    nnet3_chain_normalize_egs,
)
from chain.egs.example import CHAIN_EXAMPLE, read_chain_examples
from chain.fst.builder import to_fst
from chain.io.fst import write_fst
from chain.io.holders import FST, INT_PAIR_VECTOR, INT_VECTOR, MATRIX, VECTOR
from chain.io.stream import to_bytes, write_object
from chain.io.table import TableWriter, read_table
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from chain.lm.phone_lm import estimate_phone_lm
from chain.supervision.compiler import SupervisionCompiler
from chain.supervision.den_fst import make_den_fst, make_normalization_fst
from chain.supervision.normalization import training_graph_to_pdfs
from chain.supervision.supervision import SUPERVISION
from support.numerators import CONTEXTS, assert_same_posteriors, paths, random_phones, random_system

PROGRAMS = {
    module.main.name: module.main
    for module in (
        chain_get_supervision,
        chain_make_den_fst,
        chain_make_num_fst_e2e,
        nnet3_chain_e2e_get_egs,
        nnet3_chain_get_egs,
        nnet3_chain_normalize_egs,
    )
}
CONTEXT = "--left-context=13 --right-context=13 --frame-subsampling-factor=3"
GET_SUPERVISION = "chain-get-supervision --frame-subsampling-factor=3"


def ours(line):
    """The exit status of one of our programs, run in this process."""
    name, *words = shlex.split(line)
    return PROGRAMS[name](words)


def write_table(path, holder, entries):
    with TableWriter(f"ark:{path}", holder) as writer:
        for key, value in entries.items():
            writer.write(key, value)


def examples(path):
    return dict(read_chain_examples(f"ark:{path}"))


def assert_same_supervision(actual, expected, atol=1e-4):
    names = "weight", "num_sequences", "frames_per_sequence", "label_dim", "is_end_to_end"
    assert [getattr(actual, name) for name in names] == [getattr(expected, name) for name in names]
    assert_same_posteriors(actual.graphs[0], expected.graphs[0], expected.frames_per_sequence, atol)


def assert_same_example(actual, expected):
    """All but the graph has the same bytes, and that is as small as Kaldi's and trains the same."""
    assert to_bytes(actual.with_supervision(expected.supervision).write) == to_bytes(expected.write)
    assert_same_supervision(actual.supervision, expected.supervision)
    assert actual.supervision.graphs[0].num_arcs <= 1.05 * expected.supervision.graphs[0].num_arcs


@pytest.fixture
def here(golden, tmp_path, monkeypatch):
    """A working folder in which the golden folders have their short names."""
    for name in ("lattice", "e2e", "feats", "arch"):
        (tmp_path / name).symlink_to(golden / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def synthetic(tmp_path, monkeypatch):
    """A working folder with a random system, and features and alignments of four utterances."""
    monkeypatch.chdir(tmp_path)
    (tree, model), rng = random_system(), np.random.default_rng(0)
    write_object("tree", tree.write)
    write_object("mdl", model.write)
    write_fst(
        "norm", make_normalization_fst(make_den_fst(tree, model, estimate_phone_lm(random_phones(200))))
    )
    alignments = {f"u{n}": np.column_stack([rng.integers(1, 5, 10), [9] * 10]) for n in range(4)}
    write_table("ali", INT_PAIR_VECTOR, alignments)
    write_table("feats", MATRIX, {key: rng.normal(size=(90, 3)) for key in alignments})
    assert ours(f"{GET_SUPERVISION} tree mdl ark:ali ark:sup") == 0
    return tmp_path


def test_supervision_from_alignments_has_kaldis_bytes(here):
    assert (
        ours(f"{GET_SUPERVISION} lattice/tree lattice/0.trans_mdl ark:lattice/gmm_ali_phones.txt ark:out")
        == 0
    )
    assert (here / "out").read_bytes() == (here / "lattice/supervision_from_ali.ark").read_bytes()


@pytest.mark.parametrize("lattices", ["phone_lat.ark", "phone_lat.txt"])
def test_supervision_from_lattices_is_the_golden_one(here, lattices):
    system = "lattice/tree lattice/0.trans_mdl"
    assert ours(f"{GET_SUPERVISION} --lattice-input=true {system} ark:lattice/{lattices} ark:out") == 0
    actual, expected = (
        dict(read_table(f"ark:{name}", SUPERVISION)) for name in ("out", "lattice/supervision.ark")
    )
    assert list(actual) == list(expected)
    for key in expected:
        assert_same_supervision(actual[key], expected[key], atol=1e-9)
        assert actual[key].fst.num_arcs == expected[key].fst.num_arcs


def test_normalising_gives_the_golden_examples(here):
    assert (
        ours("nnet3-chain-normalize-egs lattice/normalization.fst ark:lattice/cegs_unnormalized.ark ark:out")
        == 0
    )
    actual, expected = examples("out"), examples("lattice/cegs.ark")
    assert list(actual) == list(expected)
    for key in expected:
        assert_same_example(actual[key], expected[key])


@pytest.mark.parametrize("in_one_step", [True, False])
def test_flat_start_examples_are_the_golden_ones(here, in_one_step):
    program = f"nnet3-chain-e2e-get-egs {CONTEXT} --num-frames=81,111,138,171"
    inputs = "ark:e2e/feats.ark ark:e2e/train_graphs.ark e2e/0.trans_mdl"
    if in_one_step:
        assert ours(f"{program} e2e/normalization.fst {inputs} ark:out") == 0
    else:
        assert ours(f"{program} {inputs} ark:raw") == 0
        assert ours("nnet3-chain-normalize-egs e2e/normalization.fst ark:raw ark:out") == 0
    actual, expected = examples("out"), examples("e2e/cegs.ark")
    assert list(actual) == list(expected)
    for key in expected:
        assert_same_example(actual[key], expected[key])


def test_flat_start_numerators_are_kaldis(kaldi, here):
    line = "chain-make-num-fst-e2e e2e/0.trans_mdl e2e/normalization.fst ark:e2e/train_graphs.ark ark:"
    kaldi(line + "kaldi")
    assert ours(line + "ours") == 0
    actual, expected = (dict(read_table(f"ark:{name}", FST)) for name in ("ours", "kaldi"))
    assert list(actual) == list(expected)
    for key in expected:
        assert_same_posteriors(actual[key], expected[key], 50, atol=1e-6)


def test_lengths_near_a_listed_one_are_adjusted_as_kaldi_does(kaldi, here):
    line = (
        f"nnet3-chain-e2e-get-egs {CONTEXT} --num-frames=78,114,135,174 --left-context-initial=2 "
        "--compress=false e2e/normalization.fst "
        "ark:e2e/feats.ark ark:e2e/train_graphs.ark e2e/0.trans_mdl ark:"
    )
    kaldi(line + "kaldi")
    assert ours(line + "ours") == 0
    actual, expected = examples("ours"), examples("kaldi")
    assert list(actual) == list(expected)
    for key in expected:
        assert_same_example(actual[key], expected[key])


@pytest.mark.parametrize(
    "supervision_flags, flags, features",
    [
        (
            "",
            "--num-frames=90 --num-frames-overlap=30 --left-context-initial=0 --right-context-final=4",
            "feats_cm",
        ),
        ("", "--num-frames=-1 --compress=false --long-key=true", "feats"),
        ("", "--num-frames=60 --num-frames-overlap=20 --deriv-weights-rspecifier=ark:weights", "feats"),
        ("--lm-scale=0.5", "--num-frames=90 --num-frames-overlap=30 --normalization-fst-scale=0.5", "feats"),
        (
            "--convert-to-pdfs=false",
            "--num-frames=90 --num-frames-overlap=30 --transition-model=lattice/0.trans_mdl",
            "feats",
        ),
        (
            "--convert-to-pdfs=false --lm-scale=0.3",
            "--num-frames=-1 --transition-model=lattice/0.trans_mdl",
            "feats",
        ),
    ],
)
def test_chunks_are_kaldis(kaldi, here, supervision_flags, flags, features):
    """With one width and an overlap there are few gaps, so nearly all chunks lie where Kaldi's do."""
    rng = np.random.default_rng(0)
    sizes = {key: len(matrix) // 3 for key, matrix in read_table("ark:feats/feats.ark", MATRIX)}
    write_table("weights", VECTOR, {key: rng.random(size) for key, size in sizes.items()})
    for name, run in (("kaldi", kaldi), ("ours", ours)):
        system = "lattice/tree lattice/0.trans_mdl ark:lattice/phone_lat.ark"
        run(f"{GET_SUPERVISION} --lattice-input=true {supervision_flags} {system} ark:{name}.sup")
        inputs = f"lattice/normalization.fst ark:feats/{features}.ark ark,s,cs:{name}.sup"
        run(f"nnet3-chain-get-egs {CONTEXT} {flags} {inputs} ark:{name}")
    actual, expected = examples("ours"), examples("kaldi")
    assert len(actual) == len(expected) and len(actual.keys() & expected.keys()) >= 0.9 * len(expected)
    for key in actual.keys() & expected.keys():
        assert_same_example(actual[key], expected[key])
        assert len(actual[key].supervision.alignment_pdfs) == len(expected[key].supervision.alignment_pdfs)


def test_chunks_that_are_not_normalised_have_kaldis_bytes(kaldi, here):
    line = f"nnet3-chain-get-egs {CONTEXT} --num-frames=60 --num-frames-overlap=45 ark:feats/feats.ark "
    kaldi(f"{line} ark:lattice/supervision.ark ark:kaldi")
    assert ours(f"{line} ark:lattice/supervision.ark ark:ours") == 0
    assert (here / "ours").read_bytes() == (here / "kaldi").read_bytes()


@pytest.mark.parametrize("overlap", [0, 21])
def test_every_length_is_split_into_widths_that_kaldi_may_choose(kaldi, synthetic, overlap):
    """Both pick at random among the best splits, so each length is tried many times."""
    lengths = {
        f"{length}_{copy}": length for length in (99, 131, 149, 215, 262, 371, 500, 777) for copy in range(40)
    }
    write_table("ali", INT_PAIR_VECTOR, {key: np.array([[1, length]]) for key, length in lengths.items()})
    write_table("feats", MATRIX, {key: np.zeros((length, 1)) for key, length in lengths.items()})
    kaldi(f"{GET_SUPERVISION} tree mdl ark:ali ark:sup")
    flags = f"{CONTEXT} --num-frames=150,110,100 --num-frames-overlap={overlap} --long-key=true"
    found = []
    for run in (kaldi, ours):
        run(f"nnet3-chain-get-egs {flags} --compress=false ark:feats ark:sup ark:out")
        widths = {}
        for key in examples("out"):
            utterance, _, _, width, *_ = key.split("-")
            widths.setdefault(utterance, []).append(int(width))
        found.append({(lengths[utterance], *split) for utterance, split in widths.items()})
    assert found[0] == found[1]


@pytest.mark.parametrize("long_hmms", [False, True])
@pytest.mark.parametrize("width, central", CONTEXTS)
def test_any_context_and_topology_gives_kaldis_numerators(kaldi, synthetic, width, central, long_hmms):
    (synthetic / "lexicon.txt").write_text("to t u\nto t a\na a\nat a t\n")
    prepare_lang(synthetic / "lexicon.txt", synthetic / "lang")
    lang = Lang.read("lang")
    tree, model = random_system(width, central, long_hmms=long_hmms, phones=lang.real_phones)
    write_object("tree", tree.write)
    write_object("mdl", model.write)
    words = lang.word_ids(["to", "a", "at", "to"])
    write_table("text", INT_VECTOR, {"u": words})
    kaldi(
        "compile-train-graphs --transition-scale=0 --self-loop-scale=0 "
        "tree mdl lang/L.fst ark:text ark:graphs"
    )
    ((_, graph),) = read_table("ark:graphs", FST)
    expected = to_fst(training_graph_to_pdfs(graph, model, "graphs"))
    assert_same_posteriors(SupervisionCompiler(lang, tree, model).numerator(words), expected, 30, atol=2e-4)

    for name, run in (("kaldi", kaldi), ("ours", ours)):
        run(f"{GET_SUPERVISION} --convert-to-pdfs=false tree mdl ark:ali ark:{name}.sup")
        run(
            f"nnet3-chain-get-egs {CONTEXT} --num-frames=30 --transition-model=mdl "
            f"ark:feats ark:{name}.sup ark:{name}"
        )
    actual, expected = examples("ours"), examples("kaldi")
    assert list(actual) == list(expected) and len(expected) == 12
    for key in expected:
        assert_same_example(actual[key], expected[key])


def kaldi_objective(kaldi, model, den_fst, egs):
    merged = f"ark:nnet3-chain-merge-egs --minibatch-size=1:64 ark:{egs} ark:- |"
    log = kaldi(f"nnet3-chain-compute-prob --leaky-hmm-coefficient=0.1 {model} {den_fst} '{merged}'").stderr
    return float(re.search(r"for 'output' is (\S+) per frame", log)[1])


@pytest.mark.parametrize("kind", ["constrained", "unconstrained", "flat start"])
def test_kaldi_computes_the_same_objective_from_our_graphs_and_examples(kaldi, here, kind):
    folder, objectives = "e2e" if kind == "flat start" else "lattice", []
    system = f"{folder}/tree {folder}/0.trans_mdl"
    for run in (kaldi, ours):
        run(f"chain-make-den-fst {system} {folder}/phone_lm.fst den norm")
        if kind == "flat start":
            inputs = "norm ark:e2e/feats.ark ark:e2e/train_graphs.ark e2e/0.trans_mdl"
            run(f"nnet3-chain-e2e-get-egs {CONTEXT} --num-frames=81,111,138,171 {inputs} ark:egs")
        else:
            to_pdfs = kind == "constrained"
            run(
                f"{GET_SUPERVISION} --lattice-input --convert-to-pdfs={to_pdfs} {system} "
                "ark:lattice/phone_lat.ark ark:sup"
            )
            flags = "--num-frames=60 --num-frames-overlap=45" + " --transition-model=lattice/0.trans_mdl" * (
                not to_pdfs
            )
            run(f"nnet3-chain-get-egs {CONTEXT} {flags} norm ark:feats/feats_cmvn.ark ark:sup ark:egs")
        objectives.append(kaldi_objective(kaldi, f"{folder}/final.mdl", "den", "egs"))
        (here / "den").unlink()
        (here / "egs").unlink()
    assert objectives[1] == pytest.approx(objectives[0], rel=1e-4)


def test_ivectors_come_from_the_chunks_start_on_and_a_seed_fixes_them(synthetic):
    write_table("ivectors", MATRIX, {f"u{n}": np.arange(9.0)[:, None] for n in range(4)})
    line = f"nnet3-chain-get-egs {CONTEXT} --num-frames=30 --online-ivectors=ark:ivectors"
    line += " --online-ivector-period=10"
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert ours(f"{line} --compress=false --srand={seed} norm ark:feats ark:sup ark:{name}") == 0
    assert (synthetic / "a").read_bytes() == (synthetic / "b").read_bytes() != (synthetic / "c").read_bytes()
    for key, example in examples("a").items():
        name, indexes, features = example.inputs[1]
        assert (name, list(indexes.times), features.shape) == ("ivector", [0], (1, 1))
        assert (int(key.split("-")[1]) - 13) // 10 <= features[0, 0] <= 8


def test_an_unconstrained_chunk_carries_one_of_its_paths(synthetic):
    assert ours(f"{GET_SUPERVISION} --convert-to-pdfs=false --weight=0.5 tree mdl ark:ali ark:ids") == 0
    line = f"nnet3-chain-get-egs {CONTEXT} --num-frames=30"
    assert ours(f"{line} --transition-model=mdl norm ark:feats ark:ids ark:free") == 0
    assert ours(f"{line} ark:feats ark:sup ark:bound") == 0
    free, bound = examples("free"), examples("bound")
    assert len(free) > 6
    for key, example in free.items():
        assert tuple(example.supervision.alignment_pdfs + 1) in paths(bound[key].supervision.fst, 10)
        assert example.supervision.weight == 0.5


def test_unusable_utterances_are_named_counted_and_skipped(synthetic, caplog):
    features = dict(read_table("ark:feats", MATRIX))
    features["u1"][40, 1], features["u2"], features["u9"] = np.nan, features["u2"][:50], features["u0"]
    write_table("feats", MATRIX, features)
    assert ours(f"nnet3-chain-get-egs {CONTEXT} --num-frames=90 norm ark:feats ark:sup ark:out") == 0
    assert list(examples("out")) == ["u0-0", "u3-0"]
    for message in (
        "u1: features that are empty, NaN",
        "u2: supervision of the wrong length",
        "u9: no supervision",
    ):
        assert message in caplog.text
    assert "Skipped 1 utterances (0.00025 hours): no supervision" in caplog.text


def test_a_chunk_that_the_phone_lm_lacks_is_dropped(synthetic, caplog):
    tree, model = random_system()
    write_fst(
        "norm", make_normalization_fst(make_den_fst(tree, model, estimate_phone_lm([np.tile([1, 2], 9)])))
    )
    good, bad = (np.column_stack([np.tile(pair, 5), [9] * 10]) for pair in ([1, 2], [3, 4]))
    write_table("ali", INT_PAIR_VECTOR, {"u0": good, "u1": bad, "u2": good})
    assert ours(f"{GET_SUPERVISION} tree mdl ark:ali ark:sup") == 0
    line = f"nnet3-chain-get-egs {CONTEXT} --num-frames=90"
    assert ours(f"{line} norm ark:feats ark:sup ark:direct") == ours(f"{line} ark:feats ark:sup ark:raw") == 0
    assert ours("nnet3-chain-normalize-egs norm ark:raw ark:later") == 0
    assert list(examples("direct")) == ["u0-0", "u2-0"]
    assert (synthetic / "direct").read_bytes() == (synthetic / "later").read_bytes()
    assert "Added normalization to 2 egs; had errors on 1" in caplog.text
    write_table("raw", CHAIN_EXAMPLE, {"u1-0": examples("raw")["u1-0"]})
    assert ours("nnet3-chain-normalize-egs norm ark:raw ark:none") == 1
    assert not (synthetic / "none").exists()


def test_flat_start_takes_any_length_and_skips_what_is_too_short(here, caplog):
    features = dict(read_table("ark:e2e/feats.ark", MATRIX))
    short, odd, *_ = features
    features[short], features[odd] = features[short][:5], np.tile(features[odd], (5, 1))[:401]
    write_table("cut", MATRIX, features)
    line = f"nnet3-chain-e2e-get-egs {CONTEXT} --num-frames=81,111,138,171"
    line += " ark:cut ark:e2e/train_graphs.ark e2e/0.trans_mdl"
    assert ours(f"{line} ark:out") == 0
    found = examples("out")
    assert (len(found), found[odd].supervision.frames_per_sequence) == (31, 134)
    assert re.search(rf"{short}: too many phones .* needs \d+ output frames, but has 2", caplog.text)
    write_table(
        "cut",
        MATRIX,
        {key: matrix[: 5 if n > 2 else None] for n, (key, matrix) in enumerate(features.items())},
    )
    assert ours(f"{line} ark:none") == 1
    assert not (here / "none").exists()


@pytest.mark.parametrize(
    "line, status, message",
    [
        (
            "nnet3-chain-get-egs {chunks} norm ark:feats ark:cut_off",
            255,
            "cut_off: key u3: the file ends early",
        ),
        ("nnet3-chain-get-egs {chunks} norm ark:feats 'ark:cat sup; exit 3|'", 255, "exit"),
        ("nnet3-chain-get-egs {chunks} norm ark:empty ark:sup", 1, "holds no utterances"),
        ("nnet3-chain-get-egs --num-frames=30 norm ark:feats ark:sup", 1, "--frame-subsampling-factor"),
        (
            "nnet3-chain-get-egs {chunks} --transition-model=mdl ark:feats ark:sup",
            255,
            "--convert-to-pdfs=false",
        ),
        ("nnet3-chain-get-egs {chunks} tree ark:feats ark:sup", 255, "tree: "),
        ("nnet3-chain-normalize-egs norm ark:empty", 1, "holds no examples"),
        (
            "chain-get-supervision --frame-subsampling-factor=11 tree mdl ark:ali",
            1,
            "4 of 4 utterances failed",
        ),
        ("chain-get-supervision --lattice-input=true tree mdl ark:ali", 255, "ali: key u0"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(synthetic, caplog, line, status, message):
    (synthetic / "cut_off").write_bytes((synthetic / "sup").read_bytes()[:-40])
    (synthetic / "empty").touch()
    assert ours(line.format(chunks=f"{CONTEXT} --num-frames=30") + " ark:out") == status
    assert message in caplog.records[-1].getMessage()
    assert not (synthetic / "out").exists()


def test_the_programs_stream_through_pipes(synthetic, command_env):
    line = (
        f"cat ali | {GET_SUPERVISION} tree mdl ark:- ark:- | "
        f"nnet3-chain-get-egs {CONTEXT} --num-frames=30 'ark,s,cs:cat feats|' ark,s,cs:- ark:- | "
        "nnet3-chain-normalize-egs --normalization-fst-scale=1.0 norm ark:- ark:out"
    )
    subprocess.run(["bash", "-o", "pipefail", "-c", line], env=command_env, check=True)
    assert len(examples("out")) == 12


def test_the_example_programs_start_without_heavy_imports(command_env):
    code = (
        "from chain.cli import nnet3_chain_get_egs, nnet3_chain_e2e_get_egs, nnet3_chain_normalize_egs;"
        "import sys; sys.exit(bool({'numba', 'kaldifst', 'cupy'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], env=command_env, check=True)
