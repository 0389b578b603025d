"""A training stage's whole state in one file, and the signals that ask for it to be saved.

The file is a NumPy archive. Each checkpoint replaces the last in one rename, so there is always exactly one.
"""

import signal
import threading
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from chain.errors import FormatError
from chain.io.files import open_output

_TRAINER = "trainer/"


@dataclass
class Checkpoint:
    """`step` minibatches are done, which also fixes the place in the data and in the schedules.

    trainer: its parameters, statistics, natural-gradient and random state.
    round_start: the weights when this round began. weight_sum: over the `num_averaged` models so far.
    """

    step: int = 0
    seconds: float = 0.0
    num_averaged: int = 0
    trainer: dict[str, np.ndarray] = field(default_factory=dict)
    round_start: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    weight_sum: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float64))

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {name: value for name, value in vars(self).items() if name != "trainer"}
        arrays |= {_TRAINER + name: array for name, array in self.trainer.items()}
        with open_output(path) as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with zipfile.ZipFile(path) as members:
                if members.testzip():  # before any array's size is believed
                    raise ValueError("a checksum differs")
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                return cls(
                    int(archive["step"]),
                    float(archive["seconds"]),
                    int(archive["num_averaged"]),
                    {key.removeprefix(_TRAINER): archive[key] for key in archive if key.startswith(_TRAINER)},
                    archive["round_start"],
                    archive["weight_sum"],
                )
        except PermissionError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError):
            raise FormatError(f"{path}: is damaged; remove it to train this stage from its start") from None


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
