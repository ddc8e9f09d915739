"""What a drafter is asked, and what it answers."""

from typing import Any, Protocol, TypeAlias

from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree

AnyTree: TypeAlias = Tree | DynamicTree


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
        is then a depth. A `DynamicTree` is shared.
      hidden: with a tree, the target's last hidden state before each row's newest token. A model
        with its own cache gives it only after a tree, so in a row's first step and after a plain
        step it is then all zeros.
      is_steady: whether nearly every step asks for the whole tree. A branch round the work of
        drafting then costs a GPU more than it saves.
    """

    key: PRNGKeyArray
    tokens: Int32[Array, "batch max_new_tokens"]
    lengths: Int32[Array, " batch"]
    counts: Int32[Array, " batch"]
    params: SamplingParams
    max_drafts: int = static()
    vocab_size: int = static()
    implementation: Implementation | None = static()
    tree: AnyTree | None = None
    hidden: Float[Array, "batch width"] | None = None
    is_steady: bool = static(default=False)


@pytree
class Draft:
    """A drafter's answer. For a tree it has a column for each node, as in `verify_tree`.

    Attributes:
      tokens: the drafts, padded with -1. A drafter may give fewer than were wanted.
      logits: what each was sampled from, under the request's `params`. `None` if they were chosen
        with no randomness, as those of a `DynamicTree` must be.
      parents: for a `DynamicTree`, the column that each node follows, and -1 for the root and for
        padding. Nodes come best first, each after its parent, since a narrow pass reads only the
        first.
    """

    tokens: Int32[Array, "batch max_drafts"]
    logits: Float[Array, "batch max_drafts vocab"] | None = None
    parents: Int32[Array, "batch max_drafts"] | None = None


class Drafter(Protocol):
    """A pytree that guesses the next tokens. It learns what was accepted from the next request.

    One that has a `Tree` or a `DynamicTree` as its attribute `tree` drafts trees, and needs a
    `TreeModel` as target.
    """

    def init(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> Any:
        """Its state, from prompts padded on the right. `max_new_tokens` has room for drafts.

        If it has an argument named `inputs`, it gets the loop's `inputs=` there.
        """
        ...

    def propose(self, state: Any, request: DraftRequest) -> tuple[Draft, Any]:
        """Drafts, and a state of the same shapes."""
        ...


def tree_of(drafter: Drafter) -> AnyTree | None:
    """The tree that a drafter fills, or `None` if it drafts chains."""
    tree = getattr(drafter, "tree", None)
    return tree if isinstance(tree, AnyTree) else None
