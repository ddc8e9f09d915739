"""Stage 1: one read gives each block its maximum and the sum of its weights."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode.reductions.columns import Columns
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.xla.blocks import (
    LocalBlocks,
    as_blocks,
    first_best,
    read_blocks,
    read_split_blocks,
    take,
)
from jaxdecode.reductions.xla.control import update_rows
from jaxdecode.reductions.xla.entries import rule_of, source_of
from jaxdecode.reductions.xla.top_k import any_best_of_blocks, best_of_blocks, best_of_devices

Tree = TypeVar("Tree")

# Many draws from a few shared rows go in groups, so that memory does not grow with the draws.
_SHARED_ELEMENTS = 2**23


@dataclasses.dataclass(frozen=True)
class Group:
    """Some rows of a batch, with their summary. A value for each row has shape `[rows, 1]`.

    Attributes:
      batch: the whole batch.
      index: which of its rows these are.
      top: each block's largest score.
      total: each block's sum of weights, where its largest score weighs 1.
      peak: each row's largest score, or NaN if the row is invalid.
    """

    batch: Rows
    index: Int32[Array, " rows"]
    top: Float32[Array, "rows blocks"]
    total: Float32[Array, "rows blocks"]
    peak: Float32[Array, "rows 1"]

    def __getitem__(self, rows: Int32[Array, " some"]) -> "Group":
        return Group(
            self.batch, self.index[rows], self.top[rows], self.total[rows], self.peak[rows]
        )

    @property
    def rule(self) -> Rule:
        """The rows' rule, with settings of shape `[rows, 1]`."""
        return rule_of(self.batch, self.index)

    @property
    def is_valid(self) -> Bool[Array, "rows 1"]:
        """Whether each row has a token to draw."""
        return ~jnp.isnan(self.peak)

    @property
    def block_mass(self) -> Float32[Array, "rows blocks"]:
        """Each block's sum of weights, where the row's peak weighs 1."""
        return self.rule.weight(self.top, self.peak) * self.total

    @property
    def mass(self) -> Float32[Array, "rows 1"]:
        """Each row's sum of weights."""
        return self.block_mass.sum(1, keepdims=True)

    def weighed(self) -> "Group":
        """The same rows, with the totals that `map_groups` was told to leave out."""
        if self.batch.source is not None:
            return self
        _, total = _summarise(self.batch.scores[self.index], self.rule, self.batch.columns)
        return dataclasses.replace(self, total=total)

    def read_all(self) -> tuple[Float32[Array, "rows width"], Int32[Array, "rows width"]]:
        """The scores and tokens of all of this device's columns. Padding has a masked score."""
        columns, stored = self.batch.columns, self.batch.scores[source_of(self.batch, self.index)]
        scores = self.rule.read(stored if columns.is_split else stored[:, : columns.vocab])
        tokens = columns.tokens(scores.shape)
        if columns.is_split:
            scores = jnp.where(tokens < columns.vocab, scores, self.rule.masked)
        return scores, tokens

    def best(
        self, k: int, is_stable: bool = True
    ) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
        """The k best scores and their tokens. If it is stable, ties go to the lowest token."""
        if self.batch.columns.is_split:
            return best_of_devices(_unsigned_zero(self.read_all()[0]), k, self.batch.columns)

        def read(blocks: Int32[Array, "rows chosen"]) -> tuple[Array, Array]:
            scores, tokens = self.read(blocks)
            return _unsigned_zero(scores), tokens

        select = best_of_blocks if is_stable else any_best_of_blocks
        return select(_unsigned_zero(self.top), read, k)

    def read(
        self, blocks: Int32[Array, "rows chosen"]
    ) -> tuple[Float32[Array, "rows pool"], Int32[Array, "rows pool"]]:
        """The scores and tokens of the chosen blocks. Token -1 is padding, with a masked score."""
        columns, source = self.batch.columns, source_of(self.batch, self.index)
        if columns.is_split:
            stored, tokens = read_split_blocks(self.batch.scores, source, blocks, columns)
        else:
            stored, tokens = read_blocks(self.batch.scores, source, blocks, columns.vocab)
        return jnp.where(tokens >= 0, self.rule.read(stored), self.rule.masked), tokens

    def best_token(self) -> Int32[Array, "rows 1"]:
        """The lowest token among each row's maxima."""
        scores, tokens = self.read(first_best(self.top))
        return take(tokens, first_best(scores))


def row_sum(weights: Float32[Array, "rows vocab"]) -> Float32[Array, "rows 1"]:
    """Sums by block first, since one running float32 sum would lose the tail's small weights."""
    return lax.optimization_barrier(as_blocks(weights, 0.0).sum(2)).sum(1, keepdims=True)


def map_groups(select: Callable[[Group], Tree], batch: Rows, weigh: bool = True) -> Tree:
    """Summarises the batch, and runs `select`, a second stage, on all of its rows.

    The totals take a second read of the rows. Without `weigh` they may be 0 until `Group.weighed`.
    """
    batch, everything = batch.edited(), jnp.arange(batch.count, dtype=jnp.int32)
    if batch.source is None:
        top, total = _summarise(batch.scores, rule_of(batch, everything), batch.columns, weigh)
        return select(_group(batch, everything, top, total))

    # The summary depends on the temperature alone, so rows that agree on it can share theirs.
    temperature = batch.settings.get("temperature")
    shared = None
    if temperature is None or len(temperature) == 1:
        shared = _summarise(batch.scores, rule_of(batch, everything[:1]), batch.columns)

    def run(index: Int32[Array, " rows"]) -> Tree:
        source = source_of(batch, index)
        if shared is None:
            top, total = _summarise(batch.scores[source], rule_of(batch, index), batch.columns)
        else:
            top, total = shared[0][source], shared[1][source]
        return select(_group(batch, index, top, total))

    size = max(_SHARED_ELEMENTS // batch.vocab, 1)
    if batch.count <= size:
        return run(everything)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, everything))
    return update_rows(jnp.ones_like(batch.entry(batch.source, everything), bool), run, blank, size)


def _summarise(
    stored: Float[Array, "rows width"], rule: Rule, columns: Columns, weigh: bool = True
) -> tuple[Float32[Array, "rows blocks"], Float32[Array, "rows blocks"]]:
    local = LocalBlocks(columns)
    blocks = local.blocks(rule.read(stored), rule.masked)
    top, each = blocks.max(2, keepdims=True), rule
    if rule.temperature is not None:
        each = dataclasses.replace(rule, temperature=rule.temperature[..., None])
    weights = each.weight(blocks, top) if weigh else jnp.where(jnp.isnan(blocks), blocks, 0.0)
    # Without the barrier, XLA turns each reduction of the summary into a read of the row.
    top, total = lax.optimization_barrier((top[..., 0], weights.sum(2)))
    if not columns.is_split:
        return top, total
    mine, total = local.spread(top, rule.masked), local.spread(total, 0.0)
    top = columns.largest(mine)
    return top, columns.add(total * rule.weight(mine, top))


def _unsigned_zero(scores: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Turns -0 into +0, since `lax.top_k` would order the two and they should tie."""
    return jnp.where(scores == 0, 0.0, scores)


def _group(
    batch: Rows,
    index: Int32[Array, " rows"],
    top: Float32[Array, "rows blocks"],
    total: Float32[Array, "rows blocks"],
) -> Group:
    peak = top.max(1, keepdims=True)
    # XLA's CPU maximum can drop a NaN. A sum cannot.
    valid = rule_of(batch, index).is_valid(peak) & ~jnp.isnan(total.sum(1, keepdims=True))
    if batch.source is not None:
        source = batch.entry(batch.source, index)[:, None]
        valid &= (source >= 0) & (source < len(batch.scores))
    return Group(batch, index, top, total, jnp.where(valid, peak, jnp.nan))
