"""Kaldi's lossy matrix formats, equal to Kaldi's bit for bit in both directions.

A record is a token, a header (float32 minimum, float32 range, int32 rows, int32 columns) and codes:

    CM2   uint16 [rows, cols]    value = minimum + range * code / 65535
    CM3   uint8  [rows, cols]    value = minimum + range * code / 255
    CM    uint16 [cols, 4], then uint8 [cols, rows]

In CM each column has four knots on CM2's scale: its minimum, lower quartile, upper quartile and maximum.
Codes 0, 64, 192 and 255 stand for the knots, and the codes between them are spaced evenly.

Which steps round to float32 and which to float64 is part of the format, hence the explicit types below.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from chain.errors import ChainError

HEADER = struct.Struct("<ffii")
FORMATS = ("CM", "CM2", "CM3")

_KNOT_CODES = np.array([0, 64, 192, 255])
_KNOT_STEP = np.float32(1 / 65535)
_COLUMNS_AT_ONCE = 160
# [piece, code]: 1 where the code lies in the piece, and how far along it lies.
_STEPS = (np.searchsorted([64, 192], np.arange(256)) == np.arange(3)[:, None]).astype(np.float32)
_RAMPS = (_STEPS * (np.arange(256) - _KNOT_CODES[:3, None]) / [[64], [128], [1]]).astype(np.float32)
_CODE_TYPES: dict[str, np.dtype] = {"CM2": np.dtype("<u2"), "CM3": np.dtype("u1")}


class CompressionMethod(IntEnum):
    """The values of Kaldi's --compression-method."""

    AUTOMATIC = 1
    SPEECH_FEATURE = 2
    TWO_BYTE_AUTO = 3
    TWO_BYTE_SIGNED_INTEGER = 4
    ONE_BYTE_AUTO = 5
    ONE_BYTE_UNSIGNED_INTEGER = 6
    ONE_BYTE_ZERO_ONE = 7


# method: format, and (minimum, range) unless the data decide them
_METHODS: dict[int, tuple[str, tuple[float, float] | None]] = {
    CompressionMethod.SPEECH_FEATURE: ("CM", None),
    CompressionMethod.TWO_BYTE_AUTO: ("CM2", None),
    CompressionMethod.TWO_BYTE_SIGNED_INTEGER: ("CM2", (-32768, 65535)),
    CompressionMethod.ONE_BYTE_AUTO: ("CM3", None),
    CompressionMethod.ONE_BYTE_UNSIGNED_INTEGER: ("CM3", (0, 255)),
    CompressionMethod.ONE_BYTE_ZERO_ONE: ("CM3", (0, 1)),
}


def code_bytes(format: str, rows: int, cols: int) -> int:
    """How many bytes follow the header."""
    return cols * (8 + rows) if format == "CM" else rows * cols * _CODE_TYPES[format].itemsize


@dataclass(slots=True)
class CompressedMatrix:
    """`data` is the record after its token: header and codes."""

    format: str
    data: bytes

    @property
    def shape(self) -> tuple[int, int]:
        return HEADER.unpack_from(self.data)[2:]

    @classmethod
    def compress(cls, array: np.ndarray, method: int = CompressionMethod.AUTOMATIC) -> "CompressedMatrix":
        """array: finite [rows, cols]."""
        array = np.asarray(array, np.float32)
        if array.size == 0:
            return cls("CM", HEADER.pack(0, 0, 0, 0))
        if method == CompressionMethod.AUTOMATIC:
            method = CompressionMethod.SPEECH_FEATURE if len(array) > 8 else CompressionMethod.TWO_BYTE_AUTO
        if method not in _METHODS:
            raise ChainError(f"there is no compression method {method}; choose one from 1 to 7")
        format, fixed = _METHODS[method]
        minimum, span = _extent(array)
        if fixed:
            minimum, span = np.float32(fixed[0]), np.float32(fixed[1])
        if format == "CM":
            codes = _encode_columns(array.T, minimum, span)
        else:
            codes = _quantize(array, minimum, span, _CODE_TYPES[format]).tobytes()
        return cls(format, HEADER.pack(minimum, span, *array.shape) + codes)

    def to_array(self) -> np.ndarray:
        """float32 [rows, cols]."""
        return decompress([self])[0]

    def select_rows(self, rows: np.ndarray) -> "CompressedMatrix":
        """The given rows, which may repeat, with their codes unchanged.

        As in Kaldi, under 8 rows of CM become CM2, which is then the smaller.
        """
        minimum, span, num_rows, cols = HEADER.unpack_from(self.data)
        header = HEADER.pack(minimum, span, len(rows), cols)
        if self.format != "CM":
            codes = np.frombuffer(self.data, _CODE_TYPES[self.format], offset=HEADER.size)
            return CompressedMatrix(self.format, header + codes.reshape(num_rows, cols)[rows].tobytes())
        start = HEADER.size + 8 * cols
        columns = np.frombuffer(self.data, np.uint8, offset=start).reshape(cols, num_rows)
        part = CompressedMatrix("CM", header + self.data[HEADER.size : start] + columns[:, rows].tobytes())
        return part if len(rows) >= 8 else self.compress(part.to_array(), CompressionMethod.TWO_BYTE_AUTO)


def decompress(matrices: Sequence[CompressedMatrix]) -> np.ndarray:
    """Matrices of one format and shape, as float32 [len(matrices), rows, cols]."""
    format, (rows, cols), count = matrices[0].format, matrices[0].shape, len(matrices)
    if rows * cols == 0:
        return np.zeros((count, rows, cols), np.float32)
    records = np.frombuffer(b"".join([matrix.data for matrix in matrices]), np.uint8).reshape(count, -1)
    minimum, span = records[:, :8].view("<f4").T[:, :, None, None]
    body = records[:, HEADER.size :]
    with np.errstate(all="ignore"):  # a damaged header gives non-finite values, which callers check for
        if format == "CM":
            knots = minimum + span * _KNOT_STEP * body[:, : 8 * cols].view("<u2").reshape(count, cols, 4)
            return _decode_columns(knots, body[:, 8 * cols :].reshape(count, cols, rows))
        codes = body.view(_CODE_TYPES[format]).reshape(count, rows, cols)
        step = (span.astype(np.float64) * (1 / np.iinfo(codes.dtype).max)).astype(np.float32)
        return minimum + codes * step


def _extent(array: np.ndarray) -> tuple[np.float32, np.float32]:
    low, high = array.min(), array.max()
    with np.errstate(all="ignore"):
        if low == high:
            high = np.float32(float(low) + (1 + abs(float(low))))
        span = high - low
    if not np.isfinite(span):
        raise ChainError("cannot compress a matrix that holds NaN or infinity")
    return low, span


def _quantize(values: np.ndarray, minimum: np.float32, span: np.float32, dtype: np.dtype) -> np.ndarray:
    scaled = np.clip((values - minimum) / span, 0, 1) * np.float32(np.iinfo(dtype).max)
    return (scaled.astype(np.float64) + 0.499).astype(dtype)


def _encode_columns(columns: np.ndarray, minimum: np.float32, span: np.float32) -> bytes:
    cols, rows = columns.shape
    ranks = [0, rows // 4, 3 * (rows // 4), rows - 1] if rows >= 5 else list(range(rows))
    knot_codes: np.ndarray = np.zeros((cols, 4), np.int32)
    knot_codes[:, : len(ranks)] = _quantize(np.sort(columns)[:, ranks], minimum, span, _CODE_TYPES["CM2"])
    # Knots rise strictly, and each leaves room for those above it.
    order = np.arange(4)
    knot_codes = np.minimum(np.maximum.accumulate(knot_codes - order, axis=1), 65532) + order
    knots = minimum + span * _KNOT_STEP * knot_codes.astype(np.float32)

    piece = (columns >= knots[:, 1:2]).astype(np.intp) + (columns >= knots[:, 2:3])
    steps = np.diff(_KNOT_CODES).astype(np.float32)[piece]
    flat = piece + 4 * np.arange(cols)[:, None]
    low, high = knots.take(flat), knots.take(flat + 1)
    with np.errstate(all="ignore"):  # knots can coincide in float32, and then the piece's first code serves
        position = ((columns - low) / (high - low) * steps).astype(np.float64) + 0.5
        position = np.where(np.abs(position) < 2**31, position, 0)
    codes = _KNOT_CODES[piece] + np.clip(position, 0, steps).astype(np.intp)
    return knot_codes.astype("<u2").tobytes() + codes.astype(np.uint8).tobytes()


def _decode_columns(knots: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """knots: float32 [count, cols, 4]; codes: uint8 [count, cols, rows]. Returns [count, rows, cols].

    Tabulates the 256 values of each column and looks the codes up, a few matrices at a time to stay in cache.
    """
    count, cols, rows = codes.shape
    values = np.empty((count, rows, cols), np.float32)
    group = min(count, max(1, _COLUMNS_AT_ONCE // cols))
    # A value's place in the table is 256 * column + code, so only the lowest byte of the index changes.
    index = np.empty((group, rows, cols), "<i8")
    index[:] = 256 * np.arange(group * cols).reshape(group, 1, cols)
    lowest = index.view(np.uint8)[..., ::8]
    for start in range(0, count, group):
        part, size = slice(start, start + group), min(group, count - start)
        lowest[:size] = codes[part].transpose(0, 2, 1)
        _tabulate(knots[part].reshape(-1, 4)).take(index[:size], out=values[part], mode="wrap")
    return values


def _tabulate(knots: np.ndarray) -> np.ndarray:
    """knots: [columns, 4]. Returns the value of each code, [columns, 256].

    Products with a matrix of ones and zeros repeat each knot for its codes, exactly, and far faster than
    broadcasting does. Dividing by 64 or 128 is exact too, so only the last piece needs float64.
    """
    table = (knots[:, 1:] - knots[:, :-1]) @ _RAMPS
    last = table[:, 193:] * np.float64(1 / 63)
    last += knots[:, 2:3]
    table += knots[:, :3] @ _STEPS
    table[:, 193:] = last
    return table
