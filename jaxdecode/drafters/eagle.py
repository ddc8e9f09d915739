"""Drafts from an EAGLE-3 layer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.pytrees import pytree
from jaxdecode.attention import Heads, Past, Segment, Weighting, attend
from jaxdecode.contract.kv_cache import Filled
from jaxdecode.contract.tracing import KeysAndValues
from jaxdecode.drafters.growing import Frontier, Guesses, best_guesses, frontier_width, grow
from jaxdecode.drafters.interface import AnyTree, Draft, DraftRequest
from jaxdecode.trees.tree import check_tree

_LAYER = "eagle"


class _State(NamedTuple):
    """What the layer has read. Its inputs are pairs of a token's feature and the next token.

    Attributes:
      cache: the keys and values of the pairs whose two tokens the target has read.
      feature: that of the last token read. With the newest token it is the root of the next tree.
    """

    cache: Filled
    feature: Float[Array, "batch width"]


class _Drafted(NamedTuple):
    """The frontiers so far, side by side, and the newest one's outputs and ancestors."""

    keys: Heads
    values: Heads
    features: Float[Array, "batch frontier width"]
    ancestors: Bool[Array, "batch frontier nodes"]


@pytree
class EagleDrafter:
    """Fills a tree with the best guesses of an EAGLE-3 layer (Li et al., 2025).

    The layer reads hidden states from inside the target, and deeper in a draft its own output in
    their place. `jd.models.load_eagle` and `jd.training.train_eagle` make one.

    Attributes:
      layer: the weights.
      tree: a `DynamicTree`, or a `Tree`, shared or for each request.
    """

    layer: Any
    tree: AnyTree

    def __post_init__(self) -> None:
        check_tree(self.tree)

    def init(
        self,
        prompts: Int32[Array, "batch length"],
        max_new_tokens: int,
        hidden: Float[Array, "batch read taps*width"] | None = None,
    ) -> _State:
        """See `Drafter`. `hidden` is the target's, at each token of the prompts."""
        if hidden is None:
            raise TypeError(
                "EAGLE needs the model's hidden states. With from_decoder, pass head=, and call "
                "attention.tap on each layer's input."
            )
        tokens, features = prompts[:, : hidden.shape[1]], self.layer.features(hidden)
        pairs = jnp.maximum((tokens >= 0).sum(1, dtype=jnp.int32) - 1, 0)
        positions = jnp.indices(tokens.shape, jnp.int32)[1]
        layers = _cached(self.layer, jnp.roll(tokens, -1, axis=1), features, positions)
        cache = Filled.of(layers, pairs, slots=prompts.shape[1] + max_new_tokens)
        return _State(cache, get_in_rows(features, pairs, 0))

    def propose(self, state: _State, request: DraftRequest) -> tuple[Draft, _State]:
        """See `Drafter`."""
        assert request.tree is not None
        (cache, feature), layer = state, self.layer
        batch, width = len(feature), frontier_width(request.tree)
        nodes = jnp.arange(max(request.tree.depth, 1) * width, dtype=jnp.int32)
        positions = cache.lengths[:, None] + nodes[None] // width
        keys, values = cache.layers[_LAYER]
        segment = Segment(keys, values, cache.lengths, starts=jnp.zeros_like(cache.lengths))
        window = None if layer.window is None else jnp.int32(layer.window)
        weighting = Weighting(layer.scale, window=window)

        def expand(old: _Drafted, frontier: Frontier) -> tuple[_Drafted, Guesses]:
            def put(whole: Array, part: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(whole, part, frontier.depth * width, axis=1)

            def take(whole: Array) -> Array:
                return lax.dynamic_slice_in_dim(whole, frontier.depth * width, width, axis=1)

            itself = take(jnp.eye(len(nodes), dtype=bool)[None])
            ancestors = get_in_rows(old.ancestors, frontier.parents, False) | itself
            features = get_in_rows(old.features, frontier.parents, 0)
            inputs = layer.inputs(frontier.tokens, features)
            query = layer.queries(inputs, take(positions))
            key, value = layer.keys_and_values(inputs, take(positions))
            keys, values = put(old.keys, key), put(old.values, value)
            # Attention wants a query for each key. Those of the other levels are blank.
            queries = put(jnp.zeros((batch, len(nodes), *query.shape[2:]), query.dtype), query)
            mask = put(jnp.zeros((batch, len(nodes), len(nodes)), bool), ancestors)
            past = Past(positions, mask, own=segment, shared=None)
            seen = attend(queries, keys, values, past, jnp.int32(0), weighting)
            features = layer.outputs(features, take(seen))
            guesses = best_guesses(layer.logits(features), layer.token_ids, request)
            return _Drafted(keys, values, features, ancestors), guesses

        blank = jnp.zeros((batch, len(nodes), keys.shape[2], keys.shape[4]), keys.dtype)
        start = _Drafted(
            keys=blank,
            values=blank,
            features=jnp.repeat(feature[:, None], width, axis=1),
            ancestors=jnp.zeros((batch, width, len(nodes)), bool),
        )
        return grow(request, expand, start), state


def observe(
    drafter: EagleDrafter,
    state: _State,
    tokens: Int32[Array, "batch read"],
    hidden: Float[Array, "batch read taps*width"],
) -> _State:
    """Adds the tokens that the target has just read and kept, padded with -1.

    With one layer, keys and values depend on their own pair alone, so this needs no attention.
    """
    counts = (tokens >= 0).sum(1, dtype=jnp.int32)
    features = jnp.concatenate([state.feature[:, None], drafter.layer.features(hidden)], axis=1)
    positions = state.cache.lengths[:, None] + jnp.indices(tokens.shape, jnp.int32)[1]
    layers = _cached(drafter.layer, tokens, features[:, :-1], positions)
    return _State(state.cache.append(layers, counts), get_in_rows(features, counts, 0))


def _cached(layer: Any, tokens: Array, features: Array, positions: Array) -> dict[str, Any]:
    parts = KeysAndValues(*layer.keys_and_values(layer.inputs(tokens, features), positions))
    return {_LAYER: jax.tree.map(lambda heads: heads.swapaxes(1, 2)[:, None], parts)}
