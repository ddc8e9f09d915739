"""The last position whose residual is large enough, and a token from that residual."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jaxdecode.reductions.columns import Columns
from jaxdecode.reductions.constants import BLOCK, RESIDUAL_ATTEMPT
from jaxdecode.reductions.noise import Keys, Noise
from jaxdecode.reductions.residuals import Residuals
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla.blocks import Share, first_best, take
from jaxdecode.reductions.xla.control import group_size, update_rows
from jaxdecode.reductions.xla.entries import noise_of, rule_of, source_of

PerRequest = Int32[Array, " requests"]


def residual(
    target: Rows, draft: Rows | None, residuals: Residuals, keys: Keys
) -> tuple[PerRequest, PerRequest]:
    """Each request's chosen position, and its token there, or -1 if the target is invalid."""
    requests, positions = residuals.need.shape
    columns, share = target.columns, Share(target.columns)
    width = columns.width if columns.is_split else columns.vocab
    places = lax.broadcasted_iota(jnp.int32, residuals.need.shape, 1)

    def weights_at(index: PerRequest, position: PerRequest) -> Float32[Array, "requests vocab"]:
        def read(batch: Rows, each: int) -> tuple[Rule, Array]:
            rows = index * each + jnp.minimum(position, each - 1)
            return rule_of(batch, rows), batch.scores[source_of(batch, rows)][:, :width]

        here = jax.tree.map(lambda leaf: leaf[index, position][:, None], residuals)
        tokens = columns.tokens((len(index), width))
        return here.weights(read(target, positions), draft and read(draft, positions - 1), tokens)

    def try_next(
        state: tuple[PerRequest, PerRequest, Array],
    ) -> tuple[PerRequest, PerRequest, Array]:
        def attempt(index: PerRequest) -> tuple[PerRequest, PerRequest, Array]:
            is_open = (residuals.need[index] < jnp.inf) & (places[index] < state[0][index, None])
            position = jnp.where(is_open, places[index], 0).max(1)
            weights = weights_at(index, position)
            masses = lax.optimization_barrier(share.blocks(weights, 0.0).sum(2))
            masses = columns.add(share.spread(masses, 0.0))
            total = masses.sum(1)
            token = jnp.where(
                total > 0, _draw(weights, masses, noise_of(keys, requests, index), columns), -1
            )
            return position, token, (total <= residuals.need[index, position]) & (position > 0)

        return update_rows(state[2], attempt, state, group_size(target.vocab))

    start = jnp.full(requests, positions, jnp.int32)
    state = vary_like((start, start, start > 0), residuals)
    position, token, _ = lax.while_loop(lambda state: state[2].any(), try_next, state)
    return position, token


def _draw(
    weights: Float32[Array, "requests width"],
    masses: Float32[Array, "requests blocks"],
    noise: Noise,
    columns: Columns,
) -> PerRequest:
    attempt = jnp.int32(RESIDUAL_ATTEMPT)
    index = lax.broadcasted_iota(jnp.int32, masses.shape, 1)
    block = first_best(jnp.log(masses) + noise.for_blocks(attempt, index))
    tokens = block * BLOCK + jnp.arange(min(BLOCK, columns.vocab), dtype=jnp.int32)[None]
    weights = jnp.where(tokens < columns.vocab, columns.take(weights, tokens), 0.0)
    return take(tokens, first_best(jnp.log(weights) + noise.for_tokens(attempt, tokens)))[:, 0]
