"""The toolkit for PyTorch: the chain objective as a loss, and the minibatches to train with."""

from __future__ import annotations

import dataclasses
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from chain.batches.batching import make_buckets
from chain.data import augment
from chain.data.check import CheckOptions, check_data
from chain.data.data_dir import DataDir, Utterance
from chain.data.features import network_input
from chain.data.reading import compute_features, read_features
from chain.decode.model import needs_of
from chain.errors import DataError, OptionError
from chain.experiment.folder import Experiment
from chain.feat.cmvn import cmvn_stats
from chain.io.fst import Fst, read_fst
from chain.lang.lang import Lang
from chain.objective.batch_shape import BatchShape
from chain.objective.den_graph import DenominatorGraph
from chain.objective.loss import Loss, loss_head
from chain.objective.numerator_batch import NumeratorBatch
from chain.objective.options import ChainTrainingOptions
from chain.supervision.compiler import SupervisionCompiler
from chain.supervision.supervision import Supervision
from cudamatrix.device import Array
from cudamatrix.errors import DeviceError, ShapeError
from cudamatrix.workspace import Workspace

__all__ = ["ChainDataset", "ChainLoss"]

_NO_PATH = Fst.from_arcs([], [], [], [], [], [])
_TORCH_TYPES: dict[Any, Any] = {
    kind: getattr(torch, kind.__name__) for kind in (np.uint8, np.int32, np.float32, np.float64)
}
_NUMPY_TYPES = {theirs: np.dtype(ours) for ours, theirs in _TORCH_TYPES.items()}


class _PackedSupervision(Supervision):
    """One that keeps its packed form, so that a `DataLoader`'s workers can make that for the loss."""

    @cached_property
    def packed(self) -> NumeratorBatch:
        return NumeratorBatch.from_supervision(self)


class _Batch(NamedTuple):
    keys: list[str]
    features: torch.Tensor  # float32 [N, frames, feature_dim], padded with zeros
    lengths: torch.Tensor  # int64 [N]: input frames
    supervision: Supervision | None  # of ceil(lengths / frame_subsampling_factor) output frames


class ChainDataset(torch.utils.data.Dataset):
    """A data folder as batches of whole utterances of similar length: (keys, features, lengths, supervision).

    An item is a batch, so give `DataLoader` batch_size=None. It is made when it is asked for, and is always
    the same; torch's samplers shuffle the batches, and deal them evenly to ranks.

    exp_dir: of `chain-train`, with or without --prepare-only. It gives the graphs and the feature settings.
    lang_dir: None for data to decode, which needs no transcripts and gets no supervision.
    max_frames: input frames in a batch, with padding. A longer utterance is a batch of its own.
    perturb: take each utterance at speeds 0.9, 1 and 1.1, and at random volumes.
    seed: of the volumes and the dither.
    """

    def __init__(
        self,
        data_dir: str | Path,
        lang_dir: str | Path | None,
        exp_dir: str | Path,
        *,
        max_frames: int = 10_000,
        perturb: bool = False,
        seed: int = 0,
    ) -> None:
        if max_frames < 1:
            raise OptionError(f"max_frames={max_frames}: must be at least 1")
        data, lang = DataDir.read(Path(data_dir)), None if lang_dir is None else Lang.read(Path(lang_dir))
        self._experiment = experiment = Experiment.open(exp_dir, ["transitions", *needs_of(data)])
        self._seed, self.frame_subsampling_factor = seed, experiment.frame_subsampling_factor
        self.compiler = None if lang is None else _compiler(lang, experiment)
        self._stats: dict[str, np.ndarray] = {}
        checked = check_data(
            data,
            dataclasses.replace(experiment.front_end, ivectors=None),
            CheckOptions(),
            lang=lang,
            frame_subsampling_factor=self.frame_subsampling_factor,
            perturb=partial(augment.perturb, seed=seed) if perturb else None,
            keep=self._count if experiment.front_end.cmvn.mode == "speaker" else None,
            seed=seed,
        )
        if perturb and not checked.can_perturb:
            raise DataError(f"{data_dir}: perturbation needs audio, but the features come from feats.scp")
        self._front_end, self.feature_dim = checked.front_end, checked.feature_dim
        self._data = data = checked.copies
        frames = np.ceil([checked.num_frames[u.source_key] / u.speed for u in data.utterances])
        self._batches = [
            batch
            for bucket in make_buckets(np.arange(len(data)), frames, len(data), max_frames)
            for batch in np.array_split(bucket.examples, bucket.num_minibatches)
        ]

    @cached_property
    def den_graph(self) -> DenominatorGraph:
        """For `ChainLoss`. Its `num_pdfs` is the number of outputs that the network needs."""
        experiment = self._experiment
        return DenominatorGraph.read(experiment.path("den_fst"), experiment.transition_model.num_pdfs)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> _Batch:
        """A transcript that the phone LM forbids gets an empty graph, which the loss drops and counts."""
        utterances = [self._data.utterances[number] for number in self._batches[index]]
        features = [torch.tensor(self._features(u), dtype=torch.float32) for u in utterances]
        lengths, supervision = np.array([len(matrix) for matrix in features], np.int64), None
        if self.compiler is not None:
            graphs = [self.compiler.numerator(u.words or ()) or _NO_PATH for u in utterances]
            frames = -(-lengths // self.frame_subsampling_factor)
            num_pdfs = self.compiler.transition_model.num_pdfs
            supervision = _PackedSupervision.per_sequence(graphs, frames, num_pdfs)
            _ = supervision.packed
        padded = torch.nn.utils.rnn.pad_sequence(features, batch_first=True)
        return _Batch([u.key for u in utterances], padded, torch.from_numpy(lengths), supervision)

    def _count(self, utterance: Utterance, raw: np.ndarray) -> None:
        self._stats[utterance.speaker] = cmvn_stats(raw) + self._stats.get(utterance.speaker, 0)

    def _features(self, utterance: Utterance) -> np.ndarray:
        if self._data.has_features:
            raw = read_features(utterance)
        else:
            assert self._front_end.mfcc is not None
            raw = compute_features(utterance, self._front_end.mfcc, self._seed)
        return network_input(utterance, raw, self._front_end, self._stats.get(utterance.speaker)).features


def _compiler(lang: Lang, experiment: Experiment) -> SupervisionCompiler:
    experiment.require(["tree", "den_fst", "normalization"])
    experiment.check_phones(lang)
    normalization = read_fst(experiment.path("normalization"))
    return SupervisionCompiler(lang, experiment.tree, experiment.transition_model, normalization)


class ChainLoss(torch.nn.Module):
    """loss = -(objf + l2_term + xent_regularize * xent_objf), over the weight if the reduction is "mean".

    The weight is the number of frames used, times the supervision's weight. Padded frames and dropped
    sequences get a zero gradient. After a call, `totals` holds float64 (objf, l2_term, weight, dropped
    sequences) on the output's device. A call waits for the GPU only when it first uploads the graph.
    """

    def __init__(self, graph: DenominatorGraph, opts: ChainTrainingOptions | None = None) -> None:
        super().__init__()
        self.graph, self.opts = graph, opts or ChainTrainingOptions()
        self.totals: torch.Tensor | None = None

    def forward(
        self,
        output: torch.Tensor,
        supervision: Supervision,
        xent_output: torch.Tensor | None = None,
        reduction: Literal["mean", "sum"] = "mean",
    ) -> torch.Tensor:
        """output: [N, T, pdfs], unnormalised, of any float type. xent_output: the same, after log-softmax.

        T may exceed the supervision's number of frames, as padding.
        """
        if reduction not in ("mean", "sum"):
            raise OptionError(f'reduction={reduction!r}: choose "mean" or "sum"')
        count, frames = supervision.num_sequences, supervision.frames_per_sequence
        for tensor in (output, output if xent_output is None else xent_output):
            if (
                tensor.shape != output.shape
                or tensor.ndim != 3
                or tensor.shape[0] != count
                or tensor.shape[1] < frames
            ):
                raise ShapeError(
                    f"got a tensor {list(tensor.shape)}, but the supervision needs [N, T, pdfs] = "
                    f"[{count}, {frames}, {supervision.label_dim}]"
                )
            if tensor.device != output.device:
                raise DeviceError(
                    f"xent_output is on {tensor.device}, but output on {output.device}; move it"
                )
        self.graph.check_outputs(output.shape[2])
        shape = BatchShape(count, frames, batch_major=output.stride(0) >= output.stride(1))
        scores, xent = _dense(output, shape), None if xent_output is None else _dense(xent_output, shape)
        wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (scores, xent)]
        loss = Loss(self.opts, self.graph, shape, reduction == "mean")
        value, self.totals = _Function.apply(scores, xent, loss, supervision, wanted)
        return value


class _Function(torch.autograd.Function):
    """A `Loss`'s value and totals. wanted: whether each output needs its derivative."""

    @staticmethod
    def forward(
        ctx: Any,
        output: torch.Tensor,
        xent_output: torch.Tensor | None,
        loss: Loss,
        supervision: Supervision,
        wanted: list[bool],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.loss, ctx.supervision, ctx.wanted = loss, supervision, wanted
        value, totals = _evaluate(ctx, output, xent_output)
        ctx.save_for_backward(output)
        ctx.mark_non_differentiable(totals)
        ctx.set_materialize_grads(False)
        return value, totals

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: None) -> tuple[torch.Tensor | None, ...]:
        """It gives the derivatives away, so a second pass over a retained graph computes them again."""
        if torch.is_grad_enabled():
            raise OptionError("ChainLoss has no second derivative; call backward without create_graph")
        if ctx.pending is None:
            _evaluate(ctx, ctx.saved_tensors[0], None)
        (runner, sums, derivs), ctx.pending = ctx.pending, None
        runner.backward(ctx.loss, gradient, sums, *derivs)
        return *derivs, None, None, None


def _evaluate(
    ctx: Any, output: torch.Tensor, xent_output: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    loss, supervision = ctx.loss, ctx.supervision
    runner = _runner(output.device)
    derivs = [torch.empty_like(output) if want else None for want in ctx.wanted]
    sums = output.new_empty(2 * loss.shape.num_sequences, dtype=torch.float64)
    head = _head(runner, supervision.lengths.tobytes(), float(supervision.weight), loss.shape, loss.mean)
    shared = sums, head, output, *derivs
    runner.run((Loss.start, loss), *shared)
    if isinstance(supervision, _PackedSupervision):
        batch = supervision.packed.copy(supervision.weight, runner.outgoing)
    else:
        batch = NumeratorBatch.from_supervision(supervision, empty=runner.outgoing)
    loss.graph.check(batch)
    value, totals = output.new_empty(()), output.new_empty(4, dtype=torch.float64)
    numerators = runner.send(batch.data)
    runner.run((Loss.finish, loss, batch.capacity), numerators, xent_output, value, totals, *shared)
    ctx.pending = runner, sums, derivs
    return value, totals


def _dense(tensor: torch.Tensor, shape: BatchShape) -> torch.Tensor:
    """The shape's frames of [N, T, pdfs], in float32 and in its order in memory. Copied only if need be."""
    tensor = tensor if tensor.shape[1] == shape.num_frames else tensor[:, : shape.num_frames]
    tensor = tensor if tensor.dtype is torch.float32 else tensor.float()
    return tensor.contiguous() if shape.batch_major else tensor.transpose(0, 1).contiguous().transpose(0, 1)


@lru_cache(16)
def _head(runner: _Cpu, lengths: bytes, weight: float, shape: BatchShape, mean: bool) -> torch.Tensor:
    """Minibatches of chunks have few kinds, so those stay on the device."""
    head = loss_head(np.frombuffer(lengths, np.int32), shape.num_frames, weight, mean, runner.outgoing)
    return runner.send(head)


def _runner(device: torch.device) -> _Cpu:
    if device.type == "cpu":
        return _CPU
    if device.type != "cuda":
        raise DeviceError(
            f"ChainLoss runs on the CPU or on CUDA, not on {device.type}; move the output there"
        )
    return _cuda(device, torch._C._cuda_getCurrentRawStream(device.index))  # a `Stream` is slow to make


class _Cpu:
    """Runs a loss's steps on dense tensors. A step is a method, the loss, and any further first arguments."""

    def outgoing(self, size: int, dtype: type) -> np.ndarray:
        """A host array to fill and `send`."""
        return np.empty(size, dtype)

    def send(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array)

    def run(self, step: tuple[Any, ...], *tensors: torch.Tensor | None) -> None:
        step[0](*step[1:], np.empty, *map(self._array, tensors))

    def backward(self, loss: Loss, *tensors: torch.Tensor | None) -> None:
        loss.backward(*map(self._array, tensors))

    def _array(self, tensor: torch.Tensor | None) -> Array:
        return None if tensor is None else tensor.detach().as_strided([tensor.numel()], [1]).numpy()


class _Cuda(_Cpu):
    """The same on one of torch's streams, and in its memory.

    The host's time bounds a call. So a step that is replayed looks at nothing of a tensor but its address.
    """

    def __init__(self, device: torch.device, stream: int) -> None:
        try:
            from cudamatrix.gpu import open_gpu
        except ImportError:
            raise DeviceError(
                "ChainLoss needs CuPy on a GPU; install this package's extra cuda12 or cuda13"
            ) from None
        self._device, self._stream, self._gpu = device, stream, open_gpu(device.index)

    def outgoing(self, size: int, dtype: type) -> np.ndarray:
        """Its base is a pinned tensor, which torch keeps for the copy."""
        return torch.empty(size, dtype=_TORCH_TYPES[dtype], device="cpu", pin_memory=True).numpy()

    def send(self, array: Any) -> torch.Tensor:
        return array.base.to(self._device, non_blocking=True)

    def run(self, step: tuple[Any, ...], *tensors: torch.Tensor | None) -> None:
        method, loss, *first = step
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        work = method, *first, loss.opts, loss.shape, loss.mean, *map(bool, addresses)
        need = loss.graph.need(self._gpu, *work)
        memory = None if need.size is None else torch.empty(need.size, dtype=torch.uint8, device=self._device)

        def queue() -> None:
            scratch = []  # torch gives this memory only to later work on the same stream

            def allocate(shape: Any, dtype: type) -> Array:
                scratch.append(tensor := torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=self._device))
                return self._array(tensor).reshape(shape)

            workspace = Workspace(self._gpu, need, self._array(memory), allocate)
            workspace.run(partial(method, loss, *first, workspace.allocate, *map(self._array, tensors)))

        key = object() if memory is None else (need, memory.data_ptr(), *addresses)
        self._gpu.repeat_on(self._stream, key, queue)

    def backward(self, loss: Loss, *tensors: torch.Tensor | None) -> None:
        key = loss.shape, loss.graph.num_pdfs, *[None if t is None else t.data_ptr() for t in tensors]
        self._gpu.repeat_on(self._stream, key, lambda: loss.backward(*map(self._array, tensors)))

    def _array(self, tensor: torch.Tensor | None) -> Array:
        if tensor is None:
            return None
        return self._gpu.borrow(tensor.data_ptr(), tensor.numel(), _NUMPY_TYPES[tensor.dtype])


_CPU, _cuda = _Cpu(), cache(_Cuda)
