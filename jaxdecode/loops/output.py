"""What a sampling loop has produced so far."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.axes import LARGE, Axes
from jaxdecode._core.indexing import get_in_rows, set_in_rows
from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.stopping import FinishReason, first_reason, is_eos
from jaxdecode.loops.options import LoopRequest
from jaxdecode.sampling.kept import kept_sets
from jaxdecode.sampling.ranking import logprobs

Tree = TypeVar("Tree")

# The fields that have a value for each token, and what they hold past a row's end.
PADDING: dict[str, Any] = {
    "tokens": np.int32(-1),
    "logprobs": np.float32(0),
    "top_tokens": np.int32(-1),
    "top_values": np.float32(-np.inf),
    "kept": np.int32(-1),
    "overflow": np.False_,
    "kept_bitmask": np.int32(0),
}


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

    def _stated_axes(self) -> dict[str, Axes]:
        return {"kept": LARGE, "kept_bitmask": LARGE}

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each row has stopped."""
        return self.finish_reason.astype(bool)  # `RUNNING` is 0.


def start(prompts: Int32[Array, "batch length"], request: LoopRequest) -> Generation:
    """A generation with no tokens yet, and with the fields that the request asks for."""
    assert request.vocab_size is not None
    more: dict[str, tuple[int, ...]] = {"tokens": (), "logprobs": ()}
    if check_count("top_n", request.top_n, 0, request.vocab_size):
        more |= {"top_tokens": (request.top_n,), "top_values": (request.top_n,)}
    if request.max_kept is not None:
        more |= {"kept": (request.max_kept,), "overflow": ()}
    if request.kept_bitmask:
        more["kept_bitmask"] = (-(-request.vocab_size // 32),)
    shape, zeros = (len(prompts), request.max_new_tokens), jnp.zeros_like(request.budget)
    reason = first_reason(
        (FinishReason.INVALID, (prompts < 0).all(1) | (request.budget < 0)),
        (FinishReason.LENGTH, request.budget == 0),
    )
    blank = {name: jnp.full(shape + last, PADDING[name]) for name, last in more.items()}
    return Generation(lengths=zeros, finish_reason=reason, target_calls=zeros, **blank)


def details(
    request: LoopRequest,
    raw: Float[Array, "batch new vocab"],
    processed: Float[Array, "batch new vocab"],
) -> dict[str, Array]:
    """Those further fields for a pass, from its logits before and after the processors."""
    fields: dict[str, Any] = {}
    params, options = request.params, request.vocab_options
    if request.top_n:
        logits, settings = (processed, params) if request.filtered_logprobs else (raw, None)
        no_token = jnp.full(raw.shape[:2], -1, jnp.int32)
        best = logprobs(logits, no_token, settings, top_n=request.top_n, **options._asdict())
        fields |= {"top_tokens": best.top_tokens, "top_values": best.top_values}
    if request.max_kept is not None or request.kept_bitmask:
        sets = kept_sets(processed, params, request.max_kept, request.kept_bitmask, *options)
        fields |= {name: each for name, each in sets._asdict().items() if each is not None}
    return fields


def by_sample(tree: Tree, samples: int | None) -> Tree:
    """Gives each prompt's samples, which lie side by side, an axis of their own."""
    return tree if samples is None else _by_sample(tree, samples)


@program("samples")
def _by_sample(tree: Tree, samples: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, samples, *leaf.shape[1:]), tree)


def stop(output: Generation, rows: Bool[Array, " batch"]) -> Generation:
    """Ends these rows, as if their budget were spent."""
    reason = jnp.where(rows & ~output.done, FinishReason.LENGTH.value, output.finish_reason)
    return dataclasses.replace(output, finish_reason=reason)


def newest(output: Generation) -> Int32[Array, " batch"]:
    """Each row's last token, or -1."""
    return jnp.take_along_axis(output.tokens, output.lengths[:, None] - 1, axis=1)[:, 0]


def since(output: Generation, old_lengths: Int32[Array, " batch"], width: int) -> dict[str, Array]:
    """Each field that has a value for each token, from each row's old length on."""
    places = old_lengths[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    return {
        name: get_in_rows(field, places, padding.item())
        for name, padding in PADDING.items()
        if (field := getattr(output, name)) is not None
    }


def append(
    output: Generation,
    tokens: Int32[Array, "batch new"],
    values: dict[str, Array],
    request: LoopRequest,
    ends: Bool[Array, " batch"],
    stops: Bool[Array, " batch"],
) -> Generation:
    """Adds what one pass of the model gave each running row: tokens, padded with -1, and values.

    A row that `ends` with no EOS, stop sequence or spent budget has met invalid logits.
    """
    used = (tokens >= 0) & ~output.done[:, None]
    offsets = jnp.indices(tokens.shape, jnp.int32)[1]
    places = jnp.where(used, output.lengths[:, None] + offsets, output.tokens.shape[1])
    lengths = output.lengths + used.sum(1, dtype=jnp.int32)
    reason = first_reason(
        (FinishReason.EOS, is_eos(tokens, request.eos).any(1)),
        (FinishReason.STOP, stops),
        (FinishReason.LENGTH, lengths >= request.budget),
        (FinishReason.INVALID, ends),
    )
    added = {"tokens": tokens, **values}
    return Generation(
        **{name: set_in_rows(getattr(output, name), places, new) for name, new in added.items()},
        lengths=lengths,
        finish_reason=jnp.where(output.done, output.finish_reason, reason),
        target_calls=output.target_calls + (~output.done & (output.lengths > 0)).astype(jnp.int32),
    )
