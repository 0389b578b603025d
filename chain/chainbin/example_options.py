"""The options of the programs that make examples, kept apart so that those start without loading Numba."""

from dataclasses import dataclass

from chain.chainbin.chunking import ChunkOptions
from chain.options import group, option


@dataclass(frozen=True)
class ExampleOptions:
    chunks: ChunkOptions = group(ChunkOptions())
    compress: bool = option(True, "Compress features that are not compressed already, with loss")
    online_ivectors: str = option("", "Table of i-vectors, a matrix for each utterance")
    ivectors: str = option("", "The older name of --online-ivectors")
    online_ivector_period: int = option(1, "Input frames for each i-vector", minimum=1)
    length_tolerance: int = option(100, "Frames by which features and i-vectors may differ in length")
    srand: int = option(0, "Seed for the chunks and their i-vectors")


@dataclass(frozen=True)
class NormalizeOptions:
    normalization_fst_scale: float = option(
        1.0,
        "Scale of the normalization FST's costs; 1 less the --lm-scale of the supervision",
        minimum=0,
        maximum=1e3,
    )


@dataclass(frozen=True)
class GetEgsOptions:
    examples: ExampleOptions = group(ExampleOptions())
    normalize: NormalizeOptions = group(NormalizeOptions())
    supervision_length_tolerance: int = option(
        1, "Output frames by which the supervision may differ from the features or the derivative weights"
    )
    deriv_weights_rspecifier: str = option("", "Table of a weight for each output frame's derivative")
    transition_model: str = option(
        "", "Make unconstrained examples with this model; needs chain-get-supervision --convert-to-pdfs=false"
    )
    long_key: bool = option(False, "Put each chunk's width and context in its key")
