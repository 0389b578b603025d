import logging
import os
import pty
import re
import subprocess
import termios
from contextlib import suppress
from types import SimpleNamespace

import pytest

from chain.trainer import progress as module
from support.histories import progress
from support.tiny import flags


@pytest.mark.parametrize("done", [0, 3000])
def test_pauses_to_compile_do_not_change_the_time_left(monkeypatch, caplog, done):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    with module.showing_progress(shown=False) as shown, caplog.at_level(logging.INFO):
        shown.expect(done + 8200, done)
        for step in range(200):
            clock.now += {0: 20, 90: 3}.get(step, 1 / 64)
            shown.advance()
            if step in (0, 199):
                shown.show(progress(1, 10))
    assert [message.rpartition(", ")[2] for message in caplog.messages] == ["? left", "02:05 left"]


def test_a_terminal_gets_one_line_for_all_stages_and_whole_messages(tiny_corpus, command_env, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    words = ["chain-train", *flags(), tiny_corpus.data, tiny_corpus.lang, tmp_path / "exp"]
    with subprocess.Popen(words, env=command_env, stderr=theirs) as process:
        os.close(theirs)
        written = b""
        with suppress(OSError):  # which is how a terminal ends
            while part := os.read(ours, 4096):
                written += part
    os.close(ours)
    assert process.returncode == 0
    text = written.decode()
    stages = dict.fromkeys(re.findall(r"\r([a-z ]+) \.\.\.", text))
    assert " ".join(stages) == "data features alignment pronunciations tree graphs chunk graphs training"

    *lines, last = map(as_seen, text.split("\r\n"))
    assert all(re.match(r"(LOG|WARNING) \(chain-train\) ", line) for line in lines) and not last
    assert not any("step" in line and "left" in line for line in lines)


def as_seen(line):
    seen = ""
    for part in line.split("\r"):
        seen = part + seen[len(part) :]
    return seen.strip()
