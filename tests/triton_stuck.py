"""Triton's uniform, from words that are all zeros or all ones."""

import triton

from pallas_kernels.triton.noise import _uniform


@triton.jit
def _zeros(high, low):
    return _uniform(high & 0, low & 0)


@triton.jit
def _ones(high, low):
    return _uniform(high | 0xFFFFFFFF, low | 0xFFFFFFFF)


def of(word):
    return _ones if word else _zeros
