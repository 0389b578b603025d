"""The lexicon of a model that was published without one, read back from its decoding graph.

Phones with word positions show where a word starts and ends. Without right context, its label comes no sooner
than its first phone, and at the latest with the first phone of the next word. So all words are followed at
once, a phone at a time, from the arcs that start one.

HCLr.fst also has the lexicon's probabilities. It has states where words start after silence, and others where
they start after a word. From one of each kind, the cost of a word and then of silence or none is a sum of two
terms, which give the four figures of `chain.lang.probabilities` up to a constant that is shared by all words.
The constant is chosen to leave the median word with no correction.
"""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from chain.errors import DataError
from chain.fst import fst_ops
from chain.graph.hmm_fst import leaving_costs
from chain.hmm.transition_model import TransitionModel
from chain.io.fst import Fst
from chain.io.text import SymbolTable
from chain.lang.lexicon import MAX_PHONES_PER_WORD, Entry, Pauses
from chain.lang.lexicon_fst import Silence

logger = logging.getLogger(__name__)

_HASH = np.uint64(0x9E3779B97F4A7C15)
_PATH = np.dtype(
    [("state", "i4"), ("word", "i4"), ("node", "i4"), ("last", "i4"), ("hash", "u8"), ("cost", "f8")]
)
_SAME = 0.01  # costs that differ by less were equal before they were rounded
_UNREADABLE = "its words cannot be read back; ask the model's publisher for the lexicon"


class _Places(NamedTuple):
    """By phone, with 0 for none."""

    starts: np.ndarray
    ends: np.ndarray
    is_outside: np.ndarray


def recover_lexicon(
    graph: Fst,
    model: TransitionModel,
    word_boundary: Mapping[int, str],
    phones: SymbolTable,
    words: SymbolTable,
    *,
    has_grammar: bool,
) -> tuple[list[Entry], Silence]:
    """The entries, with word positions. From HCLG.fst, which `has_grammar`, they have no probabilities."""
    kinds = np.array([word_boundary.get(phone, "") for phone in range(max(model.topology.phones) + 1)])
    places = _Places(
        np.isin(kinds, ["begin", "singleton"]), np.isin(kinds, ["end", "singleton"]), kinds == "nonword"
    )
    graph = _on_phones(fst_ops.checked_costs(fst_ops.keep_arcs(graph, graph.arcs["weight"] < np.inf)), model)
    labels = graph.arcs["ilabel"]
    is_hub = np.bincount(graph.sources[places.starts[labels]], minlength=graph.num_states) > 0
    pauses = labels[places.is_outside[labels]]
    if not is_hub.any() or not places.is_outside.any():
        raise DataError(_UNREADABLE)
    pause = int(np.bincount(pauses).argmax() if pauses.size else places.is_outside.argmax())
    silence = Silence(phones.symbol(pause), 0.5 if pauses.size else 0.0)
    figures: list[tuple] = []
    if has_grammar:
        paths, spellings, owing = _follow(graph, np.flatnonzero(is_hub), places)
        if is_hub[owing].any():  # the label of their first arcs is that of the word before
            is_hub[owing] = False
            paths, spellings, _ = _follow(graph, np.flatnonzero(is_hub), places)
    else:
        paths, spellings, figures, silence = _with_probabilities(graph, is_hub, places, pause, silence)
    names = dict(zip(phones.values(), phones, strict=True))
    spelled = {id: word for word, id in words.items() if word not in ("<s>", "</s>", "#0")}
    entries = [
        Entry(spelled[word], tuple(map(names.__getitem__, spelling)), *rest)
        for word, spelling, rest in zip(
            paths["word"].tolist(), spellings, figures or [()] * len(paths), strict=True
        )
        if word in spelled
    ]
    if not entries:
        raise DataError(_UNREADABLE)
    if len(entries) < len(paths):
        logger.warning(
            "Skipped %d pronunciations whose words the graph does not name", len(paths) - len(entries)
        )
    return entries, silence


def _on_phones(graph: Fst, model: TransitionModel) -> Fst:
    """The graph with phones for transition-ids, and without self-loops and the costs of leaving them."""
    ids = np.where(graph.arcs["ilabel"] > model.num_transition_ids, 0, graph.arcs["ilabel"])
    is_loop, sources = model.is_self_loop[ids], graph.sources
    scales = graph.arcs["weight"][is_loop] / np.maximum(-model.log_probs[ids[is_loop]], 1e-6)
    leaving = np.zeros(graph.num_states, np.float32)
    leaving[sources[is_loop]] = scales * leaving_costs(model)[model.tuple_index[ids[is_loop]]]
    labels = np.where(model.hmm_state[ids] == 0, model.phone[ids], 0)
    graph = fst_ops.with_arcs(graph, ilabel=labels, weight=graph.arcs["weight"] - leaving[sources])
    return fst_ops.keep_arcs(Fst(graph.start, graph.offsets, graph.arcs, graph.final - leaving), ~is_loop)


def _follow(graph: Fst, hubs: np.ndarray, places: _Places) -> tuple[np.ndarray, list[list[int]], np.ndarray]:
    """One path for each pronunciation that starts at `hubs`, in an order that does not depend on them.

    Also returns their phones, and the states at which a word has ended without its label.
    """
    paths = np.zeros(len(hubs), _PATH)
    paths["state"] = hubs
    nodes, done, owing = [np.zeros((1, 2), np.int32)], [], []  # a node is the one before it, and a phone
    num_nodes, budget = 1, 50 * graph.num_arcs + 100_000
    for step in range(3 * MAX_PHONES_PER_WORD):
        which, arcs = fst_ops.arcs_out_of(graph, paths["state"])
        paths, phone, has_ended = paths.take(which), arcs["ilabel"], places.ends[paths["last"]][which]
        is_extra = (phone == 0) | places.is_outside[phone]
        inside = ~places.starts[phone] & ~places.is_outside[phone] if step else places.starts[phone]
        keep = np.where(has_ended, is_extra | (arcs["olabel"] > 0), inside)
        paths, arcs, grows = paths.compress(keep), arcs.compress(keep), (~has_ended & (phone > 0))[keep]
        paths["state"], paths["word"] = (
            arcs["nextstate"],
            np.where(paths["word"], paths["word"], arcs["olabel"]),
        )
        paths["cost"] += arcs["weight"]
        paths["last"][grows] = arcs["ilabel"][grows]
        paths["hash"][grows] = _mixed(paths["hash"][grows], arcs["ilabel"][grows])
        distinct = np.unique(_mixed(_mixed(paths["hash"], paths["word"]), paths["state"]), return_index=True)[
            1
        ]
        paths, grows = paths.take(distinct), grows[distinct]
        nodes.append(np.column_stack([paths["node"][grows], paths["last"][grows]]))
        paths["node"][grows], num_nodes = num_nodes + np.arange(len(nodes[-1])), num_nodes + len(nodes[-1])
        has_ended = places.ends[paths["last"]]
        done.append(paths.compress(has_ended & (paths["word"] > 0)))
        owing.append(paths["state"][has_ended & (paths["word"] == 0)])
        paths = paths.compress(~has_ended | (paths["word"] == 0))
        budget -= int(np.diff(graph.offsets)[paths["state"]].sum())
        if not paths.size or budget < 0:
            break
    if paths.size:
        raise DataError(_UNREADABLE)
    paths = np.concatenate(done)
    paths = paths.take(np.unique(_mixed(paths["hash"], paths["word"]), return_index=True)[1])
    return paths, _spellings(np.concatenate(nodes), paths["node"]), np.concatenate(owing)


def _mixed(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    hashes = (hashes + values.astype(np.uint64)) * _HASH
    return hashes ^ hashes >> np.uint64(29)


def _spellings(nodes: np.ndarray, lasts: np.ndarray) -> list[list[int]]:
    spellings: list[list[int]] = [[]] * len(lasts)
    which, rows = np.arange(len(lasts)), np.empty((len(lasts), 0), np.int32)
    while which.size:
        rows, lasts = np.column_stack([nodes[lasts, 1], rows]), nodes[lasts, 0]
        for place, row in zip(which[lasts == 0].tolist(), rows[lasts == 0].tolist(), strict=True):
            spellings[place] = row
        which, rows, lasts = which[lasts > 0], rows[lasts > 0], lasts[lasts > 0]
    return spellings


def _with_probabilities(
    graph: Fst, is_hub: np.ndarray, places: _Places, pause: int, silence: Silence
) -> tuple[np.ndarray, list[list[int]], list[tuple], Silence]:
    """As `_follow`, with each path's figures for an `Entry`. Rows are for silence, and then for none."""
    onward, hubs = _ways_to_a_word(graph, is_hub, pause)
    labels, targets = graph.arcs["ilabel"], graph.arcs["nextstate"]
    ends = targets[
        (places.ends[labels] | (labels == 0) & (graph.arcs["olabel"] > 0)) & (targets != graph.sources)
    ]
    ends = ends[np.isfinite(onward[1, ends])]
    if not ends.size or not np.isfinite(onward[1, graph.start]):
        raise DataError(_UNREADABLE)
    # Not from the start, since some versions of Kaldi swap the two kinds of state there.
    has_silence, loops = np.isfinite(onward[0, graph.start]), hubs[:, ends[0]]
    paths, spellings, _ = _follow(graph, loops[[0 if has_silence else 1]], places)
    costs = paths["cost"] + onward[1, paths["state"]]
    if not paths.size or not np.isfinite(costs).all():
        raise DataError(_UNREADABLE)
    if not has_silence:
        probabilities = np.exp(_least_by_word(costs, paths["word"]) - costs).round(6).clip(1e-6)
        return paths, spellings, [(value,) for value in probabilities.tolist()], silence

    others = _follow(graph, loops[1:], places)[0]
    finals = graph.final[[*loops, graph.start if is_hub[graph.start] else loops[1]]].astype(float)
    before = np.stack([costs, np.resize(others["cost"] + onward[1, others["state"]], len(costs))])
    if not np.array_equal(others["hash"], paths["hash"]) or not (
        np.isfinite(finals).all() and np.isfinite(before + onward[0, paths["state"]]).all()
    ):
        raise DataError(_UNREADABLE)
    odds = onward[0, paths["state"]] - onward[1, paths["state"]]
    constant = np.median(before[0] - before[1])
    before[0] -= constant
    before -= np.logaddexp(0, -odds - constant)
    chances = 1 / (1 + np.exp(odds + constant))
    overall = float(np.median(chances))
    costs = -np.logaddexp(np.log(overall) - before[0], np.log1p(-overall) - before[1])
    costs -= _least_by_word(costs, paths["word"])
    first = onward[:, graph.start] + [constant, finals[2] - finals[1]]  # words may leave the start itself
    total = np.logaddexp(*-first)
    last = finals[:2] - [constant, 0] - total
    sentence = Pauses(float(np.exp(-first[0] - total)), *np.exp(-last).tolist())
    columns = np.column_stack([np.exp(-costs), chances, *np.exp(costs - before)]).round(6).clip(1e-6)
    departures = [*(columns[:, 1:] / [overall, 1, 1]).T, np.divide(sentence, [overall, 1, 1])]
    if all(np.abs(np.log(values)).max() < _SAME for values in departures):
        figures = [(value,) for value in columns[:, 0].tolist()]
        return paths, spellings, figures, Silence(silence.phone, round(overall, 3))
    with_pauses = [(row[0], Pauses(*row[1:])) for row in columns.tolist()]
    return paths, spellings, with_pauses, Silence(silence.phone, overall, sentence)


def _ways_to_a_word(graph: Fst, is_hub: np.ndarray, pause: int) -> tuple[np.ndarray, np.ndarray]:
    """[through silence or not, state]: the cost of getting to a state where words start, and that state."""
    costs, hubs = np.full((2, graph.num_states), np.inf), np.tile(np.arange(graph.num_states), (2, 1))
    costs[1, is_hub] = 0
    labels, is_unlabelled = graph.arcs["ilabel"], graph.arcs["olabel"] == 0
    for row, source_row, label in ((1, 1, 0), (0, 1, pause), (0, 0, 0)):
        part = fst_ops.keep_arcs(graph, is_unlabelled & (labels == label))
        sources, arcs = part.sources, part.arcs
        while sources.size:
            found = (costs[row, sources] == np.inf) & (costs[source_row, arcs["nextstate"]] < np.inf)
            if not found.any():
                break
            targets = arcs["nextstate"][found]
            costs[row, sources[found]] = arcs["weight"][found] + costs[source_row, targets]
            hubs[row, sources[found]] = hubs[source_row, targets]
    return costs, hubs


def _least_by_word(costs: np.ndarray, words: np.ndarray) -> np.ndarray:
    _, which = np.unique(words, return_inverse=True)
    least = np.full(len(costs), np.inf)
    np.minimum.at(least, which, costs)
    return least[which]
