"""Training examples: a hidden state, and the tokens that follow the one it predicts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.prompts import as_prompts
from jaxdecode._core.pytrees import pytree
from jaxdecode.loops.generate import generate_init, generate_step
from jaxdecode.models.attention import KVCache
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
    if hasattr(model._decoder, "encode"):
        raise ValueError("A model with an encoder cannot train on plain text. Leave out --text.")
    length = min(_LENGTH, model.max_length)
    padded = np.array([*tokens, *[-1] * (-(len(tokens) - 1) % (length * _READERS))], np.int32)
    read = jax.jit(lambda model, ids: model._read(ids)[0].astype(jnp.float32))
    shape = (-1, _READERS, length)
    for ids, following in zip(padded[:-1].reshape(shape), padded[1:].reshape(shape), strict=True):
        report(int((following >= 0).sum()))
        yield Passages(np.asarray(read(model, ids)), following)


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
    recorder, params = _Recorder(model), SamplingParams(temperature=_TEMPERATURE)
    step = jax.jit(generate_step, donate_argnames="state")
    for number in itertools.count():
        state, info = generate_init(
            jax.random.fold_in(key, number),
            recorder,
            padded.take(number * writers + np.arange(writers), 0, mode="wrap"),
            params,
            max_new_tokens=length + 1,
            eos=eos,
        )
        hidden = np.zeros((writers, length, state.cache.hidden.shape[1]), np.float32)
        following = np.full((writers, length), -1, np.int32)
        for position in range(length):
            if (done := np.array(info.done)).all():
                break
            state, info = step(recorder, state)
            hidden[:, position] = state.cache.hidden
            following[:, position] = np.where(done, -1, state.cache.best)
            report(int((~done).sum()))
        yield Passages(hidden, following)


class _Record(NamedTuple):
    cache: KVCache
    hidden: Float32[Array, "batch width"]
    best: Int32[Array, " batch"]


@pytree
class _Recorder:
    """A `Model` that keeps its last hidden state and best token in its cache."""

    model: LanguageModel

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> tuple[Float[Array, "batch vocab"], _Record]:
        logits, cache = self.model.prefill(prompts, max_new_tokens)
        hidden = jnp.zeros((len(prompts), self.model._output.weight.shape[1]), jnp.float32)
        return logits, _Record(cache, hidden, jnp.zeros(len(prompts), jnp.int32))

    def decode(
        self, tokens: Int32[Array, " batch"], record: _Record
    ) -> tuple[Float[Array, "batch vocab"], _Record]:
        slots = record.cache.next_slots(1)
        visible = record.cache.slots() <= slots[..., None]
        hidden, cache = self.model._extend(tokens[:, None], slots, visible, record.cache)
        logits = self.model._output(hidden[:, 0])
        best = sample(jax.random.key(0), logits, SamplingParams(temperature=0))
        return logits, _Record(cache, hidden[:, 0].astype(jnp.float32), best)
