from pathlib import Path

import pytest

from chain.data.augment import perturb
from chain.data.data_dir import DataDir, Utterance
from chain.pipeline.corpus import hold_out
from chain.pipeline.options import TrainOptions


@pytest.mark.parametrize(
    "speakers, options, is_by_speaker",
    [(200, {}, True), (20, {}, False), (200, {"held_out_speakers": False}, False)],
)
def test_whole_speakers_are_held_out_if_there_are_enough(speakers, options, is_by_speaker):
    utterances = tuple(Utterance(f"u{n:04d}", f"s{n % speakers}") for n in range(2000))
    data = perturb(DataDir(Path(), utterances, True, False, False))
    is_held_out = hold_out(data, TrainOptions(**options))
    held_out, kept = (
        {u.speaker for u, flag in zip(data.utterances, is_held_out, strict=True) if flag == side}
        for side in (True, False)
    )
    assert is_held_out.sum() == 3 * 40
    assert held_out.isdisjoint(kept) == is_by_speaker
