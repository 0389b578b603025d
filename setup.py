"""Installs a command for every file of bin/. All other metadata is in pyproject.toml.

They are entry points because pip's launchers, unlike copied scripts, start from a path that has spaces.
"""

from pathlib import Path

from setuptools import setup

names = sorted(path.name for path in Path("bin").iterdir() if path.is_file())
setup(entry_points={"console_scripts": [f"{name}=chain.cli.{name.replace('-', '_')}:main" for name in names]})
