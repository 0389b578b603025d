"""The page's content, read from its markup, and the page in a real browser."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.cli.chain_report import main
from chain.experiment.metrics import ProgressRecord, SkippedRecord, StageRecord, read_metrics
from chain.report.axes import linear_axis, log_axis
from support.histories import progress, whole_history, write_decode, write_history

SCRIPT = '<script>console.log("&amp;\'")</script>'


def parse(html):
    builder, parser = TreeBuilder(), HTMLParser()

    def start(name, attributes):
        builder.start(name, dict(attributes))
        if name in ("meta", "link"):
            builder.end(name)

    parser.handle_starttag, parser.handle_endtag, parser.handle_data = start, builder.end, builder.data
    parser.feed(html)
    return builder.close()


def report(*folders):
    assert main([str(folder) for folder in folders]) == 0
    return parse((folders[0] / "report.html").read_text(encoding="utf-8"))


def text(element):
    return " ".join(" ".join(element.itertext()).replace("\N{MINUS SIGN}", "-").split())


def rows(page):
    return [text(row) for row in page.iter("tr")]


def curves(page, title):
    """Each curve's runs of (epoch, value), as a reader gets them from the labels of the axes."""
    plot = page.find(f".//svg[@aria-label='{title}']")
    labels = [label for label in plot.findall("text") if label.text != "epoch"]
    scales = []
    for axis in "xy":
        marks = [(m.get(axis), text(m)) for m in labels if (m.get("class") == "y") == (axis == "y")]
        places, values = np.array([(10 * float(place[:-1]), float(value)) for place, value in marks]).T
        scales.append(np.polyfit(places, values, 1))
    slopes, offsets = np.transpose(scales)
    return [
        [
            np.float64(re.findall(r"(\S+?) ([-\d.]+)", re.sub("h0|L", " ", run))) * slopes + offsets
            for run in runs
        ]
        for runs in (path.get("d").split("M")[1:] for path in plot.iter("path"))
    ]


def test_a_trained_model_shows_its_own_metrics(tiny_experiment, tmp_path):
    folder = shutil.copytree(tiny_experiment, tmp_path / "exp")
    page = report(folder)
    rounds = [r for r in read_metrics(folder) if isinstance(r, ProgressRecord) and r.stage == "training"]
    for title, field in (("Chain objective", "objective"), ("Cross-entropy objective", "xent")):
        for (drawn,), side in zip(curves(page, title), ("train", "valid"), strict=True):
            expected = [(r.epoch, getattr(r, f"{side}_{field}")) for r in rounds]
            np.testing.assert_allclose(drawn, expected, atol=0.005)  # places are rounded to 1e-4 of an axis
    wanted = ["Trained on CPU", "pronunciations", "Learning rate", "Throughput", *rounds[0].parameter_change]
    assert [words for words in wanted if words not in text(page)] == []


def test_errors_and_skipped_data(tmp_path):
    page = report(whole_history(tmp_path / "exp"))
    assert re.fullmatch(r"decode data/test 37\.50% \S+ to \S+ 1 1 1 8 1, 0", rows(page)[1])
    assert [text(item) for item in page.iter("li")] == ["1 one \N{RIGHTWARDS ARROW} two", "1 e", "1 h"]
    worst = [text(part) for part in page.iterfind(".//div[@class='alignment']")]
    assert worst == ["one , 2 wrong one two a a b b c c d d h", "u2 , 1 wrong e"]
    assert {
        "data without one 2 2.00% of 100 utterances",
        "training steps with a gradient that was not finite 3 10.00% of 30 steps",
        "decode utterances not decoded, whose words count as deletions 1 33.33% of 3 utterances",
        "--epochs 8",
    } <= set(rows(page))


def test_weights_chosen_on_the_scored_set_are_marked(tmp_path):
    folder = write_history(tmp_path / "exp", [StageRecord("graphs", 1.0, {})])
    write_decode(folder / "torch/dev", {"u": "a"}, {"u": "a"}, weights_from="data/test")
    write_decode(folder / "torch/.new-unfinished", {"u": "a"}, {"u": "b"})
    page = report(folder)
    assert re.fullmatch("torch/dev .* 0.00% .* optimistic", rows(page)[1]) and "100.00%" not in text(page)
    assert "No final model; the last stage done is graphs" in text(page)


def test_experiments_are_overlaid_with_the_settings_that_differ(tmp_path):
    first = write_history(tmp_path / "a/exp", [progress(n, 4) for n in (1, 2)], dim="64", srand="0")
    records = [progress(n, 4, valid_objective=None, train_objective=-0.3) for n in (1, 2, 3)]
    page = report(first, write_history(tmp_path / "b/exp", records, dim="96", srand="0"), first)
    ends = [run[-1] for (run,) in curves(page, "Chain objective")]
    np.testing.assert_allclose(ends, [(4, -0.5), (6, -0.3), (4, -0.75)], atol=0.005)
    assert rows(page)[-4:] == ["Setting a/exp b/exp", "--dim 64 96", "Setting Value", "--srand 0"]


def test_a_run_in_progress_with_gaps_a_repeated_stage_and_a_cut_off_line(tmp_path):
    records = [SkippedRecord("alignment", "had no path", 1, 4, "utterances")] * 2
    records += [progress(n, 10, train_objective=np.nan if n == 3 else -1 / n) for n in (1, 2, 3, 4)]
    records.append(progress(5, 10, seconds=900.0, parameter_change={"a": np.inf, "b": 0.0}))  # after a pause
    folder = write_history(tmp_path / "exp", records)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('\r\n{"kind": "progress", "sta')
    page = report(folder)
    assert [len(run) for run in curves(page, "Chain objective")[0]] == [2, 2]
    assert "training is at step 50 of 100, with about 2.5 min left" in text(page)
    assert text(page).count("had no path") == 1


def test_a_run_with_no_records_yet(tmp_path):
    assert "No final model" in text(report(write_history(tmp_path / "exp", [])))


def test_a_long_run_is_averaged_into_a_small_page(tmp_path):
    folder = write_history(tmp_path / "exp", [progress(n + 1, 2000) for n in range(2000)])
    (train,), _ = curves(report(folder), "Chain objective")
    np.testing.assert_allclose(train[:, 1], train[:, 0] / 8 - 1, atol=0.001)
    assert train[-1, 0] > 7.9 and (folder / "report.html").stat().st_size < 100_000


@given(st.lists(st.floats(-1e90, 1e90), min_size=1, max_size=3))
def test_an_axis_spans_its_values_with_a_few_distinct_labels(values):
    positive = [abs(value) + 1e-20 for value in values]
    for axis, shown in ((linear_axis(values), values), (log_axis(positive), positive)):
        assert all(-0.01 < axis.share(value) < 1.01 for value in shown)
        assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 9


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("metrics.jsonl", '"count": 2', '"count": "2"', "metrics.jsonl:2: not a record"),
        ("decode/wer.json", '"words"', '"worms"', "wer.json: is damaged"),
        ("decode/per_utt", "u2 hyp", "u2 hyp more", "per_utt:7: is damaged"),
    ],
)
def test_damage_is_named_and_leaves_no_page(tmp_path, capsys, name, old, new, message):
    folder = whole_history(tmp_path / "exp")
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    assert main([str(folder)]) == 255
    assert message in capsys.readouterr().err and not (folder / "report.html").exists()


def test_a_folder_of_another_kind_is_refused(tmp_path, capsys):
    assert main([str(tmp_path)]) == 255
    assert "has no metrics.jsonl; name a folder that chain-train wrote" in capsys.readouterr().err


def assert_inert(page):
    assert not list(page.iter("script"))
    links = [value for part in page.iter() for key, value in part.items() if key in ("href", "src")]
    assert links == ["data:,"] and not re.search(r"url\(|@import", page.find(".//style").text)
    assert SCRIPT in [word.text for word in page.iterfind(".//span[@class='S']/span")]


def test_text_stays_text(tmp_path, monkeypatch):
    # pytest-xdist cannot send a captured log that is not UTF-8.
    monkeypatch.setattr("chain.cli.command.logger.propagate", False)
    page = report(whole_history(tmp_path / "<b>é\udcff", SCRIPT))
    assert_inert(page)
    assert text(page.find(".//title")) == "Training report: <b>é?"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_it_offline_with_no_console_message(tmp_path):
    """A page measures the report in a narrow frame. That page's own message must be the only one."""
    report(whole_history(tmp_path / "exp", SCRIPT), whole_history(tmp_path / "other"))
    (tmp_path / "probe.html").write_text(
        """<iframe src="exp/report.html" width="360"></iframe><script>onload = () => {
          const page = frames[0].document, root = page.documentElement;
          const curve = page.querySelector("path").getBoundingClientRect();
          console.log("probe");
          document.body.textContent = JSON.stringify({
            html: root.outerHTML, overflow: root.scrollWidth - root.clientWidth, text: page.body.innerText,
            fetched: frames[0].performance.getEntriesByType("resource").length,
            curve: [curve.width, curve.height],
          });
        }</script>"""
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += (
        " --disable-component-update --disable-sync --allow-file-access-from-files --enable-logging=stderr"
    )
    flags += " --no-sandbox" * (os.geteuid() == 0)
    words = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    result = subprocess.run(
        [*words, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    assert re.findall(r':CONSOLE\S* "(.*)", source', result.stderr) == ["probe"]
    seen = json.loads(parse(result.stdout).find("body").text)
    assert_inert(parse(seen["html"]))
    assert SCRIPT in seen["text"] and min(seen["curve"]) > 50 and seen["overflow"] == seen["fetched"] == 0
