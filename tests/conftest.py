"""Fixtures for what a machine may lack: a GPU, real Kaldi (KALDI_BIN) and Kaldi's files (CHAIN_TEST_DATA).

A test that lacks one is skipped. With CHAIN_REQUIRE_KALDI=1, missing Kaldi or data is a failure instead.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from support.tiny import tiny_corpus, tiny_experiment  # noqa: F401

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job starts with SIGINT ignored, but tests interrupt themselves with it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)


def folder_from(variable, what):
    if not os.environ.get(variable):
        stop = pytest.fail if os.environ.get("CHAIN_REQUIRE_KALDI") else pytest.skip
        stop(f"needs {what}: set {variable}")
    return Path(os.environ[variable]).resolve()


def checked(result, check):
    assert not check or result.returncode == 0, f"{result.args} exited {result.returncode}:\n{result.stderr}"
    return result


@pytest.fixture(scope="session")
def test_data():
    return folder_from("CHAIN_TEST_DATA", "reference data")


@pytest.fixture(scope="session")
def golden(test_data):
    return test_data / "kaldi-golden"


@pytest.fixture(scope="session")
def kaldi():
    """Run a shell line with real Kaldi first on PATH."""
    env = os.environ | {"PATH": f"{folder_from('KALDI_BIN', 'real Kaldi')}{os.pathsep}{os.environ['PATH']}"}

    def run_line(line, *, check=True, cwd=None):
        words = ["bash", "-o", "pipefail", "-c", line]
        return checked(
            subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True, errors="replace"), check
        )

    return run_line


@pytest.fixture(scope="session")
def command_env():
    """The environment in which this checkout's commands are first on PATH."""
    path = os.pathsep.join([str(ROOT / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return os.environ | {"PATH": path, "PYTHONPATH": python_path}


@pytest.fixture(scope="session")
def run(command_env):
    """Run one of our commands in a new process."""

    def run_command(name, *arguments, check=True, cwd=None):
        words = [sys.executable, ROOT / "bin" / name, *map(str, arguments)]
        return checked(
            subprocess.run(words, env=command_env, cwd=cwd, capture_output=True, text=True, errors="replace"),
            check,
        )

    return run_command


@pytest.fixture(scope="session")
def gpu():
    from cudamatrix.device import select_device

    device = select_device("optional")
    if not device.is_gpu:
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    from cudamatrix.device import CPU

    return CPU if request.param == "cpu" else request.getfixturevalue("gpu")
