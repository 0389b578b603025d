"""A camera pipeline from 16-bit sensor colour to 16-bit RED Log3G10. With W = 65535 and c = (R, G, B):

1. If `difference`, R and B are differences from G: R = clamp(2 * (R - 32768) + G, 0, W), and B alike.
2. c /= W, and if `square`, c *= c.
3. Highlights. `blend`: c = (1 - blend) * c + blend * min(c, clip). `rescale`: with u = c / clip and
   q = min(u, ceiling), c = clip * q * max(u) / max(q), which whitens a highlight and keeps its peak.
4. v = W * matrix @ (c, 1) - 64, the black level.
5. If m = max(v) > 0, a toe keeps v in gamut: where t = v / m is below 0.05,
   v = m * 0.05 * (max(t + 1, 0) / 1.05)^21, which joins the line v = m * t with the same slope.
6. y = 0.224282 * log10(155.975327 * (v * gain / W + 0.01) + 1), stored as round(W * clamp(y, 0, 1)).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cudamatrix.device import Array, as_array, common_device, describe
from cudamatrix.errors import ShapeError
from cudamatrix.kernel import KERNELS, ceil_div, load_kernel, vector_width
from cudamatrix.threads import for_each_chunk

_WHITE, _BLACK = 65535, 64
_LOG_A, _LOG_B, _LOG_OFFSET = 0.224282, 155.975327, 0.01
_LARGEST = 1e9  # of a setting, so that no product of them overflows float32
_THREADS = 256
# What both back ends compute with: the options with the constant factors folded in.
_CONSTANTS = np.dtype(
    [
        ("matrix", "f4", (3, 4)),  # all of step 4
        ("limit", "f4", (3, 1)),  # where step 3 clips c
        ("inverse_limit", "f4", (3, 1)),
        ("blend", "f4"),
        ("log_slope", "f4"),  # step 6 is y = log_scale * log2(v * log_slope + log_offset)
        ("log_offset", "f4"),
        ("log_scale", "f4"),
    ]
)


@dataclass(frozen=True, kw_only=True)
class ColorOptions:
    """The settings of `color_matrix`, by the names that the module's steps use."""

    matrix: Sequence[Sequence[float]] = ((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0))  # last column: an offset
    gain: float = 1.0
    difference: bool = False
    square: bool = False
    highlights: Literal["blend", "rescale"] = "blend"
    clip: Sequence[float] = (1.0, 1.0, 1.0)
    blend: float = 0.0
    ceiling: float = 65535.0  # in units of clip; 1 starts to whiten at the clip level

    def __post_init__(self) -> None:
        if [np.shape(row) for row in self.matrix] != [(4,)] * 3 or np.shape(self.clip) != (3,):
            raise ShapeError("matrix must be 3 by 4, and clip must have 3 values")
        if self.highlights not in ("blend", "rescale"):
            raise ShapeError(f"highlights must be 'blend' or 'rescale', not {self.highlights!r}")
        for name in "matrix", "gain", "clip", "blend", "ceiling":
            if not np.all(np.abs(getattr(self, name)) <= _LARGEST):
                raise ShapeError(f"{name} must be finite, and at most {_LARGEST:g} in size")
        if min(self.clip) < 0:
            raise ShapeError("clip must not be negative")
        if self.highlights == "rescale" and min(*self.clip, self.ceiling) < 1 / _LARGEST:
            raise ShapeError(
                f"rescaling divides by clip and ceiling, so they must be at least {1 / _LARGEST:g}"
            )

    @functools.cached_property
    def _constants(self) -> np.ndarray:
        matrix = _WHITE * np.array(self.matrix, np.float64) - [0, 0, 0, _BLACK]
        limit = np.reshape(self.clip, (3, 1)) * (self.ceiling if self.highlights == "rescale" else 1)
        curve = _LOG_B * self.gain / _WHITE, _LOG_B * _LOG_OFFSET + 1, _LOG_A * math.log10(2)
        inverse_limit = 1 / np.maximum(limit, _LARGEST**-2)
        return np.array((matrix, limit, inverse_limit, self.blend, *curve), _CONSTANTS)


def color_matrix(image: Any, opts: ColorOptions, *, interleaved: bool = False, out: Any = None) -> Array:
    """Convert a uint16 image: (3, height, width), or (height, width, 3) if `interleaved`.

    The result has the same form. `out` must be contiguous, and may be `image` itself.
    """
    image = as_array(image)
    if image.dtype != np.uint16 or image.ndim != 3 or image.shape[2 if interleaved else 0] != 3:
        layout = "(height, width, 3)" if interleaved else "(3, height, width)"
        raise ShapeError(f"the image must be uint16 {layout}, not {describe(image)}")
    out = common_device(image).empty(image.shape, np.uint16) if out is None else as_array(out)
    if (out.shape, out.dtype) != (image.shape, image.dtype) or not out.flags.c_contiguous:
        raise ShapeError(f"out must be a contiguous {describe(image)}, not {describe(out)}")
    device = common_device(image, out)
    with device.selected():
        planes = [x.reshape(3, x.size // 3) for x in (device.xp.ascontiguousarray(image), out)]
        (_on_gpu if device.is_gpu else _on_cpu)(planes[0], planes[1], opts, interleaved)
    return out


def _on_gpu(image: Array, out: Array, opts: ColorOptions, interleaved: bool) -> None:
    width = vector_width(image, out, limit=8)
    kernel = load_kernel(
        KERNELS / "color.cu",
        "color_matrix",
        WIDTH=width,
        INTERLEAVED=bool(interleaved),
        DIFFERENCE=bool(opts.difference),
        SQUARE=bool(opts.square),
        RESCALE=opts.highlights == "rescale",
    )
    groups = image.shape[1] // width
    kernel(ceil_div(groups, _THREADS), _THREADS, image, out, np.int64(groups), opts._constants)


def _on_cpu(image: np.ndarray, out: np.ndarray, opts: ColorOptions, interleaved: bool) -> None:
    p = opts._constants
    if interleaved:
        image, out = image.reshape(-1, 3).T, out.reshape(-1, 3).T

    def some_pixels(pixels: slice) -> None:
        c = image[:, pixels].astype(np.float32, order="C")
        if opts.difference:
            c[::2] = np.clip(2 * (c[::2] - 32768) + c[1], 0, _WHITE)
        c /= _WHITE
        if opts.square:
            c *= c
        if opts.highlights == "rescale":
            c = np.minimum(c, p["limit"]) * (c * p["inverse_limit"]).max(axis=0, initial=1)
        else:
            c += p["blend"] * np.minimum(0, p["limit"] - c)
        v = _gamut_toe(p["matrix"][:, :3] @ c + p["matrix"][:, 3:])
        y = p["log_scale"] * np.log2(np.fmax(v * p["log_slope"] + p["log_offset"], 1))
        out[:, pixels] = np.rint(_WHITE * np.minimum(y, 1))

    for_each_chunk(image.shape[1], 3, some_pixels)


def _gamut_toe(v: np.ndarray) -> np.ndarray:
    top = v.max(axis=0)
    knee = 0.05 * top
    t = np.clip((v / top + 1) / 1.05, 0.02, 1)  # 0.02^21 is as good as 0, and is not a slow subnormal
    return np.where((top > 0) & (v < knee), knee * t**21, v)
