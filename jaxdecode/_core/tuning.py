"""Compiling for a GPU without trying kernels out."""

import functools

import jax

# The compiler would otherwise build and time dozens of kernels for each shape of matrix product.
# This takes cuBLAS's own choice, which suits work that has many shapes or is soon over.
NO_TUNING = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
quickly_compiled = functools.partial(jax.jit, compiler_options=NO_TUNING)
