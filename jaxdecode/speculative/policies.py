"""Choosing how many tokens to draft."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float32, Int32

from jaxdecode._core.arguments import as_float32, as_int32, jitted, to_device
from jaxdecode._core.pytrees import checked_pytree, pytree, static

# Past counts are multiplied by `_DECAY` at each step. The estimate starts at `_PRIOR_RATE`, which
# weighs as much as `_PRIOR_DRAFTS` drafts.
_DECAY, _PRIOR_RATE, _PRIOR_DRAFTS = 0.98, 0.8, 2.0


class Policy(Protocol):
    """A pytree that is asked before every step. `max_length` is static, and bounds its answers."""

    @property
    def max_length(self) -> int: ...

    def __call__(
        self, num_requests: Int32[Array, ""], acceptance_rate: Float32[Array, ""]
    ) -> Int32[Array, ""]: ...


class AcceptanceRate(NamedTuple):
    """The running chance that a draft is accepted, given that those before it were.

    With no drafts it drifts back up, so a policy that has stopped speculating tries again.
    """

    accepted: Float32[Array, ""]
    judged: Float32[Array, ""]

    @classmethod
    def initial(cls) -> "AcceptanceRate":
        """No evidence yet."""
        return cls(jnp.float32(0), jnp.float32(0))

    @property
    def value(self) -> Float32[Array, ""]:
        """The estimate."""
        return (self.accepted + _PRIOR_RATE * _PRIOR_DRAFTS) / (self.judged + _PRIOR_DRAFTS)

    def after(
        self, drafted: Int32[Array, " batch"], accepted: Int32[Array, " batch"]
    ) -> "AcceptanceRate":
        """Adds a step's evidence."""
        judged = jnp.minimum(accepted + 1, drafted)
        return AcceptanceRate(
            _DECAY * self.accepted + accepted.sum(dtype=jnp.float32),
            _DECAY * self.judged + judged.sum(dtype=jnp.float32),
        )


@pytree
class FixedPolicy:
    """The same length at every step."""

    max_length: int = static()

    def __call__(self, num_requests: ArrayLike, acceptance_rate: ArrayLike) -> Int32[Array, ""]:
        return jnp.int32(self.max_length)


def draft_length(num_requests: ArrayLike, max_num_sequences: ArrayLike) -> Int32[Array, "..."]:
    """MLC-LLM's table: 4, 3, 2 or 0 drafts for fewer than 10, 20, 30 or more requests.

    It is 0 if `num_requests * (length + 1)` would exceed `max_num_sequences`.

    Example:
      >>> jd.draft_length([1, 12, 25, 40], 64)
      Array([4, 3, 0, 0], dtype=int32)
    """
    requests = as_int32("num_requests", num_requests, 0)
    return _table_length(requests, as_int32("max_num_sequences", max_num_sequences, 0))


@jitted()
def _table_length(requests: Int32[Array, "..."], most: Int32[Array, "..."]) -> Int32[Array, "..."]:
    length = jnp.where(requests < 30, 4 - requests // 10, 0)
    return jnp.where(requests * (length + 1) <= most, length, 0)


@checked_pytree
class TablePolicy:
    """The policy of `draft_length`: fewer drafts as more requests are running."""

    max_num_sequences: Int32[Array, ""]

    def __init__(self, max_num_sequences: Any) -> None:
        vars(self).update(max_num_sequences=as_int32("max_num_sequences", max_num_sequences, 0))

    @property
    def max_length(self) -> int:
        """The most drafts that it asks for."""
        return 4

    def __call__(self, num_requests: ArrayLike, acceptance_rate: ArrayLike) -> Int32[Array, ""]:
        """The number of tokens to draft."""
        return draft_length(num_requests, self.max_num_sequences)


@checked_pytree
class ThroughputPolicy:
    """The length with the most tokens per second.

    If each draft is accepted with probability `a`, then `d` drafts give `1 + a + ... + a ** d`
    tokens for `costs[d]`.

    Attributes:
      costs: the time of a step with 0, 1, 2, ... drafts, as from `measure_step_costs`. With two
        axes, row `i` is for `i + 1` running requests, and the last row for any more.

    Example:
      >>> policy = jd.ThroughputPolicy([1.0, 1.3, 1.5, 1.7])
      >>> print(policy(1, 0.2), policy(1, 0.6), policy(1, 0.9))
      0 2 3
    """

    costs: Float32[Array, "requests lengths"]

    def __init__(self, costs: Any) -> None:
        table = as_float32("costs", costs, 1e-30)
        if table.ndim not in (1, 2) or not table.size or table.shape[-1] < 2:
            raise ValueError(f"costs needs a time for 0, 1, ... drafts, got shape {table.shape}.")
        vars(self).update(costs=jnp.atleast_2d(table))

    @property
    def max_length(self) -> int:
        """The most drafts that it asks for."""
        return self.costs.shape[1] - 1

    def __call__(self, num_requests: ArrayLike, acceptance_rate: ArrayLike) -> Int32[Array, ""]:
        """The number of tokens to draft."""
        requests, rate = to_device((num_requests, acceptance_rate))
        return _fastest_length(self.costs, requests, rate)


@jitted()
def _fastest_length(
    table: Float32[Array, "requests lengths"], requests: Int32[Array, ""], rate: Float32[Array, ""]
) -> Int32[Array, ""]:
    costs = table[jnp.clip(requests - 1, 0, len(table) - 1)]
    tokens = jnp.cumsum(rate ** jnp.arange(len(costs), dtype=jnp.float32))
    return jnp.argmax(tokens / costs).astype(jnp.int32)
