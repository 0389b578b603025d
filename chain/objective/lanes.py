"""A Numba type for 16 float32 values side by side, which LLVM keeps in the processor's vector registers.

Numba vectorises simple loops, but cannot hold a vector in registers across the iterations of a gather loop.
Lanes take + - * / with one another and with numbers. The functions here run only inside Numba code, on
C-contiguous float32 arrays, and check no bounds.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
_MASK = ir.VectorType(ir.IntType(1), LANES)
_HAS_MXCSR = platform.machine().lower() in ("x86_64", "amd64")


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_end_type: Any) -> None:
        super().__init__(manager, front_end_type, _FLOATS)


def aligned(allocate: Callable[..., np.ndarray], *shape: int) -> np.ndarray:
    """A float32 array [*shape, LANES] whose vectors each fill one cache line."""
    size = int(np.prod(shape)) * LANES
    memory = allocate(size + LANES, np.float32)
    skip = -memory.ctypes.data // 4 % LANES
    return memory[skip : skip + size].reshape(*shape, LANES)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _splat(builder: Any, value: Any, vector_type: Any) -> Any:
    first = builder.insert_element(vector_type(None), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return (
        value
        if kind is _lanes
        else _splat(builder, context.cast(builder, value, kind, types.float32), _FLOATS)
    )


def _address(context: Any, builder: Any, signature: Any, arguments: Any, scale: int) -> Any:
    """Of the element `scale * arguments[1]` of the array `arguments[0]`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [builder.mul(index, index.type(scale))]), _FLOATS.as_pointer())


def _first_lanes(context: Any, builder: Any, count: Any, kind: Any) -> Any:
    counts = _splat(builder, context.cast(builder, count, kind, types.int32), _INTS)
    return builder.icmp_signed("<", _INTS(list(range(LANES))), counts)


def _elementwise(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def function(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return emit(builder, *(_as_lanes(context, builder, *pair) for pair in pairs))

        return _lanes(a, b), generate

    return function


def _define_operator(instruction: str, *operators: Any) -> None:
    function = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: function(a, b)) if _lanes in (a, b) else None)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul)
_define_operator("fdiv", operator.truediv)

# Both give their second argument where the first is NaN.
minimum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
maximum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
equal = _elementwise(lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("==", a, b), _FLOATS))
_times_power_of_two = _elementwise(
    lambda builder, a, exponent: builder.bitcast(
        builder.add(
            builder.bitcast(a, _INTS), builder.shl(builder.fptosi(exponent, _INTS), _INTS([23] * LANES))
        ),
        _FLOATS,
    )
)


@intrinsic
def zero(_: Any) -> Any:
    return _lanes(), lambda *_: _FLOATS(None)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector `index` of an array [..., LANES]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, LANES), align=4)

    return _lanes(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = _as_lanes(context, builder, arguments[2], signature.args[2])
        builder.store(vector, _address(context, builder, signature, arguments, LANES), align=4)

    return types.void(array, index, value), generate


@intrinsic
def load_part(_: Any, array: Any, start: Any, count: Any) -> Any:
    """At most `count` elements from `start` of a flat array, then zeros."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, 1)
        mask = _first_lanes(context, builder, arguments[2], signature.args[2])
        return _call(builder, "llvm.masked.load.v16f32.p0", _FLOATS, address, _INT(4), mask, _FLOATS(None))

    return _lanes(array, start, count), generate


@intrinsic
def store_part(_: Any, array: Any, start: Any, count: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, 1)
        mask = _first_lanes(context, builder, arguments[2], signature.args[2])
        _call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), arguments[3], address, _INT(4), mask)

    return types.void(array, start, count, value), generate


@intrinsic
def transpose(_: Any, array: Any, index: Any) -> Any:
    """Transpose the square made of the LANES vectors from `index`: four perfect shuffles."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first, half = _address(context, builder, signature, arguments, LANES), LANES // 2
        addresses = [builder.gep(first, [_INT(i)]) for i in range(LANES)]
        zips = [_INTS([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)]
        rows = [builder.load(address, align=4) for address in addresses]
        for _ in range(4):
            rows = [
                builder.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in zips
            ]
        for row, address in zip(rows, addresses, strict=True):
            builder.store(row, address, align=4)

    return types.void(array, index), generate


@intrinsic
def set_float_mode(_: Any, mode: Any) -> Any:
    """Set this thread's SSE control word and return the old one. Other processors need no such thing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _HAS_MXCSR:
            return arguments[0]
        word = cgutils.alloca_once(builder, _INT)
        pointer = builder.bitcast(word, cgutils.voidptr_t)
        _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), pointer)
        old = builder.load(word)
        builder.store(arguments[0], word)
        _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
        return old

    return types.int32(types.int32), generate


FLUSH_SUBNORMALS = (
    0x9FC0  # the default mode, but subnormal numbers, which are 100 times slower, count as zero
)


@numba.njit(inline="always")
def exp(x: Any) -> Any:
    """To two ulps, for |x| < 80: 2^k exp(r), where r = x - k ln 2 is small enough for a Taylor series."""
    k = (x * 1.442695041 + 12582912.0) - 12582912.0  # adding 1.5 * 2^23 rounds to a whole number
    r = (x - k * 0.693359375) + k * 2.12194440e-4
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return _times_power_of_two(1.0 + r * (1.0 + r * (0.5 + r * (1 / 6 + r * tail))), k)
