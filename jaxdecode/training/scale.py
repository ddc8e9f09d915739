"""What training does differently on an accelerator."""

from typing import NamedTuple

import jax


class Scale(NamedTuple):
    """How much work suits a kind of device.

    Attributes:
      tokens: how many to learn from, by default.
      draft_vocab: how many of the commonest tokens a drafter guesses among, by default.
      length: the most tokens of an answer.
      writers: the prompts that are answered between two checkpoints.
      passages: a step of training takes so many, if it takes them whole.
      batch: multiplies any other batch, the sampled softmax, and the texts that are read at once.
    """

    tokens: int
    draft_vocab: int
    length: int
    writers: int
    passages: int
    batch: int


def scale() -> Scale:
    """That of the default device."""
    if jax.default_backend() == "cpu":
        return Scale(150_000, draft_vocab=8192, length=128, writers=128, passages=8, batch=1)
    return Scale(6_000_000, draft_vocab=16_384, length=512, writers=2048, passages=16, batch=4)
