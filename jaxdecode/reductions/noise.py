"""Counter-based Gumbel noise, and the plan of a draw that every back end follows.

Noise depends on a row's key and on a block's or token's index in the whole vocabulary, and on
nothing else. So neither the back end nor how a row finds its threshold changes its token.

A row without top-k has `ROUNDS` tries at rejection sampling. Each picks a block by its mass, and
then a token within it. A row with top-k, or out of tries, finds its exact threshold and draws among
the kept tokens. Every choice is a Gumbel-max: the largest log weight plus noise wins.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, UInt32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.reductions.constants import FIRST_STREAM, ROUNDS

Words: TypeAlias = UInt32[Array, "..."]
Pair: TypeAlias = tuple[Words, Words]
# Threefry-2x32, from a key and a counter. Each back end has its own fastest form.
Threefry: TypeAlias = Callable[[Pair, Pair], Pair]
Index: TypeAlias = Int32[Array, "..."]


def uniform(high: Words, low: Words) -> Float32[Array, "..."]:
    """A number strictly between 0 and 1, from 64 random bits."""
    scaled = (high.astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.minimum(scaled, 1 - 2.0**-24)


def gumbel(u: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Finite Gumbel noise from a uniform.

    Large noise comes from a uniform near 0, where floats are dense. Taken from near 1, as is
    usual, it stops at 16.6 in float32 and rare tokens win too seldom.
    """
    # -log1p(-u), which kernels lack.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -jnp.log(jnp.where(u < 1 / 16, series, -jnp.log(1 - u)))


@dataclasses.dataclass(frozen=True)
class Noise:
    """The noise of one row, or of a column of rows."""

    threefry: Threefry
    key: Pair

    def for_blocks(self, attempt: Index, blocks: Index) -> Float32[Array, "..."]:
        """Noise for the choice of a block."""
        return gumbel(self._stream(2 * attempt, blocks))

    def for_tokens(self, attempt: Index, tokens: Index) -> Float32[Array, "..."]:
        """Noise for the choice of a token within the chosen block."""
        return gumbel(self._stream(2 * attempt + 1, tokens))

    def for_kept(self, tokens: Index) -> Float32[Array, "..."]:
        """Noise for the choice among all kept tokens."""
        return gumbel(self._stream(jnp.int32(2 * ROUNDS), tokens))

    def for_acceptance(self, positions: Index) -> Float32[Array, "..."]:
        """Uniforms to accept drafts by."""
        return self._stream(jnp.int32(2 * ROUNDS + 1), positions)

    def _stream(self, stream: Index, index: Index) -> Float32[Array, "..."]:
        counter = (stream + FIRST_STREAM).astype(jnp.uint32), index.astype(jnp.uint32)
        high, low = self.threefry(self.key, counter)
        return uniform(high, low)


@pytree
class Keys:
    """The keys of a flat batch of rows.

    Attributes:
      words: the keys' data. Each key is for the same number of consecutive rows.
      shared: whether each row folds in its index among those.
    """

    words: UInt32[Array, "keys 2"]
    shared: bool = static()

    def noise(self, threefry: Threefry, key: Pair, place: Index) -> Noise:
        """The noise of the row at index `place` among the rows that share `key`."""
        if self.shared:  # As `jax.random.fold_in` does.
            key = threefry(key, (jnp.uint32(0), place.astype(jnp.uint32)))
        return Noise(threefry, key)
