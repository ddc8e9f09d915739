"""Running a model that meets the public contracts with a cache of its own."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core import explicit
from jaxdecode._core.arguments import check_scores
from jaxdecode._core.axes import UNCLEAR, WithRows, find_rows, take_rows
from jaxdecode._core.indexing import rows_of_parents
from jaxdecode._core.pytrees import pytree, reveal_constants, static
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Pass, Prefill, Runner
from jaxdecode.contract.stepwise import Stepwise


@pytree
class _Apart:
    """A cache for each row, stacked. The model runs under `vmap`, on batches of one."""

    tree: Cache


@pytree
class OwnCache(Runner, explicit.HoldsFunctions):
    """A `Model` as a `Runner`. It checks what the model returns, and finds its cache's rows.

    Attributes:
      needs_hidden: a `TreeModel` gives hidden states only for trees, so with this it reads chains
        as trees. Those of the prompt stay unknown, and are zeros.
    """

    hidden_model: Any  # See `hide_functions`.
    max_length: int | None = static(default=None)
    vocabulary: str | None = static(default=None)
    needs_hidden: bool = static(default=False)
    shardings: explicit.Shardings | None = static(default=None)

    @property
    def model(self) -> Any:
        """The user's model."""
        return reveal_constants(self.hidden_model)

    def prefill(self, request: Prefill) -> Pass:
        given, room = (request.prompts, request.inputs), request.room
        rows = self._find_rows(given, room) if request.copies or request.in_slots else {}
        cache: Cache
        if request.in_slots and set(rows.values()) - {0}:
            # Requests in slots are at different steps, so they cannot share even an index.
            each_alone = jax.tree.map(lambda leaf: leaf[:, None], given)
            logits, tree = jax.vmap(lambda given: self._read(given, room))(each_alone)
            logits, cache = logits[:, 0], _Apart(tree)
        else:
            logits, cache = self._read(given, room)
            cache = WithRows(cache, tuple(rows.values())) if request.copies else cache
            for name in (name for name, axis in rows.items() if axis == UNCLEAR):
                raise ValueError(
                    f"Beams and samples cannot copy cache{name}. "
                    "Give it one axis of the batch's size, or none."
                )
        if request.copies:
            copied = jnp.repeat(jnp.arange(len(logits), dtype=jnp.int32), request.copies)
            logits, cache = logits[copied], take_rows(cache, copied, len(logits))
            cache = cache.tree if isinstance(cache, WithRows) and not request.reorders else cache
        if not self.needs_hidden:
            return Pass(logits, None, cache)
        hidden = jax.eval_shape(self.decode, jnp.zeros(len(logits), jnp.int32), cache).hidden
        shape = len(logits), request.prompts.shape[1]
        return Pass(logits, hidden and jnp.zeros((*shape, hidden.shape[1]), hidden.dtype), cache)

    def decoder_prompts(self, request: Prefill) -> Int32[Array, "batch length"]:
        return request.prompts

    def decode(
        self, tokens: Int32[Array, " rows"], cache: Cache, done: Bool[Array, " rows"] | None = None
    ) -> Pass:
        if self.needs_hidden:
            logits, hidden, cache = self.extend(tokens[:, None], cache)
            return Pass(logits[:, 0], None if hidden is None else hidden[:, 0], cache)
        result = self._pass("decode", cache, tokens)
        chex.assert_trees_all_equal_shapes_and_dtypes(
            jax.tree.map(jnp.asarray, cache),
            jax.tree.map(jnp.asarray, result.cache),
            custom_message="model.decode must return a cache of the shapes and dtypes that it got.",
            include_default_message=True,
            exception_type=ValueError,
        )
        return result

    def extend(self, tokens: Int32[Array, "rows new"], cache: Cache) -> Pass:
        if not self.needs_hidden:
            return self._pass("extend", cache, tokens)
        places = jnp.indices(tokens.shape, jnp.int32)[1]
        result = self.extend_tree(tokens, places, places[:, None] <= places[..., None], cache)
        return result._replace(cache=self.keep_path(result.cache, places))

    def drop(self, cache: Cache, counts: Int32[Array, " rows"]) -> Cache:
        return self._on_own(lambda own, *given: (None, own.model.drop(*given)), cache, counts)[1]

    def extend_tree(self, tokens: Array, depths: Array, mask: Array, cache: Cache) -> Pass:
        return self._pass("extend_tree", cache, tokens, depths, mask)

    def keep_path(self, cache: Cache, path: Int32[Array, "rows length"]) -> Cache:
        return self._on_own(lambda own, *given: (None, own.model.keep_path(*given)), cache, path)[1]

    def reorder(self, cache: Cache, parents: Int32[Array, "batch copies"]) -> Cache:
        return take_rows(cache, rows_of_parents(parents), parents.size)

    def with_taps(self, layers: tuple[int, ...] | None, then_last: bool = False) -> Runner:
        return dataclasses.replace(self, needs_hidden=True)

    def check_drop(self, request: Prefill) -> None:
        if isinstance(self.model, Stepwise):
            self.model.check_rewind(request.inputs, request.prompts.shape[1] + request.room)

    def _read(self, given: tuple[Array, Any], room: int) -> tuple[Array, Cache]:
        prompts, inputs = given
        more = {} if inputs is None else {"inputs": inputs}
        try:
            inspect.signature(self.model.prefill).bind_partial(**more)
        except TypeError:
            raise TypeError(
                "inputs= was given, so model.prefill needs an argument named `inputs`."
            ) from None
        logits, cache = explicit.start(
            lambda own, prompts, more: own.model.prefill(prompts, room, **more), self, prompts, more
        )
        _check_logits("prefill", logits, prompts.shape[:1])
        return logits, cache

    def _pass(self, method: str, cache: Cache, tokens: Array, *more: Array) -> Pass:
        def read(own: OwnCache, cache: Cache, tokens: Array, *more: Array) -> tuple[Any, Cache]:
            logits, *hidden, cache = getattr(own.model, method)(tokens, *more, cache)
            _check_logits(method, logits, tokens.shape)
            return (logits, hidden[0] if hidden else None), cache

        (logits, hidden), cache = self._on_own(read, cache, jnp.maximum(tokens, 0), *more)
        return Pass(logits, hidden, cache)

    def _find_rows(self, given: tuple[Array, Any], room: int) -> dict[str, int | None]:
        jax.eval_shape(lambda: self._read(given, room))  # Any other error comes as it is.
        try:
            return find_rows(lambda given: self._read(given, room)[1], given)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"model.prefill reads {len(given[0])} prompts but fails on twice as many, so the "
                "batch axis of its cache cannot be found. If the model carries features for each "
                "prompt, pass them to the loop as inputs= instead."
            ) from error

    def _on_own(self, call: Callable[..., Any], cache: Cache, *arrays: Array) -> tuple[Any, Cache]:
        """`call(self, cache, *arrays) -> (results, cache)`, on the cache as the model made it."""
        function = functools.partial(explicit.advance, call, self)
        if isinstance(cache, WithRows):
            results, tree = function(cache.tree, *arrays)
            return results, WithRows(tree, cache.rows)
        if isinstance(cache, _Apart):
            results, tree = jax.vmap(function)(cache.tree, *(array[:, None] for array in arrays))
            return jax.tree.map(lambda array: array[:, 0], results), _Apart(tree)
        return function(cache, *arrays)


def _check_logits(method: str, logits: Float[Array, "..."], batch: tuple[int, ...]) -> None:
    check_scores(f"The logits from model.{method}", logits, None)
    if logits.shape[:-1] != batch:
        raise ValueError(
            f"model.{method} must return logits of shape [{', '.join(map(str, batch))}, vocab], "
            f"got {logits.shape}."
        )
