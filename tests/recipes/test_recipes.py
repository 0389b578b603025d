"""The recipes up to training, which an unknown option for chain-train stops. `make demo` runs one in full."""

import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from chain.io.text import read_keyed
from support.audio import write_files

EGS = Path(__file__).parents[2] / "egs"


@pytest.fixture
def recipe(command_env, tmp_path):
    def run_recipe(name, *arguments):
        words = [EGS / name / "run.sh", *map(str, arguments)]
        return subprocess.run(words, env=command_env, cwd=tmp_path, capture_output=True, text=True)

    return run_recipe


@pytest.fixture
def archive(tmp_path):
    """A corpus laid out as AN4 is, with a training, a dev and a test speaker."""
    files = {
        "etc/an4.dic": "GO G OW\nNO N OW\n",
        "etc/an4.lm": "",
        "etc/an4_train.fileids": "a/fash/an1-fash-b\na/ffmm/an2-ffmm-b\n",
        "etc/an4_train.transcription": "<s> NO </s> (an2-ffmm-b)\r\n<s> GO GO </s> (an1-fash-b)\r\n",
        "etc/an4_test.fileids": "b/fcaw/an3-fcaw-b\n",
        "etc/an4_test.transcription": "GO (an3-fcaw-b)\n",
        "wav/a/fash/an1-fash-b.wav": "",
        "wav/a/ffmm/an2-ffmm-b.flac": "",
        "wav/b/fcaw/an3-fcaw-b.wav": "",
    }
    for name, text in files.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_text(text)
    with tarfile.open(tmp_path / "an4.tar.gz", "w:gz") as file:
        file.add(tmp_path / "source", "an4-master")
    return tmp_path / "an4.tar.gz"


def test_an4_downloads_holds_out_speakers_and_passes_options_on(recipe, archive, tmp_path):
    result = recipe("an4", "--url", archive.as_uri(), "--out=my work", "--", "--no-such-thing")
    assert "--no-such-thing is not an option of chain-train" in result.stderr
    data = tmp_path / "my work/data"
    assert read_keyed(data / "train/text") == {"fash-an1-fash-b": "GO GO"}
    assert read_keyed(data / "test/utt2spk") == {"fcaw-an3-fcaw-b": "fcaw"}
    audio = tmp_path / "my work/an4/wav/a/ffmm/an2-ffmm-b.flac"
    assert read_keyed(data / "dev/wav.scp") == {"ffmm-an2-ffmm-b": str(audio)}
    assert (data / "lang/L.fst").exists()


def test_mini_librispeech_downloads_and_keeps_test_speakers_out_of_tuning(recipe, tmp_path):
    parts = {"31/train-clean-5": {"1": 2}, "31/dev-clean-2": {"2": 1}, "12/dev-clean": {"2": 3, "3": 64}}
    for part, speakers in parts.items():
        for speaker, count in speakers.items():
            keys = [f"{speaker}-7-{number:04d}" for number in range(count)]
            files = {f"{key}.flac": [] for key in keys} | {
                f"{speaker}-7.trans.txt": [f"{key} GO" for key in keys]
            }
            write_files(tmp_path / "source" / part / speaker / "7", files)
        (tmp_path / "mirror" / part).parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(tmp_path / f"mirror/{part}.tar.gz", "w:gz") as file:
            file.add(tmp_path / "source" / part, f"LibriSpeech/{Path(part).name}")
    write_files(
        tmp_path / "mirror/11", {"librispeech-lexicon.txt": ["GO G OW1"], "3-gram.pruned.3e-7.arpa.gz": []}
    )
    result = recipe(
        "mini_librispeech", "--url", (tmp_path / "mirror").as_uri(), "--out=work", "--", "--no-such-thing"
    )
    assert result.returncode and "--no-such-thing is not an option of chain-train" in result.stderr
    assert [*read_keyed(tmp_path / "work/data/tune/text")] == [
        f"3-7-{number:04d}" for number in range(0, 64, 2)
    ]
    audio = tmp_path / "work/download/dev-clean-2/2/7/2-7-0000.flac"
    assert read_keyed(tmp_path / "work/data/test/wav.scp") == {"2-7-0000": str(audio)}


def test_a_cut_off_download_leaves_nothing(recipe, archive, tmp_path):
    archive.write_bytes(archive.read_bytes()[:-60])
    result = recipe("an4", "--url", archive.as_uri(), "--out", "work")
    assert result.returncode == 1
    assert "see --corpus" in result.stderr
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--epochs=3"], "options for chain-train go after a lone --"),
        (["--stage"], "needs a value"),
        (["--stage", "two"], "number of a stage"),
        (["--use-gpu", "true"], "expected yes, no"),
        (["--corpus", "nowhere", "--out", "work"], "must hold AN4's etc/ and wav/"),
    ],
)
def test_mistakes_are_explained(recipe, arguments, message):
    result = recipe("an4", *arguments)
    assert result.returncode == 1
    assert message in result.stderr


def test_synthesised_vowels_peak_at_their_formants(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EGS / "synth/local")
    from make_corpus import write_set

    for phone, first_formant in [("IY", 280), ("AA", 730)]:
        write_set(tmp_path / phone, 1, 1, {"word": [[phone]]}, np.random.default_rng(0))
        (path,) = (tmp_path / phone).glob("*/*.wav")
        samples, rate = soundfile.read(path)
        peak = np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
        assert peak == pytest.approx(first_formant, rel=0.3)  # a voice scales it, and harmonics sample it
