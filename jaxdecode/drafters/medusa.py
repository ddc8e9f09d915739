"""Drafts from Medusa heads."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode.drafters.growing import Frontier, Guesses, best_guesses, grow
from jaxdecode.drafters.interface import AnyTree, Draft, DraftRequest
from jaxdecode.reductions import vary_like
from jaxdecode.speculative.candidates import scatter_drafts
from jaxdecode.trees.tree import Tree, check_tree


@pytree
class MedusaDrafter:
    """Fills a tree with the best guesses of Medusa heads (Cai et al., 2024).

    `jd.models.load_medusa` makes one from a file.

    Attributes:
      heads: a pytree that maps the target's last hidden state, `[batch, width]`, to logits
        `[batch, heads, vocab]`. Head `i` guesses the token `i + 1` places after the target's own.
      tree: a `DynamicTree`, or a `Tree`, shared or for each request.
      token_ids: for heads over a short draft vocabulary, the target's id for each of their logits.
    """

    heads: Any
    tree: AnyTree
    token_ids: Int32[Array, " draft_vocab"] | None = None

    def __post_init__(self) -> None:
        check_tree(self.tree)

    def init(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> None:
        """See `Drafter`."""

    def propose(self, state: None, request: DraftRequest) -> tuple[Draft, None]:
        """See `Drafter`."""
        tree, hidden = request.tree, request.hidden
        if tree is None or hidden is None:
            raise TypeError(
                "Medusa needs a tree, and hidden states from model.extend_tree. "
                "With from_decoder, pass head=."
            )
        wanted = (request.counts > 0) & (hidden != 0).any(1)

        def guess() -> Draft:
            logits = self.heads(hidden)
            if logits.shape[1] < tree.depth:
                raise ValueError(
                    f"tree needs guesses from each of {tree.depth} heads, but there are "
                    f"{logits.shape[1]}. Use a shallower tree."
                )
            best = best_guesses(logits[:, : tree.depth], self.token_ids, request)
            if isinstance(tree, Tree):
                return Draft(
                    scatter_drafts(jnp.where(wanted[:, None, None], best.tokens, -1), tree)
                )

            def expand(_: None, frontier: Frontier) -> tuple[None, Guesses]:
                # A head's guesses are the same whichever token came before.
                head = jnp.full(tree.width, frontier.depth)
                return None, Guesses(best.logprobs[:, head], best.tokens[:, head])

            counts = jnp.where(wanted, request.counts, 0)
            return grow(dataclasses.replace(request, counts=counts), expand, None, unroll=True)

        def nothing() -> Draft:
            blank = jnp.full((len(hidden), tree.num_nodes), -1, jnp.int32)
            return Draft(blank, parents=None if isinstance(tree, Tree) else blank)

        if request.is_steady:
            return guess(), None
        branches = (
            lambda each=each: vary_like(each(), (request, self)) for each in (guess, nothing)
        )
        return lax.cond(wanted.any(), *branches), None
