"""The chain objective as a PyTorch loss: our kernels, on torch's memory and current stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch

from chain.errors import OptionError
from chain.graph.supervision import Supervision
from chain.objective.den_graph import DenominatorGraph
from chain.objective.numerator_batch import NumeratorBatch
from chain.objective.objective import ChainObjective
from chain.objective.options import ChainTrainingOptions
from cudamatrix.device import Array, Shape
from cudamatrix.errors import DeviceError, ShapeError
from cudamatrix.matrix import CuMatrix

__all__ = ["ChainLoss"]

_TYPES = {np.float32: torch.float32, np.float64: torch.float64, np.int32: torch.int32}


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
                or len(tensor) != count
                or tensor.shape[1] < frames
            ):
                raise ShapeError(
                    f"got a tensor {list(tensor.shape)}, but the supervision needs [N, T, pdfs] = "
                    f"[{count}, {frames}, {supervision.label_dim}]"
                )
        batch = NumeratorBatch.from_supervision(supervision)
        self.graph.check(batch)
        scores = output if output.shape[1] == frames else output[:, :frames]
        wanted = torch.is_grad_enabled() and output.requires_grad, xent_output is not None
        objective, self.totals, posteriors = _Objective.apply(scores.float(), self, batch, *wanted)
        if xent_output is not None:
            log_probs = torch.where(posteriors != 0, xent_output[:, :frames].float(), 0)
            objective = objective + self.opts.xent_regularize * (posteriors * log_probs).sum()
        weight = self.totals[2]
        return (-objective / weight.where(weight != 0, 1) if reduction == "mean" else -objective).float()


class _Objective(torch.autograd.Function):
    """(objf + l2_term, totals, numerator posteriors or None). The derivative is found along with them."""

    @staticmethod
    def forward(
        ctx: Any,
        output: torch.Tensor,
        loss: ChainLoss,
        batch: NumeratorBatch,
        with_deriv: bool,
        with_posteriors: bool,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        batch_major = not output.transpose(0, 1).is_contiguous()
        output = output.contiguous() if batch_major else output
        deriv, posteriors = (
            torch.empty_like(output) if want else None for want in (with_deriv, with_posteriors)
        )

        def matrix(tensor: torch.Tensor) -> CuMatrix:
            return CuMatrix(_view(tensor, (batch.num_sequences * batch.num_frames, tensor.shape[2])))

        def allocate(shape: Shape, dtype: type) -> Array:
            return _view(output.new_empty(shape, dtype=_TYPES[dtype]), shape, dtype)

        data = torch.from_numpy(batch.data)
        if output.is_cuda:
            data = data.pin_memory().to(output.device, non_blocking=True)
        with _current_stream(output.device):
            scores, sizes = matrix(output), (batch.num_sequences, batch.num_frames, batch.capacity)
            objective = ChainObjective(
                loss.opts, loss.graph, scores.device, *sizes, allocate, batch_major=batch_major
            )
            results = (None if tensor is None else matrix(tensor) for tensor in (deriv, posteriors))
            objective.run(_view(data, len(data), np.int32), scores, *results)
            totals = torch.from_dlpack(objective.totals)
        ctx.save_for_backward(deriv)
        ctx.mark_non_differentiable(*(t for t in (totals, posteriors) if t is not None))
        ctx.set_materialize_grads(False)
        return totals[0] + totals[1], totals, posteriors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor, *_: None) -> tuple[torch.Tensor | None, ...]:
        (deriv,) = ctx.saved_tensors
        return deriv * gradient.float(), None, None, None, None


def _view(tensor: torch.Tensor, shape: Shape, dtype: type = np.float32) -> Array:
    """A dense tensor's memory, in the order in which it lies. DLPack would negotiate streams each time."""
    if not tensor.is_cuda:
        return tensor.detach().as_strided([tensor.numel()], [1]).numpy().reshape(shape)
    import cupy

    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, tensor.get_device())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


@contextmanager
def _current_stream(device: torch.device) -> Iterator[None]:
    """Makes CuPy's device and stream torch's."""
    if device.type == "cpu":
        yield
        return
    if device.type != "cuda":
        raise DeviceError(
            f"ChainLoss runs on the CPU or on CUDA, not on {device.type}; move the output there"
        )
    try:
        import cupy
    except ImportError:
        raise DeviceError(
            "ChainLoss needs CuPy on a GPU; install this package's extra cuda12 or cuda13"
        ) from None
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(_Stream(device)):
        yield


class _Stream:
    """Torch's current stream under the CUDA stream protocol, which older releases of torch lack."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream.cuda_stream
