"""Compiled code is kept between runs, is never stale, and needs no folder that can be written."""

import os
import subprocess
import sys

from cudamatrix.cache import cache_folder

CALLEE = "import numba\n@numba.njit\ndef scale(x):\n    return {} * x\n"
CALLER = """
import callee
from constants import OFFSET
from cudamatrix.jit import jit

@jit()
def f(x):
    return callee.scale(x) + OFFSET

print(f(1), len(f._cache_hits))
"""
ALLOCATOR = """
import sys
import numpy as np
from cudamatrix.jit import jit

@jit()
def squares(count):
    found = {n: n * n for n in range(count)}
    return np.array([found[n] for n in range(count)])

print(squares(4), "numba.np.linalg" in sys.modules)
"""


def test_kept_code_runs_without_the_compiler(tmp_path, command_env):
    env = command_env | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    (script := tmp_path / "allocator.py").write_text(ALLOCATOR)
    printed = [subprocess.check_output([sys.executable, script], env=env, text=True) for _ in range(2)]
    assert printed == ["[0 1 4 9] True\n", "[0 1 4 9] False\n"]


def test_code_is_kept_until_a_callee_or_a_constant_changes(tmp_path, command_env):
    env = command_env | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    (tmp_path / "caller.py").write_text(CALLER)

    def result(factor, offset):
        (tmp_path / "callee.py").write_text(CALLEE.format(factor))
        (tmp_path / "constants.py").write_text(f"OFFSET = {offset}")
        return subprocess.check_output([sys.executable, tmp_path / "caller.py"], env=env, text=True).split()

    assert result(2, 10) == ["12", "0"]
    assert result(3, 10) == ["13", "0"]
    assert result(3, 20) == ["23", "0"]
    assert result(2, 10) == ["12", "1"]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert result(2, 10) == ["12", "0"]


def test_without_a_home_only_a_private_folder_will_do(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    private = tmp_path / f"cudamatrix-{os.getuid()}"
    assert cache_folder("UNSET_VARIABLE", "code") == private / "code"
    private.chmod(0o777)
    assert cache_folder("UNSET_VARIABLE", "code") is None
    private.chmod(0o700)
    private.symlink_to(private.rename(tmp_path / "elsewhere"))
    assert cache_folder("UNSET_VARIABLE", "code") is None
