"""What a sampling loop has produced so far."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode._core.indexing import set_in_rows
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.stopping import FinishReason, first_reason, is_eos

Output = TypeVar("Output", bound="Generation")


@pytree
class Generation:
    """New tokens, without the prompts.

    Attributes:
      tokens: the tokens with their EOS, padded with -1.
      logprobs: each token's log-probability, and 0 at padding.
      lengths: how many tokens each row has.
      finish_reason: a `FinishReason`. `STOP` means a stop sequence. `INVALID` means an empty
        prompt, a bad setting, or logits with a NaN or nothing but -inf.
      target_calls: the model's forward passes after the prompt's, while the row was running.
      top_tokens: with `top_n`, the most likely tokens at each place, best first, padded with -1.
      top_values: their log-probabilities, raw or filtered as `logprobs` are, and else -inf.
      kept: with `max_kept`, the tokens that each was drawn from, best first, padded with -1.
      overflow: with `max_kept`, whether there were more. Such a list ends in -2, and for it `score`
        applies the filters again.
      kept_bitmask: if asked for, all the tokens that each was drawn from, packed as in `process`.
    """

    tokens: Int32[Array, "batch max_new_tokens"]
    logprobs: Float32[Array, "batch max_new_tokens"]
    lengths: Int32[Array, " batch"]
    finish_reason: Int32[Array, " batch"]
    target_calls: Int32[Array, " batch"]
    _: dataclasses.KW_ONLY
    top_tokens: Int32[Array, "batch max_new_tokens top_n"] | None = None
    top_values: Float32[Array, "batch max_new_tokens top_n"] | None = None
    kept: Int32[Array, "batch max_new_tokens max_kept"] | None = None
    overflow: Bool[Array, "batch max_new_tokens"] | None = None
    kept_bitmask: Int32[Array, "batch max_new_tokens words"] | None = None

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each row has stopped."""
        return self.finish_reason.astype(bool)  # `RUNNING` is 0.


def start(
    prompts: Int32[Array, "batch length"],
    budget: Int32[Array, " batch"],
    max_new_tokens: int,
    details: dict[str, Array],
) -> Generation:
    """A generation with no tokens yet. `details` are its further fields."""
    shape = (len(prompts), max_new_tokens)
    reason = first_reason(
        (FinishReason.INVALID, (prompts < 0).all(1) | (budget < 0)),
        (FinishReason.LENGTH, budget == 0),
    )
    zeros = jnp.zeros_like(budget)
    return Generation(
        jnp.full(shape, -1, jnp.int32),
        jnp.zeros(shape, jnp.float32),
        zeros,
        reason,
        zeros,
        **details,
    )


def by_sample(output: Output, copies: int | None) -> Output:
    """Gives each prompt's samples, which lie side by side, an axis of their own."""
    if copies is None:
        return output
    return jax.tree.map(lambda leaf: leaf.reshape(-1, copies, *leaf.shape[1:]), output)


def stop(output: Generation, rows: Bool[Array, " batch"]) -> Generation:
    """Ends these rows, as if their budget were spent."""
    reason = jnp.where(rows & ~output.done, FinishReason.LENGTH.value, output.finish_reason)
    return dataclasses.replace(output, finish_reason=reason)


def newest(output: Generation) -> Int32[Array, " batch"]:
    """Each row's last token, or -1."""
    return jnp.take_along_axis(output.tokens, output.lengths[:, None] - 1, axis=1)[:, 0]


def since(
    output: Generation, old_lengths: Int32[Array, " batch"], width: int
) -> tuple[Int32[Array, "batch width"], Float32[Array, "batch width"]]:
    """The tokens past each row's old length and their log-probabilities, padded with -1 and 0."""
    places = old_lengths[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    tokens = jnp.take_along_axis(output.tokens, places, axis=1, fill_value=-1)
    return tokens, jnp.take_along_axis(output.logprobs, places, axis=1, fill_value=0)


def append(
    output: Generation,
    tokens: Int32[Array, "batch new"],
    logprobs: Float32[Array, "batch new"],
    details: dict[str, Array],
    *,
    eos: Int32[Array, "batch ids"],
    budget: Int32[Array, " batch"],
    ends: Bool[Array, " batch"],
    stops: Bool[Array, " batch"],
) -> Generation:
    """Adds what one pass of the model gave each running row, padded with -1.

    A row that `ends` with no EOS, stop sequence or spent budget has met invalid logits.
    """
    used = (tokens >= 0) & ~output.done[:, None]
    offsets = jnp.indices(tokens.shape, jnp.int32)[1]
    places = jnp.where(used, output.lengths[:, None] + offsets, output.tokens.shape[1])
    lengths = output.lengths + used.sum(1, dtype=jnp.int32)
    reason = first_reason(
        (FinishReason.EOS, is_eos(tokens, eos).any(1)),
        (FinishReason.STOP, stops),
        (FinishReason.LENGTH, lengths >= budget),
        (FinishReason.INVALID, ends),
    )
    added = {"tokens": tokens, "logprobs": logprobs, **details}
    return Generation(
        **{name: set_in_rows(getattr(output, name), places, new) for name, new in added.items()},
        lengths=lengths,
        finish_reason=jnp.where(output.done, output.finish_reason, reason),
        target_calls=output.target_calls + (~output.done & (output.lengths > 0)).astype(jnp.int32),
    )
