"""Counter-based Gumbel noise, and the plan of a draw that every back end follows.

Noise depends on a row's key and on a block's or token's index in the whole vocabulary, and on
nothing else. So the route that a row takes, and the back end, do not change its token.

A row without top-k has `ROUNDS` tries at rejection sampling. Each picks a block by its mass, and
then a token within it. A row with top-k, or out of tries, runs a last race among its kept tokens.
Either way the winner has the largest log weight plus noise.
"""

import dataclasses
from typing import ClassVar, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32

from jaxdecode.pytrees import pytree, static

Words: TypeAlias = UInt32[Array, "..."]
Index: TypeAlias = Int32[Array, "..."]

ROUNDS = 8
# `jax.random` counts from zero, so a key that was also split shares no bits with our noise.
_FIRST_STREAM = 0x6A640000
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key: tuple[Words, Words], counter: tuple[Words, Words]) -> tuple[Words, Words]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), in operations that kernels have."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    left, right = counter[0] + schedule[0], counter[1] + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << np.uint32(bits)) | (right >> np.uint32(32 - bits))) ^ left
        left = left + schedule[group % 3]
        right = right + (schedule[(group + 1) % 3] + np.uint32(group))
    return left, right


def gumbel(high: Words, low: Words) -> Float32[Array, "..."]:
    """Finite Gumbel noise from 64 random bits.

    Large noise comes from a uniform near 0, where floats are dense. Taken from near 1, as is
    usual, it stops at 16.6 in float32 and rare tokens win too seldom.
    """
    uniform = (high.astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32) * 2.0**-32
    u = jnp.minimum(uniform, 1 - 2.0**-24)
    # -log1p(-u), which kernels lack.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -jnp.log(jnp.where(u < 1 / 16, series, -jnp.log(1 - u)))


@dataclasses.dataclass(frozen=True)
class Noise:
    """The noise of one row, or of a column of rows."""

    key: tuple[Words, Words]
    rounds: ClassVar[int] = ROUNDS

    def for_blocks(self, attempt: Index, blocks: Index) -> Float32[Array, "..."]:
        """Noise for the choice of a block."""
        return self._stream(2 * attempt, blocks)

    def for_tokens(self, attempt: Index, tokens: Index) -> Float32[Array, "..."]:
        """Noise for the choice of a token within the chosen block."""
        return self._stream(2 * attempt + 1, tokens)

    def for_race(self, tokens: Index) -> Float32[Array, "..."]:
        """Noise for the last race."""
        return self._stream(jnp.int32(2 * ROUNDS), tokens)

    def _stream(self, stream: Index, index: Index) -> Float32[Array, "..."]:
        counter = (stream + _FIRST_STREAM).astype(jnp.uint32), index.astype(jnp.uint32)
        return gumbel(*threefry(self.key, counter))


@pytree
class Keys:
    """The keys of a flat batch of rows.

    Attributes:
      words: the keys' data. Each key serves an equal run of neighbouring rows.
      shared: whether each row folds in its place within that run.
    """

    words: UInt32[Array, "keys 2"]
    shared: bool = static()

    def noise(self, key: tuple[Words, Words], place: Index) -> Noise:
        """The noise of the row at `place` among those that `key` serves."""
        if self.shared:  # As `jax.random.fold_in` does.
            key = threefry(key, (jnp.uint32(0), place.astype(jnp.uint32)))
        return Noise(key)
