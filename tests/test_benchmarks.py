"""A benchmark's row passes only if both sides were measured and its target is met."""

import sys

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import whole_run
from benchmarks.case import Case, NotMeasured, Result
from cudamatrix.device import CPU


def lacks_something(_):
    raise NotMeasured("needs PyTorch")


@pytest.mark.parametrize(
    "measure, needs_gpu, verdict",
    [
        (lambda _: Result(1.0, 3.0), False, None),
        (lambda _: Result(1.0, 1.5), False, "Failed"),
        (lambda _: Result(1.0), False, "Not measured"),
        (lambda _: Result(1.0, 3.0), True, "Not measured"),
        (lacks_something, False, "Not measured"),
    ],
)
def test_the_exit_status_and_the_last_line(monkeypatch, capsys, measure, needs_gpu, verdict):
    monkeypatch.setattr(benchmarks, "CASES", [Case("row", measure, must=2, needs_gpu=needs_gpu)])
    monkeypatch.setattr(benchmarks, "select_device", lambda _: CPU)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--only", "row"])
    assert benchmarks.main() == bool(verdict)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == f"{verdict}: row" if verdict else "3.0x" in last


def test_a_whole_run_is_cut_at_its_stages_and_sampled_while_it_trains(tmp_path, monkeypatch):
    sampled = tmp_path / "sampled"
    monkeypatch.setattr(whole_run, "_SAMPLER", ["sh", "-c", f"echo 0 0 100 0; touch '{sampled}'"])
    script = f"""exec >&2; test "$NUMBA_CACHE_DIR" = '{tmp_path}/NUMBA_CACHE_DIR' || exit 3
        echo run.sh: stage 2 at 0 s: training; until test -e '{sampled}'; do sleep 0.01; done
        echo The model is final.mdl; echo run.sh: stage 3 at 1 s: decoding"""
    stages, training, idle = whole_run.run_recipe(["sh", "-c", script], tmp_path)
    assert [name for name, _ in stages] == ["training", "decoding"]
    assert idle == pytest.approx(0.75 * training)
