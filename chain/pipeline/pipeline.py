"""`chain-train`: from a data folder and a lang folder to a final model, in stages that resume.

    check -> features -> alignment -> tree -> graphs -> chunk graphs -> training

--flat-start-only goes from the features to training on whole transcripts. --init aligns with the given
model and keeps its tree. --tree-dir gives the tree, and --lat-dir the alignments too. --egs-dir leaves only
the training. Under MPI, rank 0 runs the stages, and the other ranks join it for the last.
"""

import dataclasses
import logging
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from chain.batches.stores import FeatureStore
from chain.data.check import CheckedData, check_data
from chain.data.data_dir import DataDir
from chain.data.features import RawFeatures
from chain.data.reading import MAX_WORKERS
from chain.errors import OptionError
from chain.experiment.folder import DEFAULT_SUBSAMPLING, Experiment, Part
from chain.experiment.lock import locked
from chain.experiment.metrics import MetricsLog, SkippedRecord, StageRecord
from chain.experiment.record import Record
from chain.feat.front_end import FrontEnd
from chain.io.fst import Fst
from chain.io.workers import Workers
from chain.lang.lang import Lang
from chain.lang.probabilities import PRONUNCIATIONS
from chain.lm.phone_lm import estimate_phone_lm
from chain.nnet.model import read_model
from chain.options import parse_path, with_keywords
from chain.pipeline import alignment, kaldi_folders, migration, settings, stages
from chain.pipeline.corpus import Corpus, hold_out, perturbation
from chain.pipeline.features import FEATURES, store_features
from chain.pipeline.folder import copy_into, open_folder, skipped_list, stored_xconfig
from chain.pipeline.from_egs import train_from_egs
from chain.pipeline.network import (
    Interface,
    has_bands,
    network_xconfig,
    new_network,
    with_learning_rate_factors,
    xconfig_ivector_dim,
)
from chain.pipeline.options import TrainOptions
from chain.pipeline.precompile import compiling_ahead
from chain.pipeline.recipe import Recipe, choose_recipe, decoding_weights, natural_share
from chain.pipeline.run import Run
from chain.trainer.progress import showing_progress
from chain.trainer.ranks import launched_ranks
from cudamatrix.device import select_device
from cudamatrix.threads import num_threads

logger = logging.getLogger(__name__)

_HOURS_A_WORKER = 1
_MANY_WORDS = 50_000  # the digest of fewer takes less time than starting a process
_TRIAL_PDFS = 7  # not a number that an xconfig would give its outputs by chance


def train(data_dir: str | Path, lang_dir: str | Path, exp_dir: str | Path, **options: object) -> None:
    """Train `exp_dir/final.mdl` as `chain-train` does, or resume that. `options` are the command's own:

    train("data/train", "data/lang", "exp/chain", epochs=10, use_gpu="no")
    """
    opts = with_keywords(TrainOptions(), options, "train")
    exp_dir = parse_path(str(exp_dir), "exp_dir")
    run_pipeline(Path(data_dir), Path(lang_dir), exp_dir, opts)


def run_pipeline(data_dir: Path, lang_dir: Path, exp_dir: Path, opts: TrainOptions) -> None:
    with launched_ranks() as ranks, ExitStack() as stack:
        if (first := ranks.share(exp_dir)) != exp_dir:
            raise OptionError(
                f"rank 0 trains {first}, and rank {ranks.rank} {exp_dir}; give all ranks one command"
            )
        compile_the_rest = stack.enter_context(compiling_ahead()) if ranks.is_first else lambda: None
        device = select_device(opts.use_gpu, index=ranks.gpu)
        if not device.is_gpu:
            compile_the_rest()
        if len(places := ranks.gather(f"{device.name} of {socket.gethostname()}")) > 1 and ranks.is_first:
            logger.info("The ranks are on %s", ", ".join(places))
        progress = stack.enter_context(showing_progress(shown=ranks.is_first))
        if ranks.is_first:
            _lead(data_dir, lang_dir, Run(exp_dir, opts, device, ranks, progress, None, compile_the_rest))
            ranks.share(None)
        else:
            while task := ranks.share(None):
                task.run(device, ranks, None, progress)


def _lead(data_dir: Path, lang_dir: Path, run: Run) -> None:
    exp_dir, opts = run.directory, run.opts
    if Record.read(exp_dir) is None:
        settings.check_folder_is_free(exp_dir)
    lang = Lang.read(lang_dir)
    with locked(exp_dir):
        if record := Record.read(exp_dir):
            record = migration.with_later_options(record, run.ranks.size)
            opts = settings.resumed_options(exp_dir, record, opts)
            run = dataclasses.replace(run, opts=opts, record=record)
            _remove_unfinished_files(exp_dir)
        if run.is_finished:
            read_model(exp_dir / "final.mdl")  # which may have been damaged since
        if opts.egs_dir:
            train_from_egs(run, opts.egs_dir, data_dir, lang)
        else:
            _train_from_corpus(run, DataDir.read(data_dir), lang)
        if run.is_finished:
            shutil.rmtree(run.work, ignore_errors=True)
            logger.info("The model is %s", exp_dir / "final.mdl")


@dataclass(frozen=True)
class _Given:
    """The folders that --init, --tree-dir and --lat-dir name."""

    init: Experiment | None
    tree: Experiment | None
    lattices: Experiment | None

    @classmethod
    def open(cls, opts: TrainOptions, data: DataDir, lang: Lang) -> "_Given":
        needs: list[Part] = ["model", "tree"]
        if not (opts.front_end.mfcc_config or data.has_features):
            needs.append("features")
        if not (opts.front_end.ivector_extractor or opts.front_end.online_ivectors):
            needs.append("ivector")
        given = cls(
            Experiment.open(opts.init, needs) if opts.init else None,
            Experiment.open(opts.tree_dir, ["tree", "transitions"]) if opts.tree_dir else None,
            Experiment.open(opts.lat_dir, ["transitions"]) if opts.lat_dir else None,
        )
        for folder in filter(None, (given.init, given.tree, given.lattices)):
            folder.check_phones(lang)
        return given

    @property
    def factor(self) -> int:
        source = self.init or self.tree
        return source.frame_subsampling_factor if source else DEFAULT_SUBSAMPLING

    def files(self) -> dict[str, list[Path]]:
        files = {}
        if self.init:
            files["--init"] = [self.init.path("model"), self.init.path("tree")]
        if self.tree:
            files["--tree-dir"] = [self.tree.path("tree"), self.tree.path("transitions")]
        if self.tree and self.lattices:
            files["--tree-dir"] += kaldi_folders.archives(self.tree.directory, "ali")
            files["--lat-dir"] = kaldi_folders.archives(self.lattices.directory, "lat")
        return files


def _train_from_corpus(run: Run, data: DataDir, lang: Lang) -> None:
    opts, given = run.opts, _Given.open(run.opts, data, lang)
    raw, began = RawFeatures(run.directory), time.perf_counter()
    with Workers(int(len(lang.words) > _MANY_WORDS)) as worker:  # a thread would hold up the audio's pass
        get_digest = worker.start(partial(settings.lang_digest, lang.directory))
        with skipped_list(run) as report:
            checked = _check(run, data, lang, given, raw, report)
        digest = get_digest()
    recipe, interface, xconfig = _begin(run, checked, lang, digest, given, time.perf_counter() - began)
    if run.is_finished:
        return
    run.work.mkdir(exist_ok=True)
    with _workers(checked.hours * len(opts.speeds)) as workers:
        features = store_features(run, checked, raw, interface.ivector_dim, lang, given.factor)
        del raw
        held_out = hold_out(checked.copies, opts)
        corpus = Corpus(checked.copies, lang, checked.front_end, features, held_out, given.factor, workers)
        if not stages.has_graphs(run.directory):
            _make_graphs(run, corpus, given, recipe)
        if opts.prepare_only:
            return
        num_pdfs = Experiment.open(run.directory, needs=()).tree.num_pdfs
        interface = dataclasses.replace(interface, num_pdfs=num_pdfs)
        nnet = given.init.model.nnet if given.init else new_network(xconfig, interface, opts)
        graph = run.read_graph(nnet)
        run.load_kernels(nnet, graph, recipe.minibatch_size, given.factor)
        examples = _make_examples(run, corpus, given, recipe)
    run.train_model(nnet, graph, corpus.minibatches(examples, nnet, recipe, opts), recipe)


def _workers(hours: float) -> Workers:
    """A process takes seconds to start, so each must have some work."""
    count = min(num_threads(), MAX_WORKERS, int(hours / _HOURS_A_WORKER))
    return Workers(count if count > 1 else 0, alignment.__name__)


def _check(
    run: Run, data: DataDir, lang: Lang, given: _Given, raw: RawFeatures, report: Path | None
) -> CheckedData:
    """The one pass over the audio. A resumed run keeps its kind of features, even if that was a default."""
    opts, perturb = run.opts, perturbation(run.opts)
    front_end = (given.init.front_end if given.init else FrontEnd()).with_options(
        dataclasses.replace(opts.front_end, cmvn=opts.cmvn)
    )
    dim = given.init.model.nnet.input_dims().get("input") if given.init else None
    is_done = run.is_finished or (run.work / FEATURES).exists()
    if is_described := run.record is not None and (run.directory / "frame_subsampling_factor").exists():
        mfcc = FrontEnd.read(run.directory).mfcc
        if mfcc and front_end.mfcc and not mfcc.same_features(front_end.mfcc):
            raise OptionError(f"{run.directory}: was begun with the MFCC settings of its conf/mfcc.conf")
        front_end, perturb = dataclasses.replace(front_end, mfcc=mfcc), perturb if mfcc else None
        if run.is_finished:
            dim = read_model(run.directory / "final.mdl").nnet.input_dims().get("input")
        elif is_done:
            dim = FeatureStore(run.work / FEATURES).dim
    run.progress.begin("data")
    checked = check_data(
        data,
        front_end,
        opts.check,
        lang=lang,
        frame_subsampling_factor=given.factor,
        feature_dim=dim,
        perturb=perturb,
        keep=None if is_described and is_done else raw.add,
        seed=opts.srand,
        report=report,
        counting=run.progress.counting,
    )
    if perturb and not checked.can_perturb:
        logger.info("The audio is not perturbed, since features or i-vectors are given")
    return checked


def _begin(
    run: Run, checked: CheckedData, lang: Lang, lang_digest: str, given: _Given, seconds: float
) -> tuple[Recipe, Interface, str]:
    """Try the network now, so that a mistake in it costs no time. Then record or compare the settings."""
    opts, front_end = run.opts, checked.front_end
    hours = checked.hours * natural_share(checked.num_frames)
    recipe = choose_recipe(hours, opts, has_bands=has_bands(front_end.mfcc), on_gpu=run.device.is_gpu)
    record = run.record and migration.with_recipe(run.record, checked.hours, opts)
    recipe = settings.resumed_recipe(run.directory, record, recipe) if record else recipe
    num_pdfs = source.tree.num_pdfs if (source := given.init or given.tree) else _TRIAL_PDFS
    ivector_dim = front_end.ivector_dim or recipe.ivector_dim or xconfig_ivector_dim(opts)
    interface = Interface(checked.feature_dim, ivector_dim, num_pdfs, front_end.mfcc)
    inputs = {f"the content of {name}": settings.file_digest(paths) for name, paths in given.files().items()}
    if given.init:
        xconfig, nnet = "", given.init.model.nnet
        interface.check(nnet, given.init.path("model"))
    else:
        xconfig = stored_xconfig(run) or network_xconfig(interface, recipe, opts)
        nnet, inputs["the network"] = new_network(xconfig, interface, opts), settings.digest(xconfig)
    with_learning_rate_factors(nnet, opts.learning_rate_factors)
    inputs["the lang folder"] = lang_digest
    if record and migration.misread_lang(record, lang):
        record.settings.pop("the lang folder", None)
    if extractor := opts.front_end.ivector_extractor:
        inputs["the content of --ivector-extractor"] = settings.file_digest([extractor / "final.ie"])
    weights = given.init.weights if given.init else decoding_weights(hours)
    open_folder(run, record, recipe, inputs, checked, xconfig, weights)
    logger.info(
        "%d utterances, %.2f hours; training on %s", len(checked.data), checked.hours, run.device.name
    )
    if record is None:
        _record_corpus(run.metrics, checked, seconds)
    return recipe, interface, xconfig


def _record_corpus(metrics: MetricsLog, checked: CheckedData, seconds: float) -> None:
    details = {"utterances": len(checked.data), "hours": round(checked.hours, 3)}
    metrics.write(StageRecord("data", seconds, details))
    total = len(checked.data) + len(checked.skipped)
    for reason, count in Counter(text.partition(":")[0] for text in checked.skipped.values()).items():
        metrics.write(SkippedRecord("data", reason, count, total, "utterances"))


def _make_graphs(run: Run, corpus: Corpus, given: _Given, recipe: Recipe) -> None:
    if run.opts.flat_start_only:
        stages.flat_start_graphs(run, corpus, recipe)
        return
    lm_opts = stages.phone_lm_options(run, recipe)
    get_lm: Callable[[], Fst]
    if given.tree and given.lattices:
        get_lm = partial(estimate_phone_lm, kaldi_folders.aligned_phones(given.tree), lm_opts)
    else:
        alignments = alignment.align(run, corpus, recipe, given.init)
        get_lm = corpus.workers.start(partial(alignment.phone_lm, alignments, lm_opts))
        if not given.init:
            alignment.learn_lexicon(run, corpus, alignments)
        elif (learnt := given.init.directory / PRONUNCIATIONS).exists():
            copy_into(run, learnt)
    if source := given.init or given.tree:
        tree, transitions = source.tree, source.transition_model
    else:
        tree = alignment.grow_tree(run, corpus, alignments, recipe.leaves)
        transitions = stages.chain_transitions(tree, corpus)
    stages.write_graphs(run, "graphs", tree, transitions, get_lm)


def _make_examples(run: Run, corpus: Corpus, given: _Given, recipe: Recipe) -> Path:
    if run.opts.flat_start_only:
        return stages.whole_utterances(run, corpus)
    if given.lattices:
        rate = kaldi_folders.lattice_rate(given.lattices, corpus.factor)
        return stages.chunks(run, corpus, kaldi_folders.phone_lattices(run, corpus, given.lattices), rate)
    alignments = alignment.align(run, corpus, recipe, given.init)
    return stages.chunks(run, corpus, alignments, alignments.rate)


def _remove_unfinished_files(exp_dir: Path) -> None:
    """Those that a killed run was writing, under their temporary names."""
    for folder in ("", "work"):
        for path in (exp_dir / folder).glob(".*.tmp"):
            if path.is_file():
                path.unlink()
