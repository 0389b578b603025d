"""`chain-train`: from a data folder and a lang folder to a final model, in stages that resume.

    check -> features -> flat start -> alignment -> tree -> graphs -> chunk graphs -> training

--flat-start-only goes from the features to training on whole transcripts. --init aligns with the given
model and keeps its tree. --tree-dir gives the tree, and --lat-dir the alignments too. --egs-dir leaves only
the training. Under MPI, rank 0 runs the stages, and the other ranks join it for the last.
"""

import dataclasses
import logging
import shutil
import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from chain.batches.stores import AlignmentStore
from chain.data.check import CheckedData, check_data
from chain.data.data_dir import DataDir
from chain.data.features import with_global_stats
from chain.errors import OptionError
from chain.experiment.folder import DEFAULT_SUBSAMPLING, Experiment, Part, describe_model
from chain.experiment.lock import locked
from chain.experiment.metrics import MetricsLog, SkippedRecord, StageRecord
from chain.experiment.record import read_settings
from chain.feat.front_end import FrontEnd
from chain.lang.lang import Lang
from chain.options import format_value, list_options, with_options
from chain.pipeline import kaldi_folders, settings, stages
from chain.pipeline.corpus import Corpus, perturbed_data, prepare_corpus, wants_perturbation
from chain.pipeline.from_egs import train_from_egs
from chain.pipeline.network import Interface, network_xconfig, new_network, with_learning_rate_factors
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe, choose_recipe
from chain.pipeline.run import Run
from chain.supervision.phone_lattice import PhoneLattice
from chain.trainer.ranks import Ranks, launched_ranks
from cudamatrix.device import Device, select_device

logger = logging.getLogger(__name__)

_TRIAL_PDFS = 7  # not a number that an xconfig would give its outputs by chance


def train(data_dir: str | Path, lang_dir: str | Path, exp_dir: str | Path, **options: object) -> None:
    """Train `exp_dir/final.mdl` as `chain-train` does, or resume that. `options` are the command's own:

    train("data/train", "data/lang", "exp/chain", epochs=10, use_gpu="no")
    """
    values = {
        name.replace("_", "-"): format_value(value) for name, value in options.items() if value is not None
    }
    if unknown := values.keys() - {entry.name for entry in list_options(TrainOptions())}:
        raise OptionError(
            f"{min(unknown).replace('-', '_')} is not an option of train; see chain-train --help"
        )
    run_pipeline(Path(data_dir), Path(lang_dir), Path(exp_dir), with_options(TrainOptions(), values))


def run_pipeline(data_dir: Path, lang_dir: Path, exp_dir: Path, opts: TrainOptions) -> None:
    with launched_ranks() as ranks:
        if (first := ranks.share(exp_dir)) != exp_dir:
            raise OptionError(
                f"rank 0 trains {first}, and rank {ranks.rank} {exp_dir}; give all ranks one command"
            )
        device = select_device(opts.use_gpu, index=ranks.gpu)
        if len(places := ranks.gather(f"{device.name} of {socket.gethostname()}")) > 1 and ranks.is_first:
            logger.info("The ranks are on %s", ", ".join(places))
        if ranks.is_first:
            _lead(data_dir, lang_dir, exp_dir, opts, device, ranks)
            ranks.share(None)
        else:
            while task := ranks.share(None):
                task.run(device, ranks, None)


def _lead(
    data_dir: Path, lang_dir: Path, exp_dir: Path, opts: TrainOptions, device: Device, ranks: Ranks
) -> None:
    settings.check_folder_is_free(exp_dir)
    lang = Lang.read(lang_dir)
    with locked(exp_dir):
        settings.check_unchanged(exp_dir, settings.option_settings(opts))
        _remove_unfinished_files(exp_dir)
        run = Run(exp_dir, opts, device, MetricsLog(exp_dir), ranks)
        if opts.egs_dir:
            train_from_egs(run, opts.egs_dir, data_dir, lang)
        else:
            _train_from_corpus(run, DataDir.read(data_dir), lang)
        if (exp_dir / "final.mdl").exists():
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
        needs: list[Part] = ["model", "tree", "phones"]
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
    front_end = (given.init.front_end if given.init else FrontEnd()).with_options(opts.front_end)
    checked = check_data(
        data,
        front_end,
        opts.check,
        lang=lang,
        frame_subsampling_factor=given.factor,
        feature_dim=given.init.model.nnet.input_dims().get("input") if given.init else None,
        prefer_audio=wants_perturbation(opts),
        report=run.directory / "skipped.txt",
    )
    recipe, perturbed = choose_recipe(checked.hours, opts), perturbed_data(checked, opts)
    _begin(run, checked, lang, given, recipe)
    if (run.directory / "final.mdl").exists():
        return
    run.work.mkdir(exist_ok=True)
    front_end = with_global_stats(perturbed, checked.front_end, opts.srand)
    corpus = prepare_corpus(run, perturbed, front_end, lang, checked.hours, given.factor)
    if not stages.has_graphs(run.directory):
        describe_model(run.directory, front_end, lang, given.factor)
        _make_graphs(run, corpus, given, recipe)
    if not opts.prepare_only:
        nnet = given.init.model.nnet if given.init else None
        stages.train_model(
            run, "training", corpus, run.directory, _make_examples(run, corpus, given), recipe, nnet
        )


def _begin(run: Run, checked: CheckedData, lang: Lang, given: _Given, recipe: Recipe) -> None:
    """Try the network now, so that a mistake in it costs no time. Then record or compare the settings."""
    opts, front_end = run.opts, checked.front_end
    num_pdfs = source.tree.num_pdfs if (source := given.init or given.tree) else _TRIAL_PDFS
    interface = Interface(checked.feature_dim, front_end.ivector_dim, num_pdfs, front_end.mfcc)
    inputs = {f"the content of {name}": settings.file_digest(paths) for name, paths in given.files().items()}
    if given.init:
        interface.check(nnet := given.init.model.nnet, given.init.path("model"))
    else:
        nnet = new_network(xconfig := network_xconfig(interface, recipe, opts), interface, opts)
        inputs["the network"] = settings.digest(xconfig)
    with_learning_rate_factors(nnet, opts.learning_rate_factors)
    inputs["the lang folder"] = settings.lang_digest(lang)
    inputs["the front end"] = settings.front_end_digest(front_end)
    is_new = read_settings(run.directory) is None
    settings.record(
        run.directory, settings.option_settings(opts) | inputs, settings.utterance_settings(checked)
    )
    logger.info(
        "%d utterances, %.2f hours; training on %s", len(checked.data), checked.hours, run.device.name
    )
    if is_new:
        _record_corpus(run.metrics, checked, recipe)


def _record_corpus(metrics: MetricsLog, checked: CheckedData, recipe: Recipe) -> None:
    details = {"utterances": len(checked.data), "hours": round(checked.hours, 3)} | dataclasses.asdict(recipe)
    metrics.write(StageRecord("data", 0.0, details))
    total = len(checked.data) + len(checked.skipped)
    for reason, count in Counter(text.partition(":")[0] for text in checked.skipped.values()).items():
        metrics.write(SkippedRecord("data", reason, count, total, "utterances"))


def _make_graphs(run: Run, corpus: Corpus, given: _Given, recipe: Recipe) -> None:
    if run.opts.flat_start_only:
        numbers = list(range(len(corpus.data)))
        stages.flat_start_graphs(run, corpus, run.directory, numbers, recipe, is_final=True)
        return
    if given.tree and given.lattices:
        phones = kaldi_folders.aligned_phones(given.tree)
    else:
        alignments = _alignments(run, corpus, given)
        phones = (alignment.phones for alignment in alignments)
    if source := given.init or given.tree:
        tree, transitions = source.tree, source.transition_model
    else:
        tree = stages.grow_tree(run, corpus, alignments, recipe.leaves)
        transitions = stages.chain_transitions(tree, corpus)
    stages.write_graphs(run, "graphs", run.directory, tree, transitions, phones, recipe.ngram_order)


def _make_examples(run: Run, corpus: Corpus, given: _Given) -> Path:
    if run.opts.flat_start_only:
        return stages.whole_utterances(run, corpus, run.directory, list(range(len(corpus.data))))
    if given.lattices:
        rate = kaldi_folders.lattice_rate(given.lattices, corpus.factor)
        return stages.chunks(run, corpus, kaldi_folders.phone_lattices(run, corpus, given.lattices), rate)
    alignments = _alignments(run, corpus, given)
    return stages.chunks(run, corpus, ((n, PhoneLattice.from_alignment(*rest)) for n, *rest in alignments), 1)


def _alignments(run: Run, corpus: Corpus, given: _Given) -> AlignmentStore:
    return stages.align(run, corpus, lambda: given.init or stages.flat_start_model(run, corpus))


def _remove_unfinished_files(exp_dir: Path) -> None:
    """Those that a killed run was writing, under their temporary names."""
    for folder in ("", "work", "flat_start"):
        for path in (exp_dir / folder).glob(".*.tmp"):
            if path.is_file():
                path.unlink()
