import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import FormatError
from chain.io.fst import MAGIC, Fst, read_compact_bytes, read_fst, write_fst
from chain.io.stream import Reader, to_bytes

TYPES = ["vector", "const", "compact_acceptor"]
SEEDS = st.integers(0, 10_000)


def random_acceptor(seed):
    rng = np.random.default_rng(seed)
    num_states, num_arcs = rng.integers(1, 7), rng.integers(0, 12)
    source, nextstate, labels = rng.integers(num_states, size=(3, num_arcs))
    costs, final = rng.integers(-4, 4, num_arcs) / 4, rng.choice([0, 1.5, np.inf], num_states)
    return Fst.from_arcs(source, nextstate, labels, labels, costs, final, rng.integers(num_states))


def encode(fst, fst_type, binary=True):
    return to_bytes(lambda writer: fst.write(writer, fst_type), binary)


@given(SEEDS, st.sampled_from(TYPES), st.booleans())
def test_fsts_in_a_row_survive_a_round_trip(seed, fst_type, binary):
    fsts = [random_acceptor(seed), Fst.from_arcs([], [], 0, 0, 0, []), random_acceptor(seed + 1)]
    reader = Reader.from_bytes(b"".join(encode(fst, fst_type, binary) for fst in fsts))
    assert [Fst.read(reader) for _ in fsts] == fsts and not reader.peek()


@pytest.mark.parametrize("fst_type", TYPES)
def test_every_cut_says_that_the_file_ends_early(tmp_path, fst_type):
    data = encode(random_acceptor(0), fst_type)
    for size in range(len(data)):
        (tmp_path / "den.fst").write_bytes(data[:size])
        with pytest.raises(FormatError, match=r"den\.fst: .*ends early"):
            read_fst(tmp_path / "den.fst")


@pytest.mark.parametrize("fst_type", TYPES)
@pytest.mark.parametrize(
    "nextstate, cost, cause", [(2, 0, "outside"), (-1, 0, "outside"), (1, np.nan, "NaN")]
)
def test_an_unsafe_arc_is_refused(fst_type, nextstate, cost, cause):
    sound = encode(Fst.from_arcs([0], [1], 7, 7, 0.5, [np.inf, 0]), fst_type)
    damaged = sound.replace(struct.pack("<fi", 0.5, 1), struct.pack("<fi", cost, nextstate))
    with pytest.raises(FormatError, match=cause):
        Fst.read(Reader.from_bytes(damaged))


def test_a_typed_text_fst_reads_as_a_clean_one(tmp_path):
    (tmp_path / "G.txt").write_bytes(b"\xef\xbb\xbf\r\n1 0 3 4 0.5\r\n\r\n0\t0 5 6 \r\n0")
    assert read_fst(tmp_path / "G.txt") == Fst.from_arcs(
        [1, 0], [0, 0], [3, 5], [4, 6], [0.5, 0], [0, np.inf], 1
    )


@pytest.mark.parametrize("fst_type", TYPES)
def test_openfst_and_we_read_each_other(kaldi, tmp_path, fst_type):
    fst = random_acceptor(3)
    write_fst(tmp_path / "ours", fst, fst_type)
    (tmp_path / "symbols").write_text("".join(f"s{n} {n}\n" for n in range(9)))
    kaldi(
        "fstprint ours > text && fstconvert --fst_type=vector ours | "
        f"fstsymbols --isymbols=symbols | fstconvert --fst_align --fst_type={fst_type} - theirs",
        cwd=tmp_path,
    )
    assert read_fst(tmp_path / "theirs") == read_fst(tmp_path / "text") == fst


def test_the_properties_that_we_state_are_true(kaldi, tmp_path):
    for seed in range(20):
        write_fst(tmp_path / f"{seed}.fst", random_acceptor(seed), "compact_acceptor")
    result = kaldi("for f in *.fst; do fstinfo --fst_verify_properties $f || exit; done", cwd=tmp_path)
    assert "Mismatch" not in result.stderr


@pytest.mark.parametrize("name", ["lattice/cegs.ark", "lattice/supervision.ark", "e2e/cegs.ark"])
def test_compact_acceptors_have_kaldis_bytes(golden, name):
    data = (golden / name).read_bytes()
    files = [
        read_compact_bytes(Reader.from_bytes(data[m.start() :])) for m in re.finditer(re.escape(MAGIC), data)
    ]
    assert len(files) >= 8
    assert [encode(Fst.read(Reader.from_bytes(file)), "compact_acceptor") for file in files] == files


@pytest.mark.parametrize("name, fst_type", [("lattice/den.fst", "vector"), ("lattice/HCLG.fst", "const")])
def test_other_fsts_have_kaldis_bytes_but_for_the_properties(golden, name, fst_type):
    ours, theirs = encode(read_fst(golden / name), fst_type), (golden / name).read_bytes()
    at = theirs.index(b"standard") + 16
    assert ours[:at] + ours[at + 8 :] == theirs[:at] + theirs[at + 8 :]
