"""A command replaces or deletes only what it wrote itself."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain.errors import ChainError, DataError
from chain.io.folders import check_output_folder, output_file, output_folder

ALWAYS, MAYBE = ["text", "conf/a.conf"], ["wer"]
FIRST = {"text": "one", "conf/a.conf": "a"}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def write(path, files, kind="decoding"):
    with output_folder(path, kind, ALWAYS, MAYBE) as folder:
        put(folder, files)


def contents(path):
    files = (p for p in path.rglob("*") if p.is_file() and not p.name.startswith(".written-"))
    return {str(p.relative_to(path)): p.read_text() for p in files}


def test_a_rerun_replaces_its_own_files_and_keeps_the_users(tmp_path):
    write(out := tmp_path / "new/out", FIRST | {"wer": "5", "extra/x": "x"})
    put(out, mine := {"conf/mine.conf": "mine", "notes": "mine"})
    write(out, second := FIRST | {"text": "two"})
    assert contents(out) == second | mine
    assert not (out / "extra").exists()


@pytest.mark.parametrize("name", ["text", "conf/a.conf", "wer", "conf"])
def test_a_users_file_in_the_way_is_refused_before_the_work(tmp_path, name):
    put(tmp_path, {name: "mine"})
    with pytest.raises(DataError, match=name), output_folder(tmp_path, "decoding", ALWAYS, MAYBE):
        pytest.fail("the work began")
    assert contents(tmp_path) == {name: "mine"}


def test_an_output_that_the_user_has_changed_is_the_users(tmp_path):
    write(tmp_path, FIRST)
    put(tmp_path, {"text": "corrected"})
    with pytest.raises(DataError, match="text"):
        check_output_folder(tmp_path, "decoding", ALWAYS, MAYBE)


def test_a_whole_output_without_a_record_passes_only_if_nothing_changes(tmp_path):
    put(tmp_path, FIRST)
    with pytest.raises(DataError, match="text"):
        write(tmp_path, FIRST | {"text": "two"})
    assert contents(tmp_path) == FIRST
    write(tmp_path, FIRST)
    write(tmp_path, FIRST | {"text": "two"})
    assert contents(tmp_path)["text"] == "two"


def test_a_failed_run_changes_nothing(tmp_path):
    write(tmp_path / "old", FIRST)
    before = sorted(tmp_path.rglob("*"))
    for name in ("old", "new"):
        with pytest.raises(KeyError), output_folder(tmp_path / name, "decoding", ALWAYS) as folder:
            put(folder, {"text": "half"})
            raise KeyError
    assert sorted(tmp_path.rglob("*")) == before and contents(tmp_path / "old") == FIRST


@pytest.mark.parametrize("made", ["before", "between", "never"])
def test_a_rerun_clears_what_a_killed_run_left(tmp_path, made):
    script = (
        "import os, pathlib, sys; from chain.io.folders import output_folder\n"
        "with output_folder(pathlib.Path(sys.argv[1]), 'decoding', ['text']) as folder:\n"
        "    (folder / 'partial').write_text('half'); os._exit(9)"
    )
    out = tmp_path / "out"
    if made == "before":
        out.mkdir()
    assert subprocess.run([sys.executable, "-c", script, out], check=False).returncode == 9
    if made == "between":
        out.mkdir()
    write(out, FIRST)
    assert list(tmp_path.iterdir()) == [out] and contents(out) == FIRST


def test_two_runs_cannot_write_one_folder(tmp_path):
    with output_folder(tmp_path, "decoding", ALWAYS) as folder:
        put(folder, FIRST)
        with pytest.raises(ChainError, match="another run"):
            write(tmp_path, FIRST)
    assert contents(tmp_path) == FIRST


def test_commands_that_share_a_folder_keep_each_others_files(tmp_path):
    for kind, name in [("lang", "L.fst"), ("graph", "HCLG.fst"), ("lang", "L.fst")]:
        with output_folder(tmp_path, kind, [name]) as folder:
            put(folder, {name: kind})
    assert contents(tmp_path) == {"L.fst": "lang", "HCLG.fst": "graph"}
    with pytest.raises(DataError, match="another kind"):
        write(tmp_path, FIRST)


FILES = st.dictionaries(st.sampled_from([*ALWAYS, *MAYBE, "conf/b", "other"]), st.sampled_from("12"))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), FILES), max_size=6))
def test_no_history_loses_a_users_file(tmp_path_factory, history):
    out, users = tmp_path_factory.mktemp("out"), {}
    for by_user, files in history:
        if by_user:
            put(out, edits := {name: "user" + content for name, content in files.items()})
            users |= edits
            continue
        before = contents(out)
        try:
            write(out, FIRST | files)
            assert contents(out) == FIRST | files | users
        except DataError:
            assert users and contents(out) == before


def test_a_command_that_adds_keeps_its_earlier_files_and_may_replace_them(tmp_path):
    for name, content in [("a", "1"), ("b", "1"), ("a", "2")]:
        with output_folder(tmp_path, "transcript", [], [name], adds=True) as folder:
            put(folder, {name: content})
    assert contents(tmp_path) == {"a": "2", "b": "1"}


def test_a_single_file_replaces_only_itself(tmp_path):
    put(tmp_path, {"L.fst": "lang", "b[1].txt": "mine"})
    for content in "12":
        with output_file(tmp_path / "lm.arpa") as first, output_file(tmp_path / "lexicon") as second:
            first.write_text(content)
            second.write_text(content)
    with pytest.raises(DataError, match="would be lost"), output_file(tmp_path / "b[1].txt"):
        pytest.fail("the work began")
    assert contents(tmp_path) == {"L.fst": "lang", "b[1].txt": "mine", "lm.arpa": "2", "lexicon": "2"}
