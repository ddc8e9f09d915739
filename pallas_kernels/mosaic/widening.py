"""Loading weights of 8 or 4 bits into registers, and widening them to bfloat16 two at a time."""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.fragments import LAYOUT, SIZE, Words, multiply_add
from pallas_kernels.mosaic.row import filled, to_bits

RUN_BITS = 128  # What a thread loads at once. The four threads of a quad load neighbouring runs.
Run: TypeAlias = list[Words]  # Its weights, as `fragments.add_product` takes them.


class Packed(NamedTuple):
    """Some runs of a row, and the scale and zero point of each."""

    runs: list[Words]
    entries: list[list[Array | None]]


class _Factors(NamedTuple):
    """What is added to a group's values, and its scale in two parts if one bfloat16 is too few."""

    offset: Words
    high: Words | None = None
    low: Words | None = None


class Weights(NamedTuple):
    """A matrix in global memory, which has no `scales` if the caller applies them."""

    values: Any
    scales: Any
    zeros: Any

    @property
    def per_run(self) -> int:
        """How many weights a run holds."""
        return RUN_BITS // jax.dtypes.itemsize_bits(self.values.dtype)

    def load(self, row: Words, first: Array, count: int) -> Packed:
        """So many runs for each thread, from the row's run `first` on."""
        thread = fragments.threads_in_quads()
        places = [first + 4 * i + thread for i in range(count)]
        runs = [fragments.load_words(self.values, row, x, is_read_once=True) for x in places]
        if self._has_quads_in_groups(count):
            places = [first + 4 * jnp.minimum(thread, count - 1)]
        groups = (lax.div(each, jnp.int32(self._runs_in_group)) for each in places)
        refs = self.scales, self.zeros
        entries = [
            [None if ref is None else fragments.load_entries(ref, row, group) for ref in refs]
            for group in groups
        ]
        return Packed(runs, entries)

    def widened(self, packed: Packed) -> list[Run]:
        """The weights of each of its runs."""
        factors, count = [self._factors(*each) for each in packed.entries], len(packed.runs)
        if self._has_quads_in_groups(count):
            from_thread = fragments.from_thread_of_quad
            picks = (functools.partial(from_thread, thread=i) for i in range(count))
            factors = [jax.tree.map(pick, factors[0]) for pick in picks]
        shifts = range(0, 16, jax.dtypes.itemsize_bits(self.values.dtype))
        return [
            [self._pairs(words >> shift, own) for shift in shifts]
            for words, own in zip(packed.runs, factors, strict=True)
        ]

    @property
    def _runs_in_group(self) -> int:
        groups = 1 if self.scales is None else self.scales.shape[1]
        return self.values.shape[1] // groups // self.per_run

    def _has_quads_in_groups(self, count: int) -> bool:
        """Each thread can then prepare the factors of one group for its whole quad."""
        return self.scales is not None and count <= 4 and not self._runs_in_group % 4

    def _factors(self, scale: Array | None, zero: Array | None) -> _Factors:
        point = 0.0 if zero is None else zero.astype(jnp.int32).astype(jnp.float32)
        offset = _twice(-point - 136.0 * (self.values.dtype == jnp.int4))
        if scale is None:
            return _Factors(offset)
        exact = scale.astype(jnp.float32)
        if scale.dtype == jnp.bfloat16:
            return _Factors(offset, _twice(exact))
        high = exact.astype(jnp.bfloat16).astype(jnp.float32)
        return _Factors(offset, _twice(high), _twice(exact - high))

    def _pairs(self, words: Words, factors: _Factors) -> Words:
        """The weights that lie in the lowest bits of each half of a word."""
        (offset, high, low), one, zero = factors, _twice(1.0), _twice(-0.0)
        if self.values.dtype == jnp.int4:
            # A value plus 8, put in the mantissa of 128, reads as that value plus 136.
            values = multiply_add(words & 0x000F000F ^ 0x43084308, one, offset)
        elif self.values.dtype == jnp.int8:
            # That mantissa has room for 7 bits. The eighth makes it 256, and counts as -128.
            values, signs = (words & mask | 0x43004300 for mask in (0x007F007F, 0x00800080))
            values = multiply_add(signs, _twice(-1.0), values)
            values = values if self.zeros is None else multiply_add(values, one, offset)
        else:
            # Float8's fields move to bfloat16's, whose exponent has a bias that is larger by 120.
            moved = (words << 4) & 0x07F007F0 | (words << 8) & np.int32(-0x7FFF8000)
            values = multiply_add(moved, _twice(2.0**120), offset)
        if high is None:
            return values
        return multiply_add(values, high, zero if low is None else multiply_add(values, low, zero))


def _twice(value: Any) -> Words:
    """A float32, cut to bfloat16, in both halves of each word."""
    if isinstance(value, float):
        return filled(np.full(2, value, jnp.bfloat16).view(np.int32)[0], SIZE, LAYOUT)
    half = lax.shift_right_logical(to_bits(value), jnp.int32(16))
    return half | half << 16
