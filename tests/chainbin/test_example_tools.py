import re
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from chain.cli import (
    nnet3_chain_copy_egs,
    nnet3_chain_merge_egs,
    nnet3_chain_shuffle_egs,
    nnet3_chain_subset_egs,
)
from chain.egs.example import read_chain_examples
from chain.egs.packed import read_packed_examples
from chain.io.fst import Fst
from chain.io.stream import to_bytes
from chain.supervision.supervision import Supervision
from support.examples import NUM_PDFS, random_example, write_examples

TOOLS = {
    "copy": nnet3_chain_copy_egs.main,
    "merge": nnet3_chain_merge_egs.main,
    "shuffle": nnet3_chain_shuffle_egs.main,
    "subset": nnet3_chain_subset_egs.main,
}
KEYS = [f"utt{number:02}" for number in range(40)]


def ours(line, *more):
    name, *words = line.split()
    return TOOLS[name]([*words, *more])


def entries(name):
    return [(key, example.data) for key, example in read_packed_examples(f"ark:{name}")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds `egs`: 27 examples of 4 frames and 13 of 5, with i-vectors."""
    monkeypatch.chdir(tmp_path)
    write_examples(
        "egs", {key: random_example(n, 4 + (n % 3 == 1), ivector_dim=2) for n, key in enumerate(KEYS)}
    )
    return tmp_path


def test_copy_deals_examples_out(folder):
    assert ours("copy ark:egs ark:a ark:b") == 0
    assert (entries("a"), entries("b")) == (entries("egs")[::2], entries("egs")[1::2])
    assert ours("copy --random=true --keep-proportion=1.5 ark:egs ark:a ark:b") == 0
    counts = Counter(entries("a") + entries("b"))
    assert (
        set(counts) == set(entries("egs"))
        and set(counts.values()) == {1, 2}
        and entries("a")
        and entries("b")
    )


@pytest.mark.parametrize("tool", ["shuffle", "shuffle --buffer-size=7", "subset --n=40"])
def test_a_seed_fixes_the_order_and_nothing_is_lost(folder, tool):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        assert ours(f"{tool} --srand={seed} ark:egs ark:{name}") == 0
    assert entries("egs") != entries("a") == entries("b") != entries("c")
    assert sorted(entries("a")) == entries("egs")


def test_a_subset_draws_from_the_whole_input(folder):
    seen = set()
    for seed in range(12):
        assert ours(f"subset --n=20 --srand={seed} ark:egs ark:a") == 0
        assert len(set(entries("a"))) == 20
        seen.update(entries("a"))
    assert seen == set(entries("egs"))


def test_merge_follows_the_rules_and_counts_what_it_discards(folder, capsys):
    assert ours("merge --minibatch-size=20=16,4/23=1:8 ark:egs ark:a") == 0
    merged = [(key, example.supervision.frames_per_sequence) for key, example in read_chain_examples("ark:a")]
    assert merged == [
        ("merged-0-8", 5),
        ("merged-1-16", 4),
        ("merged-2-4", 4),
        ("merged-3-4", 4),
        ("merged-4-5", 5),
    ]
    assert "20={4->2,16->1,d=3},23={5->1,8->1,d=0}" in capsys.readouterr().err


@pytest.mark.parametrize("sink", ["ark:{}", "ark,t:{}", "ark:| cat >{}", "ark,scp:{},index"])
def test_worker_processes_change_nothing(folder, monkeypatch, sink):
    for workers in (0, 3):
        monkeypatch.setattr("chain.chainbin.example_tools._num_mergers", lambda workers=workers: workers)
        assert ours("merge --minibatch-size=1:4 ark,bg:egs", sink.format(workers)) == 0
    assert (folder / "0").read_bytes() == (folder / "3").read_bytes() and len(entries("3")) == 11


@pytest.mark.parametrize("sink, cause", [("ark:/dev/full", "No space left"), ("ark:| exit 3", "exit code 3")])
def test_a_failed_output_stops_the_worker_processes(folder, monkeypatch, capsys, sink, cause):
    monkeypatch.setattr("chain.chainbin.example_tools._num_mergers", lambda: 2)
    (folder / "many").write_bytes((folder / "egs").read_bytes() * 50)
    assert ours("merge --minibatch-size=1:4 ark:many", sink) == 255
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("tool", TOOLS)
def test_no_examples_exit_1_and_a_cut_archive_255_with_nothing_written(folder, tool, capsys):
    (folder / "empty").touch()
    (folder / "cut").write_bytes((folder / "egs").read_bytes()[:-99])
    assert ours(f"{tool} ark:empty ark:out") == 1
    assert "no examples" in capsys.readouterr().err
    assert ours(f"{tool} ark:cut ark:out") == 255
    assert re.search(r"cut: key utt39: .*ends early.*at byte", capsys.readouterr().err)
    assert not (folder / "out").exists()


@pytest.mark.parametrize("tool", ["copy", "shuffle", "subset", "merge --minibatch-size=4"])
@pytest.mark.parametrize(
    "source, sink, cause",
    [
        ("ark:(cat egs; exit 3) | cat |", "ark:out", "exit code 3"),
        ("ark:egs", "ark:/dev/full", "No space left"),
        ("ark:egs", "ark:| cat >/dev/full", "exit code 1"),
    ],
)
def test_a_failed_pipe_or_a_full_disk_is_an_error(folder, capsys, tool, source, sink, cause):
    name, *options = tool.split()
    assert TOOLS[name]([*options, source, sink]) == 255
    assert cause in capsys.readouterr().err.splitlines()[-1] and not (folder / "out").exists()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "fst, cause",
    [
        (Fst.from_arcs([], [], [], [], [], []), "has no states"),
        (Fst.from_arcs([0, 0], [0, 1], 1, 1, 0, [np.inf, 0]), "one arc a frame"),
        (Fst.from_arcs(range(4), range(1, 5), 99, 99, 0, [np.inf] * 4 + [0]), "labels from 0 to 11"),
    ],
)
def test_merging_a_damaged_graph_fails(folder, capsys, monkeypatch, workers, fst, cause):
    monkeypatch.setattr("chain.chainbin.example_tools._num_mergers", lambda: workers)
    unchecked = to_bytes(lambda writer: fst.write(writer, "compact_acceptor"))
    bad = random_example(1).with_supervision(Supervision(1.0, 1, 4, NUM_PDFS, False, [unchecked]))
    write_examples("bad", {"a": random_example(0), "b": bad})
    assert ours("merge --minibatch-size=2 ark:bad ark:out") == 255
    assert re.search(f"bad: key a or an example merged with it: .*{cause}", capsys.readouterr().err)
    assert not (folder / "out").exists()


def test_merging_twice_or_to_nothing_fails(folder, capsys):
    assert ours("merge --minibatch-size=64 ark:egs ark:out") == 1
    assert ours("merge --minibatch-size=2 ark:egs ark:a") == 0
    assert ours("merge ark:a ark:out") == 255 and "already merged" in capsys.readouterr().err
    assert not (folder / "out").exists()


def test_a_cut_archive_fails_the_end_of_a_pipe_without_pipefail(folder, command_env):
    line = (
        "head -c 20000 egs | nnet3-chain-copy-egs ark:- ark:- | nnet3-chain-shuffle-egs ark:- ark:- | "
        "nnet3-chain-merge-egs --minibatch-size=1:4 ark:- ark:out"
    )
    result = subprocess.run(["bash", "-c", line], env=command_env, capture_output=True, text=True)
    assert result.returncode == 255 and "Traceback" not in result.stderr and not (folder / "out").exists()


@pytest.mark.parametrize(
    "tool", ["copy", "shuffle --buffer-size=9", "subset --n=9", "merge --minibatch-size=4"]
)
def test_memory_does_not_grow_with_the_input(folder, tool, monkeypatch):
    def write(self, key, value):
        held.append(tracemalloc.get_traced_memory()[0])

    held = []
    write_examples("one", {"a": random_example(0, frames=30, dim=200, compress=False)})
    (folder / "many").write_bytes((folder / "one").read_bytes() * 300)  # 24 MB
    monkeypatch.setattr("chain.io.table.TableWriter.write", write)
    tracemalloc.start()
    assert ours(f"{tool} ark:many ark:/dev/null") == 0
    tracemalloc.stop()
    assert max(held) < 10e6


def test_the_tools_load_nothing_heavy(folder, command_env):
    code = "import sys\n"
    for tool, *options in (["copy"], ["shuffle"], ["subset"], ["merge", "--minibatch-size=4"]):
        code += f"from chain.cli.nnet3_chain_{tool}_egs import main\n"
        code += f"assert main({[*options, 'ark:egs', 'ark:a']}) == 0\n"
    code += "assert not {'cupy', 'numba', 'kaldifst', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=command_env, check=True)


def both(kaldi, line):
    """Run a line, whose output is OUT, with our tool and Kaldi's. Returns Kaldi's log."""
    assert ours(line.replace("OUT", "ours")) == 0
    name, _, rest = line.replace("OUT", "theirs").partition(" ")
    return kaldi(f"nnet3-chain-{name}-egs {rest}").stderr


@pytest.mark.parametrize(
    "line",
    [
        "copy ark:{}/lattice/cegs.ark ark:OUT",
        "copy ark:{}/lattice/cegs.ark ark,t:OUT",
        "copy ark:{}/lattice/cegs_first2.txt ark:OUT",
        "copy ark:{}/e2e/cegs_first2.txt ark:OUT",
        "copy ark:{}/e2e/merged.cegs ark,t:OUT",
        "copy ark:{}/lattice/merged_unconstrained.cegs ark,t:OUT",
        "copy --frame-shift=1 ark,bg:{}/lattice/cegs.ark ark:OUT",
        "copy --frame-shift=-200 ark:{}/e2e/cegs.ark ark:OUT",
        "copy --frame-shift=2 ark:{}/arch/merged_ivector.cegs ark:OUT",
        "copy --frame-shift=2 --left-context=7 --right-context=99 ark:{}/lattice/cegs.ark ark:OUT",
        "copy --right-context=0 --keep-proportion=2 ark:egs ark:OUT",
        "copy --weights=ark:weights --outputs=ark:names ark:egs ark:OUT",
        "subset --n=99 --randomize-order=False ark:egs ark:OUT",
        "merge --minibatch-size=2 ark:{}/e2e/cegs.ark ark:OUT",
        "merge --minibatch-size=4 ark:{}/lattice/cegs.ark ark:OUT",
        "merge --minibatch-size=2 ark:{}/e2e/cegs.ark ark,t:OUT",
        "merge --minibatch-size=1 ark:{}/lattice/cegs.ark ark:OUT",
        "merge --minibatch-size=3 --compress=true ark:egs ark:OUT",
        "merge --minibatch-size=128 ark:{}/../den-graphs/large/cegs.ark ark:OUT",
        "merge --minibatch-size=1:50 ark:{}/../den-graphs/large/cegs_unconstrained.ark ark:OUT",
        "merge --minibatch-size=2 --multilingual-eg=true ark:languages ark:OUT",
    ],
)
def test_the_bytes_are_kaldis(kaldi, golden, folder, line):
    (folder / "weights").write_text("".join(f"{key} 0.{n + 1}\n" for n, key in enumerate(KEYS[1:])))
    (folder / "names").write_text("".join(f"{key} output-{n % 2}\n" for n, key in enumerate(KEYS[:-1])))
    write_examples("languages", {f"u{n}?tw=1&lang={'xy'[n % 2]}": random_example(n) for n in range(8)})
    both(kaldi, line.format(golden))
    assert (folder / "ours").read_bytes() == (folder / "theirs").read_bytes()


def test_an_archive_and_its_script_are_kaldis(kaldi, folder):
    both(kaldi, "copy ark:egs ark,scp:OUT,OUT.scp")
    assert (folder / "ours.scp").read_text() == (folder / "theirs.scp").read_text().replace("theirs", "ours")
    assert ours("copy scp:theirs.scp ark:again") == 0
    assert (folder / "again").read_bytes() == (folder / "theirs").read_bytes()


@pytest.mark.parametrize("tool", ["shuffle", "shuffle --buffer-size=5", "subset --n=40", "subset --n=7"])
def test_random_tools_keep_as_many_of_the_same_examples_as_kaldis(kaldi, folder, tool):
    both(kaldi, f"{tool} ark:egs ark:OUT")
    found, wanted = entries("ours"), entries("theirs")
    assert len(found) == len(set(found)) == len(wanted) and {*found, *wanted} <= set(entries("egs"))


@pytest.mark.parametrize("rules", ["1:64", "100=5,2/150=3,1"])
def test_leftovers_make_kaldis_minibatches_in_some_order(kaldi, golden, folder, rules):
    both(kaldi, f"merge --minibatch-size={rules} ark:{golden}/e2e/cegs.ark ark:OUT")
    assert sorted(data for _, data in entries("ours")) == sorted(data for _, data in entries("theirs"))


@pytest.mark.parametrize(
    "tool", ["copy", "shuffle", "shuffle --buffer-size=5", "subset --n=7", "merge --minibatch-size=5,4"]
)
def test_the_last_log_line_is_kaldis(kaldi, folder, capsys, tool):
    logs = both(kaldi, f"{tool} ark:egs ark:OUT"), capsys.readouterr().err
    theirs, found = (re.fullmatch(r"LOG \(nnet3-chain\S+\) (.*?) *", log.splitlines()[-1])[1] for log in logs)
    assert found == theirs
