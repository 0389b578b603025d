"""The options of `chain-train`. Those left at None follow the corpus (`chain.pipeline.recipe`)."""

from dataclasses import dataclass
from pathlib import Path

from chain.data.augment import AugmentOptions
from chain.data.check import CheckOptions
from chain.errors import OptionError
from chain.feat.front_end import CmvnMode, FrontEndOptions
from chain.nnet.device_nnet import PRECISION_HELP, Precision
from chain.objective.options import ChainTrainingOptions
from chain.options import UseGpu, group, option

_AUTO = ". Default: by corpus size"

# These change how or how far a run goes, but not what it trains, so a resumed run may give other values.
FREE_OPTIONS = (
    "use-gpu",
    "checkpoint-seconds",
    "average-period",
    "prepare-only",
    "max-skipped",
    "max-oov-rate",
)

_ALTERNATIVES = [
    (
        "init",
        ("xconfig", "flat_start_only", "tree_dir", "egs_dir", "dim", "bottleneck_dim", "layers", "leaves"),
    ),
    ("init", ("convolution", "ivector_dim")),
    ("flat_start_only", ("tree_dir", "egs_dir", "leaves", "flat_start_epochs")),
    ("xconfig", ("convolution", "dim", "bottleneck_dim", "layers", "parameter_l2")),
    ("egs_dir", ("lat_dir", "leaves", "ngram_order", "prepare_only", "ivector_dim")),
    ("tree_dir", ("leaves",)),
]


@dataclass(frozen=True)
class TrainOptions:
    use_gpu: UseGpu = option("optional", "Whether to train on a GPU")
    precision: Precision = option("auto", PRECISION_HELP)
    srand: int = option(0, "Seed of every random choice", minimum=0, maximum=2**31 - 1)
    checkpoint_seconds: float = option(120.0, "Time between checkpoints", minimum=0)
    average_period: int | None = option(
        None,
        "Under MPI, a rank's steps between model averages. Default: by corpus size, up to 100",
        minimum=1,
    )
    prepare_only: bool = option(False, "Stop once the tree and the denominator graph are written")
    flat_start_only: bool = option(False, "Train the final model on whole transcripts, with no alignment")

    init: Path | None = option(
        None, "Fine-tune this model: a chain-train, Kaldi or Vosk folder, or a .mdl in one"
    )
    tree_dir: Path | None = option(None, "Kaldi's chain tree folder, whose tree is used")
    lat_dir: Path | None = option(None, "Kaldi's numerator lattices, in place of alignment; needs --tree-dir")
    egs_dir: Path | None = option(
        None, "Kaldi's examples; den.fst and tree are in its parent, or in --tree-dir"
    )

    xconfig: Path | None = option(None, "The network; may use $feat_dim, $ivector_dim and $num_targets")
    convolution: bool | None = option(None, "Begin with convolution. Default: on a GPU, from 0.3 hours")
    ivector_dim: int | None = option(
        None, "Train an i-vector extractor of this size. Default: none", minimum=0, maximum=400
    )
    dim: int | None = option(None, "Width of the hidden layers" + _AUTO, minimum=8, maximum=8192)
    bottleneck_dim: int | None = option(None, "Width inside a TDNN-F layer" + _AUTO, minimum=4, maximum=8192)
    layers: int | None = option(None, "Number of TDNN-F layers" + _AUTO, minimum=1, maximum=100)
    leaves: int | None = option(None, "Most pdfs in the tree" + _AUTO, minimum=2)
    ngram_order: int | None = option(
        None, "Of the phone LM. Default: 4, or 2 to fine-tune on under an hour", minimum=2, maximum=10
    )
    num_extra_lm_states: int = option(2000, "The phone LM's states beyond those of a trigram", minimum=0)

    epochs: float | None = option(
        None, "Passes over the data, each over all its copies" + _AUTO, above=0, maximum=1e6
    )
    flat_start_epochs: float | None = option(
        None, "Rounds of the aligner's training. Default: 4", above=0, maximum=1e3
    )
    minibatch_size: int | None = option(None, "Chunks in a minibatch" + _AUTO, minimum=1, maximum=4096)
    initial_learning_rate: float | None = option(None, "At the first step" + _AUTO, above=0, maximum=1)
    final_learning_rate: float | None = option(None, "Default: a tenth of the initial", above=0, maximum=1)
    learning_rate_factors: str = option("", "Slow or freeze components, e.g. 'tdnn1.*=0,tdnnf[2-5].*=0.25'")
    parameter_l2: float | None = option(
        None, "Weight decay of the hidden layers" + _AUTO, minimum=0, maximum=10
    )
    l2_regularize_factor: float = option(
        1.0, "Scales all weight decay; 1 / jobs for an xconfig that Kaldi trains with several", minimum=0
    )
    max_param_change: float = option(2.0, "Largest norm of one step", above=0)
    backstitch_training_scale: float = option(
        0.0, "Size of the backward step, e.g. 0.3", minimum=0, maximum=10
    )
    average_last: float = option(0.2, "Share of training whose models are averaged", minimum=0, maximum=1)

    chunk_width: int = option(150, "Most input frames in a chunk", minimum=16, maximum=10_000)
    tolerance: int = option(
        2, "Output frames by which a phone may stray from its alignment", minimum=1, maximum=50
    )
    lattice_beam: float = option(
        20.0, "Keep other pronunciations and silences up to this cost", minimum=0, maximum=100
    )
    constrained: bool = option(False, "Apply the tolerance within chunks too, not only at their ends")
    held_out: int | None = option(None, "Utterances kept for validation. Default: 2%, up to 300", minimum=0)
    held_out_speakers: bool = option(True, "Hold out whole speakers, if several of them fit into --held-out")

    speed_perturb: bool = option(True, "Train on the audio at speeds 0.9, 1 and 1.1")
    volume_perturb: bool = option(True, "Give each copy of an utterance a random volume")
    spec_augment: bool = option(True, "Mask bands and frames of the features")
    freq_mask: float | None = option(
        None, "SpecAugment's widest band, as a share of all" + _AUTO, above=0, maximum=0.9
    )
    time_mask: float | None = option(
        None, "SpecAugment's share of masked frames" + _AUTO, minimum=0, maximum=0.9
    )
    dropout: float | None = option(
        None, "Peak of the dropout schedule, at mid-training" + _AUTO, minimum=0, maximum=0.5
    )

    augment: AugmentOptions = group(AugmentOptions(noisy_copies=1))
    objective: ChainTrainingOptions = group(
        ChainTrainingOptions(leaky_hmm_coefficient=0.1, xent_regularize=0.1)
    )
    front_end: FrontEndOptions = group(FrontEndOptions())
    check: CheckOptions = group(CheckOptions())

    @property
    def speeds(self) -> tuple[float, ...]:
        return (0.9, 1.0, 1.1) if self.speed_perturb else (1.0,)

    @property
    def cmvn(self) -> CmvnMode | None:
        """None where a given model or Kaldi's examples decide."""
        return self.front_end.cmvn or (None if self.init or self.egs_dir else "online")

    def __post_init__(self) -> None:
        for name, others in _ALTERNATIVES:
            for other in others:
                if getattr(self, name) and getattr(self, other):
                    first, second = name.replace("_", "-"), other.replace("_", "-")
                    raise OptionError(
                        f"--{second} does not apply together with --{first}; remove one of them"
                    )
        if self.lat_dir and not self.tree_dir:
            raise OptionError("--lat-dir needs --tree-dir, the folder that Kaldi's build_tree.sh made")
