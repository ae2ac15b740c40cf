"""The decorators that compile kernels, and the key of their disk cache."""

import contextlib
import hashlib
import inspect
import pickle
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.caching import FunctionCache, IndexDataCacheFile

_COMPILER_SOURCES = (Path(__file__), Path(__file__).with_name("simd.py"))  # options and operator overloads


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call, and cache the machine code if a cache directory is writable.

    Division by zero gives NaN or infinity, as in numpy. Indices are not checked.
    """
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _SourceKeyedCache(function)
    return cast(F, dispatcher)


def kernel_helper[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` for calls from kernels only. It cannot allocate, so it needs no reference counting."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(function, error_model="numpy", **options))


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """In a kernel, start loading the element of `array` at the flat `index` into the CPU cache. It never faults."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer, flag = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer()), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        builder.call(function, [pointer, flag(0), flag(3), flag(1)])  # for reading, into all levels, as data
        return context.get_dummy_value()

    return numba.types.none(array, index), generate_code


class _SourceKeyedCache(FunctionCache):  # type: ignore[misc]
    """A cache keyed by all sources that a kernel's machine code depends on. numba's key is the kernel's file alone."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        del self._cache_file  # computed on first use, when the module has defined the kernel's helpers

    @cached_property
    def _cache_file(self) -> Any:
        inputs = {path.read_bytes() for path in _COMPILER_SOURCES}
        _collect_inputs(self._py_func, inputs)
        digest = hashlib.sha256(b"".join(sorted(inputs))).hexdigest()[:16]
        return IndexDataCacheFile(self._cache_path, f"{self._impl.filename_base}.{digest}", digest)


def _collect_inputs(function: Any, inputs: set[bytes]) -> None:
    """Add to `inputs` the source file of `function`, the constants it reads, and the same for each helper it calls."""
    identity = f"{function.__module__}.{function.__qualname__}".encode()
    if identity in inputs:
        return
    inputs |= {identity, Path(inspect.getfile(function)).read_bytes()}
    for name in _get_global_names(function.__code__):
        value = function.__globals__.get(name)
        if hasattr(value, "py_func"):
            _collect_inputs(value.py_func, inputs)
        elif isinstance(value, int | float | str | tuple | np.ndarray | np.generic):
            inputs.add(identity + pickle.dumps((name, value)))


def _get_global_names(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_get_global_names, nested))
