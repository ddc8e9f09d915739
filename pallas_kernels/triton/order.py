"""Scores as integers in the same order, as in `pallas_kernels.mosaic.order`."""

import triton
import triton.language as tl

from pallas_kernels import limits

_SIGN, _REST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
_STEPS_BY_VALUE = tl.constexpr(limits.STEPS_BY_VALUE)


@triton.jit
def level_of(scores: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The level of each stored score."""
    return _mirror_negatives(scores.to(tl.int32, bitcast=True), spec) >> spec.unused_bits


@triton.jit
def ceiling(value: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The lowest level whose score is at least `value`."""
    ordinal = _mirror_negatives(value.to(tl.int32, bitcast=True), spec)
    return (ordinal + ((1 << spec.unused_bits) - 1)) >> spec.unused_bits


@triton.jit
def score_at(level: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The score at a level. In the total order, it is the lowest float32 there."""
    return _mirror_negatives(level << spec.unused_bits, spec).to(tl.float32, bitcast=True)


@triton.jit
def pivot(low: tl.tensor, last: tl.tensor, step: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A level in `(low, last]` to try at this step of a search."""
    middle = (low | last) - ((low ^ last) >> 1)
    if not spec.from_probs:
        # Half of all levels lie between -1 and 1, so first bisect by score, not by level.
        # While `low` is far away, step down from the top by doubling strides.
        top = score_at(last, spec)
        stride = (8 << tl.minimum(step, _STEPS_BY_VALUE)).to(tl.float32)
        half = (top - score_at(low, spec)) * 0.5
        guess = level_of(top - tl.where(half < stride, half, stride), spec)
        middle = tl.where((step < _STEPS_BY_VALUE) & (guess > low) & (guess <= last), guess, middle)
    return middle


@triton.jit
def _mirror_negatives(bits: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return bits ^ ((bits >> 31) & _REST) if spec.total else tl.where(bits >= 0, bits, _SIGN - bits)
