"""A SIMD vector of eight floats for kernels, so that simulating eight candidates costs about as much as one.

Arithmetic and comparisons are elementwise, and a scalar operand is broadcast. LLVM maps the type onto the
processor's vector registers. Every element follows IEEE 754, exactly as a scalar does.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

VECTOR_WIDTH = 8
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)
_LLVM_INDEX = ir.IntType(32)


def _register_vector_type(name: str, llvm_type: Any) -> Any:
    numba_type = type(name, (types.Type,), {"__module__": __name__})
    globals()[name] = numba_type  # numba's cache finds a type by its name
    register_model(numba_type)(lambda manager, instance: models.PrimitiveModel(manager, instance, llvm_type))
    return numba_type(name)


_VECTOR = _register_vector_type("_Vector", _LLVM_VECTOR)
_MASK = _register_vector_type("_Mask", ir.VectorType(ir.IntType(1), VECTOR_WIDTH))


def _define_intrinsic(result_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *operands)` callable in kernels. A float operand is broadcast; an array is a pointer."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = (_lower_operand(context, builder, *pair) for pair in zip(signature.args, values, strict=True))
            result = emit(builder, *operands)
            return context.get_dummy_value() if result_type is types.none else result

        typers = {
            1: lambda _, a: (result_type(a), generate_code),
            2: lambda _, a, b: (result_type(a, b), generate_code),
            3: lambda _, a, b, c: (result_type(a, b, c), generate_code),
        }
        return intrinsic(typers[emit.__code__.co_argcount - 1])

    return decorate


def _lower_operand(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, types.Array):
        assert numba_type.layout == "C" and numba_type.dtype in (types.float64, types.uint32)
        return context.make_array(numba_type)(context, builder, value).data
    if isinstance(numba_type, types.Float):
        scalar = context.cast(builder, value, numba_type, types.float64)
        first = builder.insert_element(_LLVM_VECTOR(None), scalar, _LLVM_INDEX(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_LLVM_INDEX, VECTOR_WIDTH)(None))
    return value


def _get_row_pointer(builder: Any, table: Any, row: Any) -> Any:
    return builder.gep(table, [builder.mul(row, row.type(VECTOR_WIDTH))])


@_define_intrinsic(_VECTOR)
def fill(builder: Any, value: Any) -> Any:
    """Return the float `value` in every element."""
    return value


@_define_intrinsic(_VECTOR)
def load(builder: Any, table: Any, row: Any) -> Any:
    """Return `table[row]`, for a `table` of shape [row, VECTOR_WIDTH]."""
    return builder.load(builder.bitcast(_get_row_pointer(builder, table, row), _LLVM_VECTOR.as_pointer()), align=8)


@_define_intrinsic(types.none)
def store(builder: Any, table: Any, row: Any, vector: Any) -> Any:
    """Set `table[row]` to `vector`, for a `table` of shape [row, VECTOR_WIDTH]."""
    builder.store(vector, builder.bitcast(_get_row_pointer(builder, table, row), _LLVM_VECTOR.as_pointer()), align=8)


@_define_intrinsic(_VECTOR)
def gather(builder: Any, values: Any, indices: Any, row: Any) -> Any:
    """Return `values[indices[row]]`, for uint32 `indices` of shape [row, VECTOR_WIDTH]."""
    vector, row_pointer = _LLVM_VECTOR(None), _get_row_pointer(builder, indices, row)
    for element in map(_LLVM_INDEX, range(VECTOR_WIDTH)):
        index = builder.zext(builder.load(builder.gep(row_pointer, [element])), ir.IntType(64))
        vector = builder.insert_element(vector, builder.load(builder.gep(values, [index])), element)
    return vector


@_define_intrinsic(_VECTOR)
def where(builder: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the elements where `mask` is set, and `if_false` in the others."""
    return builder.select(mask, if_true, if_false)


@_define_intrinsic(types.boolean)
def is_any_set(builder: Any, mask: Any) -> Any:
    """Return whether `mask` is set in any element."""
    bits = builder.bitcast(mask, ir.IntType(VECTOR_WIDTH))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@_define_intrinsic(types.int64)
def count_set_bits(builder: Any, word: Any) -> Any:
    """Return the population count of the 64-bit integer `word`."""
    return builder.ctpop(word)


def _overload_operators(operators: list[Any], result_type: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    operation = _define_intrinsic(result_type)(emit)

    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # numba requires the lambda's signature
        if _VECTOR in (a, b) and all(operand == _VECTOR or isinstance(operand, types.Float) for operand in (a, b)):
            return lambda a, b: operation(a, b)
        return None

    for python_operator in operators:
        overload(python_operator)(select_implementation)


_overload_operators([operator.add, operator.iadd], _VECTOR, lambda builder, a, b: builder.fadd(a, b))
_overload_operators([operator.sub, operator.isub], _VECTOR, lambda builder, a, b: builder.fsub(a, b))
_overload_operators([operator.mul, operator.imul], _VECTOR, lambda builder, a, b: builder.fmul(a, b))
_overload_operators([operator.truediv], _VECTOR, lambda builder, a, b: builder.fdiv(a, b))
_overload_operators([operator.gt], _MASK, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_overload_operators([operator.eq], _MASK, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
