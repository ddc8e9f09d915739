"""What the kernels ask of their caller.

The kernels know how to move data. What a weight is, where a filter cuts and how noise is made are
handed to them as elementwise functions, so that the Mosaic kernels and XLA cannot drift apart.
`jaxdecode.reductions` documents each member, and its `interface` says what the kernels provide.
"""

from collections.abc import Callable
from typing import Any, Protocol

from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

Floats = Float32[Array, "..."]
Flags = Bool[Array, "..."]
Ints = Int32[Array, "..."]
Pair = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]
Cut = Any  # The kernels only return it.


class Constants(Protocol):
    """The numbers on which all back ends must agree."""

    BLOCK: int
    ROUNDS: int
    INDEPENDENT_TOP_P: float
    RESIDUAL_ATTEMPT: int
    FIRST_STREAM: int
    ROUNDING: float
    RESIDUAL_FLOOR: float
    NO_LIMIT: int


class Rule(Protocol):
    """How one row's scores become weights, and where its filters cut."""

    masked: float
    lowest: float
    top_k: Ints | None
    top_p: Floats | None
    is_greedy: Flags
    is_filtered: Flags
    is_nested: Flags
    has_top_k: Flags
    has_top_p: Flags
    count_limit: Ints

    def read(self, stored: Float[Array, "..."]) -> Floats: ...
    def is_valid(self, peak: Floats) -> Flags: ...
    def weight(self, scores: Floats, peak: Floats) -> Floats: ...
    def finite_weight(self, scores: Floats, peak: Floats) -> Floats: ...
    def log_weight(self, scores: Floats, peak: Floats) -> Floats: ...
    def least(self, peak: Floats) -> Floats: ...
    def ruled_out(self, rejected: Floats) -> Floats: ...
    def mass_limit(self, mass: Floats) -> Floats: ...
    def surely_under(self, mass: Floats, limit: Floats) -> Flags: ...
    def surely_over(self, mass: Floats, limit: Floats) -> Flags: ...


class Edits(Protocol):
    """A pytree of what to do to scores as they are read. A part that is `None` is left out."""

    strengths: Any | None  # A pytree of entries, with `apply(scores, counts)`.
    counts: Any | None
    touched: Any | None
    bitmask: Any | None
    biases: Any | None  # A pytree with `runs` and `table`.
    band: Any | None  # A pytree of entries, with `apply(scores)`.

    def allows(self, words: Ints, tokens: Ints) -> Flags: ...


class Rows(Protocol):
    """A pytree of rows and their settings. Inside a kernel its leaves are references."""

    scores: Any
    source: Any | None
    settings: dict[str, Any]
    edits: Edits | None
    count: int
    vocab: int
    joint: bool
    from_probs: bool
    has_filters: bool
    constants: Constants

    def rule(self, settings: dict[str, Array]) -> Rule: ...
    def make_cut(self, *, peak: Floats, floor: Floats, mass: Floats, greedy_token: Ints) -> Cut: ...


class Residuals(Protocol):
    """A pytree of what defines each request's residuals. Every leaf is `[requests, positions]`."""

    min_mass: Any

    def weights(
        self, target: tuple[Rule, Array], draft: tuple[Rule, Array] | None, tokens: Ints
    ) -> Floats: ...


class Noise(Protocol):
    """One row's Gumbel noise."""

    def for_blocks(self, attempt: Ints, blocks: Ints) -> Floats: ...
    def for_tokens(self, attempt: Ints, tokens: Ints) -> Floats: ...
    def for_kept(self, tokens: Ints) -> Floats: ...


class Keys(Protocol):
    """A pytree of the rows' keys."""

    words: Any
    shared: bool

    def noise(self, threefry: Callable[[Pair, Pair], Pair], key: Pair, place: Ints) -> Noise: ...


class BeamRules(Protocol):
    """A named tuple of a search's settings, each with one entry or one for each request."""

    eos: Any
    diversity_rate: Floats
    budget: Ints
    is_valid: Flags

    def _replace(self, **fields: Any) -> "BeamRules": ...
    def normalise(self, total: Floats, length: Ints, power: Callable[..., Floats]) -> Floats: ...
    def reason(self, at_eos: Flags, ends: Flags, is_last: Flags) -> Ints: ...
    def is_settled(
        self, worst: Floats, best_live: Floats, length: Ints, power: Callable[..., Floats]
    ) -> Flags: ...


def changes_scores(batch: Rows) -> bool:
    """Whether its edits make scores that the stored dtype cannot hold."""
    edits = batch.edits
    return edits is not None and (edits.counts is not None or edits.biases is not None)


def shares_summary(batch: Rows) -> bool:
    """Whether there is a summary per stored row, and not per drawn row.

    A summary depends on the temperature alone, so rows that agree on it can share theirs.
    """
    temperature = batch.settings.get("temperature")
    return batch.source is not None and (temperature is None or temperature.shape[0] == 1)
