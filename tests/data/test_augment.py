import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.data.augment import AugmentOptions, perturb
from chain.data.corruption import Sounds, corrupt, read_noises, telephone
from chain.data.data_dir import DataDir
from chain.data.noises import synthetic_noise
from chain.data.rooms import LEAD, apply_filter, random_room
from chain.errors import DataError, OptionError
from chain.feat.front_end import FrontEnd
from chain.io.workers import Workers
from support.audio import audio_folder, network_inputs, sound


def white(length, seed=0):
    return 1000 * np.random.default_rng(seed).standard_normal(length, np.float32)


def power_in(samples, low, high):
    hertz = np.fft.rfftfreq(len(samples), 1 / 16000)
    return np.mean(np.abs(np.fft.rfft(samples))[(low < hertz) & (hertz < high)] ** 2)


@given(st.integers(1, 3000), st.integers(LEAD + 1, 400))
@settings(max_examples=30, deadline=None)
def test_filter_is_a_convolution(length, taps):
    samples, response = white(length), white(taps, 1) / 1000
    expected = np.convolve(samples.astype(float), response)[LEAD : LEAD + length]
    assert_allclose(apply_filter(samples, response), expected, atol=0.1)  # float32, on values up to 1e5


@given(st.integers(0, 5000), st.sampled_from([8000, 16000, 22050]), st.integers(0, 1000))
@settings(max_examples=60, deadline=None)
def test_corruption_keeps_length_and_type(length, rate, seed):
    rng, sounds = np.random.default_rng(seed), Sounds((white(700), np.zeros(0, np.float32)), (white(9),))
    for changed in (corrupt(white(length), rate, sounds, rng), telephone(white(length), rate, rng)):
        assert changed.shape == (length,) and changed.dtype == np.float32 and np.isfinite(changed).all()


def test_corruption_keeps_timing_and_level():
    speech = white(32000)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        for changed in (corrupt(speech, 16000, Sounds(), rng), telephone(speech, 16000, rng)):
            assert np.fft.irfft(np.fft.rfft(changed) * np.fft.rfft(speech).conj()).argmax() == 0
            assert 0.55 < changed.std() / speech.std() < 1.45 and np.abs(changed - speech).max() > 100


def test_rooms_range_from_dry_to_reverberant():
    rooms = [random_room(16000, np.random.default_rng(seed)) ** 2 for seed in range(100)]
    clarity = [10 * np.log10(room[: LEAD + 800].sum() / room[LEAD + 800 :].sum()) for room in rooms]
    assert -5 < min(clarity) < 5 and max(clarity) > 25  # C50 in dB; lecture halls have about 0


def test_noises_differ_in_spectrum_and_in_steadiness():
    noises = [synthetic_noise(16000, np.random.default_rng(seed)) for seed in range(30)]
    tilts = [power_in(noise, 100, 500) / power_in(noise, 3000, 7000) for noise in noises]
    swings = [np.log(noise.reshape(64, -1).std(axis=1)).std() for noise in noises]
    assert max(tilts) > 1000 * min(tilts) and min(swings) < 0.1 and max(swings) > 0.7


def test_telephone_keeps_only_its_band():
    speech = white(32000)
    heard = telephone(speech, 16000, np.random.default_rng(0))
    assert power_in(heard, 400, 3300) == pytest.approx(power_in(speech, 400, 3300), rel=0.02)
    assert power_in(heard, 4100, 8000) < 1e-5 * power_in(speech, 4100, 8000)


def test_noise_folder_is_heard(tmp_path):
    (tmp_path / "LICENSE").write_text("Free to use")
    with pytest.raises(DataError, match="none of its 1 files"):
        read_noises(tmp_path, 16000, np.random.default_rng(0), Workers(0))
    (tmp_path / "more").mkdir()
    soundfile.write(tmp_path / "more/whistle.flac", 0.1 * np.sin(np.arange(48000) * np.pi / 4), 48000)
    sounds, speech = (
        Sounds(noises=read_noises(tmp_path, 16000, np.random.default_rng(0), Workers(0))),
        sound(1).astype("f"),
    )
    copies = [corrupt(speech, 16000, sounds, np.random.default_rng(seed)) for seed in range(40)]
    assert 10 < sum(power_in(c, 5995, 6005) > 100 * power_in(c, 5800, 5900) for c in copies) < 30
    with pytest.raises(OptionError, match="--noisy-copies"):
        AugmentOptions(noise_dir=tmp_path)


def test_copies_have_the_frames_of_their_clean_one_and_leave_it_alone(tmp_path):
    def features(copies):
        inputs = network_inputs(data, FrontEnd(), perturb=lambda _: copies)
        return {item.utterance.key: item.features for item in inputs}

    data = DataDir.read(audio_folder(tmp_path, count=3))
    copies = perturb(data, augment=AugmentOptions(noisy_copies=3, telephone=True))
    plain, found = features(perturb(data)), features(copies)
    assert len(found) == 3 * (3 + 3 + 1) and sum(u.is_original for u in copies.utterances) == 3
    assert {u.clean_key for u in copies.utterances if u.key.startswith("noisy")} == plain.keys()
    for u in copies.utterances:
        assert found[u.key].shape == plain[u.clean_key].shape
        assert np.array_equal(found[u.key], plain[u.clean_key]) == (u.key == u.clean_key)
    assert_array_equal(np.vstack(list(features(copies).values())), np.vstack(list(found.values())))
