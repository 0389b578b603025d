import dataclasses
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.errors import ChainError
from chain.feat.audio import Resampler, audio_blocks, read_audio, resample
from chain.feat.mfcc import MfccOptions, compute_mfcc
from support.audio import encode, sound

LOSSLESS = [
    *(
        ("wav", subtype)
        for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")
    ),
    *(("flac", "PCM_16"), ("flac", "PCM_24"), ("nist", "PCM_16"), ("nist", "ULAW")),
    *((suffix, "PCM_16") for suffix in ("aiff", "au", "caf", "w64", "rf64")),
]
LOSSY = {"mp3": "libmp3lame", "m4a": "aac", "opus": "libopus", "webm": "libopus", "ogg": None}
RATES = [8000, 16000, 22050, 44100, 48000]
MFCC = dataclasses.replace(MfccOptions.high_resolution(8000), dither=0)


def save(path, samples, rate):
    if codec := LOSSY.get(path.suffix[1:]):
        return encode(path, samples, rate, codec)
    soundfile.write(path, samples, rate)
    return path


@given(
    st.sampled_from(LOSSLESS), st.sampled_from(RATES), st.integers(1, 8), st.integers(1, 9000), st.booleans()
)
@settings(max_examples=120, deadline=None)
def test_lossless_formats_give_the_samples_of_libsndfile(
    tmp_path_factory, kind, rate, channels, length, piped
):
    path = tmp_path_factory.getbasetemp() / f"a b.{kind[0]}"
    samples = np.random.default_rng(length).uniform(-1, 1, (length, 1))
    soundfile.write(path, np.repeat(samples, channels, axis=1), rate, kind[1])
    audio = read_audio(f"cat '{path}' |" if piped else str(path))
    assert_array_equal(audio.samples, 32768 * soundfile.read(path, dtype="float32", always_2d=True)[0][:, 0])
    assert (audio.rate, audio.num_channels, audio.is_cut_off) == (rate, channels, False)


@given(st.sampled_from(sorted(LOSSY)), st.sampled_from(RATES), st.integers(1, 2), st.floats(0.3, 1.5))
@settings(max_examples=40, deadline=None)
def test_lossy_formats_give_the_features_of_the_clean_sound(
    tmp_path_factory, suffix, rate, channels, seconds
):
    rate = 48000 if LOSSY[suffix] == "libopus" and 48000 % rate else rate
    clean = (sound(seconds, rate) * np.linspace(0.2, 2, round(seconds * rate))).astype(np.int16)
    path = save(tmp_path_factory.getbasetemp() / f"a.{suffix}", np.column_stack([clean] * channels), rate)
    audio = read_audio(path)
    assert (audio.rate, audio.num_channels, audio.is_cut_off) == (rate, channels, False)
    # Below 32 kHz, the encoder of av 19 leaves the decoder's delay out of the header, and every reader obeys.
    is_late = suffix == "mp3" and rate < 32000 and int(av.__version__.split(".")[0]) >= 19
    found = audio.samples[529 * is_late :]
    assert 0 <= len(found) - len(clean) <= 1024 * (suffix in ("m4a", "ogg"))  # a filled last frame
    found, clean = found[: len(clean)], clean.astype(np.float32)
    assert np.std(found - clean) < 0.2 * clean.std()  # a shift by one sample at 16 kHz gives 0.3

    def error(samples):
        actual, expected = (compute_mfcc(resample(x, rate, 8000), MFCC, None) for x in (samples, clean))
        return np.abs(actual - expected).mean()

    if suffix in ("m4a", "webm"):  # half of what another draw of the sound's noise changes
        assert error(found) < 3.5
    else:  # the codec's own error, as another decoder gives it
        other = 32768 * soundfile.read(path, dtype="float32", always_2d=True)[0][: len(clean), 0]
        assert error(found) < 1.1 * error(other) + 0.2


@pytest.mark.parametrize("suffix", ["wav", "flac", "aiff", *LOSSY])
def test_ranges_and_blocks_are_parts_of_the_whole(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", sound(7), 16000)
    whole = read_audio(path)
    assert_array_equal(np.concatenate([block.samples for block in audio_blocks(path)]), whole.samples)
    for start, end in [(0, 0.3), (1.5, 2.25), (4.01234, 5), (6.5, None), (6, 9), (20, 21)]:
        # AAC and Opus fill some bands with noise, whose generator a jump resets.
        assert_allclose(
            read_audio(path, start, end).samples, whole.segment(start, end), atol=40 * (suffix in LOSSY)
        )


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_live_pipe_gives_blocks_before_it_ends(tmp_path, size):
    content = save(tmp_path / "a.wav", sound(4), 16000).read_bytes()
    os.mkfifo(fifo := tmp_path / "live")
    blocks = audio_blocks(fifo)
    with ThreadPoolExecutor(1) as pool, fifo.open("r+b", buffering=0) as pipe:
        pending = pool.submit(next, blocks)
        pipe.write(content[:40] + size.to_bytes(4, "little") + content[44:70044])
        first = pending.result(timeout=10)
        pipe.write(content[70044:100044])
    rest = list(blocks)
    assert_array_equal(np.concatenate([block.samples for block in (first, *rest)]), sound(4)[:50000])
    assert not rest[-1].is_cut_off


@given(st.sampled_from(RATES), st.lists(st.integers(0, 4000), max_size=5))
@settings(max_examples=20, deadline=None)
def test_resampling_in_pieces_equals_that_of_the_whole(rate, cuts):
    samples, resampler = sound(0.25).astype(np.float32), Resampler(rate, 16000)
    pieces = [resampler.accept(piece) for piece in np.split(samples, sorted(cuts))]
    assert_array_equal(np.concatenate([*pieces, resampler.finish()]), resample(samples, rate, 16000))


ONE, OTHER = sound(seed=1), sound(seed=2)


@pytest.mark.parametrize(
    "left, right, expected",
    [
        (ONE, 0 * ONE, ONE),
        (0 * ONE + 9000, ONE, ONE),
        (OTHER // 100, ONE, ONE),
        (ONE // 10, ONE, ONE),
        (ONE, -2 * ONE, ONE),
        (ONE, ONE + OTHER // 2, ONE),
        (ONE, OTHER // 4, ONE + OTHER // 4),
    ],
    ids=["left", "dead left", "faint left", "crosstalk", "opposite phase", "stereo", "two speakers"],
)
def test_channels_give_all_the_speech_once(tmp_path, left, right, expected):
    path = save(tmp_path / "a.wav", np.column_stack([left, right]), 16000)
    assert_array_equal(read_audio(path).samples, expected)
    assert_array_equal(read_audio(path, channel=1).samples, right)
    with pytest.raises(ChainError, match="no channel 2"):
        read_audio(path, channel=2)


@pytest.mark.parametrize("suffix", ["wav", "flac", "nist", "aiff", "rf64", *LOSSY])
def test_a_cut_off_file_says_so(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    encode(path, sound(4), 16000, "aac", movflags="faststart") if suffix == "m4a" else save(
        path, sound(4), 16000
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    audio = read_audio(path)
    assert 1 < audio.intact_seconds == audio.seconds < 3


def test_damage_within_a_file_is_placed(tmp_path):
    content = bytearray(save(path := tmp_path / "a.flac", sound(4), 16000).read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    assert 1.5 < read_audio(path).intact_seconds <= 2


@pytest.mark.parametrize("size", [0, 16044, 10**9, 0x7FFFFFFF, 0xFFFFFFFF])
def test_wav_with_a_false_length_is_whole(tmp_path, size):
    content = save(path := tmp_path / "a.wav", sound(), 16000).read_bytes()
    path.write_bytes(content[:40] + size.to_bytes(4, "little") + content[44:])
    assert_array_equal(read_audio(path).samples, sound())
    assert not read_audio(path).is_cut_off


def test_mp3_without_a_length_is_whole(tmp_path):
    audio = read_audio(encode(tmp_path / "a.mp3", sound(3), 16000, "libmp3lame", write_xing="0"))
    assert 3 <= audio.seconds < 3.2 and not audio.is_cut_off


def test_gsm_is_known_by_its_suffix(tmp_path):
    soundfile.write(tmp_path / "a.gsm", sound(0.2, 8000), 8000, "GSM610", format="RAW")
    audio = read_audio(tmp_path / "a.gsm")
    assert audio.rate == 8000 and np.corrcoef(audio.samples, sound(0.2, 8000))[0, 1] > 0.9


def test_entry_of_a_wave_archive(tmp_path):
    content = save(tmp_path / "a.wav", sound(), 16000).read_bytes()
    (tmp_path / "wav.ark").write_bytes(b"a " + content + b"b " + content)
    assert_array_equal(read_audio(f"{tmp_path}/wav.ark:2").samples, sound())


def test_unreadable_audio_is_named(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "text.mp3").write_text("not audio" * 1000)
    (tmp_path / "empty.flac").touch()
    soundfile.write(tmp_path / "nan.wav", np.array([0.0, np.nan]), 16000, "FLOAT")
    soundfile.write(tmp_path / "loud.wav", sound().astype(np.float32), 16000, "FLOAT")
    for name in ("text.wav", "text.mp3", "empty.flac", "nan.wav", "loud.wav", "missing.wav"):
        with pytest.raises(ChainError, match=name):
            read_audio(tmp_path / name)
    with pytest.raises(ChainError, match="exit 3"):
        read_audio("exit 3 |")


def test_no_name_or_playlist_opens_anything_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.wav", sound(), 16000)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        (tmp_path / "a.m3u8").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        )
        (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
        for name in (url, "a.m3u8", "list.wav", "file:a.wav"):
            with pytest.raises(ChainError):
                read_audio(name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
