"""Every option of Kaldi's chain programs, as their own help lists it, against ours."""

import importlib
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from chain.options import list_options

ROOT = Path(__file__).parents[2]
PROGRAMS = [
    *("chain-est-phone-lm", "chain-get-supervision", "chain-make-den-fst", "chain-make-num-fst-e2e"),
    *sorted(path.name for path in (ROOT / "bin").glob("nnet3-*")),
]
REFUSED = {
    *("lwf-scale", "lwf-den-scale"),
    *("optimization.min-deriv-time", "optimization.max-deriv-time", "optimization.max-deriv-time-relative"),
}
KALDIS_OPTION = re.compile(r'^  --(\S+) +: .*?\(\w+, default = "?([^\n]*?)"?\)$', re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_option_has_kaldis_default_or_is_ignored_or_refused(kaldi, program):
    command = importlib.import_module(f"chain.cli.{program.replace('-', '_')}").main
    ours = {entry.name: entry for group in command._groups().values() for entry in list_options(group)}
    theirs = dict(KALDIS_OPTION.findall(kaldi(f"{program} --help").stderr.partition("Standard options:")[0]))
    assert ours.keys() - theirs.keys() <= {"use-gpu", "precision", "orthonormal-period", "self-repair"}
    for name, default in theirs.items():
        if name in ours:
            assert ours[name]._convert(default) == ours[name].value, name
        else:
            assert any(fnmatchcase(name, pattern) for pattern in command.ignored) != (name in REFUSED), name
    manual = (ROOT / "docs" / "kaldi.md").read_text()
    assert [name for name in (program, *(f"--{name}" for name in ours)) if f"`{name}`" not in manual] == []
