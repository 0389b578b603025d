"""Launchers for the compiled kernels that `cudamatrix`'s operations are compared with.

They are other people's PTX files, which this repository does not carry: pooling.ptx, cross_entropy.ptx,
fused_maximum_grad.ptx and color.ptx. Where one adds into its output, clearing that is part of the call.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from cudamatrix.color import ColorOptions
from cudamatrix.device import Array, Device
from cudamatrix.kernel import Kernel, ceil_div

_COLOR_PARAMETERS = np.dtype(
    {
        "names": ["mode", "size", "difference", "square", "interleaved", "gain", "matrix", "clip", "blend"],
        "formats": ["i4", "2i4", "i4", "i4", "i4", "f4", "(3,4)f4", "3f4", "f4"],
        "offsets": [4, 8, 20, 24, 40, 48, 64, 112, 124],
        "itemsize": 168,
    }
)


class Originals:
    def __init__(self, gpu: Device, folder: Path) -> None:
        self.gpu = gpu
        names = "pooling", "cross_entropy", "fused_maximum_grad", "color"
        self._modules = {name: gpu.xp.RawModule(path=str(folder / f"{name}.ptx")) for name in names}

    def kernel(self, module: str, name: str) -> Kernel:
        return Kernel(lambda: self._modules[module], name)

    def pooling(self, inputs: tuple[int, ...], outputs: tuple[int, ...], **settings: Any) -> Pooling:
        return Pooling(self, inputs, outputs, **settings)

    def cross_entropy_grad(self, logits: Array, labels: Array) -> Array:
        return self._by_rows("_Z20kSoftMaxCrossEntropyPfiiS_S_", logits, labels, self.gpu.empty(logits.shape))

    def cross_entropy_loss(self, logits: Array, labels: Array) -> Array:
        return self._by_rows("_Z24kSoftMaxCrossEntropyLossPfiiS_S_", logits, labels, self.gpu.zeros(()))

    def cross_entropy_correct(self, logits: Array, labels: Array) -> Array:
        return self._by_rows("_Z28kSoftMaxCrossEntropyAccuracyPfiiS_S_", logits, labels, self.gpu.zeros(()))

    def _by_rows(self, name: str, logits: Array, labels: Array, out: Array) -> Array:
        rows, cols = logits.shape
        self.kernel("cross_entropy", name)(ceil_div(rows, 32), 32, logits, cols, rows, labels, out)
        return out

    def add_maximum_grad(self, a: Array, b: Array, c: Array, d: Array) -> Array:
        name, out = (
            "Fused_Add_MaximumGrad_Mul_Add_fusion_3028261687580406729_kernel0",
            self.gpu.empty(a.shape),
        )
        self.kernel("fused_maximum_grad", name)(a.size // 4096, 1024, a, b, c, d, out)
        return out

    def color_in_place(self, image: Array, opts: ColorOptions, interleaved: bool) -> None:
        height, width = image.shape[:2] if interleaved else image.shape[1:]
        modes = 3 * (opts.highlights == "rescale"), (width, height), opts.difference, opts.square, interleaved
        parameters = np.array((*modes, opts.gain, opts.matrix, opts.clip, opts.blend), _COLOR_PARAMETERS)
        kernel = self.kernel("color", "_Z10matrix_gpuPtPf15red_uni60000000")
        kernel((ceil_div(width, 32), ceil_div(height, 8)), (32, 8), image, None, parameters, shared_bytes=104)


class Pooling:
    def __init__(
        self,
        originals: Originals,
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        kernel: tuple[int, int],
        stride: tuple[int, int],
        padding: tuple[int, int],
        count_include_pad: bool,
    ) -> None:
        self._originals, self._gpu, self._inputs, self._outputs = originals, originals.gpu, inputs, outputs
        geometry = np.array([*inputs[2:], *kernel, *stride, *padding, count_include_pad], np.int32)
        self._sizes = self._gpu.array(geometry), *outputs[1:]

    def _launch(self, name: str, *arguments: Any) -> None:
        total = math.prod(self._outputs)
        self._originals.kernel("pooling", name)(ceil_div(total, 256), 256, *arguments, total)

    def max(self, x: Array) -> tuple[Array, Array]:
        y, index = self._gpu.empty(self._outputs), self._gpu.empty(self._outputs, np.int32)
        self._launch("maxpool2d_fwd_f32", x, y, index, *self._sizes)
        return y, index

    def max_backward(self, dy: Array, index: Array) -> Array:
        self._launch("maxpool2d_bwd_f32", dy, index, dx := self._gpu.zeros(self._inputs))
        return dx

    def average(self, x: Array) -> Array:
        self._launch("avgpool2d_fwd_f32", x, y := self._gpu.empty(self._outputs), *self._sizes)
        return y

    def average_backward(self, dy: Array) -> Array:
        self._launch("avgpool2d_bwd_f32", dy, dx := self._gpu.zeros(self._inputs), *self._sizes)
        return dx
