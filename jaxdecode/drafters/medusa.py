"""Drafts from Medusa heads."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode.drafters.interface import Draft, DraftRequest
from jaxdecode.reductions import vary_like
from jaxdecode.speculative.candidates import head_top_k, scatter_drafts
from jaxdecode.trees.tree import Tree, check_tree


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
            raise TypeError(
                "Medusa needs a tree, and hidden states from model.extend_tree. "
                "With from_decoder, pass head=."
            )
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
