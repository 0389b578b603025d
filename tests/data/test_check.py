import dataclasses
import zlib

import numpy as np
import pytest
import soundfile

from chain.data.check import CheckOptions, check_data
from chain.data.data_dir import DataDir
from chain.errors import DataError
from chain.feat.front_end import FrontEnd, IvectorArchive
from chain.feat.mfcc import MfccOptions
from chain.lang.lang import Lang
from chain.lang.prepare_lang import prepare_lang
from support.audio import audio_folder, sound, write_files, write_matrices


@pytest.fixture(scope="module")
def lang(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("lang"), {"lexicon.txt": ["a A", "b B I", "<UNK> SIL"]})
    prepare_lang(folder / "lexicon.txt", folder / "lang")
    return Lang.read(folder / "lang")


def check(folder, front_end=None, lang=None, **opts):
    data, report = DataDir.read(folder), folder / "skipped.txt"
    return check_data(data, front_end or FrontEnd(), CheckOptions(**opts), lang=lang, report=report)


@pytest.fixture
def messy(tmp_path):
    audio_folder(tmp_path, count=14)
    (tmp_path / "u00.wav").unlink()
    (tmp_path / "u01.wav").write_text("not audio")
    soundfile.write(tmp_path / "u02.wav", sound(rate=8000), 8000)
    soundfile.write(tmp_path / "u03.wav", sound(0.01), 16000)
    soundfile.write(tmp_path / "u07.wav", np.column_stack([sound(), sound()]), 16000, "PCM_24")
    (tmp_path / "u08.wav").write_bytes((tmp_path / "u08.wav").read_bytes()[:8044])
    text = {f"u{number:02d}": "a b" for number in range(15) if number != 4}
    text |= {"u05": "", "u06": "b " * 9, "u09": "a Zebra"}
    return write_files(tmp_path, {"text": [f"{key} {words}" for key, words in text.items()]})


def test_every_problem_is_reported_once_and_listed(messy, lang, caplog):
    checked = check(messy, lang=lang, max_skipped=0.6)
    assert (
        list(checked.num_frames)
        == [u.key for u in checked.data.utterances]
        == [f"u{n:02d}" for n in (7, *range(9, 14))]
    )
    assert checked.num_frames["u07"] == 48
    for expected in (
        "2 unreadable utterances, skipped: u00",
        "u02 (8000 Hz, not 16000); they lack a band; pass --resample=true",
        "shorter than one frame, skipped: u03",
        "without a transcript, skipped: u04",
        "empty transcripts, skipped: u05",
        "u06 (18 phones in 16 output frames)",
        "several channels, used: u07",
        "cut-off or damaged audio files, skipped: u08",
        "outside the lexicon, read as <UNK>: Zebra (1)",
        "without audio, skipped: u14",
        "9 of 15 utterances (0.001 hours) are unusable",
    ):
        assert caplog.text.count(expected) == 1, expected
    listed = [line.split()[0] for line in (messy / "skipped.txt").read_text().splitlines()]
    assert listed == list(checked.skipped) == ["u00", "u01", "u02", "u03", "u04", "u05", "u06", "u08", "u14"]


def test_many_problems_stop_the_run_with_all_of_them(messy, lang):
    with (messy / "utt2spk").open("a") as file:
        file.write("u10 s1\n")
    with pytest.raises(DataError) as caught:
        check(messy, lang=lang, max_oov_rate=0.01)
    for expected in (
        "unreadable",
        "sample rate",
        "too short",
        "duplicate keys, such as u10",
        "such as Zebra",
    ):
        assert expected in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "word, message",
    [
        ("Café,", "such as Café,, match a known word (café) but for case or punctuation"),
        ("café\u200bcafé", r"'café\u200bcafé' (4)"),
    ],
)
def test_words_that_only_look_known_are_explained(tmp_path, caplog, word, message):
    lang = prepare_lang(write_files(tmp_path, {"lexicon": ["café K"]}) / "lexicon", tmp_path / "lang")
    with pytest.raises(DataError, match=r"100\.0% of the words.*add them, or raise --max-oov-rate"):
        check(audio_folder(tmp_path / "data", words=word), lang=lang)
    assert message in caplog.text


def test_a_no_break_space_ends_a_key_unless_the_audio_has_it_too(tmp_path):
    files = {"wav.scp": ["u a.wav", "u\u202fPM b.wav"], "text": ["u\xa0one two", "u\u202fPM three"]}
    found = {u.key: u.words for u in DataDir.read(write_files(tmp_path, files)).utterances}
    assert found == {"u": ("one", "two"), "u\u202fPM": ("three",)}


def test_a_no_break_space_parts_words_that_the_lexicon_does_not_join(tmp_path):
    lexicon = write_files(tmp_path, {"lexicon.txt": ["a A", "b B", "b\xa0b B B"]}) / "lexicon.txt"
    folder = write_files(audio_folder(tmp_path / "data", count=1), {"text": ["u00 a\xa0b b\xa0b"]})
    (used,) = check(folder, lang=prepare_lang(lexicon, tmp_path / "lang")).copies.utterances
    assert used.words == ("a", "b", "b\xa0b")


def test_words_take_the_unicode_form_of_the_lexicon(tmp_path):
    lexicon = write_files(tmp_path, {"lexicon.txt": ["caf\xe9 K", "nai\u0308ve N"]}) / "lexicon.txt"
    folder = write_files(audio_folder(tmp_path / "data", count=1), {"text": ["u00 cafe\u0301\xa0na\xefve"]})
    (used,) = check(folder, lang=prepare_lang(lexicon, tmp_path / "lang")).copies.utterances
    assert used.words == ("caf\xe9", "nai\u0308ve")


def test_a_duplicate_key_alone_stops_the_run(tmp_path, caplog):
    write_files(audio_folder(tmp_path), {"text": ["u00 a", "u01 a", "u00 b"]})
    with pytest.raises(DataError, match="duplicate keys, such as u00"):
        check(tmp_path)
    assert "text:3" in caplog.text


def test_only_upsampling_needs_an_option(tmp_path):
    assert check(audio_folder(tmp_path), FrontEnd(MfccOptions.high_resolution(8000))).num_frames["u00"] == 48
    model = FrontEnd(MfccOptions.high_resolution(32000))
    with pytest.raises(DataError, match="4 utterances at a lower sample rate"):
        check(tmp_path, model)
    assert check(tmp_path, model, resample=True).num_frames["u00"] == 48
    assert not check(tmp_path, FrontEnd(dataclasses.replace(model.mfcc, allow_upsample=True))).skipped


@pytest.mark.parametrize(
    "rates, expected", [((44100, 48000, 16000, 8000, 8000), 16000), ((8000, 8000, 48000), 8000)]
)
def test_a_new_model_takes_the_commonest_rate_up_to_16_khz(tmp_path, rates, expected):
    audio_folder(tmp_path, count=len(rates))
    for number, rate in enumerate(rates):
        soundfile.write(tmp_path / f"u{number:02d}.wav", sound(rate=rate), rate)
    assert check(tmp_path, max_skipped=1).front_end.mfcc == MfccOptions.high_resolution(expected)


def test_segments_before_a_cut_are_used(tmp_path):
    path = audio_folder(tmp_path, count=1, seconds=2) / "u00.wav"
    path.write_bytes(path.read_bytes()[:32044])
    write_files(tmp_path, {"segments": ["a u00 0 0.9", "b u00 0.9 1.1"], "text": [], "utt2spk": []})
    checked = check(tmp_path)
    assert list(checked.num_frames) == ["a"] and "intact up to 1.00 s" in checked.skipped["b"]


def test_silence_is_decoded_but_not_trained_on(tmp_path, lang):
    soundfile.write(audio_folder(tmp_path) / "u00.wav", 0 * sound(), 16000)
    soundfile.write(tmp_path / "u01.wav", sound() / 32768**2, 16000, "FLOAT")
    assert list(check(tmp_path).skipped) == ["u01"]
    assert list(check(tmp_path, lang=lang, max_skipped=1).skipped) == ["u00", "u01"]


def test_a_channel_is_named_by_a_segment_an_option_or_mfcc_conf(tmp_path):
    first, second = list(check(audio_folder(tmp_path / "mono", count=2)).checksums.values())
    soundfile.write(tmp_path / "call.wav", np.column_stack([sound(seed=0), sound(seed=1)]), 16000)
    files = {"wav.scp": [f"call {tmp_path}/call.wav"], "segments": ["a call 0 -1 0", "b call 0 -1"]}
    write_files(tmp_path, files | {"mfcc.conf": ["--channel=1", "--subtract-mean=false"]})
    assert first == zlib.crc32(sound(seed=0).astype(np.float32))  # as stored runs have it
    assert check(tmp_path, channel=1).checksums == {"a": first, "b": second}
    assert check(tmp_path, FrontEnd(MfccOptions.read(tmp_path / "mfcc.conf"))).checksums["b"] == second


def test_checksums_follow_the_samples(tmp_path):
    before = check(audio_folder(tmp_path)).checksums
    soundfile.write(tmp_path / "u01.wav", sound(seed=9), 16000)
    assert [key for key, checksum in check(tmp_path).checksums.items() if checksum != before[key]] == ["u01"]


def test_bad_segments(tmp_path):
    segments = ["a u00 0 0.4", "b u00 0.3 0.1", "c gone 0 1", "d u00 0 9", "e u00 zero 1", "f u00 0 nan"]
    write_files(audio_folder(tmp_path), {"segments": segments, "text": [], "utt2spk": []})
    checked = check(tmp_path, max_skipped=1)
    assert checked.num_frames == {"a": 38}
    assert [reason.split(":")[0][:13] for reason in checked.skipped.values()].count("bad segments") == 4
    assert "reaches 9 s of 0.50 s" in checked.skipped["d"]


def test_bad_features_and_ivectors_are_named(tmp_path):
    good = np.ones((100, 5))
    write_matrices(
        tmp_path,
        "feats",
        {
            "a": good,
            "b": good * np.nan,
            "c": good * np.inf,
            "d": good[:, :3],
            "e": good,
            "f": good,
        },
    )
    write_matrices(tmp_path, "ivectors", {"a": good[:10], "e": good[:2]})
    checked = check(
        tmp_path, FrontEnd(ivectors=IvectorArchive(f"scp:{tmp_path}/ivectors.scp", 10)), max_skipped=1
    )
    assert (checked.num_frames, checked.feature_dim) == ({"a": 100}, 5)
    expected = {
        "b": "NaN",
        "c": "NaN",
        "d": "3 columns, not 5",
        "e": "2 by 5",
        "f": "no entry",
    }
    assert all(reason in checked.skipped[key] for key, reason in expected.items())


def test_a_cut_off_archive_stops_the_run(tmp_path):
    write_matrices(tmp_path, "feats", {f"u{number:02d}": np.ones((10, 5)) for number in range(20)})
    (tmp_path / "feats.ark").write_bytes((tmp_path / "feats.ark").read_bytes()[:-9])
    with pytest.raises(DataError, match=r"such as u19 \(.*feats\.ark.*ends early.*byte \d+"):
        check(tmp_path, max_skipped=1)
