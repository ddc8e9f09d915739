"""The loop's side of the `Drafter` protocol: starting a drafter, asking it, and informing it."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode._core.axes import LARGE, LOGITS, UNCLEAR, Axes, WithRows, find_rows
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.pytrees import hide_functions, pytree, replace
from jaxdecode.contract.decoder_model import DecoderModel, FromDecoder
from jaxdecode.contract.door import CHAIN_METHODS, TREE_METHODS, as_runner
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.drafters.draft_model import read_prompts
from jaxdecode.drafters.interface import Draft, Drafter, DraftRequest, spec_of, tree_of
from jaxdecode.speculative.verdict import count_leading
from jaxdecode.trees.dynamic import from_parents
from jaxdecode.trees.tree import Tree

Hidden = Float[Array, "batch read width"] | None


@pytree
class Proposal:
    """The drafts of a step that the target has yet to judge. Each sample has a row.

    Attributes:
      tokens: what the target will read: each row's newest token, and then its drafts or -1.
      parents: the column that each one follows. The first, and padding in a tree, have -1.
    """

    tokens: Int32[Array, "batch positions"]
    parents: Int32[Array, "batch positions"]
    _depths: Int32[Array, "batch positions"]
    _lengths: Int32[Array, " batch"]  # Of the outputs that it was drafted after.
    _logits: Float[Array, "batch drafted vocab"] | None
    _chances: Float32[Array, "batch drafted"] | None
    _drafter: Any
    _length: Int32[Array, ""]  # What the controller asked for.
    _size: Int32[Array, ""]  # An index into the controller's sizes.

    def _stated_axes(self) -> dict[str, Axes]:
        return {"_logits": LOGITS, "_drafter": LARGE}

    @property
    def _drafted(self) -> Int32[Array, " batch"]:
        return jnp.where(self.tokens >= 0, self._depths, 0).max(1)


def as_target(model: Any, drafter: Any) -> Runner:
    """Checks a target and its drafter against each other."""
    if not all(hasattr(drafter, name) for name in ("init", "propose")):
        raise TypeError(
            "drafter must be jd.ModelDrafter(model), jd.PromptLookup() or another jd.Drafter, "
            f"got {type(drafter).__name__}."
        )
    spec, for_trees = spec_of(drafter), () if tree_of(drafter) is None else TREE_METHODS
    runner = as_runner(model, *for_trees or CHAIN_METHODS, *TREE_METHODS if spec.taps else ())
    if spec.model is not None:
        small = as_runner(spec.model, "drop", *for_trees, name="The draft model")
        if len({runner.vocabulary, small.vocabulary} - {None}) > 1:
            raise ValueError(
                "The draft model and the target have different tokenizers. "
                "Draft with a model of the same family, or with prompt lookup."
            )
    if spec.taps is None:
        return runner
    return runner.with_taps(None if spec.taps == "eagle" else spec.taps)


def as_argument(drafter: Drafter) -> Any:
    """The drafter, with any model of its own in the form that `jit` takes a target in."""
    if (model := spec_of(drafter).model) is None:
        return drafter
    if not isinstance(model, DecoderModel):
        return hide_functions(drafter)
    plain = FromDecoder(model.decoder)  # A Flax module would cost more to walk at each call.
    return jax.tree.map(lambda x: plain if x is model else x, drafter, is_leaf=lambda x: x is model)


def start(drafter: Drafter, prefill: Prefill, hidden: Hidden) -> Any:
    """The drafter's state. `hidden` is the target's, at each of the prompts' tokens."""
    spec, given = spec_of(drafter), {"prompts": prefill.for_each_row(prefill.prompts)}
    if "inputs" in inspect.signature(drafter.init).parameters:
        given["inputs"] = prefill.for_each_row(prefill.inputs)
    if spec.model is not None:
        given["cache"] = read_prompts(spec, prefill)
    if spec.taps is not None:
        if hidden is None:
            raise TypeError(
                "The drafter needs the model's hidden states. With from_decoder, pass head=, and "
                "call attention.tap on each layer's input."
            )
        given["hidden"] = hidden

    def init(given: dict[str, Any]) -> Any:
        more = {name: each for name, each in given.items() if name != "prompts"}
        return drafter.init(given["prompts"], prefill.room, **more)

    state = init(given)
    if not prefill.in_slots:
        return state
    rows = find_rows(init, given)
    for name in (name for name, axis in rows.items() if axis == UNCLEAR):
        raise ValueError(
            f"Slots cannot find the rows of the drafter's state{name}. "
            "Give it one axis of the batch's size, or none."
        )
    return WithRows(state, tuple(rows.values()))


def ask(drafter: Drafter, state: Any, request: DraftRequest) -> tuple[Draft, Any]:
    """`drafter.propose`, checked."""
    draft, after = drafter.propose(_own(state), request)
    tree, levels = request.tree, (len(request.counts), request.max_drafts)
    wanted = levels if tree is None else (levels[0], tree.num_nodes)
    if draft.tokens.shape != wanted:
        raise ValueError(
            f"The drafter must give tokens of shape {wanted}, got {draft.tokens.shape}."
        )
    is_dynamic = tree is not None and not isinstance(tree, Tree)
    if is_dynamic and (getattr(draft.parents, "shape", ()) != wanted or draft.logits is not None):
        raise ValueError(
            f"The drafter of a DynamicTree must give parents of shape {wanted}, and no logits."
        )
    # A length that followed from sampled drafts would bias the output.
    has_chances = draft.chances is not None and draft.chances.shape == levels
    if spec_of(drafter).gives_chances and not (has_chances and draft.logits is None):
        raise ValueError(
            f"With gives_chances, the drafter must give chances of shape {levels}, and no logits."
        )
    return draft, _like(state, after)


def inform(drafter: Any, state: Any, tokens: Int32[Array, "batch read"], hidden: Hidden) -> Any:
    """`drafter.observe`, if it has that."""
    if not hasattr(drafter, "observe"):
        return state
    return _like(state, drafter.observe(_own(state), tokens, hidden))


def arrange(draft: Draft, request: DraftRequest, nodes: Int32[Array, ""]) -> dict[str, Any]:
    """A proposal's fields up to its logits. It blanks what is not wanted or will not fit."""
    tree, counts = request.tree, request.counts
    tokens = draft.tokens if tree is not None else jnp.pad(draft.tokens, ((0, 0), (1, 0)))
    columns = jnp.indices(tokens.shape, jnp.int32)[1]
    if tree is None:
        counts = jnp.minimum(counts, count_leading(draft.tokens >= 0))
        depths, parents = columns, columns - 1
    elif isinstance(tree, Tree):
        depths, parents = tree.depths, tree.parents
    else:
        assert draft.parents is not None
        parents = jnp.where(draft.parents < columns, draft.parents, -1)
        depths = from_parents(parents, tree.depth).depths
    is_wanted = (depths > 0) & (depths <= counts[:, None]) & (columns < nodes)
    tokens = jnp.where(is_wanted, jnp.maximum(tokens, -1), -1)
    tokens = tokens.at[:, 0].set(get_in_rows(request.tokens, request.lengths - 1))
    fields = {"tokens": tokens, "parents": parents, "_depths": depths}
    return fields | {"_lengths": request.lengths, "_logits": draft.logits}


def _own(state: Any) -> Any:
    return state.tree if isinstance(state, WithRows) else state


def _like(state: Any, own: Any) -> Any:
    return replace(state, tree=own) if isinstance(state, WithRows) else own
