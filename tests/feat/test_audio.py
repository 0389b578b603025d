import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

from chain.errors import ChainError
from chain.feat.audio import read_audio
from support.audio import sound


@pytest.mark.parametrize(
    "name, subtype", [("a.wav", "PCM_16"), ("a b.wav", "PCM_24"), ("a.flac", "PCM_24"), ("a.nist", "PCM_16")]
)
def test_every_format_gives_the_same_samples(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, sound(), 8000, subtype)
    for entry in (str(tmp_path / name), f"cat '{tmp_path / name}' |"):
        audio = read_audio(entry)
        assert_array_equal(audio.samples, sound())
        assert (audio.rate, audio.num_channels, audio.is_cut_off) == (8000, 1, False)


def test_stereo_gives_the_first_channel(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.column_stack([sound(seed=1), sound(seed=2)]), 16000)
    audio = read_audio(tmp_path / "a.wav")
    assert_array_equal(audio.samples, sound(seed=1))
    assert audio.num_channels == 2


def test_cut_off_wav_is_read_in_part_and_a_streamed_one_is_whole(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, sound(), 16000)
    content = path.read_bytes()
    path.write_bytes(content[: 44 + 2000])
    assert_array_equal(read_audio(path).samples, sound()[:1000])
    assert read_audio(path).is_cut_off
    path.write_bytes(content[:40] + b"\xff\xff\xff\xff" + content[44:])
    assert_array_equal(read_audio(path).samples, sound())
    assert not read_audio(path).is_cut_off


def test_entry_of_a_wave_archive(tmp_path):
    soundfile.write(tmp_path / "a.wav", sound(), 16000)
    content = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "wav.ark").write_bytes(b"a " + content + b"b " + content)
    assert_array_equal(read_audio(f"{tmp_path}/wav.ark:2").samples, sound())


def test_unreadable_audio_is_named(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", np.array([0.0, np.nan]), 16000, "FLOAT")
    soundfile.write(tmp_path / "cut.flac", sound(), 16000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:5000])
    for name in ("text.wav", "nan.wav", "cut.flac", "missing.wav"):
        with pytest.raises(ChainError, match=name):
            read_audio(tmp_path / name)
    with pytest.raises(ChainError, match="exit 3"):
        read_audio("exit 3 |")
