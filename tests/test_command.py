"""Options, and the shell that every command shares."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

import chain
from chain.cli.command import command
from chain.errors import DataError, OptionError
from chain.options import group, option, with_keywords


@dataclass(frozen=True)
class Inner:
    max_active: int = option(7, "Most states", minimum=1)


@dataclass(frozen=True)
class Outer:
    beam: float = option(15.0, "Beam", above=0)
    binary: bool = option(True, "Write in binary")
    mode: Literal["yes", "no"] = option("no", "Mode")
    table: Path | None = option(None, "Table")
    search: Inner = group(Inner(max_active=9), prefix="search.")


@pytest.fixture
def calls():
    return []


@pytest.fixture
def main(calls):
    @command("tool", example="tool a b", ignored=("cuda-*",))
    def tool(folder: Path, specifier: str, *more: str, opts: Outer) -> None:
        """Does things."""
        if specifier == "fail":
            raise DataError("a.txt:3: wrong; mend it")
        if specifier == "grow":
            bytearray(2**62)
        if specifier == "open":
            folder.open()
        if specifier == "write":
            str(folder).encode()
        calls.append((folder, specifier, more, opts))

    return tool


def test_the_first_argument_may_be_optional(calls):
    @command("tool", example="tool a")
    def tool(graph: str | None, folder: Path) -> None:
        calls.append((graph, folder))

    assert [tool(words) for words in (["a"], ["g", "a"], [], ["g", "a", "b"])] == [0, 0, 1, 1]
    assert calls == [(None, Path("a")), ("g", Path("a"))]
    assert tool.usage() == "tool [options] [GRAPH] FOLDER"


def test_a_list_takes_one_or_more_arguments(calls):
    @command("tool", example="tool a b")
    def tool(text: list[Path], out: str) -> None:
        calls.append((text, out))

    assert [tool(words) for words in (["a", "o"], ["a", "b", "o"], ["o"])] == [0, 0, 1]
    assert calls == [([Path("a")], "o"), ([Path("a"), Path("b")], "o")]
    assert tool.usage() == "tool [options] TEXT... OUT"


def test_arguments_and_options_in_kaldis_spellings(main, calls):
    words = [
        "--binary=False",
        "a b",
        "--search.max_active=3",
        "--cuda-x=1",
        "ark:-",
        "--table=t",
        "--",
        "--c",
    ]
    assert main(words) == 0
    assert calls == [(Path("a b"), "ark:-", ("--c",), Outer(binary=False, table=Path("t"), search=Inner(3)))]


def test_the_command_line_overrides_a_config_file_saved_on_windows(main, calls, tmp_path):
    config = tmp_path / "a.conf"
    config.write_bytes(b"\xef\xbb\xbf--beam=3 # narrow\r\n\r\n\t--mode=yes\r\n")
    assert main(["--beam=4", f"--config={config}", "a", "b"]) == 0
    assert calls[0][3] == Outer(beam=4, mode="yes")


@pytest.mark.parametrize(
    ("line", "table"),
    [("take#2", "take#2"), ("'a #b'  # c", "a #b"), ('"my dev"', "my dev"), ("it's # mine", "it's")],
)
def test_a_config_file_quotes_and_comments_as_a_shell_does(main, calls, tmp_path, line, table):
    (tmp_path / "a.conf").write_text(f"#--beam=1\n--table={line}\n")
    assert main([f"--config={tmp_path}/a.conf", "a", "b"]) == 0
    assert calls[0][3] == Outer(table=Path(table))


@pytest.mark.parametrize(("word", "mode"), [("No", "no"), ("false", "no"), ("True", "yes")])
def test_choices_take_any_case_and_kaldis_booleans(main, calls, word, mode):
    assert main([f"--mode={word}", "a", "b"]) == 0 and calls[0][3].mode == mode


def test_keywords_are_checked_like_options():
    assert with_keywords(Inner(), {"max_active": 3}, "tool") == Inner(3)
    assert with_keywords(Outer(), {"mode": True, "beam": None}, "tool") == Outer(mode="yes")
    with pytest.raises(OptionError, match="min_active is not an option of tool; see chain-tool --help"):
        with_keywords(Inner(), {"min_active": 3}, "tool")


def test_unusable_names_get_one_line(main, calls, capsys):
    assert main(["", "b"]) == 255 and "FOLDER is an empty name" in capsys.readouterr().err
    assert main(["--print-args=false", "caf\udce9", "write"]) == 255
    assert capsys.readouterr().err == "ERROR (tool) 'caf\\udce9' cannot be written as UTF-8; rename it\n"
    assert not calls


SCRIPT = """
import logging, signal, sys, tempfile
from chain.cli.command import command

@command("tool", example="")
def tool(number: str) -> None:
    with tempfile.TemporaryDirectory(dir="."):
        print("r\\xe9sultat")
        logging.getLogger("chain").info("log")
        if int(number):
            signal.raise_signal(int(number))

sys.exit(tool())
"""


def test_sigterm_removes_unfinished_output(command_env, tmp_path):
    words = [sys.executable, "-c", SCRIPT, str(signal.SIGTERM.value)]
    done = subprocess.run(words, env=command_env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 143 and done.stderr.endswith("LOG (tool) Stopped by SIGTERM\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("closed", "status"), [("stdout", 141), ("stderr", 0)])
def test_a_closed_pipe_ends_quietly(command_env, tmp_path, closed, status):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writer}
    env = command_env | {"PYTHONUNBUFFERED": "", "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", SCRIPT, "0"], env=env, cwd=tmp_path, **streams)
    os.close(writer)
    assert done.returncode == status and b"Error" not in (done.stderr or b"")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("--beem=1 a b", 255, "--beem is not an option of tool; did you mean --beam?"),
        ("--beam=wide a b", 255, "--beam=wide: expected a number"),
        ("--beam 13 a b", 255, "--beam needs a value; write --beam=VALUE, with no space"),
        ("--beam=nan a b", 255, "--beam=nan: expected a number"),
        ("--beam=0 a b", 255, "--beam=0: the value must be above 0"),
        ("--binary=maybe a b", 255, "--binary=maybe: expected true or false"),
        ("--mode=maybe a b", 255, "--mode=maybe: choose one of yes, no"),
        ("a", 1, "1 arguments given; the usage is: tool [options] FOLDER SPECIFIER [MORE...]"),
        ("a fail", 255, "a.txt:3: wrong; mend it"),
        ("a grow", 255, "out of memory; give the job more, or make its input smaller"),
        ("absent open", 255, "absent: No such file or directory"),
    ],
)
def test_a_failure_is_one_line(main, capsys, line, status, message):
    assert main(["--print-args=false", *line.split()]) == status
    assert capsys.readouterr().err == f"ERROR (tool) {message}\n"


def test_public_names_load_lazily(command_env):
    assert all(callable(getattr(chain, name)) for name in chain.__all__)
    code = "import sys, chain, cudamatrix; assert not {'numpy', 'numba', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=command_env, check=True)
