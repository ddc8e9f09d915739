"""The times that Whisper writes around each stretch of speech, as tokens past those of text."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode.processors.history import History
from jaxdecode.processors.settings import Logits
from jaxdecode.reductions import Columns

FRAMES_PER_TICK = 2  # Of the spectrogram, between one timestamp and the next.


@pytree
class TimestampRules:
    """Allows only outputs of the form that Whisper was trained on: `<t0> text <t1><t1> text <t2>`.

    Attributes:
      first: the token of time 0. The one before it asks for no timestamps.
      eos: the tokens below it are text.
      latest_start: the greatest tick that an output may start at.
    """

    first: Int32[Array, " #batch"]
    eos: Int32[Array, " #batch"]
    latest_start: Int32[Array, " #batch"]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "TimestampRules":
        """From a model's generation settings."""
        if (before := settings.get("no_timestamps_token_id")) is None:
            raise ValueError(
                "The model's generation settings have no no_timestamps_token_id, so its "
                "timestamps are not known. Pass timestamps=False."
            )
        latest = settings.get("max_initial_timestamp_index")
        values = before + 1, np.min(settings["eos_token_id"]), 2**30 if latest is None else latest
        return cls(*np.array(values, np.int32)[:, None])

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        columns = history._columns or Columns(logits.shape[1], logits.shape[1])
        tokens, first = columns.tokens(logits.shape), self.first[:, None]
        count = (history.lengths - history.prompt_lengths)[:, None]
        is_output = (
            jnp.indices(history.tokens.shape, jnp.int32)[1] >= history.prompt_lengths[:, None]
        )
        latest = jnp.where(is_output, history.tokens, -1).max(1, keepdims=True)
        before_last, last = jnp.split(history.last(2) >= first, 2, axis=1)
        has_closed = last & (count > 1) & ~before_last
        has_opened = last & (count > 0) & ~has_closed
        is_time = tokens >= first
        # Time never runs back, and only the start of a stretch may repeat the end of the last.
        banned = is_time & (has_opened | (tokens < jnp.where(has_closed, latest, latest + 1)))
        banned |= (tokens == first - 1) | (has_closed & (tokens < self.eos[:, None]))
        banned |= (count == 0) & (~is_time | (tokens - first > self.latest_start[:, None]))
        is_nan, scores = (
            jnp.isnan(logits),
            jnp.where(banned | (tokens >= columns.vocab), -jnp.inf, logits),
        )
        # The chance of a timestamp is spread over many tokens, so they compete as one.
        best = columns.largest(jnp.where(is_time, -jnp.inf, scores).max(1, keepdims=True))
        prefers_time = columns.sum(jnp.where(is_time, jnp.exp(scores - best), 0)) > 1
        return jnp.where(is_nan, logits, jnp.where(prefers_time & ~is_time, -jnp.inf, scores))


class Stretch(NamedTuple):
    """Some tokens with their timestamps, and the frames of the window that they span."""

    start: int
    end: int
    tokens: list[int]


def split(tokens: Sequence[int], first: int, frames: int) -> tuple[list[Stretch], int]:
    """A window's output, less its EOS, as whole stretches, and how many of its frames they cover.

    Speech that the window cuts off is left out, to be heard again from the start of the next.
    """

    def frame(token: int) -> int:
        return (token - first) * FRAMES_PER_TICK

    is_time = [token >= first for token in tokens]
    ends = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    if not ends:
        last = frame(max([first, *tokens]))
        return [Stretch(0, last or frames - frames % FRAMES_PER_TICK, list(tokens))], frames
    is_whole = is_time[-2:] == [False, True]
    found = [
        Stretch(frame(tokens[start]), frame(tokens[end - 1]), list(tokens[start:end]))
        for start, end in itertools.pairwise([0, *ends, *[len(tokens)] * is_whole])
    ]
    if is_whole:
        return found, frames
    found[-1].tokens.append(tokens[ends[-1]])  # As in Transformers.
    return found, max(found[-1].end, 1)
