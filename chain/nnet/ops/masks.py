"""The random masks of dropout and SpecAugment, with Kaldi's distributions.

Each number is a hash of the step's seed, the component, a row and an index. So there is no generator to save,
both halves of a backstitch step see the same masks, and the CPU draws the same ones as a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from chain.nnet.buffers import View
from chain.nnet.components.dropout import (
    DropoutComponent,
    GeneralDropoutComponent,
    SpecAugmentTimeMaskComponent,
)
from chain.nnet.executor import KERNELS, Executor, Launch, Op, upload_records
from chain.nnet.ops.basic import BLOCK, block_record
from cudamatrix.device import Array
from cudamatrix.kernel import ceil_div, load_kernel

MaskComponent = DropoutComponent | GeneralDropoutComponent | SpecAugmentTimeMaskComponent

_MASK = np.dtype([("values", BLOCK), ("proportion", "u8"), ("settings", "i4", 4)])


class Kind(IntEnum):
    CONTINUOUS = 0  # uniform in [1 - 2p, 1 + 2p]
    RESCALED = 1  # 0 with probability p, else 1 / (1 - p)
    ELEMENTS = 2  # 0 with probability p, else 1
    FRAMES = 3  # the same, for whole rows
    BANDS = 4  # one cyclic band of columns, cut into more by reflections
    RUNS = 5  # kept and zeroed runs of frames in turn


class Recipe(NamedTuple):
    kind: Kind
    longest_zeroed: int = 0
    other: int = 0  # the number of regions for BANDS, the longest kept run for RUNS

    @classmethod
    def of(cls, component: MaskComponent) -> Recipe:
        if isinstance(component, SpecAugmentTimeMaskComponent):
            longest, share = component.time_mask_max_frames, component.zeroed_proportion
            return cls(Kind.RUNS, longest, max(1, int(longest * (1 - share) / share)))
        if isinstance(component, DropoutComponent):
            return cls(Kind.FRAMES if component.dropout_per_frame else Kind.ELEMENTS)
        if component.specaugment_max_proportion:
            widest = int(component.block_dim * component.specaugment_max_proportion + 0.5)
            return cls(Kind.BANDS, widest, component.specaugment_max_regions)
        return cls(Kind.CONTINUOUS if component.continuous else Kind.RESCALED)


def proportion_of(component: MaskComponent) -> float:
    """How much the component masks in training; 0 if it is the identity."""
    if isinstance(component, SpecAugmentTimeMaskComponent):
        return component.zeroed_proportion
    if isinstance(component, GeneralDropoutComponent) and component.specaugment_max_proportion:
        return component.specaugment_max_proportion
    return component.dropout_proportion


class Drawing(NamedTuple):
    values: View
    recipe: Recipe
    identity: int
    proportion: Array  # float64 (1,), on the device


@dataclass(eq=False)
class DrawMasks(Op):
    drawings: Sequence[Drawing]
    num_sequences: int
    seed: Array  # float64 (1,), on the device: an integer below 2**32

    def sources(self) -> list[View]:
        return []

    def bind(self, executor: Executor) -> Launch:
        matrices = [executor.matrix(drawing.values) for drawing in self.drawings]
        pairs = list(zip(matrices, self.drawings, strict=True))
        if executor.device.is_gpu:
            records = [
                (block_record(m), d.proportion.data.ptr, (d.recipe.kind, d.identity, *d.recipe[1:]))
                for m, d in pairs
            ]
            table = upload_records(executor.device, np.array(records, _MASK))
            grid = min(ceil_div(max(m.array.size for m in matrices), 1024), 1024), len(pairs)
            kernel = load_kernel(KERNELS / "masks.cu", "draw_masks")
            return partial(kernel, grid, 256, table, self.seed, self.num_sequences)

        def run() -> None:
            for matrix, drawing in pairs:
                key = _mix(self.seed.astype(np.uint32) + _mix(np.array([drawing.identity], np.uint32)))
                p = np.float32(drawing.proportion[0])
                matrix.array[:] = _mask(drawing.recipe, key, p, matrix.shape, self.num_sequences)

        return run


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return x ^ x >> 15


def _draw(key: np.ndarray, rows: int, count: int) -> np.ndarray:
    return _mix(_mix(key + np.arange(rows, dtype=np.uint32))[:, None] + np.arange(count, dtype=np.uint32))


def _uniform(bits: np.ndarray) -> np.ndarray:
    return (bits >> 8).astype(np.float32) * np.float32(2**-24)


def _mask(
    recipe: Recipe, key: np.ndarray, p: np.float32, shape: tuple[int, int], sequences: int
) -> np.ndarray:
    rows, cols = shape
    if recipe.kind == Kind.BANDS:
        return _bands(recipe, _draw(key, rows, 1 + recipe.other).astype(int), cols)
    if recipe.kind == Kind.RUNS:
        return _runs(recipe, _draw(key, sequences, 2 + rows // sequences), p).T.reshape(rows, 1)
    u = _uniform(_draw(key, rows, 1 if recipe.kind == Kind.FRAMES else cols))
    if recipe.kind == Kind.CONTINUOUS:
        return 1 + p * (4 * u - 2)
    return (u >= p) / (1 - p) if recipe.kind == Kind.RESCALED and p < 1 else u >= p


def _bands(recipe: Recipe, bits: np.ndarray, dim: int) -> np.ndarray:
    col, half = np.arange(dim)[None], dim // 2
    for region in range(recipe.other - 1, 0, -1):
        start = bits[:, [1 + region]] % dim
        place = (col - start) % dim
        reflected = (place <= half) & (np.minimum(place, half - place) < half // 2)
        col = np.where(reflected, (start + half - place) % dim, col)
    return (col - bits[:, [1]] % dim) % dim >= bits[:, [0]] % (recipe.longest_zeroed + 1)


def _runs(recipe: Recipe, bits: np.ndarray, p: np.float32) -> np.ndarray:
    """(sequences, frames). Even runs are kept; the first of them is there with probability p."""
    sequences, frames = len(bits), bits.shape[1] - 2
    lengths = 1 + bits[:, 1:] % np.where(np.arange(frames + 1) % 2, recipe.longest_zeroed, recipe.other)
    lengths[:, 0] *= _uniform(bits[:, 0]) < p
    changes = np.zeros((sequences, frames + 1), int)
    changes[np.arange(sequences)[:, None], np.minimum(lengths.cumsum(axis=1), frames)] = 1
    return changes[:, :frames].cumsum(axis=1) % 2 == 0
