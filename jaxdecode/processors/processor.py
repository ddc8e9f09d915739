"""What a processor is, and the order in which a list of them runs."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import jax

from jaxdecode.processors.bans import (
    BannedWords,
    ForcedTokens,
    MinLength,
    NoRepeatNgram,
    StopSequences,
)
from jaxdecode.processors.bias import LogitBias
from jaxdecode.processors.catalogue import Catalogue
from jaxdecode.processors.guidance import Guidance
from jaxdecode.processors.history import History
from jaxdecode.processors.penalties import DRY, Penalties
from jaxdecode.processors.settings import Logits

# Transformers' order. Users' own come after these, as they were given.
BUILT_IN = (
    Guidance,
    LogitBias,
    Penalties,
    DRY,
    NoRepeatNgram,
    BannedWords,
    MinLength,
    Catalogue,
    ForcedTokens,
    StopSequences,
)


class Processor(Protocol):
    """A pytree that changes each row's logits, given that row's history.

    For beams and drafts it is mapped over them, so it always sees one row for each request. In
    slots or on sharded batches, each of its arrays must be a scalar or lead with an axis of size 1
    or of the batch's size.

    It may also have a method `stops(history) -> int32[batch, n]`: the tokens that would end each
    request if they came next, padded with -1.
    """

    def __call__(self, logits: Logits, history: History) -> Logits: ...


Processors: TypeAlias = Sequence[Processor | Guidance]


def in_order(processors: Processors) -> tuple[Any, ...]:
    """Checks a list of processors, and sorts it."""
    if not isinstance(processors, list | tuple) or hasattr(processors, "_fields"):
        raise TypeError(
            f"processors must be a list, got {type(processors).__name__}. Wrap it in []."
        )
    for each in processors:
        if not (callable(each) or isinstance(each, Guidance)) or jax.tree_util.all_leaves([each]):
            raise TypeError(
                f"Each of processors must be a callable pytree, and {type(each).__name__} is not. "
                "Wrap a function in jax.tree_util.Partial. See jd.Processor."
            )
    if sum(isinstance(each, Guidance) for each in processors) > 1:
        raise ValueError("processors may hold only one Guidance.")
    ranks = {kind: rank for rank, kind in enumerate(BUILT_IN)}
    return tuple(sorted(processors, key=lambda each: ranks.get(type(each), len(ranks))))


def reads_counts(processors: tuple[Any, ...]) -> bool:
    """Whether a draw could apply their penalties from a history's counts, with no copy."""
    kinds = [type(each) for each in changing(processors) if not is_ban(each)]
    return kinds in ([Penalties], [LogitBias, Penalties])


def is_ban(processor: Any) -> bool:
    """Whether it only rules some tokens out, which a bitmask can do in its place."""
    return type(processor) in (NoRepeatNgram, BannedWords, MinLength, Catalogue)


def changing(processors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those that can change a logit."""
    return tuple(each for each in processors if type(each) is not StopSequences)


def needs_history(processor: Any) -> bool:
    """Whether it looks at earlier tokens."""
    if type(processor) in (LogitBias, BannedWords):
        return jax.tree.leaves(processor)[0].shape[-1] > 1
    return not isinstance(processor, Guidance)
