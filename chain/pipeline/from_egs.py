"""Training from a folder of Kaldi's examples, with the tree and denominator graph that they were made for."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from chain.batches.minibatch import Minibatch
from chain.egs.denominator import check_denominator
from chain.egs.egs_dir import EgsDir
from chain.egs.packed import packed_example_holder
from chain.errors import DataError
from chain.experiment.folder import Experiment, Part, describe_model
from chain.feat.front_end import FrontEnd
from chain.feat.mfcc import MfccOptions
from chain.io.stream import write_object
from chain.io.table import ArchiveFile
from chain.lang.lang import Lang
from chain.nnet.nnet import Nnet
from chain.objective.den_graph import DenominatorGraph
from chain.pipeline import migration, settings
from chain.pipeline.folder import copy_into, open_folder, stored_xconfig
from chain.pipeline.network import Interface, network_xconfig, new_network
from chain.pipeline.options import TrainOptions
from chain.pipeline.recipe import Recipe, choose_recipe, decoding_weights, natural_share
from chain.pipeline.run import Run

logger = logging.getLogger(__name__)

_GRAPHS: list[Part] = ["tree", "transitions", "den_fst"]
_SAMPLE = 3000


@dataclass(frozen=True)
class EgsMinibatches:
    egs: EgsDir
    size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return self.egs.num_minibatches(self.size)

    def epoch(self, epoch: int, start: int = 0, stride: int = 1) -> Iterator[Minibatch]:
        return self.egs.minibatches(epoch, self.size, self.seed, start, stride)

    def validation(self) -> Iterator[Minibatch]:
        return self.egs.validation(self.size)


def train_from_egs(run: Run, egs_dir: Path, data_dir: Path, lang: Lang) -> None:
    """`data_dir` is read only for its conf/mfcc.conf."""
    opts, egs = run.opts, EgsDir.read(egs_dir)
    graphs = Experiment.open(opts.tree_dir or egs_dir.absolute().parent, _GRAPHS)
    graphs.check_phones(lang)
    front_end = _front_end(egs_dir, data_dir, opts)
    interface = Interface(egs.feature_dim, egs.ivector_dim, graphs.tree.num_pdfs, front_end.mfcc)
    hours = egs.num_frames * egs.frame_subsampling_factor * front_end.frame_seconds / 3600
    recipe = choose_recipe(hours * natural_share(_some_keys(egs_dir)), opts)
    record = run.record and migration.with_recipe(run.record, hours, opts)
    recipe = settings.resumed_recipe(run.directory, record, recipe) if record else recipe
    if xconfig := stored_xconfig(run):
        nnet = new_network(xconfig, interface, opts)
    else:
        recipe, xconfig, nnet = _fitting_network(egs, interface, recipe, opts)
    source = EgsMinibatches(egs, recipe.minibatch_size, opts.srand)
    den_graph = DenominatorGraph.read(graphs.path("den_fst"), interface.num_pdfs)
    check_denominator(den_graph, (minibatch.supervision for minibatch in source.epoch(0)))
    inputs = {
        "the content of --egs-dir": settings.digest(egs.fingerprint()),
        "the tree and graphs": settings.file_digest(map(graphs.path, _GRAPHS)),
        "the network": settings.digest(xconfig),
    }
    open_folder(run, record, recipe, inputs, None, xconfig, decoding_weights(hours))
    if run.is_finished:
        return
    logger.info("%d examples, %.2f hours; training on %s", egs.num_examples, hours, run.device.name)
    run.work.mkdir(exist_ok=True)
    describe_model(run.directory, front_end, lang, egs.frame_subsampling_factor)
    write_object(run.directory / "0.trans_mdl", graphs.transition_model.write)
    write_object(run.directory / "tree", graphs.tree.write)
    copy_into(run, graphs.path("den_fst"))
    run.train_model(nnet, run.read_graph(nnet), source, recipe)


def _some_keys(egs_dir: Path) -> list[str]:
    """Kaldi shuffles its archives, so the first examples are a fair sample."""
    with closing(ArchiveFile(egs_dir / "cegs.1.ark", packed_example_holder())) as file:
        return [key for _, key, _ in itertools.islice(file.scan(), _SAMPLE)]


def _front_end(egs_dir: Path, data_dir: Path, opts: TrainOptions) -> FrontEnd:
    conf = data_dir / "conf/mfcc.conf"
    mfcc = MfccOptions.read(conf) if conf.exists() else None
    return dataclasses.replace(FrontEnd.read(egs_dir), mfcc=mfcc).with_options(opts.front_end)


def _fitting_network(
    egs: EgsDir, interface: Interface, recipe: Recipe, opts: TrainOptions
) -> tuple[Recipe, str, Nnet]:
    """The default network loses layers until the examples' context covers it and the frame shifts."""
    spare = egs.frame_subsampling_factor // 2
    while True:
        xconfig = network_xconfig(interface, recipe, opts)
        left, right = (nnet := new_network(xconfig, interface, opts)).context()
        if left + spare <= egs.left_context and right + spare <= egs.right_context:
            return recipe, xconfig, nnet
        if opts.xconfig or opts.layers or recipe.layers == 1:
            raise DataError(
                f"{opts.egs_dir}: the network needs {left + spare} and {right + spare} frames of context, "
                f"but the examples have {egs.left_context} and {egs.right_context}; use fewer layers"
            )
        recipe = dataclasses.replace(recipe, layers=recipe.layers - 1)
