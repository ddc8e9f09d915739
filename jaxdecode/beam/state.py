"""The state of a beam search.

A step writes one column of history and copies no sequence. History is never rewritten, so a
hypothesis needs only its last token and a pointer into it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode._core.arguments import check_count, jitted
from jaxdecode._core.pytrees import pytree, static


class Links(NamedTuple):
    """Tokens, each with its log-probability and the beam that it extends."""

    tokens: Int32[Array, "*shape"]
    logprobs: Float32[Array, "*shape"]
    parents: Int32[Array, "*shape"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Links":
        """No tokens."""
        zeros = jnp.zeros(shape, jnp.int32)
        return cls(zeros - 1, zeros.astype(jnp.float32), zeros)

    @classmethod
    def unpack(cls, packed: Int32[Array, "*shape 3"]) -> "Links":
        """The inverse of `pack`."""
        tokens, bits, parents = jnp.unstack(packed, axis=-1)
        return cls(tokens, lax.bitcast_convert_type(bits, jnp.float32), parents)

    def pack(self) -> Int32[Array, "*shape 3"]:
        """The three as one array, so that a GPU writes them with one kernel launch."""
        bits = lax.bitcast_convert_type(self.logprobs, jnp.int32)
        return jnp.stack([self.tokens, bits, self.parents], axis=-1)


class Hypotheses(NamedTuple):
    """Sequences that end in `last`, best first. An empty place has score -inf and length 0."""

    scores: Float32[Array, "*batch beams"]
    lengths: Int32[Array, "*batch beams"]
    reasons: Int32[Array, "*batch beams"]
    last: Links


class Drawn(NamedTuple):
    """For beams that are sampled: each one's perturbed score, and its `FinishReason`."""

    gumbels: Float32[Array, "*batch beams"]
    reasons: Int32[Array, "*batch beams"]


@pytree
class BeamState:
    """A beam search under way. Read its sequences with `beam_finalize`.

    Attributes:
      scores: each live beam's sum of log-probabilities, and -inf for a dead one.
      steps: how many steps each request has taken.
      done: whether a request has ended. It then no longer changes.
    """

    scores: Float32[Array, "batch beams"]
    steps: Int32[Array, " batch"]
    done: Bool[Array, " batch"]
    _history: Int32[Array, "batch max_new_tokens beams 3"]  # Packed `Links`.
    _pool: Hypotheses | None
    _drawn: Drawn | None = None
    _groups: int = static(default=1)


@pytree
class BeamInfo:
    """The beams after a step. A dead beam, or one of a request that was done, has token -1.

    Attributes:
      tokens: each beam's new token, to feed to the model.
      parents: the beam that it extends, to reorder the cache by. With no token, its own index.
      logprobs: the token's log-probability, or 0.
      done: whether each request has ended.
    """

    tokens: Int32[Array, "batch beams"]
    parents: Int32[Array, "batch beams"]
    logprobs: Float32[Array, "batch beams"]
    done: Bool[Array, " batch"]


def beam_init(
    batch: int, num_beams: int, max_new_tokens: int, *, pool: bool = True, num_groups: int = 1
) -> BeamState:
    """A search in which each group has one live beam, its first. All arguments are static.

    Args:
      batch: the number of requests.
      num_beams: the width. It may exceed the vocabulary.
      max_new_tokens: the most steps.
      pool: whether a beam that ends moves to a pool of the `num_beams` best hypotheses and frees
        its place, as in Transformers. If not, it stays among the beams and repeats its EOS at no
        cost, and a request is done once all of its beams have ended.
      num_groups: splits the beams into equal searches, which take each step in turn and pay
        `BeamParams.group_penalty` for the tokens of those before them.
    """
    batch, num_beams = check_count("batch", batch, 1), check_count("num_beams", num_beams, 1)
    steps = check_count("max_new_tokens", max_new_tokens, 1)
    return _init(batch, num_beams, steps, pool, check_groups(num_groups, num_beams))


def check_groups(num_groups: int, num_beams: int) -> int:
    """Checks a caller's `num_groups`."""
    if num_beams % (groups := check_count("num_groups", num_groups, 1)):
        raise ValueError(f"num_groups={groups} must divide num_beams={num_beams}.")
    return groups


@jitted("batch", "num_beams", "steps", "pool", "groups")
def _init(batch: int, num_beams: int, steps: int, pool: bool, groups: int) -> BeamState:
    shape = batch, num_beams
    nothing, zeros = jnp.full(shape, -jnp.inf, jnp.float32), jnp.zeros(shape, jnp.int32)
    return BeamState(
        scores=nothing.at[:, :: num_beams // groups].set(0),
        steps=jnp.zeros(batch, jnp.int32),
        done=jnp.zeros(batch, bool),
        _history=Links.empty((batch, steps, num_beams)).pack(),
        _pool=Hypotheses(nothing, zeros, zeros, Links.empty(shape)) if pool else None,
        _groups=groups,
    )


def check_state(state: BeamState) -> tuple[int, int, int]:
    """The batch size, `max_new_tokens` and the width."""
    if not isinstance(state, BeamState):
        raise TypeError(f"state must come from jd.beam_init, got {type(state).__name__}.")
    batch, steps, beams, _ = state._history.shape
    return batch, steps, beams
