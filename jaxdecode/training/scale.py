"""What training does differently on an accelerator."""

from typing import NamedTuple

import jax


class Scale(NamedTuple):
    """How much work suits a kind of device.

    Attributes:
      tokens: how many to learn from, by default.
      epochs: passes over them, by default.
      draft_vocab: how many of the commonest tokens a drafter guesses among, by default.
      length: the most tokens of an answer.
      writers: the prompts that are answered between two checkpoints.
      batch: multiplies each trainer's batch, and the tokens of its sampled softmax.
    """

    tokens: int
    epochs: int
    draft_vocab: int
    length: int
    writers: int
    batch: int


def scale() -> Scale:
    """That of the default device."""
    if jax.default_backend() == "cpu":
        return Scale(tokens=150_000, epochs=3, draft_vocab=8192, length=128, writers=128, batch=1)
    return Scale(tokens=6_000_000, epochs=2, draft_vocab=16_384, length=512, writers=2048, batch=4)
