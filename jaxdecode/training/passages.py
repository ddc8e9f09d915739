"""What a drafter learns from: text, the model's hidden states along it, and its predictions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Bool, Float32, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.memory import size_in_bytes
from jaxdecode._core.tuning import quickly_compiled
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.sampling.ranking import top_k
from jaxdecode.training.scale import scale
from jaxdecode.training.texts import Texts

_READERS, _LABELS = 8, 8
# An accelerator reads more than `_READERS` texts in a pass, as long as their logits stay below this
# number, which bounds the memory.
_MOST_LOGITS = 2**30


class Passages(NamedTuple):
    """Stretches of text as the model saw them: each is a prompt, and then an answer.

    They stay on the device, since copying hidden states takes longer than computing them.

    Attributes:
      tokens: prompts padded on the left, and answers on the right, with -1.
      hidden: the model's taps at each token, if any are wanted, and then its last hidden state.
      labels: the likeliest tokens to follow each token of an answer, or -1 past its end.
      weights: their probabilities, which sum to 1, or to 0 past the end.
    """

    tokens: Int32[Array, "passages prompt+length"]
    hidden: BFloat16[Array, "passages prompt+length width"]
    labels: Int32[Array, "passages length labels"]
    weights: Float32[Array, "passages length labels"]

    @property
    def prompt_length(self) -> int:
        """The place of each answer's first token."""
        return self.tokens.shape[1] - self.labels.shape[1]

    @property
    def is_labelled(self) -> Bool[np.ndarray, "passages length"]:
        """Whether each place of the answers has labels."""
        return jax.device_get(self.labels)[..., 0] >= 0

    @property
    def size(self) -> int:
        """How many tokens have labels."""
        return int(self.is_labelled.sum())

    @jitted()
    def take(self, rows: Any) -> "Passages":
        """Some of the passages."""
        return jax.tree.map(lambda part: part[rows], self)

    @jitted()
    def labelled_by_text(self) -> "Passages":
        """The same, with the text's own next tokens in place of the model's predictions."""
        following = self.tokens[:, self.prompt_length + 1 :, None]
        labels = jnp.pad(following, ((0, 0), (0, 1), (0, 0)), constant_values=-1)
        return self._replace(labels=labels, weights=(labels >= 0).astype(jnp.float32))


def read(runner: Runner, texts: Texts, vocab: int, report: Callable[[int], Any]) -> Passages:
    """The model's pass over each text. `report` is told of each further number of tokens."""
    count, length = texts.answers.shape
    readers = int(np.clip(_MOST_LOGITS // (length * vocab), _READERS, _READERS * scale().batch))
    whole = jax.tree.map(
        lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), _shapes(runner, texts)
    )
    for first in range(0, count, readers):
        rows = np.arange(first, first + readers, dtype=np.int32) % count
        part = _read(runner, jax.device_put(texts.take(rows)))
        jax.block_until_ready(whole)  # So that the bar is at most one call ahead of the device.
        whole = _put(whole, jax.device_put(rows), part)
        report(texts.take(slice(first, first + readers)).size)
    return whole


@functools.partial(jax.jit, donate_argnames="whole")
def _put(whole: Passages, rows: Int32[Array, " some"], part: Passages) -> Passages:
    return jax.tree.map(lambda old, new: old.at[rows].set(new), whole, part)


def bytes_of_one(runner: Runner, texts: Texts) -> int:
    """What a passage takes in memory."""
    return size_in_bytes(_shapes(runner, texts)) // _READERS


def _shapes(runner: Runner, texts: Texts) -> Passages:
    return jax.eval_shape(_read, runner, texts.take(np.zeros(_READERS, int)))


@quickly_compiled
def _read(runner: Runner, texts: Any) -> Any:
    first = runner.prefill(prefill := Prefill(texts.prompts, room=texts.answers.shape[1] + 1))
    rest, prompts = runner.extend(texts.answers, first.cache), runner.decoder_prompts(prefill)
    if first.hidden is None or rest.hidden is None:
        raise TypeError("model gives no hidden states to train on. With from_decoder, pass head=.")
    roll = functools.partial(
        jax.vmap(functools.partial(jnp.roll, axis=0)), shift=(prompts < 0).sum(1)
    )
    tokens = jnp.concatenate([roll(prompts), texts.answers], axis=1)
    hidden = jnp.concatenate([roll(first.hidden), rest.hidden], axis=1).astype(jnp.bfloat16)
    values, labels = top_k(rest.logits, min(_LABELS, rest.logits.shape[2]))
    weights, is_answer = jax.nn.softmax(values.astype(jnp.float32)), texts.answers[..., None] >= 0
    hidden = jnp.where(tokens[..., None] >= 0, hidden, 0)
    found: Any = tokens, hidden, jnp.where(is_answer, labels, -1), jnp.where(is_answer, weights, 0)
    return Passages(*found)


def labels_at(passages: Any, places: Int32[Array, "passages *places"]) -> tuple[Array, Array]:
    """The labels and weights at each answer's places, with none past its end."""
    return get_in_rows(passages.labels, places), get_in_rows(passages.weights, places, 0)


def last_hidden_at(passages: Any, places: Int32[Array, "passages *places"], width: int) -> Array:
    """The last hidden state, of this width, at each answer's places."""
    hidden = passages.hidden[:, passages.prompt_length :, -width:]
    return get_in_rows(hidden, places, 0).astype(jnp.float32)
