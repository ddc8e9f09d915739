"""Proving that an architecture's tokens meet only in `attention`, so that a cache is exact."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdecode._core.mesh import mesh_of, program
from jaxdecode._core.pytrees import pytree
from jaxdecode.contract.marks import STAND_INS, Attention
from jaxdecode.contract.meetings import Kind, Meeting, Primes, find_meetings
from jaxdecode.contract.tracing import check_marks
from jaxdecode.contract.trials import agree_in_trial, random_tokens

# `(weights, tokens, positions, attention, context) -> logits`
Logits: TypeAlias = Callable[[Any, Array, Array, Attention, Any], Float[Array, "batch new vocab"]]


class Sizes(NamedTuple):
    """The shape of the tokens that a model is checked on."""

    primes: Primes
    rows: int
    vocab: int

    @classmethod
    def of(cls, logits: Logits, weights: Any, context: Any) -> "Sizes":
        """From a trace of one token for each device."""
        traced = trace(logits, weights, context, devices(weights), length=1)
        primes = Primes.unused_by(traced.jaxpr)
        return cls(primes, devices(weights) * primes.rows, traced.out_avals[0].shape[-1])


def devices(weights: Any) -> int:
    """A number of rows that the model's mesh can split, if it has one."""
    return 1 if (mesh := mesh_of(weights)) is None else mesh.size


def trace(logits: Logits, weights: Any, context: Any, rows: int, length: int) -> Any:
    """The program for so many tokens, traced as a loop would trace it."""

    def run(weights: Any, tokens: Array, positions: Array, context: Any) -> Array:
        return logits(weights, tokens, positions, Attention(), context)

    tokens = jax.ShapeDtypeStruct((rows, length), jnp.int32)
    return jax.make_jaxpr(program()(run))(weights, tokens, tokens, with_rows(context, rows))


def with_rows(context: Any, rows: int) -> Any:
    """The shapes of a request's inputs, for so many rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), context)


def meetings_outside_attention(
    logits: Logits, weights: Any, context: Any, sizes: Sizes
) -> list[Meeting]:
    """All that a cache would get wrong, with the most telling first."""
    traced = trace(logits, weights, context, sizes.rows, sizes.primes.length)
    check_marks(traced.jaxpr)
    found = find_meetings(traced, sizes.primes)
    # Experts sort tokens and count them, and yet treat each alone. A callback keeps alive what
    # only it reads. In such programs it is the results that decide.
    is_unclear = any(each.kind is Kind.UNCLEAR for each in found) or traced.effects
    if found and is_unclear and _treats_tokens_alone(logits, weights, context, sizes, found):
        return []
    return sorted(found, key=lambda each: list(Kind).index(each.kind))


def _treats_tokens_alone(
    logits: Logits, weights: Any, context: Any, sizes: Sizes, found: list[Meeting]
) -> bool:
    """Whether tokens keep their logits when they are moved, and their neighbours are changed."""
    shape = sizes.rows, max(sizes.primes.length, *(min(each.reach, 1024) for each in found))
    positions = np.random.default_rng(1).integers(0, sizes.primes.length, shape, np.int32)
    is_kept = np.indices(shape).sum(0) % 2 == 0

    def trial(arrays: Any) -> tuple[Array, Array]:
        weights, context = arrays
        tokens = random_tokens(sizes.vocab, *shape)
        before = logits(weights, tokens, jnp.asarray(positions), _OwnValue(), context)
        # Equal neighbours also crowd an expert that has room for only so many tokens.
        moved, places = (jnp.where(is_kept, x, x[0, 0])[::-1, ::-1] for x in (tokens, positions))
        context = jax.tree.map(lambda x: x[::-1], context)
        after = logits(weights, moved, places, _OwnValue(), context)
        return after[::-1, ::-1][is_kept], before[is_kept]

    return agree_in_trial(trial, (weights, with_rows(context, sizes.rows)))


@pytree
class _OwnValue(Attention):
    """Stands in for attention. A token's result depends on what that token passes alone."""

    def _mark(self, primitive: Any, operands: Any, **params: Any) -> list[Array]:
        return STAND_INS[primitive](operands, **params)
