"""Running a model on a prompt and on its negative prompt, for `Guidance`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.prompts import pad_on_the_right
from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Pass, Prefill, Runner
from jaxdecode.processors.guidance import Guidance


@pytree
class Guided(Runner):
    """A runner with two caches. Its logits have two columns for each token, one from each.

    They alternate, so that a vocabulary that is split among devices stays where it is.
    """

    runner: Runner
    negative_prompts: Int32[Array, "#batch length"]
    max_length: int | None = static(default=None)
    vocabulary: str | None = static(default=None)

    def prefill(self, request: Prefill) -> Pass:
        resume = request.resume
        halves = (
            dataclasses.replace(request, resume=resume and resume._replace(cache=resume.cache[0])),
            _negative(request, self.negative_prompts),
        )
        return _join([self.runner.prefill(half) for half in halves])

    def decoder_prompts(self, request: Prefill) -> Int32[Array, "batch length"]:
        return self.runner.decoder_prompts(request)

    def decode(self, tokens: Array, cache: Cache, done: Bool[Array, " rows"] | None = None) -> Pass:
        return _join([self.runner.decode(tokens, half, done) for half in cache])

    def extend(self, tokens: Array, cache: Cache) -> Pass:
        return _join([self.runner.extend(tokens, half) for half in cache])

    def drop(self, cache: Cache, counts: Array) -> Cache:
        return tuple(self.runner.drop(half, counts) for half in cache)

    def extend_tree(self, tokens: Array, depths: Array, mask: Array, cache: Cache) -> Pass:
        return _join([self.runner.extend_tree(tokens, depths, mask, half) for half in cache])

    def keep_path(self, cache: Cache, path: Array) -> Cache:
        return tuple(self.runner.keep_path(half, path) for half in cache)

    def reorder(self, cache: Cache, parents: Array) -> Cache:
        return tuple(self.runner.reorder(half, parents) for half in cache)


def guided(runner: Runner, processors: tuple[Any, ...]) -> Runner:
    """What to run under these processors."""
    guidance = _guidance(processors)
    return runner if guidance is None else Guided(runner, guidance.negative_prompts)


def requests_under(request: Prefill, processors: tuple[Any, ...]) -> list[Prefill]:
    """The request, and under guidance the same with the negative prompts."""
    guidance = _guidance(processors)
    return (
        [request] if guidance is None else [request, _negative(request, guidance.negative_prompts)]
    )


def interleave(logits: list[Float[Array, "*batch vocab"]]) -> Float[Array, "*batch both"]:
    """The logits after each of those requests, as `separate` takes them."""
    return lax.collapse(jnp.stack(logits, axis=-1), -2)


def separate(
    logits: Float[Array, "*batch both"], processors: tuple[Any, ...]
) -> tuple[Float[Array, "*batch vocab"], tuple[Any, ...]]:
    """The logits after the prompt, and processors whose guidance holds the other half."""
    if (guidance := _guidance(processors)) is None:
        return logits, processors
    logits, negative = jnp.unstack(logits.reshape(*logits.shape[:-1], -1, 2), axis=-1)
    # An id below -1 in a negative prompt on the device makes its row invalid.
    scale = jnp.where((guidance.negative_prompts < -1).any(1), jnp.nan, guidance.scale)
    return logits, (replace(guidance, scale=scale, negative_logits=negative), *processors[1:])


def _guidance(processors: tuple[Any, ...]) -> Guidance | None:
    return processors[0] if processors and isinstance(processors[0], Guidance) else None


def _negative(request: Prefill, negative: Int32[Array, "#batch length"]) -> Prefill:
    prompts = request.prompts
    if len(negative) not in (1, len(prompts)):
        raise ValueError(f"There are {len(negative)} negative_prompts for {len(prompts)} prompts.")
    negative = pad_on_the_right(jnp.broadcast_to(negative, (len(prompts), negative.shape[1])))
    last = jnp.take_along_axis(prompts, (prompts >= 0).sum(1, keepdims=True) - 1, axis=1)
    negative = negative.at[:, :1].set(jnp.where(negative[:, :1] < 0, last, negative[:, :1]))
    return dataclasses.replace(request, prompts=negative, width=None, resume=None)


def _join(halves: list[Pass]) -> Pass:
    logits = interleave([half.logits for half in halves])
    return Pass(logits, halves[0].hidden, tuple(half.cache for half in halves))
