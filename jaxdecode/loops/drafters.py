"""Where drafts come from."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from jaxdecode.arguments import check_count
from jaxdecode.loops.model import Cache, SpeculativeModel, decode, prefill
from jaxdecode.pytrees import pytree, static
from jaxdecode.reductions import Implementation, vary_like
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.verdict import count_leading


@pytree
class DraftRequest:
    """What a drafter is asked at each step.

    Attributes:
      key: each row's key for this step.
      tokens: each row's new tokens so far, at least one, padded with -1.
      lengths: how many they are.
      counts: how many drafts each row wants. It may be 0.
      params: the target's temperature and filters.
      max_drafts: the width of the answer.
      vocab_size: how many of the target's tokens are not padding.
      implementation: the back end that was asked for.
    """

    key: PRNGKeyArray
    tokens: Int32[Array, "batch max_new_tokens"]
    lengths: Int32[Array, " batch"]
    counts: Int32[Array, " batch"]
    params: SamplingParams
    max_drafts: int = static()
    vocab_size: int = static()
    implementation: Implementation | None = static()


@pytree
class Draft:
    """A drafter's answer.

    Attributes:
      tokens: the drafts, padded with -1. A drafter may give fewer than were wanted.
      logits: what each was sampled from, under the request's `params`. `None` if they were chosen
        with no randomness.
    """

    tokens: Int32[Array, "batch max_drafts"]
    logits: Float[Array, "batch max_drafts vocab"] | None = None


class Drafter(Protocol):
    """A pytree that guesses the next tokens. It learns what was accepted from the next request."""

    def init(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> Any:
        """Its state, from prompts padded on the right. `max_new_tokens` has room for drafts."""
        ...

    def propose(self, state: Any, request: DraftRequest) -> tuple[Draft, Any]:
        """Drafts, and a state of the same shapes."""
        ...


class _Reading(NamedTuple):
    """A draft model's cache, which holds the first `count` of `tokens`."""

    cache: Cache
    tokens: Int32[Array, "batch room"]
    count: Int32[Array, " batch"]  # type: ignore[assignment]


@pytree
class ModelDrafter:
    """Samples drafts from a smaller model with the same tokenizer.

    The model needs `drop` but not `extend`, and its logits may be padded to another width than
    the target's. It reads tokens only when drafts are wanted, so plain steps cost it nothing.
    """

    model: SpeculativeModel

    def init(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> _Reading:
        """See `Drafter`."""
        _, cache = prefill(self.model, prompts, max_new_tokens)
        tokens = jnp.full((len(prompts), max_new_tokens), -1, jnp.int32)
        return _Reading(cache, tokens, jnp.zeros(len(prompts), jnp.int32))

    def propose(self, state: _Reading, request: DraftRequest) -> tuple[Draft, _Reading]:
        """See `Drafter`."""
        room = state.tokens.shape[1] - request.tokens.shape[1]
        tokens = jnp.pad(request.tokens, ((0, 0), (0, room)), constant_values=-1)
        # Forget rejected drafts. The newest token is read anyway, for the logits that follow it.
        agreed = jnp.minimum(count_leading(state.tokens == tokens), state.count)
        agreed = jnp.clip(request.lengths - 1, 0, agreed)
        state = _Reading(self.model.drop(state.cache, state.count - agreed), tokens, agreed)
        rows = jnp.arange(len(tokens), dtype=jnp.int32)

        def next_logits(state: _Reading) -> tuple[Float[Array, "batch vocab"], Cache]:
            logits, cache = decode(self.model, state.tokens[rows, state.count], state.cache)
            missing = max(request.vocab_size - logits.shape[1], 0)
            padded = jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf)
            return padded[:, : request.vocab_size], cache

        def is_behind(state: _Reading) -> Bool[Array, " batch"]:
            return (request.counts > 0) & (state.count < request.lengths - 1 + request.counts)

        def read(carry: tuple[Draft, _Reading]) -> tuple[Draft, _Reading]:
            draft, state = carry
            assert draft.logits is not None
            moves, (logits, cache) = is_behind(state), next_logits(state)
            # A row that is still catching up with the output has a negative place.
            place = state.count + 1 - request.lengths
            keys = jax.vmap(jax.random.fold_in)(request.key, place)
            token = sample(keys, logits, request.params, implementation=request.implementation)
            drafts = moves & (place >= 0)
            place = jnp.where(drafts, place, request.max_drafts)
            after = jnp.where(drafts, state.count + 1, tokens.shape[1])
            return Draft(
                draft.tokens.at[rows, place].set(token, mode="drop"),
                draft.logits.at[rows, place].set(logits, mode="drop"),
            ), _Reading(
                self.model.drop(cache, (~moves).astype(jnp.int32)),
                state.tokens.at[rows, after].set(token, mode="drop"),
                state.count + moves.astype(jnp.int32),
            )

        shape, dtype = (
            (len(tokens), request.max_drafts),
            jax.eval_shape(next_logits, state)[0].dtype,
        )
        blank = Draft(
            jnp.full(shape, -1, jnp.int32), jnp.zeros((*shape, request.vocab_size), dtype)
        )
        carry = vary_like((blank, state), (state, request))
        return lax.while_loop(lambda carry: is_behind(carry[1]).any(), read, carry)


@pytree
class PromptLookup:
    """Drafts what followed the last tokens when they came up before, in the prompt or the output.

    The longest match wins, and then the latest (after Saxena, 2023).

    Attributes:
      min_ngram: the shortest match to draft from. Static.
      max_ngram: matches count up to this length. Static.
    """

    min_ngram: int = static(default=1)
    max_ngram: int = static(default=8)

    def __post_init__(self) -> None:
        check_count("min_ngram", self.min_ngram, 1, check_count("max_ngram", self.max_ngram, 1))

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

        def look_up(text: Int32[Array, " size"], end: Int32[Array, ""]) -> Array:
            places = jnp.arange(len(text), dtype=jnp.int32)
            matches, length = places < end - 1, jnp.zeros_like(places)
            for back in range(self.max_ngram):
                earlier = jnp.pad(text, (back, 0), constant_values=-1)[: len(text)]
                matches &= (earlier == text[end - 1 - back]) & (earlier >= 0)
                length += matches.astype(jnp.int32)
            start = jnp.where(length == length.max(), places, 0).max() + 1
            # Past the end of the text, a match goes on into its own continuation.
            offsets = jnp.arange(request.max_drafts, dtype=jnp.int32) % jnp.maximum(end - start, 1)
            return jnp.where(length.max() >= self.min_ngram, text[start + offsets], -1)

        texts = jnp.concatenate([state, request.tokens], axis=1)
        return Draft(jax.vmap(look_up)(texts, state.shape[1] + request.lengths)), state
