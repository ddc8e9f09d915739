"""What a back end must provide.

A back end is a package: `jaxdecode.reductions.xla`, `pallas_kernels.mosaic` or
`pallas_kernels.triton`. XLA's is the specification. Given the same keys, all draw the same tokens,
unless float32 rounding decides. A back end never sees an empty batch, `vmap` or `grad`: `wrappers`
deals with those.
"""

from typing import Protocol

from jaxtyping import Array, Float, Float32, Int32

from jaxdecode.reductions.noise import Keys
from jaxdecode.reductions.residuals import Residuals
from jaxdecode.reductions.rows import Cut, Rows


class Reductions(Protocol):
    """The reductions over the vocabulary."""

    def draw(self, batch: Rows, keys: Keys) -> Int32[Array, " rows"]:
        """A token from each row's filtered distribution, or -1 from an invalid row."""

    def cut(self, batch: Rows) -> Cut:
        """Which tokens of each row the filters keep, and their mass."""

    def draw_and_cut(self, batch: Rows, keys: Keys) -> tuple[Int32[Array, " rows"], Cut]:
        """What `draw` and `cut` give, where they may share one search for the threshold."""

    def radius(
        self, batch: Rows, center: Float32[Array, " rows"], mass: Float32[Array, " rows"]
    ) -> Float32[Array, " rows"]:
        """The least distance from `center` within which the kept tokens have `mass`.

        The rows are logits, with no filter but a floor. Their peak weighs 1. The distance may be
        any that takes in just those tokens, and it is +inf where `mass` is.
        """

    def top_k(
        self, batch: Rows, *, k: int
    ) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
        """What `lax.top_k` gives for each stored row, with no filter."""

    def best(
        self, batch: Rows, *, k: int
    ) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
        """The log-probabilities of each row's k most likely tokens, and the tokens, with no filter.

        Ties go to the lowest token. Past a row's last possible token they are -inf and -1. A row
        with a NaN has NaN and -1.
        """

    def residual(
        self, target: Rows, draft: Rows | None, residuals: Residuals, keys: Keys
    ) -> tuple[Int32[Array, " requests"], Int32[Array, " requests"]]:
        """Each request's chosen position, and a token from its residual, or -1 if that is invalid.

        `target` has a row for each position of each request. `draft` lacks the last position, and
        has the same dtype and vocabulary.
        """


class Kernels(Reductions, Protocol):
    """A GPU back end. It never sees a sharded vocabulary, and also says what it can run."""

    def size_obstacle(self, vocab: int, k: int) -> str | None:
        """Why the vocabulary or k is too large for the kernels, or `None` if neither is."""

    def is_interpreted(self) -> bool:
        """Whether the kernels run in an interpreter on the CPU, and so need no GPU."""
