"""Installs every file of bin/ as a command. All other metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

setup(scripts=sorted(path.as_posix() for path in Path("bin").iterdir() if path.is_file()))
