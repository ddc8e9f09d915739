"""Models that are written for one token of one sequence.

Such a model takes one token at a time and keeps one position for its whole batch. So it is run on
a batch of one, under `vmap`. Each row then has a position of its own, prompts of different lengths
need no mask, and every leaf of the cache has the batch as its first axis, whatever it had before.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core import explicit
from jaxdecode._core.pytrees import hide_functions, pytree, reveal_constants, static
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import check_fits
from jaxdecode.contract.token_check import with_rows
from jaxdecode.contract.trials import agree_in_trial, once_per_shapes, random_tokens
from jaxdecode.reductions import vary_like

Weights: TypeAlias = Any
Logits: TypeAlias = Float[Array, " vocab"]
Step: TypeAlias = Callable[
    [Weights, Int32[Array, ""], Int32[Array, ""], Cache], tuple[Logits, Cache]
]
Rewind: TypeAlias = Callable[[Cache, Int32[Array, ""]], Cache]

_DROPPED, _LONGEST_TRIAL = 2, 4096


class CannotDrop(ValueError):
    """A model has no way to forget tokens."""


@pytree
class Stepwise(explicit.HoldsFunctions):
    """A `SpeculativeModel` whose cache is each row's position, and each row's own cache.

    Attributes:
      route: `"step"`: it reads every token in a pass of its own.
      reason: why it is not run as a decoder.
      max_length: the most tokens that it can read, if there is a limit.
    """

    weights: Weights
    step: Step = static()
    init_cache: Callable[..., Cache] | None = static()
    rewind: Rewind | None = static()
    reason: str = static(default="it was built from a step")
    max_length: int | None = static(default=None)
    shardings: explicit.Shardings | None = static(default=None)
    route: ClassVar[str] = "step"

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int, inputs: Any = None
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        batch, length = prompts.shape
        check_fits(length, max_new_tokens, self.max_length, f"{max_new_tokens=}")
        if inputs is not None and self.init_cache is None:
            raise ValueError("inputs= needs from_step's `init_cache(weights, max_length, inputs)`.")

        def init(model: Stepwise, inputs: Any) -> tuple[None, Cache]:
            weights, more = reveal_constants(model.weights), () if inputs is None else (inputs,)
            return None, self.init_cache and self.init_cache(
                weights, length + max_new_tokens, *more
            )

        def empty_row(inputs: Any) -> Cache:
            return jnp.int32(0), explicit.start(init, self, inputs)[1]

        cache = jax.vmap(empty_row, axis_size=batch)(inputs)
        logits = jnp.zeros_like(jax.eval_shape(self.decode, prompts[:, 0], cache)[0])

        def read(old: Any, tokens: Int32[Array, " batch"]) -> tuple[Any, None]:
            new = self.decode(jnp.maximum(tokens, 0), old[1])
            choose = jax.vmap(jnp.where)
            return jax.tree.map(lambda a, b: choose(tokens >= 0, a, b), new, old), None

        return lax.scan(read, vary_like((logits, cache), (prompts, self.weights)), prompts.T)[0]

    def decode(
        self, tokens: Int32[Array, " batch"], cache: Cache
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        positions, own = cache

        def step(model: Stepwise, own: Cache, token: Array, position: Array) -> tuple[Array, Cache]:
            return self.step(reveal_constants(model.weights), token, position, own)

        logits, own = jax.vmap(functools.partial(explicit.advance, step, self))(
            own, tokens, positions
        )
        return logits, (positions + 1, own)

    def extend(
        self, tokens: Int32[Array, "batch new"], cache: Cache
    ) -> tuple[Float[Array, "batch new vocab"], Cache]:
        cache, logits = lax.scan(lambda old, new: self.decode(new, old)[::-1], cache, tokens.T)
        return logits.swapaxes(0, 1), cache

    def drop(self, cache: Cache, counts: Int32[Array, " batch"]) -> Cache:
        positions, own = cache
        if own is not None and self.rewind is None:
            raise CannotDrop(
                "Speculation must drop tokens from the cache: give from_step `rewind=`."
            )
        if self.rewind:
            rewind = functools.partial(explicit.advance, lambda m, *x: (None, m.rewind(*x)), self)
            own = jax.vmap(rewind)(own, counts)[1]
        return positions - counts, own

    def check_rewind(self, inputs: Any, length: int) -> None:
        """Refuses a `rewind` that leaves a trace of dropped tokens in a text of this length."""
        if self.rewind and not _rewinds(self, with_rows(inputs, 2), min(length, _LONGEST_TRIAL)):
            raise ValueError(
                "rewind= does not forget tokens: the logits after it still depend on them, so "
                "speculation would change the output. A recurrent state must be kept for each "
                "position. Or use jd.from_forward."
            )


@once_per_shapes
def _rewinds(model: Stepwise, inputs: Any, length: int) -> bool:
    """One row is short, and one is long enough for a cache that is a ring to wrap round."""
    shape = 2, max(length - 1 - _DROPPED, 1)
    prefill = jax.eval_shape(
        lambda model, x: model.prefill(jnp.zeros(shape, jnp.int32), 1, x), model, inputs
    )
    vocab = prefill[0].shape[1]

    def trial(arrays: Any) -> tuple[Array, Array]:
        model, inputs = arrays
        start = random_tokens(vocab, *shape).at[0, 1:].set(-1)
        dropped = random_tokens(vocab, 2, _DROPPED)
        _, cache = model.prefill(start, _DROPPED + 1, inputs)
        rewound = model.drop(model.extend(dropped, cache)[1], jnp.full(2, _DROPPED, jnp.int32))
        return model.decode(start[:, 0], rewound)[0], model.decode(start[:, 0], cache)[0]

    return agree_in_trial(trial, (model, inputs))


def from_step(
    step: Step,
    weights: Weights = None,
    *,
    init_cache: Callable[..., Cache] | None = None,
    rewind: Rewind | None = None,
) -> Stepwise:
    """A `Model` from a function that advances one sequence by one token.

    It suits code that brings its own cache, and `from_decoder` is much faster. Build it once and
    reuse it: a new function means a new compilation.

    Args:
      step: `(weights, token, position, cache) -> (logits[vocab], cache)`, with scalar `token` and
        `position`.
      weights: any pytree.
      init_cache: `(weights, max_length) -> cache`, for one sequence. By default it is `None`.
        If the loop is given `inputs=`, that sequence's row of them is a third argument.
      rewind: `(cache, count) -> cache`, which forgets the last tokens. Only speculation needs it.
        A cache that is indexed by `position` can return itself. Speculation tries it first.

    Example:
      >>> bigrams = 100 * jnp.eye(3)[::-1]
      >>> model = jd.from_step(lambda table, token, position, cache: (table[token], cache), bigrams)
      >>> jd.generate(jax.random.key(0), model, [[0]], max_new_tokens=3).tokens
      Array([[2, 0, 2]], dtype=int32)
    """
    return Stepwise(hide_functions(weights), step, init_cache, rewind)
