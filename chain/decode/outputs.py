"""The network's outputs for whole utterances.

Utterances are cut into chunks of one width, and chunks of any utterances fill a batch, so a few shapes serve
all lengths. As in Kaldi, the first and last frames are repeated for context, and each chunk gets the i-vector
of its middle frame. Without i-vectors the outputs do not depend on the width.
"""

import functools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chain.data.features import NetworkInput
from chain.errors import ChainError, DataError
from chain.nnet.device_nnet import Precision
from chain.nnet.forward import Forward
from chain.nnet.inputs import NnetInput
from chain.nnet.nnet import Nnet
from cudamatrix.device import Device

FRAMES_PER_CHUNK = 150
_CHUNKS_PER_BATCH = {False: 16, True: 128}  # on the CPU and on a GPU


@dataclass
class _Pending:
    item: NetworkInput
    scores: np.ndarray
    chunks_left: int


class _Chunk(NamedTuple):
    utterance: _Pending
    first: int  # output frame


class OutputComputer:
    """A chunk has `width` output frames, and takes the frames at `input_times` from its first.

    One object serves any number of threads. They take turns on a GPU, and run side by side on the CPU.
    """

    def __init__(
        self,
        nnet: Nnet,
        device: Device,
        frame_subsampling_factor: int = 3,
        frames_per_chunk: int = FRAMES_PER_CHUNK,
        *,
        precision: Precision = "auto",
    ) -> None:
        self._new_forward = functools.partial(Forward, nnet, device, precision)
        self._idle, self._device = [self._new_forward()], device
        self._turn = threading.Lock() if device.is_gpu else nullcontext()
        self._factor = frame_subsampling_factor
        self.width = -(-frames_per_chunk // self._factor)
        self._batch_size = _CHUNKS_PER_BATCH[device.is_gpu]
        self._num_pdfs = nnet.dim("output")
        self._takes_ivectors = "ivector" in nnet.nodes
        self._output_times = np.arange(self.width) * self._factor
        left, right = nnet.context()
        self.input_times = np.arange(-left, self._output_times[-1] + right + 1)

    def compute(self, inputs: Iterable[NetworkInput]) -> Iterator[tuple[NetworkInput, np.ndarray]]:
        """Each input, in order, with its float32 outputs (ceil(frames / factor), pdfs)."""
        pending: deque[_Pending] = deque()
        batch: list[_Chunk] = []
        for item in inputs:
            num_frames = -(-len(item.features) // self._factor)
            firsts = range(0, num_frames, self.width)
            pending.append(_Pending(item, np.empty((num_frames, self._num_pdfs), np.float32), len(firsts)))
            for first in firsts:
                batch.append(_Chunk(pending[-1], first))
                if len(batch) >= self._batch_size:
                    self._run(batch)
                    batch = []
            yield from _finished(pending)
        self._run(batch)
        yield from _finished(pending)

    def between(self, item: NetworkInput, first: int, end: int) -> np.ndarray:
        """Those of `compute`'s output frames from `first` up to `end` that exist."""
        total = -(-len(item.features) // self._factor)
        firsts, parts = range(first - first % self.width, min(end, total), self.width), []
        for place in range(0, len(firsts), self._batch_size):
            parts += self._outputs([(item, start) for start in firsts[place : place + self._batch_size]])
        return _finite(item, np.concatenate(parts)[first - firsts[0] : min(end, total) - firsts[0]])

    def _run(self, batch: list[_Chunk]) -> None:
        """Batches are halved, from then on, if memory is short."""
        while batch:
            part = batch[: self._batch_size]
            try:
                self._run_whole(part)
                batch = batch[len(part) :]
            except self._device.out_of_memory:
                if self._batch_size == 1:
                    raise ChainError(
                        f"{self._device.name}: out of memory with one chunk; free some"
                    ) from None
                self._batch_size //= 2

    def run(self, features: Sequence[np.ndarray], ivectors: Sequence[np.ndarray], size: int) -> np.ndarray:
        """float32 (chunks, width, pdfs) from each chunk's inputs, in a batch that is padded to `size`."""
        padded = [place % len(features) for place in range(size)]
        inputs = {"input": NnetInput(self.input_times, np.stack([features[i] for i in padded], axis=1))}
        if self._takes_ivectors:
            inputs["ivector"] = NnetInput(np.zeros(1, int), np.stack([ivectors[i] for i in padded])[None])
        with self._turn:
            try:
                forward = self._idle.pop()
            except IndexError:
                forward = self._new_forward()
            try:
                return forward(inputs, self._output_times).swapaxes(0, 1)[: len(features)]
            finally:
                self._idle.append(forward)

    def _run_whole(self, batch: list[_Chunk]) -> None:
        outputs = self._outputs([(utterance.item, first) for utterance, first in batch])
        for scores, (utterance, first) in zip(outputs, batch, strict=True):
            rows = utterance.scores[first : first + self.width]
            rows[:] = scores[: len(rows)]
            utterance.chunks_left -= 1

    def _outputs(self, chunks: list[tuple[NetworkInput, int]]) -> list[np.ndarray]:
        features, ivectors = [], []
        for item, first in chunks:
            features.append(item.features.take(first * self._factor + self.input_times, axis=0, mode="clip"))
            if self._takes_ivectors:
                last = min(first + self.width, -(-len(item.features) // self._factor)) - 1
                ivectors.append(item.ivector_at((first + last) * self._factor // 2))
        return list(self.run(features, ivectors, 1 << (len(chunks) - 1).bit_length()))


def _finished(pending: deque[_Pending]) -> Iterator[tuple[NetworkInput, np.ndarray]]:
    while pending and not pending[0].chunks_left:
        done = pending.popleft()
        yield done.item, _finite(done.item, done.scores)


def _finite(item: NetworkInput, scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise DataError(
            f"{item.utterance.key}: the network's outputs are NaN or infinite; the model is damaged"
        )
    return scores
