"""Drafts from text that came up before."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32

from jaxdecode._core.arguments import as_float32, as_int32, check_count, is_on_host, jitted
from jaxdecode._core.pytrees import checked_pytree, static
from jaxdecode.drafters.interface import Draft, DrafterSpec, DraftRequest

_VOTERS = 32  # How many of the latest matches are counted.
# A match of n tokens weighs `n ** _POWER`, against `_DOUBT` for a token that no match foresees. So
# a lone match is believed one time in five at one token, and six times in seven at eight.
_POWER, _DOUBT = 1.5, 4.0


@checked_pytree
class PromptLookup:
    """Drafts what followed the last tokens when they came up before.

    It looks in the prompt, the output and a corpus. Among the longest matches, the most frequent
    continuation wins, and then the latest (after Saxena, 2023, and Oliaro et al., 2024).

    Attributes:
      min_ngram: the shortest match to draft from. Static.
      max_ngram: matches count up to this length. Static.
      corpus: more text for every row to look in, such as earlier answers: a list of token lists,
        or an array `[..., length]` padded with -1. A new size compiles again.
      min_chance: a draft ends where the chance that all of it is right falls below this. The
        chance is estimated from the matches' length and agreement. `drafts="auto"` needs no such
        limit, as it weighs each chance against the cost of a wider pass.

    Example:
      >>> model = jd.from_step(lambda _, token, place, cache: (100 * jnp.eye(9)[token + 1], cache))
      >>> key, drafter = jax.random.key(0), jd.PromptLookup(corpus=[[0, 1, 2, 3, 4, 5]])
      >>> output = jd.speculative_generate(key, model, drafter, [[0]], max_new_tokens=6)
      >>> print(output.tokens, output.target_calls)
      [[1 2 3 4 5 6]] [1]
    """

    min_ngram: int = static()
    max_ngram: int = static()
    corpus: Int32[Array, " size"] | None
    min_chance: Float32[Array, ""] | None
    # Copied text is often right for long, so a pass over 16 tokens can pay.
    spec: ClassVar[DrafterSpec] = DrafterSpec(lengths=(1, 3, 7, 15), gives_chances=True)

    def __init__(
        self, min_ngram: int = 1, max_ngram: int = 8, corpus: Any = None, min_chance: Any = None
    ) -> None:
        check_count("min_ngram", min_ngram, 1, check_count("max_ngram", max_ngram, 1))
        chance = None if min_chance is None else as_float32("min_chance", min_chance, 0, 1)
        if chance is not None and chance.ndim:
            raise ValueError(f"min_chance must be one number, got shape {chance.shape}.")
        corpus = None if corpus is None else _as_corpus(corpus)
        vars(self).update(
            min_ngram=min_ngram, max_ngram=max_ngram, corpus=corpus, min_chance=chance
        )

    @jitted("max_new_tokens")
    def init(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> Int32[Array, "batch length"]:
        """See `Drafter`."""
        # Padded on the left, so that the output can follow it.
        return jax.vmap(jnp.roll)(prompts, (prompts < 0).sum(1))

    def propose(
        self, state: Int32[Array, "batch length"], request: DraftRequest
    ) -> tuple[Draft, Int32[Array, "batch length"]]:
        """See `Drafter`."""
        texts = jnp.concatenate([state, request.tokens], axis=1)
        if self.corpus is not None:
            corpus = jnp.pad(self.corpus, (0, 1), constant_values=-1)
            texts = jnp.concatenate([jnp.tile(corpus, (len(texts), 1)), texts], axis=1)

        def in_row(text: Int32[Array, " size"], end: Int32[Array, ""]) -> Draft:
            length, continuations = _longest_matches(text, end, self.max_ngram, request.max_drafts)
            tokens, chances = _most_frequent(continuations, length)
            is_used = (tokens >= 0) & (length >= self.min_ngram) & (tokens < request.vocab_size)
            if self.min_chance is not None:
                is_used &= chances >= self.min_chance
            is_used = jnp.cumsum(~is_used) == 0
            return Draft(jnp.where(is_used, tokens, -1), chances=jnp.where(is_used, chances, 0))

        ends = texts.shape[1] - request.tokens.shape[1] + request.lengths
        return jax.vmap(in_row)(texts, ends), state


def _longest_matches(
    text: Int32[Array, " size"], end: Int32[Array, ""], most: int, drafts: int
) -> tuple[Int32[Array, ""], Int32[Array, "voters drafts"]]:
    """The longest match of the text up to `end`, and what followed each time, latest first."""
    places = jnp.arange(len(text), dtype=jnp.int32)
    matches, lengths = (places < end - 1) & (jnp.roll(text, -1) >= 0), jnp.zeros_like(places)
    for back in range(most):
        earlier = jnp.pad(text, (back, 0), constant_values=-1)[: len(text)]
        matches &= (earlier == text[end - 1 - back]) & (earlier >= 0)
        lengths += matches.astype(jnp.int32)
    # In float32, for which a CPU has a fast top-k. It holds whole numbers up to 16 million.
    starts = jnp.where(lengths == lengths.max(), places + 1, 0).astype(jnp.float32)
    starts = places[lax.top_k(starts, min(_VOTERS, len(text)))[1]][:, None] + 1
    is_match = lengths[starts - 1] == jnp.maximum(lengths.max(), 1)
    # Past the end of the text, a match goes on into its own continuation.
    offsets = jnp.arange(drafts, dtype=jnp.int32)[None] % jnp.maximum(end - starts, 1)
    tokens = jnp.where(is_match, text[starts + offsets], -1)
    return lengths.max(), jnp.where(jnp.cumsum(tokens < 0, axis=1) == 0, tokens, -1)


def _most_frequent(
    continuations: Int32[Array, "voters drafts"], matched: Int32[Array, ""]
) -> tuple[Int32[Array, " drafts"], Float32[Array, " drafts"]]:
    """The continuation that shares the most tokens with all of them, and its chances."""
    same = (continuations[:, None] == continuations[None]) & (continuations[None] >= 0)
    votes = (jnp.cumsum(~same, axis=2) == 0).sum(1, dtype=jnp.float32)
    winner = votes.sum(1).argmax()
    voters = (continuations[:, :1] >= 0).sum(0, dtype=jnp.float32)
    still_matching = jnp.concatenate([voters, votes[winner, :-1]])
    lengths = matched + jnp.arange(continuations.shape[1], dtype=jnp.int32)
    weights = lengths.astype(jnp.float32) ** _POWER
    chances = votes[winner] * weights / (still_matching * weights + _DOUBT)
    return continuations[winner], jnp.cumprod(chances)


def _as_corpus(corpus: Any) -> Int32[Array, " size"]:
    """One run of tokens, with -1 between its texts so that no match spans two."""
    if isinstance(corpus, list | tuple) and all(np.ndim(text) == 1 for text in corpus):
        if is_on_host(corpus):
            return as_int32("corpus", [token for text in corpus for token in (*text, -1)], -1)
        return jnp.concatenate([_joined(as_int32("corpus", text, -1)[None]) for text in corpus])
    tokens = as_int32("corpus", corpus, -1)
    if not tokens.ndim:
        raise ValueError("corpus must be a list of token lists, or an array padded with -1.")
    return tokens if tokens.ndim == 1 else _joined(tokens)


@jitted()
def _joined(texts: Int32[Array, "*texts length"]) -> Int32[Array, " size"]:
    return jnp.concatenate([texts, jnp.full((*texts.shape[:-1], 1), -1, jnp.int32)], -1).ravel()
