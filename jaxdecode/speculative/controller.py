"""The one controller of how many tokens a speculative step drafts, and how wide its pass is.

Its choice rests on earlier steps, and on drafts that were found with no randomness. It never sees
the step's own noise, so the output keeps the target's distribution.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode.speculative.policies import FixedPolicy, Policy, ThroughputPolicy, is_auto
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree

NEVER = 1e30  # The cost of a length that must not be chosen.
# Evidence fades by `_DECAY` at each step, towards a prior rate that weighs as much as two drafts.
# So a drafter that was given up is tried again now and then, at about 1% if it is still wrong.
_DECAY, _PRIOR_DRAFTS = 0.995, 2.0
# After this many failed tries in a row, the wait before the next grows with their number, up to the
# second factor, so that a drafter that is always wrong is seldom paid for.
_FREE_MISSES, _LONGEST_BACKOFF = 5, 16
# A user's policy may draft only above a high rate, so its prior is higher than the usual rate.
_PRIOR_RATE, _PRIOR_FOR_USERS = 0.65, 0.8
# After a pause, a draft model must read the tokens that it missed. That cost is spread over the
# next `_HORIZON` steps. A share of the pause is taken off it, or a server would never try again.
_HORIZON, _SHARE_OF_PAUSE = 16, 0.01
# A batch ends with its slowest row, which gains less than the average row does. A row counts for
# less by a factor of e for each `_LEAD` tokens that it is ahead.
_LEAD, _SLOWEST_ROWS_SHARE = 4.0, 0.75
# In slots a row that ends saves the others time, unless they are so few that they cost as much as
# one. Those wait for their slowest too, which their lengths do not tell, since they start apart.
FEW_ROWS, _SLOWEST_SLOTS_SHARE = 16, 0.6
# `"auto"` compiles no pass of more tokens than this for a whole batch, except its narrowest. By
# then arithmetic sets a pass's time, and so a draft costs as much as a token.
_MOST_TOKENS = 512
# On an accelerator, a pass of up to this many tokens costs hardly more than one of two.
_FEW_TOKENS = 32
# A few early misses must not end the drafting of a drafter that pays, so its rate is taken to be
# this many standard errors above the estimate.
_OPTIMISM = 0.5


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
      misses: steps that had drafts, since the last in which any was accepted.
    """

    accepted: Float32[Array, ""]
    judged: Float32[Array, ""]
    pause: Float32[Array, ""]
    misses: Float32[Array, ""]

    def rate(self, prior: float) -> Float32[Array, ""]:
        """The chance that a draft is accepted, given that those before it were."""
        return (self.accepted + prior * _PRIOR_DRAFTS) / (self.judged + _PRIOR_DRAFTS)

    def after_plain_steps(self, steps: Int32[Array, ""] | int) -> "Evidence":
        """What is left of it after so many steps with no drafts."""
        count = jnp.asarray(steps, jnp.float32)
        backoff = jnp.clip((self.misses - _FREE_MISSES) / 2, 1, _LONGEST_BACKOFF)
        decay = (1 - (1 - _DECAY) / backoff) ** count
        return Evidence(decay * self.accepted, decay * self.judged, self.pause + count, self.misses)

    def optimistic_rate(self) -> Float32[Array, ""]:
        """The less evidence there is, the further this is above `rate`."""
        rate = self.rate(_PRIOR_RATE)
        error = jnp.sqrt(rate * (1 - rate) / (self.judged + _PRIOR_DRAFTS))
        return jnp.minimum(rate + _OPTIMISM * error, 1)


@pytree
class Controller:
    """A policy, the evidence that it goes by, and the passes that are compiled for it.

    Attributes:
      sizes: from a plain step upwards. A length takes the first that is deep enough.
      is_timed: whether the loop measures the policy's costs.
      catches_up: whether the drafter reads nothing during plain steps.
      in_slots: whether a row that ends makes room for another.
      skips_narrow: whether to leave out passes that a wider one of `_FEW_TOKENS` would replace.
        Each that is compiled costs a GPU time in every call and every step, even if it never runs.
    """

    policy: Policy
    evidence: Evidence
    sizes: tuple[Size, ...] = static()
    is_timed: bool = static()
    catches_up: bool = static()
    in_slots: bool = static()
    skips_narrow: bool = static()

    @classmethod
    def of(
        cls,
        policy: Policy,
        tree: Tree | DynamicTree | None,
        lengths: tuple[int, ...],
        spare: int,
        **fields: bool,
    ) -> "Controller":
        """`"auto"` gets several passes, within the model's `spare` places. Others get one."""
        if is_timed := is_auto(policy):
            sizes = [size for size in _auto_sizes(tree, lengths) if size.nodes <= spare]
            policy = ThroughputPolicy(cost_table({size.depth: 1 for size in [Size(1, 0), *sizes]}))
        else:
            sizes = [_whole(tree, max(policy.max_length, 1))]
        evidence = Evidence(*jnp.zeros(4, jnp.float32))
        return cls(policy, evidence, (Size(1, 0), *sizes), is_timed, **fields)

    @property
    def weighs_costs(self) -> bool:
        """Whether it takes the length with the most tokens for its cost."""
        return isinstance(self.policy, ThroughputPolicy)

    @property
    def fixed_length(self) -> int | None:
        """The length, if it is the same at every step."""
        return self.policy.max_length if isinstance(self.policy, FixedPolicy) else None

    @property
    def max_drafts(self) -> int:
        """The width of a draft, which is never 0."""
        return max(self.sizes[-1].depth, 1)

    def sizes_for(self, rows: int) -> tuple[Size, ...]:
        """Those that a batch of so many rows may use."""
        wider = (x for x in self.sizes[2:] if not self.is_timed or rows * x.nodes <= _MOST_TOKENS)
        wide = [*self.sizes[1:2], *wider]
        few = sum(rows * size.nodes <= _FEW_TOKENS for size in wide) * self.skips_narrow
        return self.sizes[0], *wide[max(few - 1, 0) :]

    def length(
        self,
        lengths: Int32[Array, " batch"],
        running: Bool[Array, " batch"],
        chances: Float32[Array, "batch max_drafts"] | None = None,
    ) -> Int32[Array, ""]:
        """How many tokens to draft after outputs of these lengths. For `chances`, see `Draft`."""
        evidence, requests = self.evidence, running.sum(dtype=jnp.int32)
        if not isinstance(self.policy, ThroughputPolicy):
            return self.policy(requests, evidence.rate(_PRIOR_FOR_USERS))
        table = self.policy._table[:, : self.max_drafts + 1]
        if self.is_timed:
            usable = cost_table({x.depth: 0 for x in self.sizes_for(len(lengths))}, self.max_drafts)
            table = jnp.maximum(table, usable)
        costs, weights = (
            table[jnp.clip(requests - 1, 0, len(table) - 1)],
            self._weights(lengths, running),
        )

        def fastest(chances: Float32[Array, "#batch max_drafts"], costs: Array) -> Int32[Array, ""]:
            gains = (weights[:, None] * jnp.pad(chances, ((0, 0), (1, 0))).cumsum(1)).sum(0)
            return ((1 + gains) / costs).argmax().astype(jnp.int32)

        if chances is not None:  # They are scaled by how true they have been.
            return fastest(jnp.minimum(chances * evidence.rate(prior=1.0), 1), costs)
        shortest = 1 + (costs[1:] < NEVER).argmax().astype(jnp.int32)
        if self.catches_up:
            missed = jnp.minimum(evidence.pause, lengths.max().astype(jnp.float32))
            debt = (
                missed * (costs[shortest] - costs[0]) - _SHARE_OF_PAUSE * evidence.pause * costs[0]
            )
            costs = costs.at[1:].add(jnp.maximum(debt, 0) / _HORIZON)
        levels = jnp.arange(1, self.max_drafts + 1, dtype=jnp.float32)[None]
        length = fastest(evidence.optimistic_rate() ** levels, costs)
        # The prior alone must not rule a drafter out. If a perfect one would pay, it gets one try.
        is_untried = (fastest(jnp.ones_like(levels), costs) > 0) & (evidence.judged == 0)
        return jnp.maximum(length, jnp.where(is_untried, shortest, 0))

    def size(
        self, length: Int32[Array, ""], has_drafts: Bool[Array, ""] | bool
    ) -> Int32[Array, ""]:
        """The index of the pass for a length. If no row has found a draft, a plain step will do."""
        depths = jnp.array([size.depth for size in self.sizes[:-1]], jnp.int32)
        index = (depths < length).sum(dtype=jnp.int32)
        if isinstance(self.policy, ThroughputPolicy):  # A wide pass is being timed.
            has_drafts |= self.policy._table[0, 0] >= NEVER
        # In slots a request's rounding must not depend on what the others find.
        return index if self.in_slots else jnp.where(has_drafts, index, 0)

    def after(
        self,
        drafted: Int32[Array, " batch"],
        accepted: Int32[Array, " batch"],
        chances: Float32[Array, "batch drafts"] | None,
    ) -> "Controller":
        """Adds a step's evidence. Drafts after a rejected one are not judged."""
        judged = jnp.minimum(accepted + 1, drafted) if chances is None else chances
        # At full weight, one bad step of a large batch would stop drafting for hundreds of steps.
        weight = jnp.maximum((drafted > 0).sum(dtype=jnp.float32), 1) ** -0.5
        old, has_drafts = self.evidence.after_plain_steps(1), drafted.any()
        evidence = Evidence(
            accepted=old.accepted + weight * accepted.sum(dtype=jnp.float32),
            judged=old.judged + weight * judged.sum(dtype=jnp.float32),
            pause=jnp.where(has_drafts, 0, old.pause),
            misses=jnp.where(accepted.any(), 0, old.misses + has_drafts.astype(jnp.float32)),
        )
        return replace(self, evidence=evidence)

    def _weights(self, lengths: Array, running: Array) -> Float32[Array, " batch"]:
        """How much each row's gain counts."""
        weights, share = running.astype(jnp.float32), jnp.float32(1)
        if not self.in_slots:
            leads = lengths - lengths.min(where=running, initial=jnp.iinfo(jnp.int32).max)
            weights = jnp.where(running, jnp.exp(-leads.astype(jnp.float32) / _LEAD), 0)
            share = jnp.where(weights.sum() > 1.1, _SLOWEST_ROWS_SHARE, share)
        elif len(running) <= FEW_ROWS:
            share = jnp.where(weights.sum() > 1, _SLOWEST_SLOTS_SHARE, share)
        return share * weights / jnp.maximum(weights.sum(), 1)


def cost_table(costs: dict[int, float], max_drafts: int = 1) -> Float32[np.ndarray, "1 lengths"]:
    """The costs of a `ThroughputPolicy` that can choose only these lengths."""
    lengths = range(max(max_drafts, *costs) + 1)
    return np.array([[costs.get(length, NEVER) for length in lengths]], np.float32)


def _whole(tree: Tree | DynamicTree | None, depth: int) -> Size:
    """The pass over all drafts within a depth."""
    if tree is None:
        return Size(depth + 1, depth)
    depth = min(depth, tree.depth)
    return Size(tree.num_nodes if isinstance(tree, DynamicTree) else tree._sizes[depth], depth)


def _auto_sizes(tree: Tree | DynamicTree | None, lengths: tuple[int, ...]) -> list[Size]:
    if not isinstance(tree, DynamicTree):
        return [_whole(tree, depth) for depth in (range(1, tree.depth + 1) if tree else lengths)]
    narrow = [Size(2**depth, depth) for depth in range(1, tree.depth) if 2**depth < tree.num_nodes]
    return [*narrow, _whole(tree, tree.depth)]
