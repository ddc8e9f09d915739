"""Drafts from a model that guesses a whole block of tokens in one pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.keys import fold_places
from jaxdecode._core.pytrees import pytree
from jaxdecode.attention import Heads, Weighting, attend
from jaxdecode.contract.layer_caches import KeysAndValues, Places
from jaxdecode.drafters import growing
from jaxdecode.drafters.interface import AnyTree, Draft, DrafterSpec, DraftRequest
from jaxdecode.reductions import vary_like
from jaxdecode.sampling.draw import sample
from jaxdecode.trees.tree import check_tree

Logits = Float[Array, "batch depth draft_vocab"]
Outputs = Float[Array, "batch depth width"]


class _State(NamedTuple):
    """Each layer's keys and values for what the target has read, and its last token's feature."""

    cache: KeysAndValues
    lengths: Int32[Array, " batch"]
    feature: Float[Array, "batch width"]


@pytree
class BlockDrafter:
    """Drafts with DFlash or DSpark. `jd.models.load_dflash` and `train_dflash` make one.

    Attributes:
      network: the weights.
      tree: a `DynamicTree` of the block's best paths, or a `Tree`. Without one it samples a chain.
    """

    network: Any
    tree: AnyTree | None = None

    def __post_init__(self) -> None:
        check_tree(self.tree)

    @property
    def spec(self) -> DrafterSpec:
        """See `Drafter`."""
        depth = self.network.depth
        lengths = (*(2**i - 1 for i in range(1, depth.bit_length())), depth)
        return DrafterSpec(taps=self.network.taps or "eagle", lengths=lengths, drafts=depth)

    def init(
        self,
        prompts: Int32[Array, "batch length"],
        max_new_tokens: int,
        hidden: Float[Array, "batch read taps*width"] | None = None,
    ) -> _State:
        """See `Drafter`."""
        if hidden is None:
            raise TypeError("DFlash needs hidden=. A drafter that wraps it must have its `spec`.")
        features, lengths = self.network.features(hidden), (prompts >= 0).sum(1, dtype=jnp.int32)
        cache = self._read(features, starts=jnp.zeros_like(lengths))
        room = prompts.shape[1] + max_new_tokens
        return _State(cache.with_room(room), lengths, get_in_rows(features, lengths - 1, 0))

    def observe(
        self,
        state: _State,
        tokens: Int32[Array, "batch read"],
        hidden: Float[Array, "batch read taps*width"],
    ) -> _State:
        """See `Drafter`."""
        features, counts = self.network.features(hidden), (tokens >= 0).sum(1, dtype=jnp.int32)
        cache = state.cache.append(self._read(features, state.lengths), state.lengths, counts)
        last = jnp.where(counts[:, None] > 0, get_in_rows(features, counts - 1, 0), state.feature)
        return _State(cache, state.lengths + counts, last)

    def propose(self, state: _State, request: DraftRequest) -> tuple[Draft, _State]:
        """See `Drafter`."""
        tree, depth = request.tree, self.network.depth
        if tree is not None and tree.depth > depth:
            raise ValueError(
                f"tree has a depth of {tree.depth}, and the drafter guesses only {depth} tokens. "
                "Use a shallower tree."
            )

        def guess() -> Draft:
            anchors = get_in_rows(request.tokens, request.lengths - 1)
            outputs = self._outputs(state, anchors)[:, : request.max_drafts]
            logits = self.network.logits(outputs)
            if tree is None:
                return self._chain(anchors, outputs, logits, request)
            if self.network.markov is None:
                return growing.by_depth(logits, self.network.token_ids, request)
            return self._tree(outputs, logits, request)

        return growing.if_wanted(request, guess, reads=(self, state)), state

    def _read(self, features: Array, starts: Int32[Array, " batch"]) -> KeysAndValues:
        positions = starts[:, None] + jnp.indices(features.shape[:2], jnp.int32)[1]
        layers = (
            KeysAndValues.of_layer(*x) for x in self.network.keys_and_values(features, positions)
        )
        return jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *layers)

    def _outputs(self, state: _State, anchors: Int32[Array, " batch"]) -> Outputs:
        size = self.network.block_size
        _, own, others = jnp.indices((len(anchors), size, size), jnp.int32)

        def attention(layer: int, query: Heads, key: Heads, value: Heads) -> Heads:
            window, from_anchor, is_causal = self.network.layers[layer].masking
            positions = state.lengths[:, None] + own[:, :, 0] * (0 if from_anchor else 1)
            places = Places(positions, (others <= own) | (not is_causal), state.lengths)
            weighting = Weighting(query.shape[3] ** -0.5, window=window and jnp.int32(window))
            return attend(query, key, value, state.cache.past(places), jnp.int32(layer), weighting)

        one_block = (each[:, None] for each in (anchors, state.lengths, state.feature))
        return self.network.outputs(*one_block, attention)[:, 0]

    def _chain(
        self, anchors: Array, outputs: Outputs, logits: Logits, request: DraftRequest
    ) -> Draft:
        markov, (batch, depth, _) = self.network.markov, logits.shape
        keys = fold_places(request.key, jnp.indices((batch, depth), jnp.int32)[1])

        def draw(keys: Array, logits: Logits) -> Draft:
            logits = self._for_target(logits, request.vocab_size)
            return Draft(
                sample(keys, logits, request.params, implementation=request.implementation), logits
            )

        def in_turn(carry: Any, place: Any) -> tuple[Any, Draft]:
            keys, x, logits = jax.tree.map(lambda each: each[:, None], place)
            state, bias = markov(*carry, x)
            draft = draw(keys, logits + bias)
            return (state, draft.tokens), jax.tree.map(lambda each: each[:, 0], draft)

        if markov is None:
            draft = draw(keys, logits)
        else:
            start = vary_like((self._no_state(batch, 1), anchors[:, None]), (outputs, request))
            places = jax.tree.map(lambda each: each.swapaxes(0, 1), (keys, outputs, logits))
            draft = jax.tree.map(lambda x: x.swapaxes(0, 1), lax.scan(in_turn, start, places)[1])
        assert draft.logits is not None
        more = (0, 0), (0, request.max_drafts - depth)
        return Draft(
            jnp.pad(draft.tokens, more, constant_values=-1), jnp.pad(draft.logits, (*more, (0, 0)))
        )

    def _tree(self, outputs: Outputs, logits: Logits, request: DraftRequest) -> Draft:
        assert request.tree is not None
        width = growing.frontier_width(request.tree)

        def expand(states: Array, frontier: growing.Frontier) -> tuple[Array, growing.Guesses]:
            x = jnp.repeat(outputs[:, frontier.depth, None], width, axis=1)
            before = get_in_rows(states, frontier.parents, 0)
            states, bias = self.network.markov(before, frontier.tokens, x)
            biased = logits[:, frontier.depth, None] + bias
            return states, growing.best_guesses(biased, self.network.token_ids, request)

        return growing.grow(request, expand, self._no_state(len(logits), width))

    def _no_state(self, batch: int, paths: int) -> Float[Array, "batch paths rank"]:
        table = self.network.markov.embedding.weight
        return jnp.zeros((batch, paths, table.shape[1]), table.dtype)

    def _for_target(self, logits: Logits, vocab_size: int) -> Float[Array, "batch depth vocab"]:
        if self.network.token_ids is None:
            return logits[..., :vocab_size]
        blank = jnp.full((*logits.shape[:2], vocab_size), -jnp.inf, logits.dtype)
        return blank.at[..., self.network.token_ids].set(logits, mode="drop")
