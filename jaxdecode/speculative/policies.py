"""Choosing how many tokens to draft."""

from typing import Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float32, Int32

from jaxdecode._core.arguments import as_float32, as_int32, check_count, jitted, to_device
from jaxdecode._core.pytrees import checked_pytree, pytree, static


class Policy(Protocol):
    """A pytree that is asked before every step. `max_length` is static, and bounds its answers."""

    @property
    def max_length(self) -> int: ...

    def __call__(
        self, num_requests: Int32[Array, ""], acceptance_rate: Float32[Array, ""]
    ) -> Int32[Array, ""]: ...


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
        axes, row `i` is for `i + 1` running requests, and the last row for any more. With `None`,
        which is what `drafts="auto"` means, a loop measures them for itself.

    Example:
      >>> policy = jd.ThroughputPolicy([1.0, 1.3, 1.5, 1.7])
      >>> print(policy(1, 0.2), policy(1, 0.6), policy(1, 0.9))
      0 2 3
    """

    costs: Float32[Array, "requests lengths"] | None

    def __init__(self, costs: Any = None) -> None:
        if costs is None:
            vars(self).update(costs=None)
            return
        table = as_float32("costs", costs, 1e-30)
        if table.ndim not in (1, 2) or not table.size or table.shape[-1] < 2:
            raise ValueError(f"costs needs a time for 0, 1, ... drafts, got shape {table.shape}.")
        vars(self).update(costs=jnp.atleast_2d(table))

    @property
    def max_length(self) -> int:
        """The most drafts that it asks for."""
        return self._table.shape[1] - 1

    def __call__(self, num_requests: ArrayLike, acceptance_rate: ArrayLike) -> Int32[Array, ""]:
        """The number of tokens to draft."""
        requests, rate = to_device((num_requests, acceptance_rate))
        return _fastest_length(self._table, requests, rate)

    @property
    def _table(self) -> Float32[Array, "requests lengths"]:
        if self.costs is None:
            raise ValueError("Outside a loop, ThroughputPolicy needs costs=.")
        return self.costs


def as_policy(drafts: Any) -> Policy:
    """Checks a loop's `drafts=`."""
    if not isinstance(drafts, str):
        return drafts if callable(drafts) else FixedPolicy(check_count("drafts", drafts, 0))
    if drafts != "auto":
        raise ValueError(f"drafts must be a number, 'auto' or a policy, got {drafts!r}.")
    return ThroughputPolicy()


def is_auto(policy: Policy | None) -> bool:
    """Whether a loop must measure the policy's costs."""
    return isinstance(policy, ThroughputPolicy) and policy.costs is None


@jitted()
def _fastest_length(
    table: Float32[Array, "requests lengths"], requests: Int32[Array, ""], rate: Float32[Array, ""]
) -> Int32[Array, ""]:
    costs = table[jnp.clip(requests - 1, 0, len(table) - 1)]
    tokens = jnp.cumsum(rate ** jnp.arange(len(costs), dtype=jnp.float32))
    return jnp.argmax(tokens / costs).astype(jnp.int32)
