"""Bandwidth of cudamatrix's operations on a GPU, beside a device copy, PyTorch and the original kernels.

    python -m benchmarks.ops [--originals FOLDER_OF_PTX_FILES]

Each figure is the fewest bytes that the operation must move, over the median time that it takes on the GPU.
The exit status is 1 if one of ours is slower than a rival or below 60% of the copy.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cudamatrix
from benchmarks.case import gpu_seconds
from benchmarks.ops_originals import Originals
from cudamatrix.device import Array, Device
from cudamatrix.errors import ChainError

Call = Callable[[], object]

_LEAST_SHARE_OF_COPY = 0.6
_NOISE = 0.02


@dataclass
class Case:
    """`original` and `torch` are called only if that rival is present."""

    name: str
    bytes: int
    ours: Call
    original: Call
    torch: Call | None


def noise(gpu: Device, seed: int, *shape: int) -> Array:
    return gpu.xp.random.default_rng(seed).standard_normal(shape, np.float32)


def pooling_cases(gpu: Device, originals: Any, torch: Any) -> Iterator[Case]:
    window = {"kernel": (3, 3), "stride": (2, 2), "padding": (1, 1)}
    x, dy = noise(gpu, 0, 64, 64, 112, 112), noise(gpu, 1, 64, 64, 56, 56)
    index = cudamatrix.max_pool2d(x, **window)[1]
    if originals:
        pool = originals.pooling(x.shape, dy.shape, **window, count_include_pad=False)
        their_index = pool.max(x)[1]
    if torch:
        aten, settings = torch.ops.aten, list(window.values())
        tx, tdy, tindex = torch.from_dlpack(x), torch.from_dlpack(dy), torch.from_dlpack(index).long()
    moved = x.nbytes + dy.nbytes
    yield Case(
        "max pool forward",
        moved + index.nbytes,
        partial(cudamatrix.max_pool2d, x, **window),
        lambda: pool.max(x),
        lambda: aten.max_pool2d_with_indices(tx, *settings),
    )
    yield Case(
        "max pool backward",
        moved + index.nbytes,
        partial(cudamatrix.max_pool2d_backward, dy, index, x.shape, **window),
        lambda: pool.max_backward(dy, their_index),
        lambda: aten.max_pool2d_with_indices_backward(tdy, tx, *settings, (1, 1), False, tindex),
    )
    yield Case(
        "average pool forward",
        moved,
        partial(cudamatrix.avg_pool2d, x, **window),
        lambda: pool.average(x),
        lambda: aten.avg_pool2d(tx, *settings, False, False),
    )
    yield Case(
        "average pool backward",
        moved,
        partial(cudamatrix.avg_pool2d_backward, dy, x.shape, **window),
        lambda: pool.average_backward(dy),
        lambda: aten.avg_pool2d_backward(tdy, tx, *settings, False, False, None),
    )


def loss_cases(gpu: Device, originals: Any, torch: Any) -> Iterator[Case]:
    logits, scores = noise(gpu, 0, 6400, 6000), noise(gpu, 1, 6400, 6000)
    labels = (scores == scores.max(axis=1, keepdims=True)).astype(np.float32)
    if torch:
        x, target = torch.from_dlpack(logits), torch.from_dlpack(labels)
    ours = partial(cudamatrix.softmax_cross_entropy, logits, labels)
    yield Case(
        "cross-entropy gradient",
        3 * logits.nbytes,
        ours,
        lambda: originals.cross_entropy_grad(logits, labels),
        lambda: x.softmax(1).sub_(target),
    )
    yield Case(
        "cross-entropy loss",
        2 * logits.nbytes,
        partial(ours, compute_grad=False),
        lambda: originals.cross_entropy_loss(logits, labels),
        lambda: torch.nn.functional.cross_entropy(x, target, reduction="sum"),
    )
    yield Case(
        "cross-entropy accuracy",
        2 * logits.nbytes,
        partial(ours, compute_grad=False),
        lambda: originals.cross_entropy_correct(logits, labels),
        lambda: (x.argmax(1) == target.argmax(1)).sum(),
    )


def maximum_grad_cases(gpu: Device, originals: Any, torch: Any) -> Iterator[Case]:
    inputs = [noise(gpu, seed, 2**26) for seed in range(4)]

    def with_torch() -> object:
        a, b, c, d = map(torch.from_dlpack, inputs)
        total = a + b
        return torch.where(d <= c, 0.2 * total, total)

    ours = partial(cudamatrix.add_maximum_grad, *inputs)
    yield Case(
        "fused gradient", 5 * inputs[0].nbytes, ours, lambda: originals.add_maximum_grad(*inputs), with_torch
    )


def color_cases(gpu: Device, originals: Any, torch: Any) -> Iterator[Case]:
    """The original works in place, so it sees its own output from its second call on."""
    matrix = [[1.6, -0.4, -0.2, 0], [-0.3, 1.5, -0.2, 0], [0.1, -0.7, 1.6, 0]]
    common = {"matrix": matrix, "clip": (0.9, 0.5, 0.7), "blend": 0.6, "difference": True, "square": True}
    for layout, shape in ("planar", (3, 4320, 8192)), ("interleaved", (4320, 8192, 3)):
        for highlights in "blend", "rescale":
            image = gpu.xp.random.default_rng(0).integers(0, 65536, shape).astype(np.uint16)
            opts, interleaved = (
                cudamatrix.ColorOptions(**common, highlights=highlights),
                layout == "interleaved",
            )
            ours = partial(cudamatrix.color_matrix, image, opts, interleaved=interleaved)
            theirs = originals and partial(originals.color_in_place, image, opts, interleaved)
            yield Case(f"colour, {layout}, {highlights}", 2 * image.nbytes, ours, theirs, None)


def copy_bandwidth(gpu: Device) -> float:
    source, destination = noise(gpu, 0, 2**27), gpu.empty(2**27)
    return (
        2
        * source.nbytes
        / gpu_seconds(gpu, lambda: destination.data.copy_from_async(source.data, source.nbytes))
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--originals", type=Path, help="folder of the original kernels' PTX files")
    folder = parser.parse_args().originals
    gpu = cudamatrix.select_device("yes")
    originals = folder and Originals(gpu, folder)
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    copy = copy_bandwidth(gpu)
    print(f"{gpu.name}: a device copy moves {copy / 1e9:,.0f} GB/s\n")
    print("| Operation | Ours, GB/s | Of a copy | Original, GB/s | PyTorch, GB/s |")
    print("| --- | ---: | ---: | ---: | ---: |")
    missed = []
    for cases in pooling_cases, loss_cases, maximum_grad_cases, color_cases:
        for case in cases(gpu, originals, torch):
            ours = case.bytes / gpu_seconds(gpu, case.ours)
            calls = originals and case.original, torch and case.torch
            rivals = [case.bytes / gpu_seconds(gpu, call) if call else 0 for call in calls]
            cells = " | ".join(f"{rival / 1e9:,.0f}" if rival else "-" for rival in rivals)
            print(f"| {case.name} | {ours / 1e9:,.0f} | {ours / copy:.0%} | {cells} |")
            if ours < max(_LEAST_SHARE_OF_COPY * copy, (1 - _NOISE) * max(rivals)):
                missed.append(case.name)
    if missed:
        print(f"\nBelow target: {'; '.join(missed)}")
    return bool(missed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ChainError as error:
        sys.exit(str(error))
