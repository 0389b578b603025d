"""What pip installs: the wheel's files, and the libraries that it asks for."""

import ast
import email
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("chain", "cudamatrix")

# Distributions that are not named as their module. CuPy brings cuda-pathfinder with it.
MODULES = {"webvtt_py": ["webvtt"], "cupy_cuda12x": ["cupy", "cuda"], "cupy_cuda13x": ["cupy", "cuda"]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for name in (*PACKAGES, "bin"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-I", "-c", code], cwd=source, check=True, capture_output=True)
    (path,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_has_every_file_of_the_packages_and_every_command(source, wheel):
    files = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    assert {".cu", ".cuh"} < {path.suffix for path in files}
    assert {path.relative_to(source).as_posix() for path in files} == {
        name for name in wheel.namelist() if name.partition("/")[0] in PACKAGES
    }
    (listing,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
    scripts = dict(re.findall(r"(\S+) = (\S+):main", wheel.read(listing).decode()))
    assert scripts.keys() == {path.name for path in (source / "bin").iterdir()}
    for name, module in scripts.items():
        assert f"from {module} import main" in (source / "bin" / name).read_text()


def imported_libraries(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_the_dependencies_are_what_the_packages_import(source, wheel):
    imported = {
        name
        for package in PACKAGES
        for path in (source / package).rglob("*.py")
        for name in imported_libraries(path)
    }
    imported |= {"soundfile"}  # with which the demo writes its speech, and the manual's examples read it
    imported |= {"kaldifst"}  # which runs in a process of its own
    imported -= {*sys.stdlib_module_names, *PACKAGES}
    (metadata,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
    required, optional = set(), set()
    for line in email.message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist"):
        if not re.search('extra == "(test|lint)"', line):
            name = re.match(r"[\w-]+", line)[0].replace("-", "_")
            (optional if "extra ==" in line else required).update(MODULES.get(name, [name]))
    assert imported - optional == required
