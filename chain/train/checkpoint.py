"""A training stage's whole state in one file, and the signals that ask for it to be saved.

The file is a NumPy archive. Each checkpoint replaces the last in one rename, so there is always exactly one.
"""

import signal
import threading
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from chain.errors import FormatError
from chain.io.files import open_output

Arrays = dict[str, np.ndarray]


@dataclass
class Checkpoint:
    """`step` minibatches are done, which also fixes the place in the data and in the schedules.

    trainer: its parameters, statistics, natural-gradient and random state.
    round_start: the parameters when this round began. sums: those of the `num_averaged` models so far.
    """

    step: int = 0
    seconds: float = 0.0
    num_averaged: int = 0
    trainer: Arrays = field(default_factory=dict)
    round_start: Arrays = field(default_factory=dict)
    sums: Arrays = field(default_factory=dict)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        for name, value in vars(self).items():
            arrays |= (
                {f"{name}/{key}": a for key, a in value.items()} if isinstance(value, dict) else {name: value}
            )
        with open_output(path) as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path) as archive:
                checkpoint = cls(
                    int(archive["step"]), float(archive["seconds"]), int(archive["num_averaged"])
                )
                for entry in archive:
                    name, _, key = entry.partition("/")
                    if key:
                        vars(checkpoint)[name][key] = archive[entry]
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            raise FormatError(f"{path}: is damaged; remove it to train this stage from its start") from None
        return checkpoint


class DeferredSignals:
    """Holds SIGTERM and SIGINT back while in its block; they take their usual effect when it is left."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.received is not None:
            signal.raise_signal(self.received)

    def _receive(self, number: int, frame: object) -> None:
        self.received = number
