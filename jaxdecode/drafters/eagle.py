"""Drafts from an EAGLE-3 layer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.pytrees import pytree
from jaxdecode.attention import Heads, Weighting, attend
from jaxdecode.contract.layer_caches import KeysAndValues, Places
from jaxdecode.drafters.growing import Frontier, Guesses, best_guesses, frontier_width, grow
from jaxdecode.drafters.interface import AnyTree, Draft, DrafterSpec, DraftRequest
from jaxdecode.trees.tree import check_tree


class _State(NamedTuple):
    """What the layer has read. Its inputs are pairs of a token's feature and the next token.

    Attributes:
      cache: the keys and values of the pairs whose two tokens the target has read.
      lengths: how many pairs each row has there.
      feature: that of the last token read. With the newest token it is the root of the next tree.
    """

    cache: KeysAndValues
    lengths: Int32[Array, " batch"]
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
    their place. `jd.models.load_eagle` and `jd.training.train_eagle` make one, and so does
    `jd.models.load_mtp`, whose layer drafts in the same way.

    Attributes:
      layer: the weights.
      tree: a `DynamicTree`, or a `Tree`, shared or for each request.
    """

    layer: Any
    tree: AnyTree

    def __post_init__(self) -> None:
        check_tree(self.tree)

    @property
    def spec(self) -> DrafterSpec:
        """See `Drafter`."""
        return DrafterSpec(taps=self.layer.taps or "eagle")

    def init(
        self,
        prompts: Int32[Array, "batch length"],
        max_new_tokens: int,
        hidden: Float[Array, "batch read taps*width"] | None = None,
    ) -> _State:
        """See `Drafter`."""
        if hidden is None:
            raise TypeError("EAGLE needs hidden=. A drafter that wraps it must have its `spec`.")
        tokens, features = prompts[:, : hidden.shape[1]], self.layer.features(hidden)
        pairs = jnp.maximum((tokens >= 0).sum(1, dtype=jnp.int32) - 1, 0)
        positions = jnp.indices(tokens.shape, jnp.int32)[1]
        cache = self._read(jnp.roll(tokens, -1, axis=1), features, positions)
        room = prompts.shape[1] + max_new_tokens
        return _State(cache.with_room(room), pairs, get_in_rows(features, pairs, 0))

    def propose(self, state: _State, request: DraftRequest) -> tuple[Draft, _State]:
        """See `Drafter`."""
        assert request.tree is not None
        (cache, lengths, feature), layer = state, self.layer
        batch, width = len(feature), frontier_width(request.tree)
        nodes = jnp.arange(max(request.tree.depth, 1) * width, dtype=jnp.int32)
        positions = lengths[:, None] + nodes[None] // width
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
            past = cache.past(Places(positions, mask, lengths))
            seen = attend(queries, keys, values, past, jnp.int32(0), weighting)
            features = layer.outputs(inputs, features, take(seen))
            guesses = best_guesses(layer.logits(features), layer.token_ids, request)
            return _Drafted(keys, values, features, ancestors), guesses

        blank = jnp.zeros((batch, len(nodes), *cache.keys.shape[2::2]), cache.keys.dtype)
        start = _Drafted(
            keys=blank,
            values=blank,
            features=jnp.repeat(feature[:, None], width, axis=1),
            ancestors=jnp.zeros((batch, width, len(nodes)), bool),
        )
        return grow(request, expand, start), state

    def observe(
        self,
        state: _State,
        tokens: Int32[Array, "batch read"],
        hidden: Float[Array, "batch read taps*width"],
    ) -> _State:
        """See `Drafter`. With one layer, a pair's keys and values need no attention."""
        counts = (tokens >= 0).sum(1, dtype=jnp.int32)
        features = jnp.concatenate([state.feature[:, None], self.layer.features(hidden)], axis=1)
        positions = state.lengths[:, None] + jnp.indices(tokens.shape, jnp.int32)[1]
        new = self._read(tokens, features[:, :-1], positions)
        cache = state.cache.append(new, state.lengths, counts)
        return _State(cache, state.lengths + counts, get_in_rows(features, counts, 0))

    def _read(self, tokens: Array, features: Array, positions: Array) -> KeysAndValues:
        inputs = self.layer.inputs(tokens, features)
        return KeysAndValues.of_layer(*self.layer.keys_and_values(inputs, positions))
