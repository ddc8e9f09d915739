"""What a drafter is asked, and what it answers."""

import dataclasses
from typing import Any, Literal, Protocol, TypeAlias

from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.protocols import SpeculativeModel
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree

AnyTree: TypeAlias = Tree | DynamicTree
DRAFTS = 4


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
      hidden: the target's hidden state before each row's newest token: the `taps` that the
        drafter asks for, or with a tree and no taps the last one. It is all zeros where a model
        with its own cache gave none, as in a row's first step.
      is_steady: whether nearly every step asks for the whole draft. A branch round the work of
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
      chances: with `gives_chances`, the chance that a row's first draft is accepted, that its
        first two are, and so on. For a tree, the same for each depth.
    """

    tokens: Int32[Array, "batch max_drafts"]
    logits: Float[Array, "batch max_drafts vocab"] | None = None
    parents: Int32[Array, "batch max_drafts"] | None = None
    chances: Float32[Array, "batch max_drafts"] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    """What a drafter needs of the loop, as its attribute `spec`.

    Attributes:
      taps: the target's layers whose inputs it reads, joined along the last axis. -1 is the last
        hidden state, and `"eagle"` is EAGLE-3's choice: layers 2, `L // 2` and `L - 3`. `init` then
        gets them for the prompts as `hidden=`, `[batch, read, width]`, where any column of the
        prompts past `read` is padding. A model with its own cache gives zeros there.
      drafts: the length of its chains, unless the loop is given `drafts=`.
      lengths: the lengths of chain that `"auto"` chooses among. Each is compiled.
      gives_chances: whether drafting costs next to nothing, samples nothing, and gives
        `Draft.chances`. `"auto"` then drafts first, and weighs each draft's own chance.
      model: a language model that it runs. The loop checks its tokenizer and its length, reads the
        prompts with it as it does with the target, and passes `init` the `cache=`.
      use_inputs: whether that model reads the loop's `inputs=` too.
    """

    taps: tuple[int, ...] | Literal["eagle"] | None = None
    drafts: int = DRAFTS
    lengths: tuple[int, ...] = (1, 3, 7)
    gives_chances: bool = False
    model: SpeculativeModel | None = None
    use_inputs: bool = True

    def __post_init__(self) -> None:
        if self.taps not in (None, "eagle") and not (isinstance(self.taps, tuple) and self.taps):
            raise TypeError(f"taps must be a tuple of layers, 'eagle' or None, got {self.taps!r}.")
        check_count("drafts", self.drafts, 1)
        lengths = [check_count("lengths", length, 1) for length in self.lengths]
        if not lengths or lengths != sorted(set(lengths)):
            raise ValueError(f"lengths must rise, as (1, 3, 7) does. Got {self.lengths}.")


class Drafter(Protocol):
    """A pytree that guesses the next tokens. Each request holds the output so far.

    It may also have:
      tree: a `Tree` or a `DynamicTree`. It then drafts trees, and needs a `TreeModel` as target.
      spec: a `DrafterSpec`.
      observe: `(state, tokens, hidden) -> state`, which is told what the target has read and kept:
        the token that was newest and the accepted drafts, `[batch, read]` padded with -1, and the
        hidden state at each, if the requests have one. One call may cover several plain steps.
    """

    def init(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> Any:
        """Its state, from prompts padded on the right. `max_new_tokens` has room for drafts.

        If it has an argument named `inputs`, it gets the loop's `inputs=` there.
        """
        ...

    def propose(self, state: Any, request: DraftRequest) -> tuple[Draft, Any]:
        """Drafts, and a state of the same shapes."""
        ...


def tree_of(drafter: Drafter | None) -> AnyTree | None:
    """The tree that a drafter fills, or `None` if it drafts chains."""
    tree = getattr(drafter, "tree", None)
    return tree if isinstance(tree, AnyTree) else None


def spec_of(drafter: Drafter) -> DrafterSpec:
    """The drafter's, or the default."""
    spec = getattr(drafter, "spec", None)
    return spec if isinstance(spec, DrafterSpec) else DrafterSpec()
