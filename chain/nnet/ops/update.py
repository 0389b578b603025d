"""From preconditioned gradients to new weights and statistics, for all layers at once and with no host sync.

Each layer's step follows `chain.nnet.controls.Rule`. Max-change then caps the norm of what would be added,
first for each layer and then for all together. A step that is not finite changes nothing, and is counted.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from chain.nnet.buffers import padded
from chain.nnet.controls import Controls, Rule
from chain.nnet.executor import KERNELS, Executor, Launch, Op, in_turn, upload_records
from chain.nnet.ops.basic import BLOCK, block_record
from chain.nnet.ops.preconditioner import GAMMA, Side
from chain.nnet.parameters import Layer, Parameters
from chain.nnet.statistics import Statistics
from cudamatrix.device import Array, Device
from cudamatrix.kernel import ceil_div, load_kernel
from cudamatrix.matrix import CuMatrix

SOURCE = KERNELS / "update.cu"
STEPS, SKIPPED, GLOBAL_LIMITS, LAYER_LIMITS = range(4)  # entries of `Update.counts`; the last is one a layer

_CHUNK = np.dtype([("offset", "i8"), ("size", "i4"), ("layer", "i4")])
_LAYER = np.dtype([("gammas", "u8", 2), ("chunks", "i4", 2), ("l2_regularize", "f4"), ("max_change", "f4")])
_PACKING = np.dtype([("operand", BLOCK), ("offset", "i8"), ("sizes", "i4", 4)])
_CHUNK_SIZE, _THREADS = 8192, 256


@dataclass(eq=False)
class Update(Op):
    """`steps` is laid out like the weights, and is the gradient itself unless there is momentum."""

    parameters: Parameters
    sides: dict[str, tuple[Side, Side]]
    statistics: Statistics
    decay: Array
    controls: Controls
    steps: Array
    max_change: float
    counts: Array

    def bind(self, executor: Executor) -> Launch:
        return self._on_gpu(executor.device) if executor.device.is_gpu else self._on_cpu

    def _on_gpu(self, device: Device) -> Launch:
        parameters, statistics, rule = self.parameters, self.statistics, self.controls.rule
        chunks, count = _chunks(parameters), len(parameters.trainable)
        bounds = np.searchsorted(chunks["layer"], np.arange(count + 1))
        records = np.zeros(count, _LAYER)
        for index, (name, layer) in enumerate(parameters.trainable.items()):
            gammas = [side.summary[GAMMA:].data.ptr for side in self.sides.get(name, ())] or [0, 0]
            records[index] = (
                gammas,
                bounds[index : index + 2],
                layer.component.l2_regularize,
                layer.component.max_change,
            )
        layers, squares, factors = (
            upload_records(device, records),
            device.empty(len(chunks)),
            device.empty(count + 1),
        )
        form = upload_records(device, chunks), layers, rule, self.controls.learning_rates
        limit = layers, count, rule, float(self.max_change), squares, factors, self.counts
        size = statistics.running.size
        commit = statistics.running, statistics.batch, self.decay, size, rule, factors[count:]
        arrays = parameters.weights, parameters.gradient, self.steps
        mixes, is_stored = device.empty((count, 2)), self.steps is not parameters.gradient
        return in_turn(
            partial(load_kernel(SOURCE, "form_steps"), len(chunks), _THREADS, *form, *arrays, squares, mixes),
            partial(load_kernel(SOURCE, "limit_steps"), 1, 1024, *limit),
            apply_steps(device, parameters, factors, self.steps, None if is_stored else mixes),
            partial(load_kernel(SOURCE, "commit_statistics"), ceil_div(size, _THREADS), _THREADS, *commit),
        )

    def _on_cpu(self) -> None:
        rule = Rule(*self.controls.rule.tolist())
        with np.errstate(all="ignore"):
            norms = abs(rule.scale) * np.sqrt(self._form_steps(rule))
            limits = rule.max_change_scale * np.array(
                [x.component.max_change for x in self.parameters.trainable.values()]
            )
            factors = np.where((limits > 0) & (norms > limits), limits / norms, 1.0)
            norm, limit = np.linalg.norm(factors * norms), rule.max_change_scale * self.max_change
        self.counts[STEPS] += 1
        if not np.isfinite(norm):
            self.counts[SKIPPED] += 1
            self.parameters.gradient[:] = self.steps[:] = 0
            return
        self.counts[GLOBAL_LIMITS] += 0 < limit < norm
        self.counts[LAYER_LIMITS:] += factors < 1
        factors *= rule.scale * (limit / norm if 0 < limit < norm else 1)
        _apply_steps(self.parameters, factors, self.steps)
        self.statistics.running += self.statistics.batch
        self.statistics.running *= self.decay if rule.decay_statistics else 1

    def _form_steps(self, rule: Rule) -> list[float]:
        squares = []
        for (name, layer), rate in zip(
            self.parameters.trainable.items(), self.controls.learning_rates, strict=True
        ):
            gamma = np.prod([side.summary[GAMMA] for side in self.sides.get(name, ())])
            step = self.steps[layer.offset :][: layer.weights.size].reshape(layer.weights.shape)
            layer.gradient *= np.float32(rate * gamma)
            layer.gradient -= (
                np.float32(2 * rate * rule.l2_scale * layer.component.l2_regularize) * layer.weights
            )
            if rule.momentum:
                step *= np.float32(rule.momentum)
                step += layer.gradient
            squares.append(np.vecdot(step, step).sum(dtype=np.float64))
        return squares


def apply_steps(
    device: Device, parameters: Parameters, factors: Array, steps: Array, mixes: Array | None = None
) -> Launch:
    """weights += factor * steps for each trainable layer. One more factor follows; 0 there cancels all.

    On a GPU it also packs the weights that it changes.
    mixes: on a GPU, for each layer, the step as so much of `steps` and so much of the weights.
    """
    if not device.is_gpu:
        return partial(_apply_steps, parameters, factors, steps)
    chunks = _chunks(parameters)
    args = (
        upload_records(device, chunks),
        upload_records(device, np.array([*map(_packing, parameters.trainable.values())], _PACKING)),
        factors,
        len(factors) - 1,
        parameters.weights,
        parameters.gradient,
        steps,
        mixes,
    )
    return partial(load_kernel(SOURCE, "apply_steps"), len(chunks), _THREADS, *args)


def _packing(layer: Layer) -> tuple[object, ...]:
    """`Layer.weight_copies` as the kernel wants it."""
    shape = layer.shape
    cols = (layer.component.input_dim, shape.cols) if layer.multiplies_first else (shape.stride, shape.stride)
    return block_record(CuMatrix(layer.operand)), layer.offset, (shape.stride, *cols, padded(shape.rows))


def _apply_steps(parameters: Parameters, factors: np.ndarray, steps: np.ndarray) -> None:
    for layer, factor in zip(parameters.trainable.values(), factors, strict=False):
        if factor:
            layer.weights += np.float32(factor) * steps[layer.offset :][: layer.weights.size].reshape(
                layer.weights.shape
            )


def _chunks(parameters: Parameters) -> np.ndarray:
    records = [
        (layer.offset + start, min(_CHUNK_SIZE, layer.weights.size - start), index)
        for index, layer in enumerate(parameters.trainable.values())
        for start in range(0, layer.weights.size, _CHUNK_SIZE)
    ]
    return np.array(records, _CHUNK)
