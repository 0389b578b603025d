"""Whole files and streams, to timed words."""

import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from chain import ChainError, Recognizer
from chain.cli.chain_export import main as chain_export
from chain.cli.chain_transcribe import main as chain_transcribe
from chain.decode.score_stream import MfccStream
from chain.decode.transcripts import Word, as_srt, as_vtt
from chain.feat.front_end import Cmvn, FrontEnd
from chain.feat.ivector import IvectorExtractor
from chain.feat.mfcc import MfccOptions, compute_mfcc
from support.ivectors import write_random_extractor
from support.tones import RATE, tone_system
from support.vosk import read_words

COMMAND = Path(__file__).parents[2] / "bin/chain-transcribe"


@pytest.fixture(scope="module")
def model(tones, tmp_path_factory):
    folder = shutil.copytree(tones.exp, tmp_path_factory.mktemp("model") / "exp")
    shutil.copytree(tones.graph, folder / "graph")
    return folder


@pytest.fixture(scope="module")
def recognizer(model):
    return Recognizer(model, use_gpu="no")


def joined(tone_data, pause, repeats=1):
    """All utterances as one recording, its words and their true starts."""
    (folder, truth), rng = tone_data, np.random.default_rng(0)
    parts, words, starts = [], [], []
    for key in [*truth] * repeats:
        offset = sum(map(len, parts)) / RATE
        words += [word for _, word, _, _ in truth[key] if word]
        starts += [offset + start for _, word, start, _ in truth[key] if word]
        parts += [soundfile.read(folder / f"{key}.wav")[0], rng.normal(0, 0.01, round(pause * RATE))]
    return np.concatenate(parts), words, starts


def streamed(recognizer, samples, cuts, rate=RATE):
    stream = recognizer.stream(sample_rate=rate)
    return [word for piece in np.split(samples, cuts) for word in stream.accept(piece)] + stream.finish()


@pytest.mark.parametrize("pause", [0, 1.5, 7])
def test_words_and_times_of_a_long_recording(recognizer, tone_data, pause):
    samples, words, starts = joined(tone_data, pause, repeats=1 if pause else 3)
    found = recognizer.transcribe(samples)
    assert [word.text for word in found] == words
    assert_allclose([word.start for word in found], starts, atol=0.06)  # two output frames
    assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(found))
    assert min(word.confidence for word in found) > 0.9


def test_a_stream_gives_the_words_of_the_whole_however_it_is_cut(tone_data, tmp_path):
    write_random_extractor(tmp_path / "extractor", feature_dim=40, dim=3)
    system = tone_system(tmp_path, FrontEnd(None, Cmvn("online"), IvectorExtractor(tmp_path / "extractor")))
    recognizer, rng = Recognizer(system.exp, system.graph, use_gpu="no"), np.random.default_rng(0)
    samples, words, _ = joined(tone_data, 1)
    samples = soxr.resample(samples + rng.normal(0, 0.003, len(samples)), RATE, 22050)
    whole = recognizer.transcribe(samples, sample_rate=22050)
    assert len(whole) > len(words) / 2
    for count in (1, 30, 3000):
        assert streamed(recognizer, samples, np.sort(rng.integers(len(samples), size=count)), 22050) == whole


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.booleans(), st.integers(0, 3000), st.lists(st.integers(0, 3000), max_size=5))
def test_streamed_features_are_those_of_the_whole(snip_edges, length, cuts):
    opts, rng = MfccOptions(dither=0, snip_edges=snip_edges), np.random.default_rng(0)
    samples, stream, parts = rng.normal(0, 1000, length).astype(np.float32), MfccStream(opts), []
    for piece in np.split(samples, sorted(cuts)):
        stream.accept(piece)
        parts.append(stream.read_until(stream.num_frames(False)))
    parts.append(stream.read_until(stream.num_frames(True)))
    assert_allclose(np.concatenate(parts), compute_mfcc(samples, opts, rng), atol=1e-3)  # float32 products


def test_words_become_final_at_a_pause(recognizer, tone_data):
    samples, words = soundfile.read(tone_data[0] / "u000.wav")[0], read_words(tone_data[0] / "text")["u000"]
    stream, quiet = recognizer.stream(), np.random.default_rng(0).normal(0, 0.01, 3 * RATE)
    assert stream.partial == stream.accept(samples) == []
    guess = tuple(word.text for word in stream.partial)
    assert guess and guess[:-1] == words[: len(guess) - 1]
    assert tuple(word.text for word in stream.accept(quiet)) == words
    assert stream.partial == stream.finish() == []
    with pytest.raises(ChainError, match="finished"):
        stream.accept(samples)


def test_memory_does_not_grow_with_the_stream(recognizer, tone_data):
    samples, stream, sizes = joined(tone_data, 0)[0], recognizer.stream(), []
    tracemalloc.start()
    for _ in range(12):
        tracemalloc.reset_peak()
        stream.accept(samples)
        sizes.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert max(sizes[6:]) < 1.02 * max(sizes[:6])


def test_threads_share_a_recognizer(recognizer, tone_data):
    files = sorted(tone_data[0].glob("*.wav")) * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(recognizer.transcribe, files)) == list(map(recognizer.transcribe, files))


def test_a_model_that_needs_the_whole_recording_takes_files_only(tone_data, tmp_path):
    system = tone_system(tmp_path, FrontEnd(cmvn=Cmvn("utterance")))
    recognizer = Recognizer(system.exp, system.graph, use_gpu="no")
    assert tuple(recognizer.recognize(tone_data[0] / "u001.wav")) == read_words(tone_data[0] / "text")["u001"]
    assert recognizer.recognize(np.zeros(10)) == []
    with pytest.raises(ChainError, match="a stream does not know"):
        recognizer.stream()


def test_files_and_samples_at_any_rate(model, recognizer, tone_data):
    path, words = tone_data[0] / "u000.wav", list(read_words(tone_data[0] / "text")["u000"])
    samples = soundfile.read(path)[0]
    for audio in (path, str(path), samples, soundfile.read(path, dtype="int16")[0]):
        assert recognizer.recognize(audio) == words
    assert recognizer.recognize(samples[:10]) == recognizer.recognize(samples[:0]) == []
    assert recognizer.recognize(soxr.resample(samples, RATE, 44100), sample_rate=44100) == words
    slow = soxr.resample(samples, RATE, 15000)
    assert Recognizer(model, use_gpu="no", resample=True).recognize(slow, sample_rate=15000) == words
    for audio, rate, message in ((slow, 15000, "resample=True"), (samples * 32768, None, "from -1 to 1")):
        with pytest.raises(ChainError, match=message):
            recognizer.recognize(audio, sample_rate=rate)


def test_lost_words_are_signalled(recognizer, tone_data, tmp_path, caplog):
    (tmp_path / "cut.wav").write_bytes((tone_data[0] / "u000.wav").read_bytes()[:20000])
    recognizer.recognize(tmp_path / "cut.wav")
    assert "cut off or damaged at 0.6 s" in caplog.text
    recognizer.recognize(soundfile.read(tone_data[0] / "u000.wav")[0] / 32768)
    assert "too faint" in caplog.text


def test_the_formats_agree(model, recognizer, tone_data, capfd):
    path = tone_data[0] / "u000.wav"
    words = recognizer.transcribe(path)

    def printed(form):
        assert chain_transcribe(["--use-gpu=no", f"--format={form}", str(model), str(path)]) == 0
        return capfd.readouterr().out

    text = " ".join(word.text for word in words)
    assert printed("text") == text + "\n"
    assert json.loads(printed("json")) == {
        "file": str(path),
        "text": text,
        "words": [*map(dataclasses.asdict, words)],
    }
    rows = [line.split() for line in printed("ctm").splitlines()]
    assert [(key, float(start), word) for key, _, start, _, word, _ in rows] == [
        ("u000", w.start, w.text) for w in words
    ]
    assert printed("srt").endswith(f"{text}\n\n") and printed("vtt").startswith("WEBVTT\n\n00:00:00.")


def test_subtitles_are_cut_to_be_read():
    words = [Word(f"word{n:02}", 3599 + n / 2, 3599.5 + n / 2, 1) for n in range(40)]
    cues = [cue.splitlines() for cue in "".join(as_srt([words])).strip().split("\n\n")]
    assert cues[0][:2] == ["1", "00:59:59,000 --> 01:00:04,000"]
    assert " ".join(line for cue in cues for line in cue[2:]).split() == [word.text for word in words]
    assert all(len(cue) <= 4 and max(map(len, cue)) <= 42 for cue in cues)
    assert "".join(as_vtt([[Word("<unk>", 0, 1, 1), Word("a&b", 2, 3, 1)]])) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\n&lt;unk&gt;\n\n00:00:02.000 --> 00:00:03.000\na&amp;b\n\n"
    )


def test_many_files_and_one_that_is_not_audio(model, tone_data, tmp_path, capfd, caplog):
    files = [str(path) for path in [tone_data[0] / "text", *sorted(tone_data[0].glob("*.wav"))]]
    assert chain_transcribe(["--use-gpu=no", str(model), *files]) == 255
    assert capfd.readouterr().out == (tone_data[0] / "text").read_text()
    assert "text: not readable as audio" in caplog.text and "1 of 11 files" in caplog.text
    assert chain_transcribe(["--format=srt", str(model), *files]) == 255 and "add --out-dir" in caplog.text
    for some in (files[1:3], files[2:4]):
        assert (
            chain_transcribe(["--use-gpu=no", "--format=srt", f"--out-dir={tmp_path}", str(model), *some])
            == 0
        )
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["u000.srt", "u001.srt", "u002.srt"]


def test_a_folder_stands_for_its_recordings(model, tone_data, tmp_path, capfd, caplog):
    assert chain_transcribe(["--use-gpu=no", str(model), str(tone_data[0])]) == 0
    assert capfd.readouterr().out == (tone_data[0] / "text").read_text()
    assert chain_transcribe([str(model), str(tmp_path)]) == 255 and "holds no audio" in caplog.text


def test_a_download_that_is_packed_or_one_folder_down_is_named(tones, tmp_path):
    assert chain_export([*map(str, (tones.exp, tones.graph, tmp_path / "unpacked/small"))]) == 0
    with pytest.raises(ChainError, match=r"holds one; name .*unpacked/small$"):
        Recognizer(tmp_path / "unpacked")
    with pytest.raises(ChainError, match=r"small\.zip: is packed"):
        Recognizer(shutil.make_archive(tmp_path / "small", "zip", tmp_path / "unpacked"))


def test_a_live_stream_is_answered_before_it_ends(model, tone_data):
    header = bytearray((tone_data[0] / "u000.wav").read_bytes())
    header[4:8] = header[40:44] = b"\xff\xff\xff\x7f"
    quiet = np.random.default_rng(0).normal(0, 300, 5 * RATE).astype("<i2").tobytes()
    words = [sys.executable, COMMAND, "--use-gpu=no", model, "-"]
    with subprocess.Popen(
        ["timeout", "120", *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(header + quiet)
        process.stdin.flush()
        assert tuple(process.stdout.readline().decode().split()) == read_words(tone_data[0] / "text")["u000"]
        process.stdin.close()
        assert process.wait() == 0


def test_a_narrow_lattice_beam_does_not_make_words_sure(tones, tone_data, tmp_path):
    samples, confidences = joined(tone_data, 0.3)[0], []
    samples = (samples + np.random.default_rng(0).normal(0, 0.2, len(samples))).clip(-1, 1)
    for beam in (0, 8):
        folder = tmp_path / str(beam)
        assert chain_export([f"--lattice-beam={beam}", *map(str, (tones.exp, tones.graph, folder))]) == 0
        words = Recognizer(folder, use_gpu="no").transcribe(samples, sample_rate=RATE)
        confidences.append([word.confidence for word in words])
    assert confidences[0] == confidences[1]
    assert min(confidences[0]) < 0.99


@pytest.mark.parametrize(
    "name", ["am/final.mdl", "conf/mfcc.conf", "conf/model.conf", "graph/HCLG.fst", "graph/words.txt"]
)
def test_a_damaged_download_is_named(tones, tmp_path, name):
    assert chain_export([*map(str, (tones.exp, tones.graph, tmp_path))]) == 0
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:8]), Path.unlink):
        damage(tmp_path / name)
        with pytest.raises(ChainError, match=name.partition("/")[2]):
            Recognizer(tmp_path, use_gpu="no")


def test_a_gpu_gives_the_same_words_however_a_stream_is_cut(gpu, model, recognizer, tone_data):
    on_gpu, samples = Recognizer(model, use_gpu="yes"), soundfile.read(tone_data[0] / "u000.wav")[0]
    whole = on_gpu.transcribe(samples)
    assert [word.text for word in whole] == recognizer.recognize(samples)
    assert streamed(on_gpu, samples, [5000, 12000]) == whole
