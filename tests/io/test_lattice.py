import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chain.errors import FormatError
from chain.io.fst import Fst
from chain.io.lattice import COMPACT_LATTICE, CompactLattice
from chain.io.stream import Reader, to_bytes
from chain.io.table import TableWriter, read_table


def copy(rspecifier, wspecifier):
    with TableWriter(wspecifier, COMPACT_LATTICE) as writer:
        for key, lattice in read_table(rspecifier, COMPACT_LATTICE):
            writer.write(key, lattice)


def test_strings_follow_their_arcs():
    lattice = CompactLattice.from_arcs(
        [1, 0], [2, 1], [8, 7], [0, 1], [0, 2], [1, 2], [5, 3, 4], [np.inf, np.inf, 0]
    )
    assert to_bytes(lattice.write, binary=False) == b"\n0\t1\t7\t1,2,3_4\n1\t2\t8\t0,0,5\n2\n\n"
    assert lattice.arc_lengths.tolist() == [2, 1] and not lattice.final_lengths.any()


@given(st.integers(0, 10_000), st.booleans())
def test_a_lattice_survives_a_round_trip(seed, binary):
    rng = np.random.default_rng(seed)
    num_states, num_arcs = rng.integers(1, 6), rng.integers(0, 9)
    source, nextstate, label, graph, acoustic = rng.integers(num_states, size=(5, num_arcs))
    final = rng.choice([0, 0.5, np.inf], num_states)
    lengths = rng.integers(3, size=num_arcs + num_states) * np.append(np.ones(num_arcs, int), final < np.inf)
    strings = rng.integers(1, 99, lengths.sum())
    lattice = CompactLattice.from_arcs(
        source, nextstate, label, graph, acoustic, lengths, strings, final, 2 * final
    )
    found = CompactLattice.read(Reader.from_bytes(to_bytes(lattice.write, binary)))
    assert found.fst == lattice.fst
    for name in ("acoustic", "final_acoustic", "string_offsets", "strings"):
        assert_array_equal(getattr(found, name), getattr(lattice, name))


@pytest.mark.parametrize("binary", [True, False])
def test_a_plain_fst_is_not_taken_for_a_lattice(binary):
    data = to_bytes(Fst.from_arcs([0], [1], 1, 2, 0.5, [np.inf, 0]).write, binary)
    with pytest.raises(FormatError, match=r"expected (a )?lattice"):
        CompactLattice.read(Reader.from_bytes(data))


def test_kaldi_reads_our_lattices_as_its_own(golden, kaldi, tmp_path):
    copy(f"ark:{golden}/lattice/phone_lat.ark", f"ark,t:{tmp_path}/text")
    copy(f"ark:{golden}/lattice/phone_lat.ark", f"ark:{tmp_path}/binary")
    expected = (golden / "lattice/phone_lat.txt").read_text()
    assert (
        (tmp_path / "text").read_text()
        == kaldi("lattice-copy ark:binary ark,t:-", cwd=tmp_path).stdout
        == expected
    )


@pytest.mark.parametrize("mode", "bt")
def test_a_lattice_that_is_not_compact_keeps_its_paths(golden, kaldi, tmp_path, mode):
    kaldi(
        f"lattice-copy --write-compact=false ark:{golden}/lattice/decode_lat.ark ark,{mode}:raw", cwd=tmp_path
    )
    copy(f"ark:{tmp_path}/raw", f"ark:{tmp_path}/ours")
    assert (
        "Done 8 lattices, 8 were equivalent"
        in kaldi("lattice-equivalent ark:raw ark:ours", cwd=tmp_path).stderr
    )
