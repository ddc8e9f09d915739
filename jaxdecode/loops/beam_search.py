"""A whole beam search."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode.arguments import jitted
from jaxdecode.beam.finalize import Beams, beam_finalize
from jaxdecode.beam.params import BeamParams
from jaxdecode.beam.state import beam_init
from jaxdecode.beam.step import beam_step
from jaxdecode.loops.branching import branch
from jaxdecode.loops.model import Model, check_model, prefill
from jaxdecode.loops.prompts import Prompts, as_prompts, pad_on_the_right
from jaxdecode.reductions import Implementation, vary_like


def beam_search(
    model: Model,
    prompts: Prompts,
    params: BeamParams | None = None,
    *,
    num_beams: int,
    max_new_tokens: int,
    top_n: int | None = None,
    pool: bool = True,
    bias: Float[Array, "... vocab"] | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Beams:
    """Searches for each prompt's best continuations, in one jitted loop.

    The model reads each prompt once, however many beams there are.

    Args:
      model: see `Model`.
      prompts: a list of token lists, or an array `[batch, length]` padded with -1 on either side.
      params: EOS ids, the length penalty and the rest, shared or per request.
      num_beams: the width. Static.
      max_new_tokens: the width of the result. Static.
      top_n: how many hypotheses to return, if fewer than `num_beams`. Static.
      pool: see `beam_init`. Static.
      bias: see `beam_step`.
      vocab_size: the model's logits from this column on are padding. Static.
      implementation: forces a back end. Static.

    Example:
      >>> bigrams = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.5, 0.25, 0.25], [1.0, 0.0, 0.0]]))
      >>> model = jd.from_step(lambda table, token, position, cache: (table[token], cache), bigrams)
      >>> jd.beam_search(model, [[0]], jd.BeamParams(eos=0), num_beams=2, max_new_tokens=2).tokens
      Array([[[2, 0],
              [1, 0]]], dtype=int32)
    """
    check_model(model)
    options = num_beams, max_new_tokens, top_n, pool, vocab_size, implementation
    return _search(model, as_prompts(prompts), params, bias, *options)


@jitted("num_beams", "max_new_tokens", "top_n", "pool", "vocab_size", "implementation")
def _search(
    model: Model,
    prompts: Int32[Array, "batch length"],
    params: BeamParams | None,
    bias: Float[Array, "... vocab"] | None,
    num_beams: int,
    max_new_tokens: int,
    top_n: int | None,
    pool: bool,
    vocab_size: int | None,
    implementation: Implementation | None,
) -> Beams:
    options: dict[str, Any] = {"vocab_size": vocab_size, "implementation": implementation}
    state = beam_init(len(prompts), num_beams, max_new_tokens, pool=pool)
    state = dataclasses.replace(state, done=(prompts < 0).all(1))
    logits, cache = prefill(model, pad_on_the_right(prompts), max_new_tokens)
    advance, cache = branch(model, prompts, cache, num_beams, max_new_tokens)
    logits = jnp.repeat(logits[:, None], num_beams, axis=1)
    first = (*beam_step(state, logits, params, bias=bias, **options), cache)

    def step(carry: Any) -> Any:
        state, info, cache = carry
        logits, cache = advance(info.tokens, info.parents, cache)
        return (*beam_step(state, logits, params, bias=bias, **options), cache)

    state, *_ = lax.while_loop(lambda carry: ~carry[0].done.all(), step, vary_like(first, first))
    return beam_finalize(state, params, top_n=top_n)
