"""Whether a decoding graph was made for a model.

Our graphs record their model. Kaldi's and Vosk's do not, but their paths tell: along a path, the tree's
answer for each phone in its context must be the pdf that the path has there.
"""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from chain.errors import DataError
from chain.experiment.folder import Experiment
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst
from chain.io.text import SymbolTable, read_lines

_WALKS, _STEPS = 30, 100
_TOLERATED = 0.05  # a tree that was recovered from another graph has guessed some rare contexts


def check_records(folder: Path, experiment: Experiment) -> None:
    model = experiment.transition_model
    for name, value in {"num_pdfs": str(model.num_pdfs), "transitions_checksum": model.checksum}.items():
        for _, (found, *_) in read_lines(folder / name) if (folder / name).exists() else ():
            if found != value:
                raise _another_model(folder, f"its {name} is {found}, and this model's is {value}")
    if (folder / "phones.txt").exists() and experiment.has_phones:
        for name, phone in SymbolTable.read(folder / "phones.txt").items():
            if phone and not name.startswith("#") and experiment.phones.get(name) != phone:
                raise _another_model(
                    folder, f"its phone {phone} is {name}, unlike in {experiment.path('phones')}"
                )


def check_paths(fst: Fst, folder: Path, experiment: Experiment) -> None:
    if not experiment.has_tree_file:
        return
    model, tree = experiment.transition_model, experiment.tree
    windows, found = [], []
    for entries in _random_paths(fst, model):
        phones = [0] * tree.central_position + model.phone[entries].tolist()
        for first in range(len(phones) - tree.context_width + 1):
            windows.append(phones[first : first + tree.context_width])
            found.append(model.tuple_index[entries[first]])
    if windows and np.mean(model.tuple_indexes(tree, np.array(windows)) != found) > _TOLERATED:
        raise _another_model(folder, f"its paths do not follow {experiment.path('tree')}")


def _random_paths(fst: Fst, model: TransitionModel) -> Iterator[list[int]]:
    """For some walks from the start, the transition-id with which each phone leaves its first state."""
    rng = random.Random(0)
    for _ in range(_WALKS):
        state, entries, at_boundary = fst.start, [], True
        for _ in range(_STEPS):
            if fst.offsets[state] == fst.offsets[state + 1]:
                break
            label, _, _, state = fst.arcs[rng.randrange(fst.offsets[state], fst.offsets[state + 1])].item()
            if 0 < label <= model.num_transition_ids and not model.is_self_loop[label]:
                entries += [label] * at_boundary
                at_boundary = bool(model.is_final[label])
        yield entries


def _another_model(folder: Path, evidence: str) -> DataError:
    return DataError(
        f"{folder}: was made for another model: {evidence}; make the graph again with chain-make-graph"
    )
