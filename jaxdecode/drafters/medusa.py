"""Drafts from Medusa heads."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode.drafters.growing import by_depth, if_wanted
from jaxdecode.drafters.interface import AnyTree, Draft, DraftRequest
from jaxdecode.trees.tree import check_tree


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
        counts = jnp.where((hidden != 0).any(1), request.counts, 0)
        request = dataclasses.replace(request, counts=counts)

        def guess() -> Draft:
            logits = self.heads(hidden)
            if logits.shape[1] < tree.depth:
                raise ValueError(
                    f"tree needs guesses from each of {tree.depth} heads, but there are "
                    f"{logits.shape[1]}. Use a shallower tree."
                )
            return by_depth(logits, self.token_ids, request)

        return if_wanted(request, guess, reads=self), None
