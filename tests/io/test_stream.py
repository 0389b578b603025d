import io
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from chain.errors import FormatError
from chain.io.stream import Reader, read_object, to_bytes, write_object

FLOATS = st.floats(width=32, allow_nan=False)
SIZES = st.integers(1, 5)
VALUES = {
    "token": st.text("<>/aZ9é字", min_size=1, max_size=200),
    "int32": st.integers(-(2**31), 2**31 - 1),
    "uint32": st.integers(0, 2**32 - 1),
    "boolean": st.booleans(),
    "float32": FLOATS,
    "float64": FLOATS,
    "int_vector": arrays(np.int32, st.integers(0, 5)),
    "int_pair_vector": arrays(np.int32, st.tuples(st.integers(0, 5), st.just(2))),
    "vector": arrays(np.float32, st.integers(0, 5), elements=FLOATS),
    "matrix": arrays(np.float32, st.tuples(SIZES, SIZES), elements=FLOATS),
}
FIELDS = st.lists(st.one_of(st.tuples(st.just(kind), value) for kind, value in VALUES.items()), min_size=1)


class Trickle(io.BytesIO):
    """A pipe at its worst: one byte at a time."""

    def read1(self, size):
        return super().read1(1)


def encode(fields, binary):
    return to_bytes(lambda writer: [getattr(writer, kind)(value) for kind, value in fields], binary)


@given(FIELDS, st.booleans(), st.sampled_from([io.BytesIO, Trickle]))
def test_fields_survive_a_round_trip(fields, binary, stream):
    reader = Reader(stream(encode(fields, binary)), "test", binary)
    for kind, value in fields:
        if not binary and kind in ("float32", "float64", "vector", "matrix"):
            assert_allclose(getattr(reader, kind)(), value, rtol=1e-6)  # text has 7 digits
        else:
            assert_array_equal(getattr(reader, kind)(), value)
    assert reader.peek_token() == ""


@given(FIELDS, st.data())
def test_every_cut_of_a_binary_stream_is_an_error(fields, data):
    whole = encode(fields, True)
    reader = Reader.from_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))], "final.mdl")
    with (
        pytest.raises(FormatError, match=r"final\.mdl: layer 3: .*ends early.*at byte"),
        reader.inside("layer 3"),
    ):
        for kind, _ in fields:
            getattr(reader, kind)()


def test_a_large_matrix_is_read_whole_and_writable(tmp_path):
    matrix = np.random.default_rng(0).random((700, 301), np.float32)
    write_object(tmp_path / "m", lambda writer: (writer.matrix(matrix), writer.token("<End>")))
    found, end = read_object(f"cat {tmp_path}/m |", lambda reader: (reader.matrix(), reader.token()))
    assert np.array_equal(found, matrix) and found.flags.writeable and end == "<End>"


@pytest.mark.parametrize("rows, cols", [(-1, 4), (2**27, 2**27), (2**14, 2**14)])
def test_a_false_size_is_refused_without_allocating_it(rows, cols):
    reader = Reader.from_bytes(b"FM " + struct.pack("<bibi", 4, rows, 4, cols) + bytes(100))
    tracemalloc.start()
    with pytest.raises(FormatError):
        reader.matrix()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 27


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_a_text_matrix_may_be_typed_on_any_system(tmp_path, line_end):
    (tmp_path / "m").write_bytes(b"\xef\xbb\xbf [\r\n 1\t2 \r\n\r\n 3 4]\r\n".replace(b"\r\n", line_end))
    assert read_object(tmp_path / "m", Reader.matrix).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("text, cause", [(b"[ 1 2\n3 ]", "differ in length"), (b"[ 1 x 3 ]", "found 'x'")])
def test_a_bad_text_matrix_says_what_is_wrong(text, cause):
    with pytest.raises(FormatError, match=cause):
        Reader.from_bytes(text, binary=False).matrix()


def test_using_kaldi_io_leaves_no_trace(command_env):
    code = (
        "import os, sys; from chain.io.stream import to_bytes; before = dict(os.environ);"
        "assert 'kaldi_io' not in sys.modules; to_bytes(lambda writer: writer.vector([1]));"
        "assert 'kaldi_io' in sys.modules and dict(os.environ) == before"
    )
    result = subprocess.run([sys.executable, "-c", code], env=command_env, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
