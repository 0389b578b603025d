import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain.chainbin.chunking import ChunkOptions, UtteranceSplitter
from chain.errors import OptionError


def split(length, seed=0, **options):
    return UtteranceSplitter(ChunkOptions(**options)).split(length, np.random.default_rng(seed))


@settings(max_examples=200)
@given(
    st.integers(1, 900),
    st.lists(st.integers(20, 160), min_size=1, max_size=4),
    st.integers(0, 15),
    st.integers(1, 4),
)
def test_chunks_fit_the_utterance_and_share_their_frames(length, widths, overlap, factor):
    names = ",".join(map(str, widths))
    chunks = split(length, num_frames=names, num_frames_overlap=overlap, frame_subsampling_factor=factor)
    widths = [-(-width // factor) * factor for width in widths]
    assert bool(chunks) == (length >= min(widths))
    assert {chunk.num_frames for chunk in chunks} <= set(widths)
    assert sum(chunk.num_frames != widths[0] for chunk in chunks) <= 2
    total = np.zeros(-(-length // factor))
    for chunk in chunks:
        assert chunk.first_frame >= 0 and chunk.first_frame % factor == 0
        total[chunk.first_frame // factor : (chunk.first_frame + chunk.num_frames) // factor] += chunk.weights
    assert set(total.round(5)) <= {0, 1}


@pytest.mark.parametrize(
    "length, expected",
    [
        (100, [(0, 100)]),
        (200, [(0, 100), (100, 100)]),
        (190, [(0, 100), (90, 100)]),
        (102, [(1, 100)]),
        (59, []),
    ],
)
def test_overlaps_and_gaps(length, expected):
    assert [chunk[:2] for chunk in split(length, num_frames="100,60")] == expected


def test_the_ends_of_an_utterance_may_have_their_own_context():
    chunks = split(
        30, num_frames="10", left_context=5, right_context=6, left_context_initial=0, right_context_final=1
    )
    assert [chunk[2:4] for chunk in chunks] == [(0, 6), (5, 6), (5, 1)]


def test_an_utterance_can_stay_whole():
    (chunk,) = split(100, num_frames="-1", frame_subsampling_factor=3)
    assert (chunk.first_frame, chunk.num_frames, len(chunk.weights)) == (0, 100, 33)


@pytest.mark.parametrize(
    "widths, overlap", [("", 0), ("150,", 0), ("0", 0), ("1e3", 0), ("50", 50), ("1,5000", 0)]
)
def test_bad_widths_are_refused(widths, overlap):
    with pytest.raises(OptionError, match="--num-frames="):
        split(100, num_frames=widths, num_frames_overlap=overlap)
