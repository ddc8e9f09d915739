"""What the reductions over the vocabulary take and return."""

import dataclasses
from types import ModuleType
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32, Shaped

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.reductions import constants
from jaxdecode.reductions.columns import AxisName, Columns
from jaxdecode.reductions.edits import Edits
from jaxdecode.reductions.rule import Rule


@pytree
class Rows:
    """A flat batch of rows, and the settings to filter them with.

    Nothing is broadcast here, since that would cost a GPU launch: in an array of `n` entries, each
    entry is for `count // n` consecutive rows.

    Attributes:
      scores: logits or probabilities.
      source: the row of `scores` that each row reads, or `None` for its own.
      settings: those of `temperature`, `top_k`, `top_p`, `min_p` and `floor` that are in use.
      count: the number of rows.
      vocab: the number of columns that are not padding.
      joint: whether top-p measures the whole row, and not what top-k kept.
      from_probs: whether `scores` holds probabilities.
      axis_name: the `shard_map` axis that the columns are split over, if there is one.
      edits: what to do to the scores as they are read. Only `draw` takes any.
    """

    scores: Float[Array, "stored width"]
    source: Int32[Array, " _sources"] | None
    settings: dict[str, Shaped[Array, " _entries"]]
    count: int = static()
    vocab: int = static()
    joint: bool = static()
    from_probs: bool = static()
    axis_name: AxisName = static(default=None)
    edits: Edits | None = None

    constants: ClassVar[ModuleType] = constants  # For the kernels, which do not import jaxdecode.

    @property
    def columns(self) -> Columns:
        """Which tokens `scores` holds."""
        return Columns(self.scores.shape[-1], self.vocab, self.axis_name)

    @property
    def has_filters(self) -> bool:
        """Whether any setting but the temperature is compiled in."""
        return bool(self.settings.keys() - {"temperature"})

    def edited(self) -> "Rows":
        """The same rows, with any edits made to a copy of the scores."""
        if self.edits is None:
            return self
        scores = self.edits.apply(self.scores, self.columns)
        return dataclasses.replace(self, scores=scores, edits=None)

    def rule(self, settings: dict[str, Shaped[Array, "..."]]) -> Rule:
        """The rule of the rows whose entries of `self.settings` are given."""
        return Rule(vocab=self.vocab, joint=self.joint, from_probs=self.from_probs, **settings)

    def make_cut(self, **fields: Shaped[Array, " rows"]) -> "Cut":
        """A `Cut`, for the kernels, which cannot import the class."""
        return Cut(**fields)

    def entry(
        self, values: Shaped[Array, "entries *rest"], row: Int32[Array, " group"]
    ) -> Shaped[Array, "group *rest"]:
        """The entries of `values` for the given rows."""
        return values[row // (self.count // len(values))]


class Cut(NamedTuple):
    """Which tokens of each row the filters keep.

    Attributes:
      peak: the largest score. NaN marks an invalid row.
      floor: tokens that score at least this are kept.
      mass: the sum of the kept tokens' weights, where a token at the peak weighs 1.
      greedy_token: on a greedy row, the one token that is kept. Elsewhere -1.
    """

    peak: Float32[Array, "*rows"]
    floor: Float32[Array, "*rows"]
    mass: Float32[Array, "*rows"]
    greedy_token: Int32[Array, "*rows"]

    def keeps(
        self, scores: Float32[Array, "..."], tokens: Int32[Array, "..."]
    ) -> Bool[Array, "..."]:
        """Whether the filters keep these tokens, which have these scores."""
        allowed = (self.greedy_token < 0) | (tokens == self.greedy_token)
        return allowed & (scores >= jnp.where(self.peak >= self.floor, self.floor, jnp.nan))

    def probabilities(
        self, rule: Rule, stored: Float[Array, "..."], tokens: Int32[Array, "..."]
    ) -> Float32[Array, "..."]:
        """The probabilities of these tokens, with no gradient. On an invalid row they are 0."""
        scores = rule.read(stored)
        weights = rule.weight(scores, self.peak)
        return jnp.where(self.keeps(scores, tokens), weights * (1 / self.mass), 0.0)
