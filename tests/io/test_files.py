import os
import resource
import subprocess
import sys

import pytest

from chain.errors import ChainError
from chain.io.files import check_writable, open_input, open_output

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def read(name):
    with open_input(name) as file:
        return file.read()


def write(name, data=b"data"):
    with open_output(name) as file:
        file.write(data)


def test_a_path_is_literal_and_a_string_is_a_kaldi_name(tmp_path):
    odd = tmp_path / "a b;echo c |"
    write(odd)
    assert read(odd) == b"data"
    write(f"| tr a o > '{tmp_path}/x y'")
    assert read(f"{tmp_path}/x y") == read(f"cat '{tmp_path}/x y' |") == b"doto"
    assert read(f"{tmp_path}/x y:2") == b"to"


@pytest.mark.parametrize("command", ["exit 3", "(echo a; exit 3) | cat", "echo a | (cat; exit 3) | cat"])
def test_any_stage_of_an_input_pipe_fails_with_its_own_code(command):
    with pytest.raises(ChainError, match="exit code 3") as error:
        read(f"{command} |")
    assert command in str(error.value)


def test_a_stage_that_head_cuts_short_is_no_failure():
    assert read("yes | head -n 2 |") == b"y\ny\n"


def test_an_unread_pipe_is_still_checked():
    with pytest.raises(ChainError, match="exit code 4"), open_input("echo a; exit 4 |"):
        pass


@pytest.mark.parametrize("size", [1, 1 << 22])
def test_a_failing_output_pipe_fails(size):
    with pytest.raises(ChainError, match="exit code 5"):
        write("| (exit 5) | cat", bytes(size))


def test_an_output_pipe_that_stops_reading_fails():
    with pytest.raises(ChainError, match="stopped reading"):
        write("| true", bytes(1 << 22))


@needs_full_device
@pytest.mark.parametrize("name, cause", [("/dev/full", "disk space"), ("| gzip > /dev/full", "exit code 1")])
def test_a_full_disk_fails(name, cause):
    with pytest.raises(ChainError, match=cause):
        write(name)


def test_a_file_that_cannot_be_finished_leaves_the_old_one(tmp_path, command_env):
    write(tmp_path / "model", b"old")
    code = "from chain.io.files import open_output\nwith open_output('model') as f: f.write(bytes(5000))"
    result = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=tmp_path,
        env=command_env,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert b"model: cannot write" in result.stderr
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model", b"old")]


def test_output_goes_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to("elsewhere")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and read(tmp_path / "elsewhere") == b"data"


def test_a_path_is_tested_before_the_work(tmp_path):
    check_writable(tmp_path / "fine")
    assert not list(tmp_path.iterdir())
    for name, cause in [
        (tmp_path / "no/file", "create its folder"),
        (tmp_path, "is a folder"),
        ("ark:x", "table"),
    ]:
        with pytest.raises(ChainError, match=cause):
            check_writable(name)
