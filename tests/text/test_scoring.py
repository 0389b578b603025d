import json
import tracemalloc

import numpy as np
import pytest

from chain.text.scoring import Score
from support.audio import write_files


def sentences(**texts):
    return {key: tuple(text.split()) for key, text in texts.items()}


def test_counts_files_and_missing_utterances(tmp_path):
    references = sentences(a="the cat sat", b="on the mat", c="", d="gone now")
    score = Score.compute(references, sentences(a="a cat sat down", b="a mat", c="uh"))
    assert score.lines()[:3] == [
        "%WER 87.50 [ 7 / 8, 2 ins, 3 del, 2 sub ] [PARTIAL]",
        "%SER 100.00 [ 4 / 4 ]",
        "Scored 4 sentences, 1 not present in hyp.",
    ]
    score.write(tmp_path, {"lm_weight": 0.8})
    assert (tmp_path / "per_utt").read_text().splitlines()[:4] == [
        "a ref  the  cat  sat  ***",
        "a hyp   a   cat  sat  down",
        "a op    S    C    C    I",
        "a #csid 2 1 1 0",
    ]
    summary = json.loads((tmp_path / "wer.json").read_text())
    assert (summary["wer"], summary["lm_weight"], summary["missing_utterances"]) == (87.5, 0.8, 1)
    assert sum(error["count"] for error in summary["commonest_errors"]) == 7
    assert {"reference": None, "hypothesis": "uh", "count": 1} in summary["commonest_errors"]


def test_interval_of_isolated_words_is_the_binomial_one():
    references = {f"u{number}": ("yes",) for number in range(400)}
    hypotheses = {key: ("no",) if number < 80 else ("yes",) for number, key in enumerate(references)}
    assert Score.compute(references, hypotheses).confidence_interval() == pytest.approx(
        (16.08, 23.92), abs=0.4
    )


def test_agrees_with_compute_wer(kaldi, tmp_path):
    rng = np.random.default_rng(0)
    texts = {
        name: {
            f"u{number}": tuple(rng.choice(list("abc"), rng.integers(9 + number)).tolist())
            for number in range(200)
        }
        for name in ("ref", "hyp")
    }
    write_files(
        tmp_path, {name: [" ".join([key, *words]) for key, words in texts[name].items()] for name in texts}
    )
    expected = kaldi("compute-wer --text ark:ref ark:hyp", cwd=tmp_path).stdout.splitlines()
    assert Score.compute(texts["ref"], texts["hyp"]).lines()[:3] == expected


def test_a_long_transcript_is_scored_in_little_memory():
    reference = tuple(f"w{number}" for number in range(6000))
    hypothesis = ("uh", *reference[:2000], "er", *reference[2001:5990])
    Score.compute({"talk": ("compile",)}, {})
    tracemalloc.start()
    score = Score.compute({"talk": reference}, {"talk": hypothesis})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score.counts.tolist() == [[5989, 1, 1, 10]]
    assert peak < 10e6  # a byte for each pair of words would be 36e6


def test_scripts_without_spaces_are_scored_by_character():
    score = Score.compute(sentences(a="我 喜欢 python 编程"), sentences(a="我喜 欢 python 变成"))
    assert score.lines()[0] == "%WER 33.33 [ 2 / 6, 0 ins, 0 del, 2 sub ] [by character]"
