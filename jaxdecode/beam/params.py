"""The settings of a beam search."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode._core.arguments import as_float32, as_int32, spread
from jaxdecode._core.pytrees import checked_pytree
from jaxdecode._core.stopping import (
    FinishReason,
    as_budget,
    as_eos,
    budget_per_request,
    eos_per_request,
    first_reason,
)

WHEN_FULL, NEVER = 1, 2


@checked_pytree
class BeamParams:
    """When hypotheses end and how they rank. Each setting is shared, or has a value per request.

    Changing a value never recompiles. A bad Python or NumPy value raises here. A bad value in a
    JAX array leaves its request with no hypothesis.

    Attributes:
      eos: an id or a list of ids, or `[batch, n]` padded with -1. By default a loop takes the
        model's own. `[]` has none.
      length_penalty: `score = sum of log-probabilities / length ** length_penalty`, where the
        length counts EOS and not the prompt.
      early_stopping: when a request with `num_beams` hypotheses is done. `True` (1): at once.
        `False` (0): when its best live beam would not beat the worst of them at today's length.
        `"never"` (2): when it could not at any length.
      diversity_rate: this times a candidate's parent index is added when candidates are ranked
        (after Li et al., 2016). It stays out of the scores and of the decision to stop.
      group_penalty: with `num_groups`, a token's log-probability is lowered by this for each beam
        of an earlier group that took it at the same step. It stays in the scores.
      budget: the most tokens to emit, if that is below `max_new_tokens`.

    Example:
      >>> jd.BeamParams(eos=2, early_stopping=[True, "never"]).early_stopping
      Array([1, 2], dtype=int32)
    """

    eos: Int32[Array, "#batch ids"] | None
    length_penalty: Float32[Array, "..."]
    early_stopping: Int32[Array, "..."]
    diversity_rate: Float32[Array, "..."]
    group_penalty: Float32[Array, "..."]
    budget: Int32[Array, "..."]

    def __init__(
        self,
        *,
        eos: Any = None,
        length_penalty: Any = 1.0,
        early_stopping: Any = False,
        diversity_rate: Any = 0.0,
        group_penalty: Any = 1.0,
        budget: Any = None,
    ) -> None:
        modes = jax.tree.map(_mode_number, early_stopping)
        vars(self).update(
            eos=None if eos is None else as_eos(eos),
            length_penalty=as_float32("length_penalty", length_penalty),
            early_stopping=as_int32("early_stopping", modes, 0, NEVER),
            diversity_rate=as_float32("diversity_rate", diversity_rate),
            group_penalty=as_float32("group_penalty", group_penalty, 0),
            budget=as_budget(budget),
        )


def beam_params_or_default(params: BeamParams | None) -> BeamParams:
    """Checks a caller's `params`."""
    if params is not None and not isinstance(params, BeamParams):
        raise TypeError(f"params must be a jd.BeamParams or None, got {type(params).__name__}.")
    return params or BeamParams()


def _mode_number(mode: Any) -> Any:
    if isinstance(mode, str):
        if mode != "never":
            raise ValueError(f"early_stopping must be False, True or 'never', got {mode!r}.")
        return NEVER
    if getattr(mode, "dtype", None) == jnp.bool_:
        return mode.astype(jnp.int32)
    return int(mode) if isinstance(mode, bool) else mode


Power: TypeAlias = Callable[[Array, Array], Array]


class Settings(NamedTuple):
    """`BeamParams`, with a value for each request."""

    eos: Int32[Array, "batch ids"]
    length_penalty: Float32[Array, " batch"]
    early_stopping: Int32[Array, " batch"]
    diversity_rate: Float32[Array, " batch"]
    group_penalty: Float32[Array, " batch"]
    budget: Int32[Array, " batch"]

    @classmethod
    def of(cls, params: BeamParams | None, batch: int, max_new_tokens: int) -> "Settings":
        """Checks `params` against the batch."""
        params = beam_params_or_default(params)
        return cls(
            eos_per_request(as_eos(params.eos), batch),
            spread("length_penalty", params.length_penalty, (batch,)),
            spread("early_stopping", params.early_stopping, (batch,)),
            spread("diversity_rate", params.diversity_rate, (batch,)),
            spread("group_penalty", params.group_penalty, (batch,)),
            budget_per_request(params.budget, batch, max_new_tokens),
        )

    @property
    def is_valid(self) -> Bool[Array, "*batch"]:
        """Whether a request's values make sense, and allow it a token."""
        # The kernel has no `isfinite`.
        finite = (abs(self.length_penalty) < jnp.inf) & (abs(self.diversity_rate) < jnp.inf)
        finite &= (self.group_penalty < jnp.inf) & (self.group_penalty >= 0)
        return (
            finite & (self.early_stopping >= 0) & (self.early_stopping <= NEVER) & (self.budget > 0)
        )

    def normalise(
        self, total: Float32[Array, "*shape"], length: Int32[Array, "..."], power: Power = jnp.power
    ) -> Float32[Array, "*shape"]:
        """One request's scores, from sums of log-probabilities. A kernel has its own `power`."""
        score = total / power(length.astype(jnp.float32), self.length_penalty)
        return jnp.where((total > -jnp.inf) & (length > 0), score, -jnp.inf)

    @staticmethod
    def reason(
        at_eos: Bool[Array, "*shape"], ends: Bool[Array, "*shape"], is_last: Bool[Array, ""]
    ) -> Int32[Array, "*shape"]:
        """The `FinishReason` of a hypothesis."""
        return first_reason(
            (FinishReason.EOS, at_eos), (FinishReason.STOP, ends), (FinishReason.LENGTH, is_last)
        )

    def is_settled(
        self,
        worst: Float32[Array, ""],
        best_live: Float32[Array, ""],
        length: Int32[Array, ""],
        power: Power = jnp.power,
    ) -> Bool[Array, ""]:
        """Whether to stop, given the worst score in the pool and the best live beam's total."""
        longer_helps = (self.early_stopping == NEVER) & (self.length_penalty > 0)
        best = self.normalise(best_live, jnp.where(longer_helps, self.budget, length), power)
        return (best <= worst) | ((self.early_stopping == WHEN_FULL) & (worst > -jnp.inf))
