from hypothesis import given
from hypothesis import strategies as st

from chain.lang.lexicon import Entry, Pauses, read_lexicon, write_lexicon

FIGURE = st.sampled_from([0.01, 0.25, 0.9])
ENTRY = st.builds(
    Entry,
    st.sampled_from(["öl", "offen", "2"]),
    st.lists(st.sampled_from(["9", "2:", "6", "f", "@"]), min_size=2, max_size=5).map(tuple),
    FIGURE | st.just(1.0),
    st.just(()) | st.builds(Pauses, FIGURE, FIGURE, st.just(2.0)),
)


@given(st.lists(ENTRY, min_size=1, max_size=6, unique_by=lambda entry: entry[:2]))
def test_a_written_lexicon_is_read_back_though_its_phones_are_digits(tmp_path_factory, entries):
    write_lexicon(path := tmp_path_factory.getbasetemp() / "lexicon.txt", entries)
    assert read_lexicon(path) == sorted(entries)
