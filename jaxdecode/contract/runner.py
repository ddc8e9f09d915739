"""The one interface that the loops, the drafters and training use."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.axes import LARGE, LOGITS, Axes, map_unshared
from jaxdecode._core.prompts import pad_on_the_right
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.protocols import Cache
from jaxdecode.trees.tree import Tree


class Resume(NamedTuple):
    """A cache from an earlier turn, which holds so many of each prompt's first tokens."""

    cache: Cache
    lengths: Int32[Array, " batch"]


@pytree
class Prefill:
    """The prompts to read, and the cache to make of them.

    `width`, `resume` and `read` only save work: a runner that ignores them gives the same result.

    Attributes:
      prompts: padded on the right with -1.
      room: the cache has room for this many more tokens, less one.
      inputs: a pytree of arrays with a row for each prompt, such as audio features.
      copies: each prompt goes on as so many rows, side by side: its beams or its samples.
      reorders: whether those rows are beams, which `reorder` will move.
      in_slots: whether requests will be taken out of the batch and put back, as slots do.
      undo: the most tokens that `drop` will forget. A sliding window keeps so many more.
      undoes_steps: whether those can be from several calls of `decode`, and not from one `extend`.
        A recurrent layer then keeps so many states.
      width: no prompt has more tokens to read than this.
      resume: what need not be read again.
      read: what follows each prompt, if a driver has had a `Decoder` read them already.
    """

    prompts: Int32[Array, "batch length"]
    room: int = static()
    inputs: Any = None
    copies: int | None = static(default=None)
    reorders: bool = static(default=False)
    in_slots: bool = static(default=False)
    undo: int = static(default=0)
    undoes_steps: bool = static(default=False)
    width: int | None = static(default=None)
    resume: Resume | None = None
    read: "Pass | None" = None

    def aligned(self) -> "Prefill":
        """The same, with each prompt's padding behind it, as runners take it."""
        return dataclasses.replace(self, prompts=pad_on_the_right(self.prompts))

    def for_each_row(self, tree: Any) -> Any:
        """Repeats, for a prompt's copies, each array that has a row for each prompt."""

        def repeated(leaf: Array) -> Array:
            is_per_prompt = jnp.shape(leaf)[:1] == (len(self.prompts),)
            return jnp.repeat(leaf, self.copies, axis=0) if self.copies and is_per_prompt else leaf

        return map_unshared(repeated, tree)


class Pass(NamedTuple):
    """What one pass of a model gives. `hidden` is the last hidden state, where it is known."""

    logits: Float[Array, "rows *new vocab"]
    hidden: Float[Array, "rows *new width"] | None
    cache: Cache

    def _stated_axes(self) -> dict[str, Axes]:
        return {"logits": LOGITS, "hidden": LARGE, "cache": LARGE}


class Runner(abc.ABC):
    """A pytree that reads tokens into a cache, and then keeps some of them.

    `Decoder` runs an architecture on our own cache, and `OwnCache` runs a model that brings its
    own. `Guided` runs another runner twice. A token of -1 is read as token 0.

    Attributes:
      max_length: the most tokens that a row can read, if there is a limit.
      vocabulary: a digest of the tokenizer, if it is known, to check a drafter against.
    """

    max_length: int | None
    vocabulary: str | None

    @abc.abstractmethod
    def prefill(self, request: Prefill) -> Pass:
        """Reads the prompts, and gives what follows each row's last token."""

    @abc.abstractmethod
    def decoder_prompts(self, request: Prefill) -> Int32[Array, "batch length"]:
        """The tokens that the output goes on from. An encoder's input is no part of them."""

    @abc.abstractmethod
    def decode(
        self, tokens: Int32[Array, " rows"], cache: Cache, done: Bool[Array, " rows"] | None = None
    ) -> Pass:
        """Reads one token in each row. What a row that is `done` reads need not be kept."""

    @abc.abstractmethod
    def extend(self, tokens: Int32[Array, "rows new"], cache: Cache) -> Pass:
        """Reads a chain of tokens in each row."""

    @abc.abstractmethod
    def drop(self, cache: Cache, counts: Int32[Array, " rows"]) -> Cache:
        """Forgets each row's last tokens."""

    @abc.abstractmethod
    def extend_tree(
        self,
        tokens: Int32[Array, "rows nodes"],
        depths: Int32[Array, "rows nodes"],
        mask: Bool[Array, "rows nodes nodes"],
        cache: Cache,
    ) -> Pass:
        """Reads a tree in each row, as `TreeModel` does. `keep_path` must follow."""

    @abc.abstractmethod
    def keep_path(self, cache: Cache, path: Int32[Array, "rows length"]) -> Cache:
        """Keeps these nodes of the tree, padded with -1, and forgets the others."""

    @abc.abstractmethod
    def reorder(self, cache: Cache, parents: Int32[Array, "batch copies"]) -> Cache:
        """Gives each of a prompt's rows what its parent has read."""

    def with_taps(self, layers: tuple[int, ...] | None, then_last: bool = False) -> "Runner":
        """The same, with the inputs of these layers, joined, as the `hidden` of every pass.

        `prefill` then gives them for each token of the prompts. `None` is EAGLE-3's choice of
        layers. A model that marks none gives its last hidden state. With `then_last`, that is
        always how `hidden` ends.
        """
        raise NotImplementedError

    def check_drop(self, request: Prefill) -> None:
        """Refuses a model whose `drop` is seen to leave a trace, which a target's must not."""
        return None


def read_tree(runner: Runner, tokens: Int32[Array, "rows nodes"], tree: Tree, cache: Cache) -> Pass:
    """`extend_tree` for each row's `Tree`. Padding is at depth 0, and sees itself."""
    mask = tree.mask | jnp.eye(tree.num_nodes, dtype=bool)[None]
    return runner.extend_tree(tokens, jnp.maximum(tree.depths, 0), mask, cache)


def check_fits(length: int, room: int, max_length: int | None, more: str) -> None:
    """Refuses a request that is too long. `more` names its room, whose last token is never read."""
    if max_length is not None and length + room - 1 > max_length:
        raise ValueError(
            f"prompts of {length} tokens, counting padding, and {more} are too long for this "
            f"model, which reads at most {max_length} tokens. Shorten one."
        )
