"""What a sampling loop has produced so far."""

import dataclasses
import enum

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode._core.stopping import is_eos


class FinishReason(enum.IntEnum):
    """Why a row stopped."""

    RUNNING = 0
    EOS = 1
    LENGTH = 2
    INVALID = 3
    STOP = 4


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
    """

    tokens: Int32[Array, "batch max_new_tokens"]
    logprobs: Float32[Array, "batch max_new_tokens"]
    lengths: Int32[Array, " batch"]
    finish_reason: Int32[Array, " batch"]
    target_calls: Int32[Array, " batch"]

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each row has stopped."""
        return self.finish_reason.astype(bool)  # `RUNNING` is 0.


def start(
    prompts: Int32[Array, "batch length"], budget: Int32[Array, " batch"], max_new_tokens: int
) -> Generation:
    """A generation with no tokens yet."""
    shape = (len(prompts), max_new_tokens)
    reason = _first_reason(
        (FinishReason.INVALID, (prompts < 0).all(1) | (budget < 0)),
        (FinishReason.LENGTH, budget == 0),
    )
    zeros = jnp.zeros_like(budget)
    return Generation(
        jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32), zeros, reason, zeros
    )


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
    rows, offsets = jnp.indices(tokens.shape, jnp.int32)
    places = jnp.where(used, output.lengths[:, None] + offsets, output.tokens.shape[1])
    lengths = output.lengths + used.sum(1, dtype=jnp.int32)
    reason = _first_reason(
        (FinishReason.EOS, is_eos(tokens, eos).any(1)),
        (FinishReason.STOP, stops),
        (FinishReason.LENGTH, lengths >= budget),
        (FinishReason.INVALID, ends),
    )
    return Generation(
        tokens=output.tokens.at[rows, places].set(tokens, mode="drop"),
        logprobs=output.logprobs.at[rows, places].set(logprobs, mode="drop"),
        lengths=lengths,
        finish_reason=jnp.where(output.done, output.finish_reason, reason),
        target_calls=output.target_calls + (~output.done & (output.lengths > 0)).astype(jnp.int32),
    )


def _first_reason(*cases: tuple[FinishReason, Bool[Array, " batch"]]) -> Int32[Array, " batch"]:
    reason = jnp.int32(FinishReason.RUNNING.value)
    for candidate, applies in reversed(cases):
        reason = jnp.where(applies, candidate.value, reason)
    return reason
