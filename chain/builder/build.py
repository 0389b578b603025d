"""`chain-build`: from recordings and their transcripts to a model for Vosk. The output folder gets

data/{train,dev,test}       of chain-import
data/lexicon.txt, lm.arpa, lang
exp/chain                   the model, with graph/ and decode_test/
data/checked                of chain-clean
data/cleaned, exp/cleaned   a second model and its data, where cleaning changed enough
model, report.html
"""

import logging
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from chain.builder.cleaning import LONGEST_SECONDS, short_utterances, worth_training, write_sets
from chain.builder.language import build_lexicon, build_lm
from chain.builder.steps import Steps
from chain.cleanup.clean import CleanOptions, clean
from chain.data.data_dir import DataDir, Utterance
from chain.data.importers.entries import Files
from chain.data.importers.importer import SECONDS_PER_WORD, SPLITS, ImportOptions, import_corpus
from chain.data.importers.splits import hold_out
from chain.decode.decode import DecodeOptions, decode
from chain.decode.export import ExportOptions, check_export_folder, export
from chain.decode.model import ModelOptions
from chain.decode.recover import recover_lang
from chain.errors import DataError, OptionError
from chain.experiment.folder import Experiment
from chain.experiment.lock import locked
from chain.g2p.make_lexicon import LexiconOptions
from chain.graph.hclg import GraphOptions, make_graph
from chain.io.folders import check_output_file, check_output_folder, output_file
from chain.io.text import read_lines
from chain.lang.lang import Lang
from chain.lang.lexicon import read_lexicon
from chain.lang.prepare_lang import LangOptions, prepare_lang
from chain.lm.make_lm import LmOptions
from chain.options import group, list_options, option, parse_path, with_keywords
from chain.pipeline.options import FREE_OPTIONS, TrainOptions
from chain.pipeline.pipeline import run_pipeline
from chain.report.page import write_report
from chain.search.weights import WEIGHTS_FILE, WeightOptions
from chain.text.normalize import TextOptions

logger = logging.getLogger(__name__)

_ONLY_FOR_TRAIN = ("prepare-only", "tree-dir", "lat-dir", "egs-dir", "online-ivectors")


@dataclass(frozen=True)
class BuildOptions:
    spelling: TextOptions = group(TextOptions())
    lexicon: Path | None = option(None, "Known pronunciations. Without any, letters are the phones")
    text: Path | None = option(None, "More text for the language model: a file, or a folder of files")
    audio_dir: Path | None = option(
        None, "The recordings that a list names. Default: under the list's folder"
    )
    max_ngrams: int = option(10_000_000, "Prune the language model to this many n-grams", minimum=1)
    clean: bool = option(True, "Check the transcripts and cut long recordings, and train again if that pays")
    lookahead: bool = option(True, "Make a look-ahead graph, and not HCLG.fst")
    train: TrainOptions = group(TrainOptions())

    def __post_init__(self) -> None:
        for entry in list_options(self.train):
            if entry.name in _ONLY_FOR_TRAIN and entry.value:
                raise OptionError(f"--{entry.name} is for chain-train only; remove it")
        if self.train.front_end.cmvn in ("speaker", "utterance"):
            raise OptionError(
                f"--cmvn={self.train.front_end.cmvn} does not run in Vosk; choose none or online"
            )


class Built(NamedTuple):
    """`decoding` is the folder of the test set's words and errors."""

    model: Path
    report: Path
    decoding: Path

    @property
    def wer(self) -> str:
        """Kaldi's line."""
        return next(read_lines(self.decoding / "wer", maxsplit=-1))[1][0]


def build(source: str | Path, out_dir: str | Path, **options: object) -> Built:
    """Make `out_dir/model` as `chain-build` does, or go on with that. `options` are the command's own:

    build("recordings", "out", language="es")
    """
    opts = with_keywords(BuildOptions(), options, "build")
    return run_build(parse_path(str(source), "source"), parse_path(str(out_dir), "out_dir"), opts)


def run_build(source: Path, out_dir: Path, opts: BuildOptions) -> Built:
    for path in filter(None, (source, opts.lexicon, opts.text, opts.audio_dir, opts.train.init)):
        if not path.exists():
            raise DataError(f"{path}: there is no such file or folder")
        if path.is_dir() and path.resolve().is_relative_to(out_dir.resolve() / "model"):
            raise DataError(f"{path}: would be replaced by the new model; name another folder for the output")
    if out_dir.resolve() == source.resolve():
        raise DataError(f"{out_dir}: is the source, which is never changed; name a new folder")
    check_output_folder(out_dir, "build")
    with locked(out_dir):
        return _Build(source, out_dir, opts).run()


class _Build:
    def __init__(self, source: Path, out_dir: Path, opts: BuildOptions) -> None:
        self._source, self._out, self._opts, self._steps = source, out_dir, opts, Steps(out_dir)
        self._data = data = out_dir / "data"
        self._lexicon, self._lang = data / "lexicon.txt", data / "lang"
        self._init = opts.train.init and Experiment.open(opts.train.init, ["model", "tree"])
        has_lexicon = self._init and (self._init.find("graph") or not opts.lexicon)
        self._init_lang = data / "lang_init" if has_lexicon else None
        train, is_folder = opts.train, opts.text is not None and opts.text.is_dir()
        self._texts = [] if opts.text is None else Files(opts.text).paths if is_folder else [opts.text]
        self._decoding = ModelOptions(use_gpu=train.use_gpu, srand=train.srand, check=train.check)

    def run(self) -> Built:
        for name, check in (("model", check_export_folder), ("report.html", check_output_file)):
            if not self._steps.has_made(self._out / name):  # now, and not after hours of training
                check(self._out / name)
        self._import()
        data = DataDir.read(self._data / "train")
        first = short_utterances(data)
        if not first and not (self._init and self._opts.clean):
            raise DataError(
                f"{data.path}: nearly all its speech is in recordings of over {LONGEST_SECONDS} s, and "
                "cutting them takes a model; give one with --init, or add subtitles or ten minutes of short "
                "recordings"
            )
        self._make_lang()
        sets, arpa, exp = self._data, self._make_lm(self._data), self._out / "exp/chain"
        if first:
            self._train(self._part("short", data, {"train": first}) if len(first) < len(data) else sets, exp)
            self._make_graph(exp, arpa)
        if self._opts.clean and (second := self._clean(data, first, exp)):
            cleaned = self._split(data, second)
            if (cleaned / "test").exists() or (cleaned / "dev").exists():
                sets, arpa = cleaned, self._make_lm(cleaned)
            self._train(cleaned, exp := self._out / "exp/cleaned")
            self._make_graph(exp, arpa)
        return self._finish(exp, sets)

    def _import(self) -> None:
        opts, init_lang = self._opts, self._init_lang
        if self._init and init_lang:
            inputs = [self._init.path("model"), self._init.path("graph")]
            self._steps.run([init_lang], inputs, partial(recover_lang, self._init.directory, init_lang))
        known = init_lang / "lexicon.txt" if init_lang else opts.lexicon
        settings = ImportOptions(opts.spelling, audio_dir=opts.audio_dir)

        def action() -> None:
            words = {entry.word for entry in read_lexicon(known)} if known else set()
            import_corpus(self._source, self._data, settings, words)

        tops = filter(None, (self._source, opts.audio_dir))
        dates = [_stamp(path, with_date=True) for top in tops for path in Files(top).paths or [top]]
        self._steps.run(
            [self._data / name for name in SPLITS], [dates, opts.spelling, known], action, editable=True
        )

    def _make_lang(self) -> None:
        opts, init_lang, texts = self._opts, self._init_lang, [self._data / "train", *self._texts]
        action = partial(
            build_lexicon, texts, self._lexicon, LexiconOptions(opts.lexicon, opts.spelling), init_lang
        )
        self._steps.run(
            [self._lexicon], [*texts, opts.lexicon, opts.spelling, init_lang], action, editable=True
        )
        phones = init_lang / "phones.txt" if init_lang else self._init.path("phones") if self._init else None
        prepare = partial(prepare_lang, self._lexicon, self._lang, LangOptions(phone_symbol_table=phones))
        self._steps.run([self._lang], [self._lexicon, phones], prepare, editable=True)

    def _make_lm(self, sets: Path) -> Path:
        arpa, texts, dev = sets / "lm.arpa", [sets / "train", *self._texts], self._set(sets, "dev")
        settings = LmOptions(
            max_ngrams=self._opts.max_ngrams, dev=dev, lexicon=self._lexicon, text=self._opts.spelling
        )
        inputs = [*texts, dev, self._lang / "words.txt", settings.max_ngrams, settings.text, self._init_lang]
        self._steps.run(
            [arpa], inputs, partial(build_lm, texts, arpa, settings, self._init_lang), editable=True
        )
        return arpa

    def _train(self, sets: Path, exp: Path) -> None:
        """Options that are left alone may change their defaults, and recordings their dates."""
        data, opts, inputs = sets / "train", self._opts.train, list[object]()
        for entry, default in zip(list_options(opts), list_options(TrainOptions()), strict=True):
            if entry.value != default.value and entry.name not in FREE_OPTIONS:
                is_folder = isinstance(entry.value, Path) and entry.value.is_dir()
                inputs += [entry.name, entry.value.resolve().name if is_folder else entry.value]
        sizes = [_stamp(Path(f"{u.audio}"), with_date=False) for u in DataDir.read(data).utterances]
        inputs += [data, sizes, self._init and self._init.path("model")]
        self._steps.train(exp, inputs, self._lang, partial(run_pipeline, data, self._lang, exp, opts))

    def _make_graph(self, exp: Path, arpa: Path) -> None:
        settings = GraphOptions(lookahead=self._opts.lookahead, remove_oov=True)

        def action() -> None:
            model, lang = Experiment.open(exp, ["tree", "transitions"]), Lang.read(self._lang)
            model.check_phones(lang)
            make_graph(lang, arpa, model.tree, model.transition_model, exp / "graph", settings, exp)

        self._steps.run([exp / "graph"], [self._lang, arpa, exp / "final.mdl", settings], action)

    def _clean(self, data: DataDir, first: list[Utterance], exp: Path) -> list[Utterance]:
        """The utterances of a second model, if any. A later lexicon or LM does not undo the check."""
        judge = self._init if self._init and not first else Experiment.open(exp)
        checked, settings = self._data / "checked", CleanOptions(lang=self._lang, model=self._decoding)
        action = partial(clean, judge.directory, data.path, checked, settings)
        try:
            self._steps.run([checked], [data.path, judge.path("model")], action, editable=True)
        except DataError as error:
            if len(first) < len(data):
                raise
            logger.warning("The transcripts are not checked: %s", error)
            return []
        return worth_training(data, first, DataDir.read(checked))

    def _split(self, data: DataDir, utterances: list[Utterance]) -> Path:
        """A few long recordings can spare dev and test only once they are cut."""
        sets = {"train": utterances, "dev": [], "test": []}
        if not (self._data / "test").exists():
            sizes = {u.key: SECONDS_PER_WORD * len(u.words or ()) for u in utterances}
            sets, _ = hold_out(sets, sizes, 0)
            logger.warning(
                "The test set is of segments that a model has confirmed, so its error rate is too low"
            )
        return self._part("cleaned", data, sets)

    def _part(self, name: str, data: DataDir, sets: dict[str, list[Utterance]]) -> Path:
        path = self._data / name
        self._steps.run(
            [path / split for split in SPLITS], [sets], partial(write_sets, path, data, sets), editable=True
        )
        return path

    def _finish(self, exp: Path, sets: Path) -> Built:
        built, graph = (
            Built(self._out / "model", self._out / "report.html", exp / "decode_test"),
            exp / "graph",
        )
        dev, test, model = self._set(sets, "dev"), self._set(sets, "test"), exp / "final.mdl"
        if test is None:
            raise DataError(f"{sets}: has too few utterances for a test set; add recordings")
        settings = DecodeOptions(
            dev=dev, write_lattices=False, text=self._opts.spelling, model=self._decoding
        )
        self._steps.run(
            [built.decoding],
            [model, graph, dev, test],
            partial(decode, exp, graph, test, built.decoding, settings),
        )
        action = partial(
            export, exp, graph, built.model, ExportOptions(WeightOptions(weights=built.decoding))
        )
        self._steps.run([built.model], [model, graph, built.decoding / WEIGHTS_FILE], action)

        def report() -> None:
            write_report([exp])
            with output_file(built.report) as place:
                shutil.copyfile(exp / "report.html", place)

        self._steps.run([built.report], [model, built.decoding], report)
        return built

    def _set(self, sets: Path, name: str) -> Path | None:
        return sets / name if (sets / name / "text").exists() else None


def _stamp(path: Path, with_date: bool) -> tuple[object, ...]:
    with suppress(OSError, ValueError):
        status = path.stat()
        return os.path.abspath(path), status.st_size, with_date and status.st_mtime_ns
    return ()
