"""Running a model that meets the public contracts with a cache of its own."""

import dataclasses
import inspect
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.arguments import check_scores
from jaxdecode._core.pytrees import hide_functions, pytree, reveal_constants, static
from jaxdecode.contract.batch_axes import Separately, batch_axes
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Pass, Prefill, Runner
from jaxdecode.contract.stepwise import Stepwise


@pytree
class _Copies:
    """A cache with a row for each beam, and each leaf's batch axis."""

    cache: Cache
    axes: tuple[int | None, ...] = static()

    def take(self, rows: Int32[Array, "batch copies"]) -> "_Copies":
        leaves, tree = jax.tree.flatten(self.cache)
        taken = [
            leaf if axis is None else jnp.take(leaf, rows.ravel(), axis, mode="clip")
            for leaf, axis in zip(leaves, self.axes, strict=True)
        ]
        return _Copies(jax.tree.unflatten(tree, taken), self.axes)


@pytree
class OwnCache(Runner):
    """A `Model` as a `Runner`. It checks what the model returns, and copies its cache for beams."""

    hidden_model: Any  # See `hide_functions`.
    max_length: int | None = static(default=None)
    vocabulary: str | None = static(default=None)

    @property
    def model(self) -> Any:
        """The user's model."""
        return reveal_constants(self.hidden_model)

    def prefill(self, request: Prefill) -> Pass:
        """See `Runner`."""
        logits, cache = self._read(request)
        _check_logits("prefill", logits, request.prompts.shape[:1])
        if request.copies is None:
            return Pass(logits, None, cache)
        axes = self._batch_axes(request)
        for name in (name for name, axis in axes.items() if axis == -1):
            raise ValueError(
                f"Beams and samples cannot copy {name}. "
                "Give it one axis of the batch's size, or none."
            )
        rows = jnp.indices((len(logits), request.copies), jnp.int32)[0]
        copies = _Copies(cache, tuple(axes.values())).take(rows)
        return Pass(logits[rows.ravel()], None, copies if request.reorders else copies.cache)

    def decoder_prompts(self, request: Prefill) -> Int32[Array, "batch length"]:
        """See `Runner`."""
        return request.prompts

    def decode(
        self, tokens: Int32[Array, " rows"], cache: Cache, done: Bool[Array, " rows"] | None = None
    ) -> Pass:
        """See `Runner`."""
        if isinstance(cache, _Copies):
            result = self.decode(tokens, cache.cache)
            return result._replace(cache=_Copies(result.cache, cache.axes))
        logits, new_cache = self.model.decode(jnp.maximum(tokens, 0), cache)
        _check_logits("decode", logits, tokens.shape)
        chex.assert_trees_all_equal_shapes_and_dtypes(
            jax.tree.map(jnp.asarray, cache),
            jax.tree.map(jnp.asarray, new_cache),
            custom_message="model.decode must return a cache of the shapes and dtypes that it got.",
            include_default_message=True,
            exception_type=ValueError,
        )
        return Pass(logits, None, new_cache)

    def extend(self, tokens: Int32[Array, "rows new"], cache: Cache) -> Pass:
        """See `Runner`."""
        logits, cache = self.model.extend(jnp.maximum(tokens, 0), cache)
        _check_logits("extend", logits, tokens.shape)
        return Pass(logits, None, cache)

    def drop(self, cache: Cache, counts: Int32[Array, " rows"]) -> Cache:
        """See `Runner`."""
        return self.model.drop(cache, counts)

    def extend_tree(self, tokens: Array, depths: Array, mask: Array, cache: Cache) -> Pass:
        """See `Runner`."""
        logits, hidden, cache = self.model.extend_tree(jnp.maximum(tokens, 0), depths, mask, cache)
        _check_logits("extend_tree", logits, tokens.shape)
        return Pass(logits, hidden, cache)

    def keep_path(self, cache: Cache, path: Int32[Array, "rows length"]) -> Cache:
        """See `Runner`."""
        return self.model.keep_path(cache, path)

    def reorder(self, cache: _Copies, parents: Int32[Array, "batch copies"]) -> _Copies:
        """See `Runner`."""
        return cache.take(jnp.indices(parents.shape, jnp.int32)[0] * parents.shape[1] + parents)

    def with_taps(self, layers: tuple[int, ...] | None, then_last: bool = False) -> Runner:
        """See `Runner`."""
        return _ThroughTrees(**vars(self))

    def check_drop(self, request: Prefill) -> None:
        """See `Runner`."""
        if isinstance(self.model, Stepwise):
            self.model.check_rewind(request.inputs, request.prompts.shape[1] + request.room)

    def with_rows_apart(self, request: Prefill) -> Runner:
        """See `Runner`."""
        if all(axis == 0 for axis in self._batch_axes(request).values()):
            return self
        return dataclasses.replace(self, hidden_model=hide_functions(Separately(self.model)))

    def _read(self, request: Prefill) -> tuple[Float[Array, "batch vocab"], Cache]:
        if request.inputs is None:
            return self.model.prefill(request.prompts, request.room)
        try:
            inspect.signature(self.model.prefill).bind_partial(inputs=None)
        except TypeError:
            raise TypeError(
                "inputs= was given, so model.prefill needs an argument named `inputs`."
            ) from None
        return self.model.prefill(request.prompts, request.room, inputs=request.inputs)

    def _batch_axes(self, request: Prefill) -> dict[str, int | None]:
        request = dataclasses.replace(request, resume=None)
        return batch_axes(lambda request: self._read(request)[1], request)


@pytree
class _ThroughTrees(OwnCache):
    """A `TreeModel` gives hidden states only for trees, so this reads a chain as a tree.

    Those of the prompt stay unknown, and are zeros.
    """

    def prefill(self, request: Prefill) -> Pass:
        result = super().prefill(request)
        hidden = jax.eval_shape(
            self.extend, jnp.zeros((len(result.logits), 1), jnp.int32), result.cache
        ).hidden
        if hidden is None:
            return result
        shape = (len(hidden), request.prompts.shape[1], hidden.shape[2])
        return result._replace(hidden=jnp.zeros(shape, hidden.dtype))

    def decode(
        self, tokens: Int32[Array, " rows"], cache: Cache, done: Bool[Array, " rows"] | None = None
    ) -> Pass:
        logits, hidden, cache = self.extend(tokens[:, None], cache)
        return Pass(logits[:, 0], None if hidden is None else hidden[:, 0], cache)

    def extend(self, tokens: Int32[Array, "rows new"], cache: Cache) -> Pass:
        places = jnp.indices(tokens.shape, jnp.int32)[1]
        result = self.extend_tree(tokens, places, places[:, None] <= places[..., None], cache)
        return result._replace(cache=self.keep_path(result.cache, places))


def _check_logits(method: str, logits: Float[Array, "..."], batch: tuple[int, ...]) -> None:
    check_scores(f"The logits from model.{method}", logits, None)
    if logits.shape[:-1] != batch:
        raise ValueError(
            f"model.{method} must return logits of shape [{', '.join(map(str, batch))}, vocab], "
            f"got {logits.shape}."
        )
