"""The manual's examples run, and the options and links that it names exist.

A page's `sh` and `python` blocks, and its indented lines of our commands, run in order in a copy of
`support.workspace`, with the tiny model's sizes. A block that cannot run there has a comment above it:

    <!-- not run: REASON -->
"""

import fnmatch
import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import pytest

import chain
import cudamatrix
from chain.cli.command import command
from support import tiny
from support.workspace import COMMANDS, load_command, make_workspace

ROOT = Path(__file__).parent.parent
PAGES = [path.relative_to(ROOT).as_posix() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
BLOCK = re.compile(
    r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```|^    ((?:nnet3-)?chain-.*)", re.MULTILINE
)
OPTION = re.compile(r"(?<![\w#-])--([a-z](?:[\w.*-]*[\w*])?)")
NETWORK_SIZES = {"dim", "bottleneck_dim", "layers", "leaves"}
OPTIONS_OF_OTHER_PROGRAMS = {
    "Kaldi's": """acoustic-scale lwf-scale lwf-den-scale max-count norm-vars online-cmvn-iextractor
        self-loop-scale trainer.* optimization.*""",
    "Slurm's": "nodes ntasks-per-node gpus-per-node cpus-per-task time signal requeue mpi kill-on-bad-exit",
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def command_lines(code):
    return filter(None, (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()))


def run_line(name, *words):
    assert name in COMMANDS, f"{name} is not ours; mark its block as not run"
    assert not {"|", ">", "<", "&&", "&"} & set(words), "give one command a line"
    if name in ("chain-train", "chain-build") and "--help" not in words:
        has_network = any(word.startswith(("--init", "--xconfig")) for word in words)
        pairs = zip(tiny.OPTIONS, tiny.flags(), strict=True)
        words += tuple(flag for key, flag in pairs if not (has_network and key in NETWORK_SIZES))
    assert load_command(name)(words) == 0, shlex.join([name, *words])


def parse_line(name, *words):
    real = load_command(name)

    def parsed_only(*args, **kwargs):
        return 0

    parsed_only.__wrapped__, parsed_only.__annotations__ = real.function, real.function.__annotations__
    assert command(name, example="", ignored=real.ignored)(parsed_only)(words) == 0, words


@pytest.fixture(scope="module")
def workspace(tiny_corpus, tiny_experiment, tmp_path_factory):
    return make_workspace(tmp_path_factory.mktemp("workspace"), tiny_corpus, tiny_experiment)


@pytest.fixture
def in_workspace(workspace, tmp_path, monkeypatch, command_env):
    from chain.pipeline import pipeline

    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "copy"))
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, command_env[name])
    train = pipeline.train
    monkeypatch.setattr(pipeline, "train", lambda *folders, **given: train(*folders, **given | tiny.OPTIONS))


def run_page(page):
    namespace = {}
    for skipped, language, code, line in BLOCK.findall(read(page)):
        assert line or language in ("sh", "python", "text"), "a block is sh, python or text"
        if language == "python" and not skipped:
            for package in re.findall(r"(?:import|from) (?:chain\.)?(torch|vosk)\b", code):
                if not importlib.util.find_spec(package):
                    pytest.skip(f"needs {package}")
            exec(compile(code, page, "exec"), namespace)
        for words in command_lines(line or code) if line or language == "sh" else ():
            if not skipped:
                run_line(*words)
            elif words[0] in COMMANDS:
                parse_line(*words)


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/cudamatrix.md"])
def test_the_examples_run(page, in_workspace):
    run_page(page)


def test_the_examples_of_cudamatrix_run_on_each_device(device, monkeypatch):
    monkeypatch.setattr(cudamatrix, "select_device", lambda use_gpu: device)
    run_page("docs/cudamatrix.md")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_line_in_each_help_runs(name, in_workspace, capfdbinary):
    run_line(name, "--help")
    words = shlex.split(capfdbinary.readouterr().out.decode().partition(" e.g.:")[2].splitlines()[0])
    assert words[0] == name
    if name == "chain-get-supervision":
        shutil.copy("durations.txt", "phones.txt")
    run_line(*words, *["--use-gpu=no"] * ("--use-gpu=" in load_command(name).help()))


def test_every_command_and_public_name_is_in_the_manual():
    assert [name for name in COMMANDS if name not in read("docs/commands.md") + read("docs/kaldi.md")] == []
    for package, page in ((chain, "docs/api.md"), (cudamatrix, "docs/cudamatrix.md")):
        code = "".join(code for _, language, code, _ in BLOCK.findall(read(page)) if language == "python")
        assert [name for name in package.__all__ if not re.search(rf"\b{name}\b", code)] == []


@pytest.fixture(scope="module")
def known_options():
    """Patterns: those in each command's help, in the scripts that the manual runs, and of other programs."""
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("egs/*/*.sh"), *ROOT.glob("egs/*/local/*.py")]
    texts = [path.read_text(encoding="utf-8") for path in [*scripts, ROOT / "tests/fuzz/__main__.py"]]
    names = OPTION.findall(" ".join([*texts, *(load_command(name).help() for name in COMMANDS)]))
    return {*names, *" ".join(OPTIONS_OF_OTHER_PROGRAMS.values()).split()}


@pytest.mark.parametrize("page", PAGES)
def test_the_options_exist(page, known_options):
    names = set(OPTION.findall(read(page))) - {"name"}  # as in --name=value
    assert [n for n in names if not any(fnmatch.fnmatchcase(n, known) for known in known_options)] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
