"""Models that keep no cache, and read the whole text at each step."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode._core import explicit
from jaxdecode._core.arguments import check_count, check_scores
from jaxdecode._core.indexing import get_in_rows, set_in_rows
from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import hide_constants, pytree, reveal_constants, static
from jaxdecode.contract.runner import check_fits
from jaxdecode.contract.token_check import devices, with_rows
from jaxdecode.contract.trials import are_close, once_per_shapes, random_tokens

_TRIAL_LENGTH = 8


class _Text(NamedTuple):
    """All that such a model keeps. What lies past a row's length is not read."""

    tokens: Int32[Array, "batch room"]
    lengths: Int32[Array, " batch"]
    inputs: Any


@pytree
class Forward(explicit.HoldsFunctions):
    """A `SpeculativeModel` whose cache is the text itself.

    Attributes:
      route: `"forward"`: it reads the whole text in every pass.
      reason: why it is not run as a decoder.
      is_padded: whether `apply` takes only texts of exactly `max_length` tokens.
      fault: is added to the logits. Under `jit` nothing can be refused, so there it is NaN if the
        model is not causal, which makes every row invalid.
    """

    weights: Any
    apply: Callable[..., Array] = static()
    max_length: int | None = static()
    reason: str = static(default="it was built from a forward pass")
    is_padded: bool = static(default=False)
    fault: Float32[Array, ""] | None = None
    shardings: explicit.Shardings | None = static(default=None)
    route: ClassVar[str] = "forward"

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int, inputs: Any = None
    ) -> tuple[Float[Array, "batch vocab"], _Text]:
        check_fits(prompts.shape[1], max_new_tokens, self.max_length, f"{max_new_tokens=}")
        lengths = (prompts >= 0).sum(1, dtype=jnp.int32)
        logits = self._logits(jnp.maximum(prompts, 0), inputs)
        text = _Text(jnp.pad(prompts, ((0, 0), (0, max_new_tokens - 1))), lengths, inputs)
        return get_in_rows(logits, jnp.maximum(lengths - 1, 0), 0), text

    def decode(
        self, tokens: Int32[Array, " batch"], cache: _Text
    ) -> tuple[Float[Array, "batch vocab"], _Text]:
        logits, cache = self.extend(tokens[:, None], cache)
        return logits[:, 0], cache

    def extend(
        self, tokens: Int32[Array, "batch new"], cache: _Text
    ) -> tuple[Float[Array, "batch new vocab"], _Text]:
        places = cache.lengths[:, None] + jnp.indices(tokens.shape, jnp.int32)[1]
        text, lengths = set_in_rows(cache.tokens, places, tokens), cache.lengths + tokens.shape[1]
        is_read = jnp.indices(text.shape, jnp.int32)[1] < lengths[:, None]
        logits = self._logits(jnp.where(is_read, text, 0), cache.inputs)
        return get_in_rows(logits, places, 0), _Text(text, lengths, cache.inputs)

    def drop(self, cache: _Text, counts: Int32[Array, " batch"]) -> _Text:
        return cache._replace(lengths=cache.lengths - counts)

    def _logits(
        self, tokens: Int32[Array, "batch length"], inputs: Any
    ) -> Float[Array, "batch length vocab"]:
        length, more = tokens.shape[1], () if inputs is None else (inputs,)
        if self.is_padded and self.max_length:
            tokens = jnp.pad(tokens, ((0, 0), (0, self.max_length - length)))
        logits = explicit.on_rows(
            lambda model, *given: self.apply(reveal_constants(model.weights), *given),
            self,
            tokens,
            *more,
        )
        check_scores("The logits from apply", logits, None)
        if logits.shape[:-1] != tokens.shape:
            raise ValueError(
                "apply must map tokens [batch, length] to logits [batch, length, vocab]. For "
                f"tokens of shape {tokens.shape} it gave {logits.shape}."
            )
        logits = logits[:, :length]
        return logits if self.fault is None else logits + self.fault.astype(logits.dtype)


def from_forward(
    apply: Callable[..., Array], weights: Any, *, max_length: int, example_inputs: Any = None
) -> Forward:
    """A model from any causal function of the whole text, such as the forward pass of training.

    It keeps no cache, so each step costs a pass over the prompt and all the room for new tokens. It
    serves sampling, beams, chains of drafts, slots and `score`. The same function with new weights
    does not compile again.

    Args:
      apply: `(weights, tokens[batch, length]) -> logits[batch, length, vocab]`. Rows are padded on
        the right with token 0. A loop's `inputs=` is a third argument.
      weights: any pytree, such as an Equinox module. Leaves that are not arrays are static.
      max_length: the most tokens that the model can read. A longer request is refused.
      example_inputs: if loops will be given `inputs=`, a pytree like theirs.

    Raises:
      ValueError: if, in a short trial, the logits at some place depend on what comes after it.

    Example:
      >>> def apply(table, tokens):  # The next token is the sum of all so far.
      ...     return 100 * table[tokens.cumsum(1) % 9]
      >>> model = jd.from_forward(apply, jnp.eye(9), max_length=16)
      >>> jd.generate(jax.random.key(0), model, [[1]], max_new_tokens=4).tokens
      Array([[1, 2, 4, 8]], dtype=int32)
    """
    if not callable(apply):
        raise TypeError(f"apply must be a function, got {type(apply).__name__}.")
    model = Forward(hide_constants(weights), apply, check_count("max_length", max_length, 1))
    is_padded = not _takes_any_length(model, with_rows(example_inputs, devices(weights)))
    return checked_to_be_causal(dataclasses.replace(model, is_padded=is_padded), example_inputs)


def checked_to_be_causal(model: Forward, example_inputs: Any) -> Forward:
    """Refuses a model whose logits would depend on the padding."""
    is_causal = _is_causal(model, example_inputs, rows=devices(model))
    if isinstance(is_causal, jax.core.Tracer):
        return dataclasses.replace(model, fault=jnp.where(is_causal, 0, jnp.float32(jnp.nan)))
    with jax.transfer_guard_device_to_host("allow"):
        if is_causal:
            return model
    raise ValueError(
        "The model is not causal: its logits at one place change with the tokens after it. Give "
        "its attention a causal mask, pad convolutions on the left, and turn off batch statistics."
    )


@once_per_shapes
def _takes_any_length(model: Forward, inputs: Any) -> bool:
    tokens = jax.ShapeDtypeStruct((devices(model), 2), jnp.int32)
    try:
        jax.eval_shape(program()(Forward._logits), model, tokens, inputs)
    except Exception:  # If the length is not the cause, the next trace raises it again.
        return False
    return True


@program("rows")
def _is_causal(model: Forward, inputs: Any, rows: int) -> Bool[Array, ""]:
    """This trial has the real weights, since a mask may be among them."""
    model, inputs = lax.stop_gradient(
        (model, jax.tree.map(lambda x: x[:1].repeat(rows, 0), inputs))
    )
    length = min(_TRIAL_LENGTH, model.max_length or _TRIAL_LENGTH)
    traced = jax.make_jaxpr(model._logits)(jnp.zeros((rows, length), jnp.int32), inputs)
    tokens = random_tokens(traced.out_avals[0].shape[2], rows, length)
    half = max(length // 2, 1)
    whole, start = (model._logits(tokens[:, :end], inputs) for end in (length, half))
    return are_close(whole[:, :half], start, traced.jaxpr)
