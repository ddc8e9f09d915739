"""Each row's most likely tokens. Only they are normalised."""

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.xla.summary import Group, map_groups


def best(batch: Rows, *, k: int) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """The log-probabilities of each row's k most likely tokens, and the tokens."""

    def select(group: Group) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
        scores, tokens = group.best(k)
        logprobs = group.rule.log_weight(scores, group.peak) - jnp.log(group.mass)
        possible = group.is_valid & (scores >= group.rule.lowest)
        missing = jnp.where(jnp.isnan(group.total.sum(1, keepdims=True)), jnp.nan, -jnp.inf)
        return jnp.where(possible, logprobs, missing), jnp.where(possible, tokens, -1)

    return map_groups(select, batch)
