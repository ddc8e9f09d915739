"""`drafts="auto"`: at each step, the size of pass that should give the most tokens a second.

The choice rests on earlier steps, and on drafts that were found with no randomness. It never sees
the step's own noise, so the output keeps the target's distribution.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode._core.pytrees import pytree, static

# Evidence fades by `_DECAY` at each step, towards a prior that weighs as much as two drafts. So a
# drafter that was given up is tried again now and then, which costs about 1% if it is still wrong.
_DECAY, _PRIOR_RATE, _PRIOR_DRAFTS = 0.995, 0.65, 2.0
# A draft model must read what it missed during a pause. That is charged to the next so many steps,
# less a share of the pause itself, so that a long-lived server does try it again.
_HORIZON, _SHARE_OF_PAUSE = 16, 0.01
# A batch ends with its slowest row, which gains less than the average row does. A row counts for
# less by a factor of e for each so many tokens that it is ahead.
_LEAD, _SLOWEST_ROWS_SHARE = 4.0, 0.75


class Size(NamedTuple):
    """How many tokens a pass of the target reads, and how many drafts it can accept."""

    nodes: int
    depth: int


class Evidence(NamedTuple):
    """How drafts have fared of late.

    Attributes:
      accepted: drafts that were accepted.
      judged: drafts that were judged, or for drafts that come with chances, the sum of those.
      pause: steps since the last that had drafts.
    """

    accepted: Float32[Array, ""]
    judged: Float32[Array, ""]
    pause: Float32[Array, ""]

    @classmethod
    def initial(cls) -> "Evidence":
        """None yet."""
        return cls(jnp.float32(0), jnp.float32(0), jnp.float32(0))

    def rate(self, prior: float) -> Float32[Array, ""]:
        """The share that is accepted."""
        return (self.accepted + prior * _PRIOR_DRAFTS) / (self.judged + _PRIOR_DRAFTS)

    def after(
        self,
        drafted: Int32[Array, " batch"],
        accepted: Int32[Array, " batch"],
        chances: Float32[Array, "batch drafts"] | None,
    ) -> "Evidence":
        """Adds a step. Drafts after a rejected one are not judged."""
        judged = jnp.minimum(accepted + 1, drafted) if chances is None else chances
        # At full weight, one bad step of a large batch would stop drafting for hundreds of steps.
        weight = jnp.maximum((drafted > 0).sum(dtype=jnp.float32), 1) ** -0.5
        return Evidence(
            accepted=_DECAY * self.accepted + weight * accepted.sum(dtype=jnp.float32),
            judged=_DECAY * self.judged + weight * judged.sum(dtype=jnp.float32),
            pause=jnp.where(drafted.any(), 0, self.pause + 1),
        )


@pytree
class AutoPolicy:
    """Chooses among a few sizes of pass, each of which is compiled.

    Attributes:
      costs: the time of a step of each size, with its drafting, where a plain step takes 1.
      forced: the index of a size to take whatever it gains, for measuring it, or else -1.
      sizes: from a plain step upwards.
      catches_up: whether the drafter reads nothing during plain steps.
      rows_leave: whether a row that ends makes room for another, as in slots.
    """

    costs: Float32[Array, " sizes"]
    forced: Int32[Array, ""]
    sizes: tuple[Size, ...] = static()
    catches_up: bool = static()
    rows_leave: bool = static()

    @property
    def depths(self) -> Int32[Array, " sizes"]:
        """Each size's depth."""
        return jnp.array([size.depth for size in self.sizes], jnp.int32)

    def by_rate(
        self, evidence: Evidence, lengths: Int32[Array, " batch"], running: Bool[Array, " batch"]
    ) -> Int32[Array, ""]:
        """The index of a size, if each level of drafts is accepted at the running rate."""
        levels = jnp.arange(1, self.sizes[-1].depth + 1, dtype=jnp.float32)
        chances = jnp.tile(evidence.rate(_PRIOR_RATE) ** levels, (len(lengths), 1))
        costs = self.costs
        if self.catches_up and len(self.sizes) > 1:
            missed = jnp.minimum(evidence.pause, lengths.max().astype(jnp.float32))
            debt = missed * (costs[1] - 1) - _SHARE_OF_PAUSE * evidence.pause
            costs = costs.at[1:].add(jnp.maximum(debt, 0) / _HORIZON)
        size = self._fastest(chances, costs, lengths, running)
        # The prior alone must not rule a drafter out. If a perfect one would pay, it gets one try.
        could_pay = self._fastest(jnp.ones_like(chances), costs, lengths, running) > 0
        return jnp.maximum(size, (could_pay & (evidence.judged == 0)).astype(jnp.int32))

    def by_chances(
        self,
        evidence: Evidence,
        chances: Float32[Array, "batch drafts"],
        lengths: Int32[Array, " batch"],
        running: Bool[Array, " batch"],
    ) -> Int32[Array, ""]:
        """The index of a size, for drafts whose chances are scaled by how true they have been."""
        scaled = jnp.minimum(chances * evidence.rate(prior=1.0), 1)
        return self._fastest(scaled, self.costs, lengths, running)

    def _fastest(
        self,
        chances: Float32[Array, "batch drafts"],
        costs: Float32[Array, " sizes"],
        lengths: Int32[Array, " batch"],
        running: Bool[Array, " batch"],
    ) -> Int32[Array, ""]:
        gains = jnp.pad(chances, ((0, 0), (1, 0))).cumsum(1)[:, self.depths]
        weights, share = running.astype(jnp.float32), jnp.float32(1)
        if not self.rows_leave:
            leads = lengths - lengths.min(where=running, initial=jnp.iinfo(jnp.int32).max)
            weights = jnp.where(running, jnp.exp(-leads.astype(jnp.float32) / _LEAD), 0)
            share = jnp.where(weights.sum() > 1.1, _SLOWEST_ROWS_SHARE, share)
        tokens = 1 + share * (weights[:, None] * gains).sum(0) / jnp.maximum(weights.sum(), 1)
        return jnp.where(self.forced < 0, (tokens / costs).argmax().astype(jnp.int32), self.forced)
