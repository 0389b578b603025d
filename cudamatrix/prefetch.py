"""A hint, for Numba's loops, that an element of an array will soon be read."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD, _POINTER = ir.IntType(32), ir.IntType(8).as_pointer()
_SIGNATURE = ir.FunctionType(ir.VoidType(), [_POINTER, _WORD, _WORD, _WORD])
_READ, _KEEP, _DATA = _WORD(0), _WORD(3), _WORD(1)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> tuple:
    """Start to load `array[index]` into the cache. The array is contiguous, and any index is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_POINTER], _SIGNATURE)
        builder.call(function, [builder.bitcast(element, _POINTER), _READ, _KEEP, _DATA])

    return types.void(array, types.intp), generate
