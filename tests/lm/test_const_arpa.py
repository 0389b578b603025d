import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import ChainError
from chain.io.text import SymbolTable
from chain.lm.const_arpa import read_const_arpa, write_const_arpa
from chain.lm.files import read_model
from support.ngrams import SYMBOLS, arpa_text, assert_same_ngrams, listed, model_of, random_ngrams


@pytest.mark.parametrize("order", [1, 2, 4])
def test_the_file_is_that_of_arpa_to_const_arpa(kaldi, tmp_path, order):
    ngrams = random_ngrams(1, order)
    numbered = {tuple(str(SYMBOLS[word]) for word in ngram): values for ngram, values in ngrams.items()}
    (tmp_path / "lm").write_text(arpa_text(numbered, order))
    marks = "--bos-symbol={<s>} --eos-symbol={</s>} --unk-symbol={<unk>}".format_map(SYMBOLS)
    kaldi(f"arpa-to-const-arpa {marks} lm G.carpa", cwd=tmp_path)
    model = read_model(tmp_path / "G.carpa", SYMBOLS)
    assert_same_ngrams(listed(model), ngrams)
    write_const_arpa(tmp_path / "ours", model, SYMBOLS)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "G.carpa").read_bytes()


@given(st.integers(0, 999), st.integers(1, 5))
def test_a_model_is_read_as_written_under_any_numbering(tmp_path, seed, order):
    ngrams = random_ngrams(seed, order)
    spellings = np.random.default_rng(seed).permutation([*SYMBOLS, "unused"][1:]).tolist()
    words = SymbolTable(["<eps>", *(word.replace("<unk>", "!OOV") for word in spellings)])
    write_const_arpa(tmp_path / "G.carpa", model_of(ngrams), words, words["!OOV"])
    model = read_const_arpa(tmp_path / "G.carpa", words)
    assert model.words[model.ids(["unused"])[0]] == "!OOV"
    assert_same_ngrams(listed(model.with_unknown("<unk>")), ngrams)


def test_damage_and_another_word_table_are_refused(tmp_path):
    path = tmp_path / "G.carpa"
    write_const_arpa(path, model_of(random_ngrams(0, 3)), SYMBOLS)
    with pytest.raises(ChainError, match=r"another words\.txt"):
        read_const_arpa(path, SymbolTable(["<eps>", "new", *SYMBOLS]))
    data, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(len(data), size=300):
        path.write_bytes(data[:place] + rng.bytes(1) + data[place + 1 :])
        try:
            model = read_const_arpa(path, SYMBOLS)
            assert np.isfinite(model.costs(rng.integers(len(model.words), size=20))).all()
        except ChainError:
            refused += 1
    assert refused > 50


def test_a_link_may_go_through_the_overflow_table(tmp_path):
    ngrams = {("a",): (-1, -1), ("<s>",): (-99, 0), ("</s>",): (-1, 0), ("a", "a"): (-0.5, -2)}
    write_const_arpa(path := tmp_path / "G.carpa", model_of(ngrams), SYMBOLS)
    near, far = (struct.pack("<3i", 1, SYMBOLS["a"], link) for link in (2 * 5 + 1, -1))
    empty, table = b"\4\0\0\0\0</LmOverflow>", struct.pack("<biq", 4, 1, 5 + 1) + b"</LmOverflow>"
    assert near in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(near, far).replace(empty, table))
    assert_same_ngrams(listed(read_const_arpa(path, SYMBOLS)), ngrams, tolerance=1e-5)
