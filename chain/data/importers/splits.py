"""Holding out dev and test sets that say how a model does on new speakers and new sentences."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

from chain.data.data_dir import Utterance

logger = logging.getLogger(__name__)

Splits = dict[str, list[Utterance]]

SHARE, MAX_SECONDS = 0.05, 2 * 3600  # of each held-out set

_MOST_FOR_ONE, _MOST_FOR_BOTH = 0.35, 0.42  # shares that whole speakers may take, where all of them are large
_FEW_SECONDS = 240  # a few utterances that are longer than this in all are better cut first
_LEAST_LEFT, _MOST_LOST = 0.25, 0.1  # of a held-out set and of training, when shared sentences are dropped

# What is kept whole, in the order of preference.
_UNITS: dict[str, Callable[[Utterance], Hashable]] = {
    "speaker": lambda u: u.speaker,
    "recording": lambda u: u.recording,
    "sentence": lambda u: u.words,
    "utterance": lambda u: u.key,
}


def hold_out(splits: Splits, seconds: Mapping[str, float], seed: int) -> tuple[Splits, list[Utterance]]:
    """Take the empty ones of dev and test from train. Also returns what was dropped for its sentence."""
    wanted = [name for name in ("test", "dev") if not splits[name]]
    splitter = _Splitter(splits["train"], seconds, seed)
    for unit, by in _UNITS.items() if wanted else ():
        is_one_utterance = len(set(map(by, splitter.train))) == len(splitter.train)
        if is_one_utterance and unit in ("speaker", "recording"):
            continue
        if chosen := splitter.choose(wanted, unit):
            logger.info("Held out %s by %s", " and ".join(wanted[::-1]), unit)
            taken = {u.key for part in chosen.values() for u in part}
            splits = splits | chosen | {"train": [u for u in splitter.train if u.key not in taken]}
            return splits, [u for name in wanted for u in splitter.drop_shared(splits, name)]
    if wanted:
        logger.warning("There are too few utterances to hold out %s", " and ".join(wanted[::-1]))
    return splits, []


class _Splitter:
    def __init__(self, train: list[Utterance], seconds: Mapping[str, float], seed: int) -> None:
        self.train, self._seconds, self._seed = train, seconds, seed
        self._total = self._size(train)

    def choose(self, wanted: list[str], unit: str) -> Splits:
        """Nothing if the units are too few or too large. Dev and test may have to share a speaker."""
        groups, chosen = self._groups(self.train, unit), {}
        target = min(SHARE * self._total, MAX_SECONDS)
        for name in wanted:
            chosen[name] = self._take(groups, target)
        shares = [self._size(part) / self._total for part in chosen.values()]
        if not chosen[wanted[0]]:
            return {}
        if groups and (sum(shares) <= _MOST_FOR_BOTH or (unit == "utterance" and self._total < _FEW_SECONDS)):
            return chosen
        if unit != "speaker" or shares[0] > _MOST_FOR_ONE or len(wanted) < 2:
            return {}
        sentences = self._groups(spared := chosen[wanted[0]], "sentence")
        half = self._take(sentences, self._size(spared) / 2)
        return {wanted[0]: half, wanted[1]: [u for group in sentences for u in group]} if sentences else {}

    def drop_shared(self, splits: Splits, name: str) -> list[Utterance]:
        """Remove a held-out set's shared sentences from it, or else from train, if either can spare them."""
        ours = {u.words for u in splits[name]}
        shared = ours & {u.words for other, part in splits.items() if other != name for u in part}
        for side, least in ((name, _LEAST_LEFT), ("train", 1 - _MOST_LOST)):
            kept = [u for u in splits[side] if u.words not in shared]
            if self._size(kept) >= least * self._size(splits[side]):
                dropped, splits[side] = [u for u in splits[side] if u.words in shared], kept
                return dropped
        logger.warning("%d of the %d sentences of %s are in another set too", len(shared), len(ours), name)
        return []

    def _groups(self, utterances: list[Utterance], unit: str) -> list[list[Utterance]]:
        """In a random order, but with those first whose sentences nobody else says."""
        groups = defaultdict(list)
        for utterance in utterances:
            groups[_UNITS[unit](utterance)].append(utterance)
        sayers = Counter(words for group in groups.values() for words in {u.words for u in group})

        def order(group: list[Utterance]) -> tuple[int, bytes]:
            shared = sum(sayers[u.words] > 1 for u in group) / len(group)
            return int(4 * shared), hashlib.sha256(f"{self._seed} {group[0].key}".encode()).digest()

        return sorted(groups.values(), key=order)

    def _take(self, groups: list[list[Utterance]], target: float) -> list[Utterance]:
        """Remove groups that add up to about `target`: several small ones if possible, and at least one."""
        sizes, numbers, size = [self._size(group) for group in groups], set(), 0.0
        for largest in (target / 3, 0.8 * target, 1.5 * target):
            for number, more in enumerate(sizes):
                if (
                    size < target
                    and more <= largest
                    and size + more <= 1.5 * target
                    and number not in numbers
                ):
                    numbers.add(number)
                    size += more
        if groups and size < target / 2:
            others = [number for number in range(len(groups)) if number not in numbers]
            numbers.update(sorted(others, key=sizes.__getitem__)[:1])
        taken = [u for number in sorted(numbers) for u in groups[number]]
        groups[:] = [group for number, group in enumerate(groups) if number not in numbers]
        return taken

    def _size(self, utterances: list[Utterance]) -> float:
        return sum(self._seconds[u.key] for u in utterances)
