"""Compiling numba kernels: the decorators, their disk cache and a SIMD vector type."""
