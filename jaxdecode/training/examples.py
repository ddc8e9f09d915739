"""Training examples: a hidden state, and the tokens that follow the one it predicts."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import jitted
from jaxdecode._core.prompts import as_prompts
from jaxdecode.contract.door import as_runner
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.params import SamplingParams

_LENGTH, _WRITERS, _READERS = 128, 128, 8
# Between greedy decoding and ordinary sampling, since the heads serve both.
_TEMPERATURE = 0.5

Report: TypeAlias = Callable[[int], Any]  # Is told of each further number of tokens.


class Passages(NamedTuple):
    """Stretches of text, as the model saw them.

    Attributes:
      hidden: the last hidden state at each position.
      following: the token after each position, or -1 past the passage's end.
    """

    hidden: Float32[np.ndarray, "passages length width"]
    following: Int32[np.ndarray, "passages length"]


class Examples(NamedTuple):
    """Hidden states, and for each head the token to guess, or -1."""

    hidden: Float32[np.ndarray, "examples width"]
    labels: Int32[np.ndarray, "examples heads"]

    @classmethod
    def of(cls, passages: Passages, heads: int) -> "Examples":
        """The model itself gives the next token, so the first head guesses the one after that."""
        length = passages.following.shape[1]
        padded = np.pad(passages.following, ((0, 0), (0, heads)), constant_values=-1)
        labels = np.stack([padded[:, ahead:][:, :length] for ahead in range(1, heads + 1)], -1)
        used = labels[..., 0] >= 0
        return cls(passages.hidden[used], labels[used])


def gather(batches: Iterator[Passages], tokens: int) -> Passages:
    """The first batches that hold so many tokens, or all of them."""
    taken = []
    for batch in batches:
        taken.append(batch)
        found = int((batch.following >= 0).sum())
        # A model that only ever ends its text would go on for ever.
        if (tokens := tokens - found) <= 0 or not found:
            break
    return Passages(*map(np.concatenate, zip(*taken, strict=True)))


def from_text(model: LanguageModel, tokens: Sequence[int], report: Report) -> Iterator[Passages]:
    """A text, cut into passages."""
    if model.has_encoder:
        raise ValueError("A model with an encoder cannot train on plain text. Leave out --text.")
    length = min(_LENGTH, model.max_length)
    padded = np.array([*tokens, *[-1] * (-(len(tokens) - 1) % (length * _READERS))], np.int32)
    shape = (-1, _READERS, length)
    for ids, following in zip(padded[:-1].reshape(shape), padded[1:].reshape(shape), strict=True):
        report(int((following >= 0).sum()))
        yield Passages(np.asarray(_hidden_states(as_runner(model), jnp.asarray(ids))), following)


def from_generations(
    key: PRNGKeyArray,
    model: LanguageModel,
    prompts: list[list[int]],
    eos: Sequence[int],
    most: int,
    report: Report,
) -> Iterator[Passages]:
    """The model's answers to the prompts, over and over. `most` keeps a small job's batch small.

    What follows a position is the model's best token there, which varies less than its sample.
    """
    padded, writers = np.asarray(as_prompts(prompts)), min(-(-most // _LENGTH) + 1, _WRITERS)
    length = min(_LENGTH, model.max_length - padded.shape[1])
    if length < 2:
        raise ValueError(f"The model reads only {model.max_length} tokens: too few to train on.")
    runner = as_runner(model)
    for number in itertools.count():
        batch = padded.take(number * writers + np.arange(writers), 0, mode="wrap")
        keys = jax.random.split(jax.random.fold_in(key, number), length + 1)
        tokens, cache = _read_prompts(keys[0], runner, Prefill(jnp.asarray(batch), room=length + 1))
        hidden = np.zeros((writers, length, model.output_matrix.shape[1]), np.float32)
        following, done = np.full((writers, length), -1, np.int32), np.zeros(writers, bool)
        for position in range(length):
            if (done := done | np.isin(tokens, [*eos, -1])).all():
                break
            tokens, best, hidden[:, position], cache = _write(
                keys[position + 1], runner, tokens, cache
            )
            following[:, position] = np.where(done, -1, best)
            report(int((~done).sum()))
        yield Passages(hidden, following)


@jitted()
def _hidden_states(
    runner: Runner, tokens: Int32[Array, "batch length"]
) -> Float32[Array, "batch length width"]:
    empty = Prefill(jnp.full_like(tokens[:, :1], -1), room=tokens.shape[1])
    hidden = runner.extend(tokens, runner.prefill(empty).cache).hidden
    assert hidden is not None
    return hidden.astype(jnp.float32)


@jitted()
def _read_prompts(key: PRNGKeyArray, runner: Runner, prefill: Prefill) -> tuple[Array, Cache]:
    logits, _, cache = runner.prefill(prefill)
    return sample(key, logits, SamplingParams(temperature=_TEMPERATURE)), cache


@functools.partial(jax.jit, donate_argnames="cache")
def _write(
    key: PRNGKeyArray, runner: Runner, tokens: Int32[Array, " batch"], cache: Cache
) -> tuple[Array, Array, Float32[Array, "batch width"], Cache]:
    """The next tokens, the model's best ones, and the hidden states that they come from."""
    logits, hidden, cache = runner.decode(tokens, cache)
    assert hidden is not None
    drawn, best = (sample(key, logits, SamplingParams(temperature=t)) for t in (_TEMPERATURE, 0))
    return drawn, best, hidden.astype(jnp.float32), cache
