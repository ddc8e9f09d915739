"""What a drafter is, and those that need no language model."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count, jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.reductions import Implementation, vary_like
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.candidates import head_top_k, scatter_drafts
from jaxdecode.trees.tree import Tree, check_tree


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
      tree: for a drafter with a `tree`, each row's own, cut down to `max_drafts` levels. `counts`
        is then a depth.
      hidden: with a tree, the target's last hidden state before each row's newest token. It is all
        zeros where none is known: in a row's first step, and after a step with no tree.
    """

    key: PRNGKeyArray
    tokens: Int32[Array, "batch max_new_tokens"]
    lengths: Int32[Array, " batch"]
    counts: Int32[Array, " batch"]
    params: SamplingParams
    max_drafts: int = static()
    vocab_size: int = static()
    implementation: Implementation | None = static()
    tree: Tree | None = None
    hidden: Float[Array, "batch width"] | None = None


@pytree
class Draft:
    """A drafter's answer. For a tree it has a column for each node, as in `verify_tree`.

    Attributes:
      tokens: the drafts, padded with -1. A drafter may give fewer than were wanted.
      logits: what each was sampled from, under the request's `params`. `None` if they were chosen
        with no randomness.
    """

    tokens: Int32[Array, "batch max_drafts"]
    logits: Float[Array, "batch max_drafts vocab"] | None = None


class Drafter(Protocol):
    """A pytree that guesses the next tokens. It learns what was accepted from the next request.

    One that has a `Tree` as its attribute `tree` drafts trees, and needs a `TreeModel` as target.
    """

    def init(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> Any:
        """Its state, from prompts padded on the right. `max_new_tokens` has room for drafts."""
        ...

    def propose(self, state: Any, request: DraftRequest) -> tuple[Draft, Any]:
        """Drafts, and a state of the same shapes."""
        ...


def tree_of(drafter: Drafter) -> Tree | None:
    """The tree that a drafter fills, or `None` if it drafts chains."""
    tree = getattr(drafter, "tree", None)
    return tree if isinstance(tree, Tree) else None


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


@pytree
class MedusaDrafter:
    """Fills a tree with the best guesses of Medusa heads (Cai et al., 2024).

    `jd.models.load_medusa` makes one from a file.

    Attributes:
      heads: a pytree that maps the target's last hidden state, `[batch, width]`, to logits
        `[batch, heads, vocab]`. Head `i` guesses the token `i + 1` places after the target's own.
      tree: shared, or one for each request.
    """

    heads: Any
    tree: Tree

    def __post_init__(self) -> None:
        check_tree(self.tree)

    def init(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> None:
        """See `Drafter`."""

    def propose(self, state: None, request: DraftRequest) -> tuple[Draft, None]:
        """See `Drafter`."""
        tree, hidden = request.tree, request.hidden
        if tree is None or hidden is None:
            raise TypeError("Medusa needs a tree, and hidden states from model.extend_tree.")
        wanted = (request.counts > 0) & (hidden != 0).any(1)

        def guess() -> Int32[Array, "batch nodes"]:
            logits = self.heads(hidden)
            best = head_top_k(
                logits,
                tree.width,
                k=jnp.where(wanted, tree.width, 0),
                vocab_size=min(request.vocab_size, logits.shape[-1]),
                implementation=request.implementation,
            )
            return vary_like(scatter_drafts(best, tree), (request, self))

        nothing = vary_like(jnp.full_like(tree.depths, -1), (request, self))
        return Draft(lax.cond(wanted.any(), guess, lambda: nothing)), None
