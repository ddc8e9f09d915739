"""Ruling tokens out, and ending a request on a sequence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.arguments import as_int32, jitted
from jaxdecode._core.pytrees import checked_pytree
from jaxdecode._core.stopping import as_eos
from jaxdecode.processors.history import History
from jaxdecode.processors.matching import as_sequences, completions, repeat_lengths
from jaxdecode.processors.settings import Logits, at_tokens, or_invalid, per_request

# Up to so many tokens are compared with every word, which a GPU does in one launch and not four.
_FEW = 16


class Banned(NamedTuple):
    """The tokens that each row may not draw next, padded with -1, and whose settings are valid."""

    tokens: Int32[Array, "batch some"]
    is_valid: Bool[Array, " #batch"] | None

    def in_logits(self, logits: Logits, history: History) -> Logits:
        """-inf for these tokens."""
        banned = at_tokens(logits, self.tokens, history).set(-jnp.inf, mode="drop")
        return banned if self.is_valid is None else or_invalid(banned, self.is_valid)

    def in_bitmask(
        self, bitmask: Int32[Array, "batch words"], vocab: int
    ) -> Int32[Array, "batch words"]:
        """Clears their bits. A row with a bad setting allows nothing, which makes it invalid."""
        allowed = bitmask & ~bits_of(self.tokens, bitmask.shape[1])
        return allowed if self.is_valid is None else jnp.where(self.is_valid[:, None], allowed, 0)


def bits_of(tokens: Int32[Array, "batch some"], words: int) -> Int32[Array, "batch words"]:
    """A bitmask of each row's tokens, which are padded with -1."""

    def by_comparing(tokens: Int32[Array, " some"]) -> Int32[Array, " words"]:
        places = jnp.arange(words, dtype=jnp.int32)
        each = (jnp.where(places == token >> 5, 1 << (token & 31), 0) for token in tokens)
        return functools.reduce(jnp.bitwise_or, each)

    def by_scatter(tokens: Int32[Array, " some"]) -> Int32[Array, " words"]:
        # A scatter can add but not `or`, so a token that is listed twice must count once.
        tokens = jnp.sort(tokens)
        is_new = (tokens >= 0) & (tokens != jnp.pad(tokens[:-1], (1, 0), constant_values=-1))
        bit = jnp.where(is_new, jnp.int32(1) << (tokens & 31), 0)
        return jnp.zeros(words, jnp.int32).at[tokens >> 5].add(bit, mode="drop")

    return jax.vmap(by_comparing if 0 < tokens.shape[1] <= _FEW else by_scatter)(tokens)


@checked_pytree
class MinLength:
    """Bans the EOS ids until the output has `min_new_tokens` tokens, shared or per request.

    Example:
      >>> jd.process(jnp.zeros((1, 3)), [jd.MinLength(1, eos=2)], jd.history_init([[0]], 1))
      Array([[  0.,   0., -inf]], dtype=float32)
    """

    min_new_tokens: Int32[Array, " #batch"]
    eos: Int32[Array, "#batch ids"]

    def __init__(self, min_new_tokens: Any, eos: Any) -> None:
        least = per_request("min_new_tokens", as_int32("min_new_tokens", min_new_tokens, 0))
        vars(self).update(min_new_tokens=least, eos=as_eos(eos))

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        return self._banned(history).in_logits(logits, history)

    def _banned(self, history: History) -> Banned:
        is_short = history.lengths - history.prompt_lengths < self.min_new_tokens
        return Banned(jnp.where(is_short[:, None], self.eos, -1), self.min_new_tokens >= 0)


@checked_pytree
class ForcedTokens:
    """Allows only these tokens at one place of the output, and gives them a logit of 0.

    Attributes:
      tokens: an id or a list of ids, or `[batch, n]` padded with -1.
      position: 0 is the first new token. It is shared or per request, and off at -1.

    Example:
      >>> jd.process(jnp.ones((1, 3)), [jd.ForcedTokens(1, position=0)], jd.history_init([[0]], 1))
      Array([[-inf,   0., -inf]], dtype=float32)
    """

    tokens: Int32[Array, "#batch ids"]
    position: Int32[Array, " #batch"]

    def __init__(self, tokens: Any, position: Any) -> None:
        ids = jnp.atleast_2d(as_int32("tokens", tokens, -1))
        if ids.ndim > 2 or not ids.size:
            raise ValueError(f"tokens must be an id, a list of ids or [batch, n], got {ids.shape}.")
        place = per_request("position", as_int32("position", position, -1))
        vars(self).update(tokens=ids, position=place)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        forced = at_tokens(jnp.full_like(logits, -jnp.inf), self.tokens, history).set(
            0, mode="drop"
        )
        is_now = history.lengths - history.prompt_lengths == self.position
        # A NaN stays, so that a forced EOS cannot make a failed row look finished.
        chosen = jnp.where(is_now[:, None] & ~jnp.isnan(logits), forced, logits)
        return or_invalid(chosen, self.position >= -1)


@checked_pytree
class BannedWords:
    """Bans the last token of each word once its others have just come, in the prompt or after.

    Attributes:
      words: a list of token lists, one such list for each request, or an array padded with -1.

    Example:
      >>> banned = jd.BannedWords([[0, 1], [1, 2]])
      >>> jd.process(jnp.zeros((1, 3)), [banned], jd.history_init([[0]], 0))
      Array([[  0., -inf,   0.]], dtype=float32)
    """

    words: Int32[Array, "#batch words length"]

    def __init__(self, words: Any) -> None:
        vars(self).update(words=as_sequences("words", words))

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        return self._banned(history).in_logits(logits, history)

    def _banned(self, history: History) -> Banned:
        return Banned(completions(history, self.words), is_valid=None)


@checked_pytree
class NoRepeatNgram:
    """Bans a token that would repeat a run of `size` tokens, of the prompt or the output.

    `size` is shared or per request, and changing it never recompiles. It is off at 0.

    Example:
      >>> jd.process(jnp.zeros((1, 3)), [jd.NoRepeatNgram(2)], jd.history_init([[0, 2, 0]], 0))
      Array([[  0.,   0., -inf]], dtype=float32)
    """

    size: Int32[Array, " #batch"]

    def __init__(self, size: Any) -> None:
        vars(self).update(size=per_request("size", as_int32("size", size, 0)))

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        return self._banned(history).in_logits(logits, history)

    def _banned(self, history: History) -> Banned:
        lengths = repeat_lengths(history, self.size - 1, history.tokens >= 0)
        size = self.size[:, None]
        tokens = jnp.where((size > 0) & (lengths >= size - 1), history.tokens, -1)
        return Banned(tokens, self.size >= 0)


@checked_pytree
class StopSequences:
    """Ends a request once its output ends in one of these, which it includes, as it would an EOS.

    Attributes:
      sequences: a list of token lists, one such list for each request, or an array padded with -1.

    Example:
      >>> jd.StopSequences([[1, 2], [3, 4]]).stops(jd.history_init([[0]], 1).append([1]))
      Array([[ 2, -1]], dtype=int32)
    """

    sequences: Int32[Array, "#batch sequences length"]

    def __init__(self, sequences: Any) -> None:
        vars(self).update(sequences=as_sequences("sequences", sequences))

    def __call__(self, logits: Logits, history: History) -> Logits:
        """It leaves the logits alone."""
        return logits

    @jitted()
    def stops(self, history: History) -> Int32[Array, "batch sequences"]:
        """See `Processor`."""
        return completions(history, self.sequences, in_output=True)
