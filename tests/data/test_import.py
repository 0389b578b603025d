import csv
import gzip
import json
import shutil

import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from praatio import textgrid

from chain.data.check import CheckOptions, check_data
from chain.data.data_dir import DataDir, Utterance
from chain.data.importers.entries import Files
from chain.data.importers.importer import ImportOptions, import_corpus
from chain.data.importers.lists import read_json, read_list
from chain.data.importers.splits import hold_out
from chain.errors import ChainError
from chain.feat.front_end import FrontEnd
from chain.text.normalize import TextOptions
from support.audio import sound, write_files

WRITTEN = ['"Good day, Ann', "It\u2019s 2; café?", 'Say "no" now', "<b>Well</b> | fine"]
SAID = ["good day ann", "it's two café", "say no now", "well fine"]
NAMES = ["a", "b", "c 1", "d"]
ROWS = list(zip(NAMES, WRITTEN, strict=True))


def record(folder, *names, seconds=0.3):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, sound(seconds, 8000), 8000)
    return folder


def imported(source, out, **opts):
    names = import_corpus(source, out, ImportOptions(TextOptions("en"), **opts))
    return {name: DataDir.read(out / name).utterances for name in names}


def everything(splits):
    return sorted((u for part in splits.values() for u in part), key=lambda u: (u.audio, u.start, u.key))


def texts(utterances):
    return [" ".join(u.words) for u in utterances]


def quoted(text):
    return '"{}"'.format(text.replace('"', '""'))


LAYOUTS = {
    "beside": {f"wavs/{name}.txt": [text] for name, text in ROWS},
    "other folder": {f"labels/{name}.lab": [text] for name, text in ROWS},
    "TIMIT": {f"wavs/{name}.wav.TXT": [f"0 2400 {text}"] for name, text in ROWS},
    "Hugging Face": {
        "metadata.csv": ["file_name,transcription", *(f"wavs/{n}.wav,{quoted(t)}" for n, t in ROWS)]
    },
    "LJSpeech": {"metadata.csv": [f"{name}|1 2 3|{text.replace('|', '')}" for name, text in ROWS]},
    "two columns": {"list.tsv": [f"{name}.wav\t{text}" for name, text in ROWS], "README.txt": ["a corpus"]},
    "coloured": {"list.tsv": [f"\x1b[31m{name}.wav\t{text}\x1b[0m" for name, text in ROWS]},
    "colons": {"prompts.txt": ["; Prompts", *(f"wavs/{name}: {text}" for name, text in ROWS)]},
    "spreadsheet": {
        "List.CSV": ["\ufeffsep=;\r", "My corpus;;\r", "Text ;Note;File Name\r", ";;\r"]
        + [f"{quoted(text)}; x ;C:\\corpus\\wavs\\{name}.WAV\r" for name, text in ROWS]
    },
    "NeMo": {
        "all.json": [
            json.dumps({"audio_filepath": f"wavs/{n}.wav", "duration": 9, "text": t}) for n, t in ROWS
        ]
    },
    "pasted": {
        "all.jsonl": [
            "```json",
            "// made by hand",
            "# {",
            *(json.dumps({"path": f"wavs/{n}.wav", "text": t}) for n, t in ROWS),
            "```",
        ]
    },
    "last commas": {
        "all.jsonl": [json.dumps({"path": f"wavs/{n}.wav", "text": t})[:-1] + ", }" for n, t in ROWS]
    },
    "array": {
        "all.json": [json.dumps([{"audio": {"path": f"{n}.mp3"}, "sentence": t} for n, t in ROWS], indent=1)]
    },
    "Kaldi": {
        "data/all/wav.scp": [f"u{number} wavs/{name}.wav" for number, name in enumerate(NAMES)],
        "data/all/text": [f"u{number} {text}" for number, text in enumerate(WRITTEN)],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_utterances(tmp_path, layout):
    source = write_files(record(tmp_path / "my corpus", *(f"wavs/{n}.wav" for n in NAMES)), LAYOUTS[layout])
    before = sorted((path, path.stat().st_mtime_ns) for path in source.rglob("*"))
    splits = imported(source, tmp_path / "out")
    assert [(u.audio, u.end) for u in everything(splits)] == [(f"{source}/wavs/{n}.wav", None) for n in NAMES]
    assert texts(everything(splits)) == SAID and list(splits) == ["train", "dev", "test"]
    assert sorted((path, path.stat().st_mtime_ns) for path in source.rglob("*")) == before
    assert imported(source, source / "inside") == imported(source, source / "inside") == splits


CELL = st.text(st.sampled_from("ab é\"',;|\t\n"), max_size=12).map(lambda text: f"x{text}y")


@given(
    st.lists(CELL, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.sampled_from([0, 1]), st.booleans()
)
@settings(max_examples=150, deadline=None)
def test_tables_read_as_a_spreadsheet_wrote_them(tmp_path_factory, cells, separator, quoting, text_first):
    path, order = tmp_path_factory.getbasetemp() / "list.csv", -1 if text_first else 1
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        rows = [("path", "text"), *((f"/none/{number}.wav", cell) for number, cell in enumerate(cells))]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(row[::order] for row in rows)
    found = [entry.text for entry in read_list(path, Files(path.parent / "none"), None)]
    assert [text.replace('"', "") for text in found] == [cell.replace('"', "") for cell in cells]


def test_subtitles_textgrids_and_labels_give_segments(tmp_path):
    source = record(tmp_path / "talks", *(f"{name}.flac" for name in "abcde"), seconds=3)
    files = {
        "a.en.srt": [
            "1\n00:00:00,500 --> 00:00:01,250\n<i>One,\ntwo</i>\n",
            "2\n00:00:02,000 --> 00:00:02,500\n[Music]",
        ],
        "b.vtt": [
            "WEBVTT",
            "",
            "NOTE by hand",
            "",
            "intro",
            "00:00.500 --> 00:01.250 line:0",
            "<v Ann>Three&nbsp;four",
        ],
        "c.txt": ["0.500000\t1.250000\tFive"],
    }
    for name, tiers in {
        "d": {"Ann": [(0.5, 1.25, "Six")], "Bob": [(1.5, 2, "Seven")]},
        "e": {"words": [(0.5, 1, "eight"), (1, 1.25, "nine"), (2, 2.5, "ten")], "phones": [(0.5, 1, "EY")]},
    }.items():
        grid = textgrid.Textgrid()
        for tier, intervals in tiers.items():
            grid.addTier(textgrid.IntervalTier(tier, intervals, 0, 3))
        grid.save(str(source / f"{name}.TextGrid"), "long_textgrid", True)
    found = everything(imported(write_files(source, files), tmp_path / "out"))
    assert texts(found) == ["one two", "three four", "five", "six", "seven", "eight nine", "ten"]
    assert [(u.start, u.end) for u in found] == [*[(0.5, 1.25)] * 4, (1.5, 2), (0.5, 1.25), (2, 2.5)]
    assert [u.speaker for u in found] == ["a", "Ann", "c", "Ann", "Bob", "e", "e"]
    assert "no word that can be said: [Music]" in (tmp_path / "out/skipped.txt").read_text()
    assert not check_data(DataDir.read(tmp_path / "out/train"), FrontEnd(), CheckOptions()).skipped


def test_common_voice_keeps_its_split_and_leaves_rejected_clips(tmp_path):
    source, names = tmp_path / "cv", ["train", "dev", "test", "invalidated"]
    rows = {name: f'{name[:2] * 64}\t{name}.mp3\t"Of {name}\t2' for name in names}
    header = "client_id\tpath\tsentence\tup_votes"
    files = {f"{name}.tsv": [header, row] for name, row in rows.items()}
    write_files(
        record(source, *(f"clips/{name}.mp3" for name in names)),
        files | {"validated.tsv": [header, rows["dev"]]},
    )
    splits = imported(source, tmp_path / "out")
    assert {name: texts(part) for name, part in splits.items()} == {
        name: [f"of {name}"] for name in names[:3]
    }
    assert all(u.key.startswith(u.speaker) and len(u.speaker) == 16 for u in everything(splits))


def test_librispeech_keeps_its_keys_and_parts(tmp_path):
    source = tmp_path / "LibriSpeech"
    for speaker, part in enumerate(["train-clean-100", "train-other-500", "dev-clean", "test-clean"]):
        chapter = record(source / part / f"{speaker}/7", f"{speaker}-7-0000.flac")
        write_files(chapter, {f"{speaker}-7.trans.txt": [f"{speaker}-7-0000\xa0{'AB' * speaker} O'ER"]})
    splits = imported(source, tmp_path / "out", normalize=False)
    assert [(u.key, u.speaker) for u in splits["train"]] == [("0-7-0000", "0"), ("1-7-0000", "1")]
    assert (texts(splits["dev"]), texts(splits["test"])) == (["ABAB O'ER"], ["ABABAB O'ER"])
    import_corpus(source, tmp_path / "out", ImportOptions(), vocabulary=["O'ER"])
    assert "1-7-0000 AB O'ER" in (tmp_path / "out/train/text").read_text()


def test_a_last_comma_stays_inside_a_string(tmp_path):
    (tmp_path / "list.json").write_text('[{"text": "a \\", } b,]", "path": [1,],},]')
    assert read_json(tmp_path / "list.json") == [(1, {"text": 'a ", } b,]', "path": [1]})]


def test_lhotse_supervisions_and_cuts(tmp_path):
    source = record(tmp_path / "manifests", "call.wav", seconds=3)
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "call.wav"}]}
    said = {
        "id": "s",
        "recording_id": "r",
        "start": 0.5,
        "duration": 1,
        "channel": 1,
        "text": "Hi",
        "speaker": "B",
    }
    cut = {"id": "c", "start": 1, "duration": 2, "recording": recording, "supervisions": [said]}
    for name, value in (("recordings", recording), ("supervisions", said)):
        (source / f"x_{name}_train.jsonl.gz").write_bytes(gzip.compress(json.dumps(value).encode()))
    expected = Utterance("s", "B", ("hi",), f"{source}/call.wav", None, "call", 0.5, 1.5, 1)
    assert imported(source, tmp_path / "out") == {"train": (expected,)}
    write_files(source, {"cuts.jsonl": [json.dumps(cut)]})
    assert [(u.start, u.end) for u in imported(source / "cuts.jsonl", tmp_path / "out")["train"]] == [
        (1.5, 2.5)
    ]


def test_what_cannot_be_used_is_counted_by_name(tmp_path, run):
    source = record(
        tmp_path / "in", *(f"{name}.wav" for name in "abcdefg"), "digits/1.wav", "x/2.wav", "y/2.wav"
    )
    (source / "c.wav").write_text("not audio")
    shutil.copy(source / "a.wav", source / "touch ran |")
    rows = [
        "a,Fine",
        "b,",
        "c,Broken",
        "d,One",
        "d,Other",
        "gone,Lost",
        "digits/1,One",
        "1,Not that",
        "2,Which",
    ]
    write_files(source, {"list.csv": ["path,text", *rows, "touch ran |,Odd"]})
    assert "raise --max-skipped" in run("chain-import", source, tmp_path / "out", check=False).stderr
    assert not (tmp_path / "out").exists()
    log = run("chain-import", "--max-skipped=1", source / "list.csv", tmp_path / "out").stderr
    for expected in (
        "3 transcripts whose recording is missing",
        "1 empty",
        "1 unreadable",
        "2 different",
        "1 recordings whose path",
    ):
        assert expected in log
    assert "list.csv:7 transcripts whose" in (tmp_path / "out/skipped.txt").read_text()


@pytest.mark.parametrize(
    "files, message",
    [
        ({}, "layout is unknown: found 2 recordings"),
        ({"list.csv": ["a.wav,ann,Hello there", "b.wav,bob,Good day"]}, "which column is the text"),
        ({"list.csv": ["text,path", "Hello, there,a.wav"]}, r"list\.csv:2: has 3 cells"),
        ({"list.csv": ["path,text,start,end", "a.wav,Hi,100,250"]}, "give their times in seconds"),
        ({"list.jsonl": ['{"path": "a.wav", "text": "Hi"}', '{"path": "b']}, r"list\.jsonl:2: expected"),
        ({"a.srt": ["1", "0:01 --> 0:02", "Hi"], "b.TextGrid": ["junk"]}, "cues can be read.*not a TextGrid"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, files, message):
    with pytest.raises(ChainError, match=message):
        imported(write_files(record(tmp_path / "in", "a.wav", "b.wav"), files), tmp_path / "out")


def test_folders_are_speakers_only_if_all_recordings_are_in_them(tmp_path):
    names = [f"{speaker}/{word}" for speaker in ("ann", "bob") for word in ("yes", "no")]
    source = write_files(
        record(tmp_path / "in", *(f"{n}.wav" for n in names)), {f"{n}.txt": [n] for n in names}
    )
    assert {u.speaker for u in everything(imported(source, tmp_path / "out"))} == {"ann", "bob"}
    write_files(record(source, "top.wav"), {"top.txt": ["top"]})
    assert all(u.speaker == u.key for u in everything(imported(source, tmp_path / "out")))


def split(speakers, each, sentence):
    keys = [(f"s{speaker}-{n}", speaker, n) for speaker in range(speakers) for n in range(each)]
    train = [Utterance(key, f"s{s}", (str(sentence(s, n)),), recording=key) for key, s, n in keys]
    splits, dropped = hold_out({"train": train, "dev": [], "test": []}, {u.key: 1 for u in train}, 0)
    assert sorted(u.key for part in (*splits.values(), dropped) for u in part) == sorted(u.key for u in train)
    return splits


def overlap(splits, field, first="train", second="test"):
    return {getattr(u, field) for u in splits[first]} & {getattr(u, field) for u in splits[second]}


@given(st.integers(1, 60), st.integers(6, 30), st.integers(0, 2))
@settings(max_examples=60, deadline=None)
def test_held_out_sets_share_no_speaker_and_no_sentence(speakers, each, common):
    splits = split(speakers, each, lambda speaker, n: n if n < common else (speaker, n))
    assert splits["dev"] and splits["test"] and len(splits["train"]) >= 0.55 * speakers * each
    for name in ("dev", "test"):
        assert not overlap(splits, "words", second=name)
        assert speakers < 3 or not overlap(splits, "speaker", second=name)
        assert len(splits[name]) <= max(each, 0.08 * speakers * each)
    assert speakers < 5 or not overlap(splits, "speaker", "dev")


def test_sentences_that_everyone_says_are_kept(caplog):
    splits = split(20, 10, lambda speaker, n: n)
    assert [len(part) for part in splits.values()] == [180, 10, 10] and not overlap(splits, "speaker")
    assert "10 of the 10 sentences of test are in another set too" in caplog.text


def test_a_recording_in_a_second_format_is_counted(tmp_path, caplog):
    assert Files(record(tmp_path, "a.flac", "a.wav", "b.flac")).recordings == [
        tmp_path / "a.wav",
        tmp_path / "b.flac",
    ]
    assert "1 files, such as a.flac, are taken for copies" in caplog.text
