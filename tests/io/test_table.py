import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chain.errors import ChainError, FormatError, OptionError
from chain.io import holders
from chain.io.holders import INT_VECTOR, MATRIX
from chain.io.table import RandomAccessTable, TableWriter, read_table

MATRICES = {
    key: np.arange(24, dtype=np.float32).reshape(6, 4) + n for n, key in enumerate(["c", "é", "a", "b"])
}
INTEGERS = st.integers(-(2**31), 2**31 - 1)
WORDS = st.text("aZ<é字\u00a0", min_size=1)
VALUES = {
    "INT": INTEGERS,
    "FLOAT": st.integers(-999, 999).map(lambda n: n / 4),
    "INT_VECTOR": st.lists(INTEGERS).map(np.int32),
    "INT_PAIR_VECTOR": st.lists(st.tuples(INTEGERS, INTEGERS)).map(
        lambda pairs: np.int32(pairs).reshape(-1, 2)
    ),
    "VECTOR": st.lists(st.integers(-99, 99)).map(np.float32),
    "TOKEN": WORDS,
    "TOKENS": st.lists(WORDS),
}


def write(wspecifier, entries, holder=MATRIX):
    with TableWriter(wspecifier, holder) as writer:
        for key, value in entries:
            writer.write(key, value)


def assert_table(rspecifier, expected, holder=MATRIX):
    found = dict(read_table(rspecifier, holder))
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert_array_equal(found[key], value)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ark,scp:my m.ark,m.scp", MATRICES.items())
    return tmp_path


@pytest.mark.parametrize("name", VALUES)
@given(data=st.data(), mode=st.sampled_from("bt"))
def test_every_holder_survives_a_round_trip(folder, name, data, mode):
    entries, holder = data.draw(st.dictionaries(WORDS, VALUES[name], max_size=4)), getattr(holders, name)
    write(f"ark,scp,{mode}:x.ark,x.scp", entries.items(), holder)
    assert_table("ark:x.ark", entries, holder)
    assert_table("scp:x.scp", entries, holder)


@pytest.mark.parametrize(
    "rspecifier",
    ["ark,bg:my m.ark", "ark,s,cs,o:my m.ark", "t,ark:cat 'my m.ark' |", "scp,p,bg:m.scp", "scp:cat m.scp|"],
)
def test_every_way_to_read_gives_the_same(folder, rspecifier):
    assert_table(rspecifier, MATRICES)


@pytest.mark.parametrize("rspecifier", ["ark,s,cs:my m.ark", "ark,s:cat 'my m.ark' |", "scp,s,cs:m.scp"])
def test_lookup_does_not_depend_on_order(folder, rspecifier):
    with RandomAccessTable(rspecifier, MATRIX) as table:
        for key in ["a", "c", "b", "é", "a"]:
            assert key in table and "z" not in table
            assert_array_equal(table[key], MATRICES[key])
        with pytest.raises(ChainError, match="no entry for the key z"):
            table["z"]


def test_an_unsorted_pipe_declared_sorted_loses_nothing(folder):
    with RandomAccessTable("ark,s,cs:cat 'my m.ark' |", MATRIX) as table:
        for key in sorted(MATRICES):
            assert_array_equal(table[key], MATRICES[key])
        with pytest.raises(OptionError, match="needed again"):
            table["a"]


@pytest.mark.parametrize("rspecifier", ["ark:cat 'my m.ark' 'my m.ark' |", "scp:cat m.scp m.scp |"])
def test_duplicates_are_refused_by_name(folder, rspecifier):
    assert len(list(read_table(rspecifier, MATRIX, allow_duplicates=True))) == 8
    with pytest.raises(FormatError, match="key c occurs twice"):
        list(read_table(rspecifier, MATRIX))
    with (
        pytest.raises(FormatError, match="key c occurs twice"),
        RandomAccessTable(rspecifier, MATRIX) as table,
    ):
        table["a"]


@pytest.mark.parametrize("table", ["ark{}:my m.ark", "scp{}:m.scp"])
def test_a_cut_archive_names_file_key_and_byte_unless_permissive(folder, table, caplog):
    (folder / "my m.ark").write_bytes((folder / "my m.ark").read_bytes()[:-5])
    with pytest.raises(FormatError, match=r"(?=.*my m\.ark)(?=.*key b).*ends early.*at byte \d+"):
        list(read_table(table.format(",bg"), MATRIX))
    assert [key for key, _ in read_table(table.format(",p"), MATRIX)] == ["c", "é", "a"]
    assert "option p" in caplog.text


def test_a_failed_pipe_is_not_an_empty_table():
    with pytest.raises(ChainError, match="'false' failed with exit code 1"):
        list(read_table("ark:false |", MATRIX))


def test_a_failure_after_the_wanted_key_is_still_seen(folder):
    with (
        pytest.raises(ChainError, match="code 3"),
        RandomAccessTable("ark:cat my*; exit 3 |", MATRIX) as table,
    ):
        table["c"]


@pytest.mark.parametrize(
    "spans, rows, cols",
    [
        ("2:5", (2, 6), (0, 4)),
        ("0:0,1:2", (0, 1), (1, 3)),
        (":,3:3", (0, 6), (3, 4)),
        ("4:8", (4, 6), (0, 4)),
    ],
)
def test_ranges_include_both_ends(folder, spans, rows, cols):
    (folder / "r.scp").write_text(f"c my m.ark:2[{spans}]\n")
    assert_table("scp:r.scp", {"c": MATRICES["c"][slice(*rows), slice(*cols)]})


@pytest.mark.parametrize("spans", ["4:9", "3:2", "0:1,0:4", "6:6"])
def test_a_range_outside_the_matrix_is_refused(folder, spans):
    (folder / "r.scp").write_text(f"c my m.ark:2[{spans}]\n")
    with pytest.raises(ChainError, match=r"r\.scp:1: key c: the range"):
        list(read_table("scp:r.scp", MATRIX))


def test_typed_tables_read_as_clean_ones(folder):
    (folder / "ali").write_bytes(b"\xef\xbb\xbfa\t1  2 \r\n\r\n b\r\nc 3")
    assert_table("ark:ali", {"a": [1, 2], "b": [], "c": [3]}, INT_VECTOR)
    script = (folder / "m.scp").read_bytes().replace(b" my", b"\tmy").replace(b"\n", b" \r\n\r\n")
    (folder / "m.scp").write_bytes(b"\xef\xbb\xbf" + script)
    assert_table("scp:m.scp", MATRICES)


def test_a_script_can_say_where_each_object_goes(folder):
    (folder / "to.scp").write_text("a a.mat\nb | gzip > b.gz\n")
    write("scp,p:to.scp", MATRICES.items())
    assert_table("scp:echo 'a a.mat'; echo 'b gunzip -c b.gz |' |", {key: MATRICES[key] for key in "ab"})
    with pytest.raises(ChainError, match="where to write the key c"):
        write("scp:to.scp", MATRICES.items())


def test_a_failed_writer_leaves_no_file_and_fails_the_next_program(folder):
    for wspecifier in ("ark,scp:x.ark,x.scp", "ark:| cat > passed"):
        with pytest.raises(ChainError, match="cannot be a table key"):
            write(wspecifier, [("a", MATRICES["a"]), ("b c", MATRICES["a"])])
    assert sorted(path.name for path in folder.iterdir()) == ["m.scp", "my m.ark", "passed"]
    with pytest.raises(FormatError, match="UPSTREAM"):
        list(read_table("ark:passed", MATRIX))


@pytest.mark.parametrize("specifier", ["feats.ark", "ark,x:a", "scp,ark:a,b", "ark,scp:a", "ark,scp:-,b"])
def test_a_bad_specifier_is_refused(folder, specifier):
    with pytest.raises(OptionError):
        read_table(specifier, MATRIX)
    with pytest.raises(OptionError):
        write(specifier, [])


@pytest.mark.parametrize(
    "holder, source, expected",
    [
        ("MATRIX", "scp:feats/feats.scp", "feats/feats.ark"),
        ("MATRIX", "scp:head -n 1 feats/feats.scp |", "feats/first.txt"),
        ("MATRIX", "scp:head -n 1 feats/feats_cm.scp |", "feats/first_cm_decoded.ark"),
        ("MATRIX", "ark:feats/first_cm2.ark", "feats/first_cm2_decoded.ark"),
        ("MATRIX", "ark:feats/first_cm3.ark", "feats/first_cm3_decoded.ark"),
        ("GENERAL_MATRIX", "scp:feats/feats_cm.scp", "feats/feats_cm.ark"),
        ("DOUBLE_MATRIX", "scp:feats/cmvn.scp", "feats/cmvn.ark"),
        ("VECTOR", "ark:arch/ivectors.ark", "arch/ivectors.ark"),
        ("INT_VECTOR", "ark:lattice/gmm_ali.ark", "lattice/gmm_ali.ark"),
        ("INT_VECTOR", "ark:lattice/phone_seqs.txt", "lattice/phone_seqs.txt"),
        ("INT_PAIR_VECTOR", "ark:lattice/gmm_ali_phones.txt", "lattice/gmm_ali_phones.txt"),
        ("FST", "ark:e2e/train_graphs.ark", "e2e/train_graphs.txt"),
    ],
)
def test_golden_tables_are_written_with_kaldis_bytes(golden, tmp_path, monkeypatch, holder, source, expected):
    monkeypatch.chdir(golden)
    holder, mode = getattr(holders, holder), "t" if expected.endswith(".txt") else "b"
    write(f"ark,{mode}:{tmp_path}/ours", read_table(source, holder), holder)
    assert (tmp_path / "ours").read_bytes() == (golden / expected).read_bytes()


def test_kaldi_follows_our_script_and_ranges(kaldi, folder):
    lines = (folder / "m.scp").read_text().splitlines()
    (folder / "r.scp").write_text("".join(f"{line}[1:7,2:3]\n" for line in lines))
    kaldi("copy-feats scp:r.scp ark:theirs", cwd=folder)
    assert_table("scp:r.scp", dict(read_table("ark:theirs", MATRIX)))
