"""The last position whose residual is large enough, and a token from that residual."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jaxdecode.reductions.noise import Keys, Noise
from jaxdecode.reductions.residuals import Residuals
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla.blocks import BLOCK, as_blocks, first_best, take
from jaxdecode.reductions.xla.control import group_size, update_rows
from jaxdecode.reductions.xla.entries import noise_of, rule_of, source_of

PerRequest = Int32[Array, " requests"]


def residual(
    target: Rows, draft: Rows | None, residuals: Residuals, keys: Keys
) -> tuple[PerRequest, PerRequest]:
    """Each request's chosen position, and its token there, or -1 if the target is invalid."""
    requests, positions = residuals.need.shape
    places = lax.broadcasted_iota(jnp.int32, residuals.need.shape, 1)

    def weights_at(index: PerRequest, position: PerRequest) -> Float32[Array, "requests vocab"]:
        def read(batch: Rows, each: int) -> tuple[Rule, Array]:
            rows = index * each + jnp.minimum(position, each - 1)
            return rule_of(batch, rows), batch.scores[source_of(batch, rows)][:, : batch.vocab]

        here = jax.tree.map(lambda leaf: leaf[index, position][:, None], residuals)
        tokens = lax.broadcasted_iota(jnp.int32, (len(index), target.vocab), 1)
        return here.weights(read(target, positions), draft and read(draft, positions - 1), tokens)

    def try_next(
        state: tuple[PerRequest, PerRequest, Array],
    ) -> tuple[PerRequest, PerRequest, Array]:
        def attempt(index: PerRequest) -> tuple[PerRequest, PerRequest, Array]:
            is_open = (residuals.need[index] < jnp.inf) & (places[index] < state[0][index, None])
            position = jnp.where(is_open, places[index], 0).max(1)
            blocks = as_blocks(weights_at(index, position), 0.0)
            masses = lax.optimization_barrier(blocks.sum(2))
            total = masses.sum(1)
            token = jnp.where(total > 0, _draw(blocks, masses, noise_of(keys, requests, index)), -1)
            return position, token, (total <= residuals.need[index, position]) & (position > 0)

        return update_rows(state[2], attempt, state, group_size(target.vocab))

    start = jnp.full(requests, positions, jnp.int32)
    state = vary_like((start, start, start > 0), residuals)
    position, token, _ = lax.while_loop(lambda state: state[2].any(), try_next, state)
    return position, token


def _draw(
    blocks: Float32[Array, "requests blocks size"],
    masses: Float32[Array, "requests blocks"],
    noise: Noise,
) -> PerRequest:
    attempt = jnp.int32(noise.residual_attempt)
    index = lax.broadcasted_iota(jnp.int32, masses.shape, 1)
    block = first_best(jnp.log(masses) + noise.for_blocks(attempt, index))
    weights = jnp.take_along_axis(blocks, block[..., None], axis=1)[:, 0]
    tokens = block * BLOCK + lax.broadcasted_iota(jnp.int32, weights.shape, 1)
    return take(tokens, first_best(jnp.log(weights) + noise.for_tokens(attempt, tokens)))[:, 0]
