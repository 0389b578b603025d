"""Axes: where a value lies, and the round values to mark."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from chain.report.markup import number

_INTERVALS = 6
_SMALLEST = 1e-30


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """0 at `low` and 1 at `high`."""
        if self.is_log:
            return math.log(max(value, _SMALLEST) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear_axis(values: Sequence[float], *, exact: bool = False) -> Axis:
    """It ends at ticks or, if `exact`, at the extreme values."""
    low, high = min(values), max(values)
    if high - low < max(1e-6 * abs(high), _SMALLEST):
        high = low + max(abs(low) / 10, 0.01)
    power = math.floor(math.log10((high - low) / _INTERVALS))
    step = next(step for m in (1, 2, 5, 10) if (step := m * 10.0**power) * _INTERVALS >= high - low)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if not exact:
        low, high = first * step, last * step
    marks = [n * step for n in range(first, last + 1) if low - step / 1e6 <= n * step <= high + step / 1e6]
    return Axis(low, high, {mark: _label(mark, step) for mark in marks})


def log_axis(values: Sequence[float]) -> Axis:
    """Ticks at 1, 2 and 5 times the powers of ten, or at fewer values if the range is wide."""
    low, high = max(min(values), _SMALLEST), max(*values, _SMALLEST)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = (last - first) // _INTERVALS + 1
    powers = range(first, last + stride + 1, stride)
    marks = [m * 10.0**power for power in powers for m in ((1, 2, 5) if high < 100 * low else (1,))]
    start = max(n for n, mark in enumerate(marks) if mark <= low * 1.001)
    end = max(start + 1, min(n for n, mark in enumerate(marks) if mark >= high / 1.001))
    return Axis(marks[start], marks[end], {mark: f"{mark:.3g}" for mark in marks[start : end + 1]}, True)


def _label(value: float, step: float) -> str:
    if not 1e-5 < step < 1e9:
        return number(value, ".3g")
    unit, suffix = (1e6, "M") if step >= 2e5 else (1e3, "k") if step >= 1e3 else (1, "")
    decimals = max(0, -math.floor(math.log10(step / unit) + 1e-9))
    return number(value / unit, f".{decimals}f") + suffix if value else "0"
