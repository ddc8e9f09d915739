"""The last position whose residual is large enough, and a token from that residual."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode.reductions.columns import Columns
from jaxdecode.reductions.constants import BLOCK, RESIDUAL_ATTEMPT
from jaxdecode.reductions.noise import Keys, Noise
from jaxdecode.reductions.residuals import Residuals
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla.blocks import LocalBlocks, first_best, take
from jaxdecode.reductions.xla.control import group_size, update_rows
from jaxdecode.reductions.xla.entries import noise_of, rule_of, source_of

PerRequest = Int32[Array, " requests"]


class _Search(NamedTuple):
    """Each request's latest position, its token there, and whether to try an earlier one."""

    position: PerRequest
    token: PerRequest
    is_pending: Bool[Array, " requests"]


def residual(
    target: Rows, draft: Rows | None, residuals: Residuals, keys: Keys
) -> tuple[PerRequest, PerRequest]:
    """Each request's chosen position, and its token there, or -1 if the target is invalid."""
    requests, positions = residuals.min_mass.shape
    columns, local = target.columns, LocalBlocks(target.columns)
    width = columns.width if columns.is_split else columns.vocab
    places = lax.broadcasted_iota(jnp.int32, residuals.min_mass.shape, 1)

    def weights_at(index: PerRequest, position: PerRequest) -> Float32[Array, "requests vocab"]:
        def read(batch: Rows, each: int) -> tuple[Rule, Array]:
            rows = index * each + jnp.minimum(position, each - 1)
            return rule_of(batch, rows), batch.scores[source_of(batch, rows)][:, :width]

        here = jax.tree.map(lambda leaf: leaf[index, position][:, None], residuals)
        tokens = columns.tokens((len(index), width))
        return here.weights(read(target, positions), draft and read(draft, positions - 1), tokens)

    def try_next(state: _Search) -> _Search:
        def attempt(index: PerRequest) -> _Search:
            is_open = (residuals.min_mass[index] < jnp.inf) & (
                places[index] < state.position[index, None]
            )
            position = jnp.where(is_open, places[index], 0).max(1)
            weights = weights_at(index, position)
            masses = lax.optimization_barrier(local.blocks(weights, 0.0).sum(2))
            masses = columns.add(local.spread(masses, 0.0))
            total = masses.sum(1)
            token = jnp.where(
                total > 0, _draw(weights, masses, noise_of(keys, requests, index), columns), -1
            )
            is_pending = (total <= residuals.min_mass[index, position]) & (position > 0)
            return _Search(position, token, is_pending)

        return update_rows(state.is_pending, attempt, state, group_size(target.vocab))

    start = jnp.full(requests, positions, jnp.int32)
    state = vary_like(_Search(position=start, token=start, is_pending=start > 0), residuals)
    end = lax.while_loop(lambda state: state.is_pending.any(), try_next, state)
    return end.position, end.token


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
