"""What a drafter learns from: text, the model's hidden states along it, and its predictions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import jitted
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.sampling.ranking import top_k

LENGTH = 128
_WRITERS, _READERS, _LABELS = 128, 8, 8
# Between greedy decoding and ordinary sampling, since a drafter serves both.
_TEMPERATURE = 0.5

Report: TypeAlias = Callable[[int], Any]  # Is told of each further number of tokens.


class Passages(NamedTuple):
    """Stretches of text as the model saw them: each is a prompt, and then an answer.

    Attributes:
      tokens: prompts padded on the left, and answers on the right, with -1.
      hidden: the model's taps at each token, if any are wanted, and then its last hidden state.
      labels: the likeliest tokens to follow each token of an answer, or -1 past its end.
      weights: their probabilities, which sum to 1, or to 0 past the end.
    """

    tokens: Int32[np.ndarray, "passages prompt+length"]
    hidden: BFloat16[np.ndarray, "passages prompt+length width"]
    labels: Int32[np.ndarray, "passages length labels"]
    weights: Float32[np.ndarray, "passages length labels"]

    @property
    def prompt_length(self) -> int:
        """The place of each answer's first token."""
        return self.tokens.shape[1] - self.labels.shape[1]

    @property
    def size(self) -> int:
        """How many tokens have labels."""
        return int((self.labels[..., 0] >= 0).sum())

    def take(self, rows: Any) -> "Passages":
        """Some of the passages."""
        return jax.tree.map(lambda part: part[rows], self)

    def labelled_by_text(self) -> "Passages":
        """The same, with the text's own next tokens in place of the model's predictions."""
        following = self.tokens[:, self.prompt_length + 1 :, None]
        labels = np.pad(following, ((0, 0), (0, 1), (0, 0)), constant_values=-1)
        return self._replace(labels=labels, weights=(labels >= 0).astype(np.float32))


class Source(NamedTuple):
    """Makes the numbered batches of passages. `batches` is `None` if they never run out."""

    make: Callable[[int, Report], Passages]
    batches: int | None


def from_texts(runner: Runner, texts: Sequence[Sequence[int]]) -> Source:
    """Texts cut into passages, whose prompt is just their first token."""
    length = min(LENGTH, (runner.max_length or LENGTH + 1) - 1)
    pieces = [text[i : i + length + 1] for text in texts for i in range(0, len(text) - 1, length)]

    def make(number: int, report: Report) -> Passages:
        tokens = np.full((_READERS, length + 1), -1, np.int32)
        for row, piece in zip(tokens, pieces[number * _READERS :], strict=False):
            row[: len(piece)] = piece
        hidden, labels, weights = jax.device_get(_read_text(runner, jax.device_put(tokens)))
        report(int((tokens[:, 1:] >= 0).sum()))
        return _trimmed(Passages(tokens, hidden, labels, weights))

    return Source(make, batches=-(-len(pieces) // _READERS))


def from_prompts(
    key: PRNGKeyArray,
    runner: Runner,
    prompts: Int32[np.ndarray, "prompts width"],
    eos: Sequence[int],
    wanted: int,
) -> Source:
    """The model's answers to the prompts, over and over. A small job takes small batches."""
    writers = min(-(-wanted // LENGTH) + 1, _WRITERS)
    length = LENGTH
    if runner.max_length is not None:
        length = min(LENGTH, runner.max_length - prompts.shape[1])
    if length < 2:
        raise ValueError(
            f"The model reads only {runner.max_length} tokens, which leaves no room to answer a "
            f"prompt of {prompts.shape[1]}. Train on shorter prompts."
        )

    def make(number: int, report: Report) -> Passages:
        batch = prompts.take(number * writers + np.arange(writers), 0, mode="wrap")
        keys = iter(jax.random.split(jax.random.fold_in(key, number), length + 1))
        prefill = Prefill(jax.device_put(batch), room=length + 1)
        asked, token, cache = _read_prompts(next(keys), runner, prefill)
        steps, done = [], np.zeros(writers, bool)
        for key_of_step in keys:
            read = np.where(done, -1, jax.device_get(token)).astype(np.int32)
            done |= np.isin(read, [*eos, -1])
            step, token, cache = _write(key_of_step, runner, token, cache)
            steps.append(jax.device_get(step)._replace(tokens=np.where(done, -1, read)[:, None]))
            report(int((~done).sum()))
        parts = zip(jax.device_get(asked), *steps, strict=True)
        return _trimmed(Passages(*(np.concatenate(part, axis=1) for part in parts)))

    return Source(make, batches=None)


def gather(make: Callable[[int], Passages], batches: int | None, wanted: int) -> Passages:
    """The first batches that hold so many tokens, or all of them."""
    taken = []
    for number in itertools.count() if batches is None else range(batches):
        taken.append(make(number))
        # A model that only ever ends its text would go on for ever.
        if (wanted := wanted - taken[-1].size) <= 0 or not taken[-1].size:
            break
    return jax.tree.map(lambda *parts: np.concatenate(parts), *taken)


def _trimmed(passages: Passages) -> Passages:
    """Blanks what the model made of padding."""
    is_token = (passages.tokens >= 0)[..., None]
    in_answer = is_token[:, passages.prompt_length :]
    return passages._replace(
        hidden=np.where(is_token, passages.hidden, np.zeros((), passages.hidden.dtype)),
        labels=np.where(in_answer, passages.labels, -1),
        weights=np.where(in_answer, passages.weights, 0),
    )


def _predictions(logits: Float[Array, "batch new vocab"]) -> tuple[Array, Array]:
    values, tokens = top_k(logits, min(_LABELS, logits.shape[2]))
    return tokens, jax.nn.softmax(values.astype(jnp.float32))


def _stored(hidden: Float[Array, "batch new width"] | None) -> BFloat16[Array, "batch new width"]:
    if hidden is None:
        raise TypeError("model gives no hidden states to train on. With from_decoder, pass head=.")
    return hidden.astype(jnp.bfloat16)


@jitted()
def _read_text(runner: Runner, tokens: Int32[Array, "batch length"]) -> tuple[Array, Array, Array]:
    first = runner.prefill(Prefill(tokens[:, :1], room=tokens.shape[1]))
    rest = runner.extend(tokens[:, 1:], first.cache)
    hidden = jnp.concatenate([_stored(first.hidden), _stored(rest.hidden)], axis=1)
    return hidden, *_predictions(rest.logits)


@jitted()
def _read_prompts(key: PRNGKeyArray, runner: Runner, prefill: Prefill) -> tuple[Any, Array, Cache]:
    """The prompts as passages with no answers yet, the first new tokens, and the cache."""
    logits, hidden, cache = runner.prefill(prefill)
    tokens = runner.decoder_prompts(prefill)
    roll = functools.partial(
        jax.vmap(functools.partial(jnp.roll, axis=0)), shift=(tokens < 0).sum(1)
    )
    labels, weights = (part[:, :0] for part in _predictions(logits[:, None]))
    asked = Passages(roll(tokens), roll(_stored(hidden)), labels, weights)  # type: ignore[arg-type]
    return asked, sample(key, logits, SamplingParams(temperature=_TEMPERATURE)), cache


@functools.partial(jax.jit, donate_argnames="cache")
def _write(
    key: PRNGKeyArray, runner: Runner, tokens: Int32[Array, " batch"], cache: Cache
) -> tuple[Any, Array, Cache]:
    """One more token of each passage, the token after it, and the cache."""
    logits, hidden, cache = runner.decode(tokens, cache)
    step = Passages(tokens[:, None], _stored(hidden)[:, None], *_predictions(logits[:, None]))  # type: ignore[arg-type]
    return step, sample(key, logits, SamplingParams(temperature=_TEMPERATURE)), cache
