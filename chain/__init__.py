"""Chain (LF-MMI) acoustic-model training on Kaldi's own files.

The public names are imported on first use, so that a small command starts fast.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "ChainError": "chain.errors",
    "ChainTrainingOptions": "chain.objective.options",
    "DenominatorComputation": "chain.objective.denominator",
    "DenominatorGraph": "chain.objective.den_graph",
    "Recognizer": "chain.decode.recognizer",
    "Supervision": "chain.supervision.supervision",
    "SupervisionCompiler": "chain.supervision.compiler",
    "build": "chain.builder.build",
    "compute_chain_objf_and_deriv": "chain.objective.eager",
    "read_chain_examples": "chain.egs.example",
    "train": "chain.pipeline.pipeline",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'chain' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
