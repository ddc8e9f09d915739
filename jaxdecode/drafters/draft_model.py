"""Drafts from a smaller model."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.indexing import get_in_rows, set_in_rows
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.door import as_runner
from jaxdecode.contract.protocols import Cache, SpeculativeModel
from jaxdecode.contract.runner import Prefill, Runner, read_tree
from jaxdecode.drafters.interface import Draft, DrafterSpec, DraftRequest
from jaxdecode.reductions import vary_like
from jaxdecode.sampling.draw import sample
from jaxdecode.speculative.candidates import sample_distinct
from jaxdecode.speculative.verdict import count_leading
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree, check_tree, prune


class _DraftState(NamedTuple):
    """A draft model's cache, which holds the first `count` of `tokens`."""

    cache: Cache
    tokens: Int32[Array, "batch room"]
    count: Int32[Array, " batch"]  # type: ignore[assignment]


@pytree
class ModelDrafter:
    """Samples drafts from a smaller model with the same tokenizer.

    The model needs `drop` but not `extend`, and its logits may be padded to another width than
    the target's. It reads tokens only when drafts are wanted, so plain steps cost it nothing.

    Attributes:
      model: the draft model.
      tree: drafts this tree and not a chain, sampling each node's children without replacement.
        Both models must then be a `TreeModel`.
      use_inputs: whether the draft model reads the loop's `inputs=` too. Static.
    """

    model: SpeculativeModel
    tree: Tree | None = None
    use_inputs: bool = static(default=True)

    def __post_init__(self) -> None:
        check_tree(self.tree)
        if isinstance(self.tree, DynamicTree):
            raise TypeError(
                "A draft model samples its drafts, so its tree must be a jd.Tree. "
                "A DynamicTree is for EAGLE and Medusa."
            )

    @property
    def spec(self) -> DrafterSpec:
        """See `Drafter`."""
        return DrafterSpec(model=self.model, use_inputs=self.use_inputs)

    def init(
        self,
        prompts: Int32[Array, "batch length"],
        max_new_tokens: int,
        inputs: Any = None,
        **read: Cache,
    ) -> _DraftState:
        """See `Drafter`. Outside a loop, it reads the prompts itself."""
        prefill = Prefill(prompts, room=max_new_tokens, inputs=inputs, undo=max_new_tokens)
        cache = read["cache"] if read else read_prompts(self.spec, prefill)
        tokens = jnp.full((len(prompts), max_new_tokens), -1, jnp.int32)
        return _DraftState(cache, tokens, count=jnp.zeros(len(tokens), jnp.int32))

    def propose(self, state: _DraftState, request: DraftRequest) -> tuple[Draft, _DraftState]:
        """See `Drafter`."""
        runner = as_runner(self.model)
        logits = jax.eval_shape(runner.decode, state.count, state.cache).logits
        request = dataclasses.replace(request, tokens=_known(request.tokens, logits.shape[-1]))
        if not isinstance(request.tree, Tree):
            return self._chain(state, request)
        # A chain of one draft catches up with the output. The tree reads the newest token again.
        first = dataclasses.replace(request, counts=jnp.minimum(request.counts, 1), max_drafts=1)
        _, state = self._chain(state, first)
        cache = runner.drop(state.cache, first.counts)
        draft, cache = _grow(runner, cache, request, request.tree)
        return draft, _DraftState(cache, state.tokens, state.count - first.counts)

    def _chain(self, state: _DraftState, request: DraftRequest) -> tuple[Draft, _DraftState]:
        runner, room = as_runner(self.model), state.tokens.shape[1] - request.tokens.shape[1]
        tokens = jnp.pad(request.tokens, ((0, 0), (0, room)), constant_values=-1)
        # Forget rejected drafts. The newest token is read anyway, for the logits that follow it.
        agreed = jnp.minimum(count_leading(state.tokens == tokens), state.count)
        agreed = jnp.clip(request.lengths - 1, 0, agreed)
        state = _DraftState(runner.drop(state.cache, state.count - agreed), tokens, agreed)

        def next_logits(state: _DraftState) -> tuple[Float[Array, "batch vocab"], Cache]:
            token = get_in_rows(state.tokens, state.count)
            logits, _, cache = runner.decode(token, state.cache)
            return _fit(logits, request.vocab_size), cache

        def is_behind(state: _DraftState) -> Bool[Array, " batch"]:
            return (request.counts > 0) & (state.count < request.lengths - 1 + request.counts)

        def read(carry: tuple[Draft, _DraftState]) -> tuple[Draft, _DraftState]:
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
                set_in_rows(draft.tokens, place, token),
                set_in_rows(draft.logits, place, logits),
            ), _DraftState(
                runner.drop(cache, (~moves).astype(jnp.int32)),
                set_in_rows(state.tokens, after, token),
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


def read_prompts(spec: DrafterSpec, request: Prefill) -> Cache:
    """The cache of a drafter's model, from what the target reads. It keeps no earlier turn."""
    runner, inputs = as_runner(spec.model), request.inputs if spec.use_inputs else None
    width = request.width if request.resume is None else None
    request = dataclasses.replace(
        request, inputs=inputs, width=width, resume=None, read=None, undoes_steps=True
    )
    vocab = jax.eval_shape(runner.prefill, request).logits.shape[-1]
    known = dataclasses.replace(request, prompts=_known(request.prompts, vocab))
    return runner.prefill(known).cache


def _grow(runner: Runner, cache: Cache, request: DraftRequest, tree: Tree) -> tuple[Draft, Cache]:
    """Fills the tree a level at a time, each with one pass over the nodes that can be parents."""
    inner = prune(tree, max(tree.depth - 1, 0))
    rows, index = jnp.indices(tree.parents.shape, jnp.int32)
    is_elder = (tree.parents[:, None] == tree.parents[..., None]) & (
        index[:, None] < index[..., None]
    )
    sibling_index = is_elder.sum(2, dtype=jnp.int32)

    def read(tokens: Int32[Array, "batch nodes"], cache: Cache) -> tuple[Array, Cache]:
        logits, _, cache = read_tree(runner, tokens[:, : inner.num_nodes], inner, cache)
        no_path = jnp.full_like(rows[:, :1], -1)
        return _fit(logits, request.vocab_size), runner.keep_path(cache, no_path)

    def fill(
        depth: Int32[Array, ""], carry: tuple[Array, Array, Cache]
    ) -> tuple[Array, Array, Cache]:
        tokens, old_logits, cache = carry
        logits, cache = read(tokens, cache)
        # A node's logits are kept from the pass that drew its children, whatever later ones round.
        logits = jnp.where((inner.depths == depth)[..., None], logits, old_logits)
        children = sample_distinct(
            request.key,
            logits,
            max(tree.width, 1),
            request.params,
            implementation=request.implementation,
        )
        drawn = children[rows, tree.parents, sibling_index]
        return jnp.where(tree.depths == depth + 1, drawn, tokens), logits, cache

    tokens = jnp.where(index == 0, get_in_rows(request.tokens, request.lengths - 1)[:, None], -1)
    blank = tokens, jnp.zeros_like(jax.eval_shape(read, tokens, cache)[0]), cache
    start = vary_like(blank, (request, cache))
    tokens, logits, cache = lax.fori_loop(jnp.int32(0), request.counts.max(), fill, start)
    leaves = tree.num_nodes - inner.num_nodes
    return Draft(tokens, jnp.pad(logits, ((0, 0), (0, leaves), (0, 0)))), cache


def _known(tokens: Int32[Array, "*batch"], vocab: int) -> Int32[Array, "*batch"]:
    """Token 0 for each id that the draft model lacks, which would fill its cache with NaN."""
    return jnp.where(tokens < vocab, tokens, 0)


def _fit(logits: Float[Array, "*batch width"], vocab: int) -> Float[Array, "*batch vocab"]:
    """The draft model's logits, at the target's width."""
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, max(vocab - logits.shape[-1], 0))]
    return jnp.pad(logits, padding, constant_values=-jnp.inf)[..., :vocab]
