"""Vosk, through the script that the recipes use."""

import subprocess
import sys
from pathlib import Path

from chain.cli.chain_decode import main as chain_decode
from chain.cli.chain_export import main as chain_export
from chain.io.text import read_lines
from chain.text.scoring import Score

SCRIPT = Path(__file__).parents[2] / "egs/utils/vosk_decode.py"


def read_words(path):
    return {key: tuple(words) for _, (key, *words) in read_lines(path)}


def wer(data_dir, hypotheses):
    return Score.compute(read_words(data_dir / "text"), hypotheses).wer


def vosk_words(model_dir, data_dir, out_text):
    words = [sys.executable, "-I", SCRIPT, model_dir, data_dir, out_text]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"%WER {wer(data_dir, read_words(out_text)):.2f} ")
    return read_words(out_text)


def both_decoders(exp_dir, graph_dir, data_dir, folder, *options, vosk_beam=6):
    """The words of chain-decode, and of Vosk with the same weights. The export is folder/vosk."""
    model, out, vosk = [str(exp_dir), str(graph_dir)], folder / "out", folder / "vosk"
    assert (
        chain_decode(["--use-gpu=no", "--write-lattices=false", *options, *model, str(data_dir), str(out)])
        == 0
    )
    assert chain_export([f"--weights={out}", f"--lattice-beam={vosk_beam}", *model, str(vosk)]) == 0
    return read_words(out / "text"), vosk_words(vosk, data_dir, folder / "vosk_text")


def assert_vosk_is_within_a_point(exp_dir, graph_dir, data_dir, folder):
    ours, vosk = (wer(data_dir, words) for words in both_decoders(exp_dir, graph_dir, data_dir, folder))
    assert ours <= 5 and abs(vosk - ours) <= 1
