"""What a module's traced program says about the routes that it can take."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from jaxdecode.attention import Heads
from jaxdecode.contract import token_check
from jaxdecode.contract.flax import step_route
from jaxdecode.contract.flax.module import AttentionCall, Bound, Hooks, Logits
from jaxdecode.contract.marks import Attention
from jaxdecode.contract.meetings import Kind, Meeting, Primes, find_meetings
from jaxdecode.contract.token_check import Sizes, with_rows
from jaxdecode.contract.trials import agree_in_trial, once_per_shapes, random_tokens

_SHORTEST_TRIAL, _LONGEST_TRIAL = 12, 1024


class Survey(NamedTuple):
    """All of it holds for any weights of the same shapes.

    Attributes:
      as_trained: see `Module`.
      layers: see `Bound`.
      obstacle: why it cannot run as a decoder, whatever its masks, and the edit that would let it.
      can_step: whether Flax's cache gives its logits, if its masks are plainly causal.
      reads_texts: false for a module that is written for one token at a time.
    """

    as_trained: bool
    layers: tuple[str, ...]
    obstacle: str | None
    can_step: bool
    reads_texts: bool = True


@once_per_shapes
def survey(bound: Bound) -> Survey:
    """Raises whatever the module does if it can read neither a whole text nor one token."""
    inputs, as_trained = bound.example_inputs, bound.module.as_trained
    try:
        _check_logits(bound)
    except _WrongShape:
        raise
    except Exception:  # A module that is written for one token can fail in any way.
        if step_route.own_state(bound) is None:
            raise
        why = "it cannot read several tokens at once. Let it"
        return Survey(as_trained, (), why, can_step=True, reads_texts=False)
    sizes = Sizes.of(_as_written, bound, inputs)
    calls, has_state = _attention_calls(bound, sizes)
    bound = dataclasses.replace(bound, layers=tuple(calls))
    meetings = token_check.meetings_outside_attention(_around_attention, bound, inputs, sizes)
    if as_trained and meetings and _shifts_its_input(bound, sizes):
        module = dataclasses.replace(bound.module, as_trained=False)
        return survey(dataclasses.replace(bound, module=module, layers=()))
    obstacles = [*map(_explained, meetings), *(each.obstacle for each in calls.values())]
    if has_state:
        obstacles.insert(
            0,
            "its cache holds more than attention's keys and values. Take "
            "positions as an argument, named by positions=, and keep no other state",
        )
    if (obstacle := next(filter(None, obstacles), None)) is None:
        return Survey(as_trained, bound.layers, None, can_step=False)
    hides_positions = any(each.knows_positions for each in calls.values())
    own_state = None if hides_positions else step_route.own_state(bound)
    if own_state is None or (meetings and not own_state):
        can_step = False  # Nothing could carry what tokens pass on, or count their positions.
    elif has_state and not meetings:
        can_step = True  # Only its state tells tokens apart, so it is written for one at a time.
    else:
        length = max([_SHORTEST_TRIAL, *(min(each.reach + 1, _LONGEST_TRIAL) for each in meetings)])
        can_step = step_route.steps_agree(bound, length, sizes.vocab)
    return Survey(as_trained, bound.layers, obstacle, can_step)


class _WrongShape(ValueError):
    """A module's result is not logits for each token."""


class _Layer(NamedTuple):
    """A layer of self-attention. One that `knows_positions` may hide a window from any trial."""

    obstacle: str | None
    knows_positions: bool


def _check_logits(bound: Bound) -> None:
    rows = token_check.devices(bound)
    found = token_check.trace(_as_written, bound, bound.example_inputs, rows, length=2).out_avals
    if [each.shape[:-1] for each in found] != [(rows, 2)]:
        raise _WrongShape(
            "module must map tokens [batch, length] to logits [batch, length, vocab], and return "
            f"nothing else. For tokens of shape {rows, 2} it gave {[each.shape for each in found]}."
        )


def _attention_calls(bound: Bound, sizes: Sizes) -> tuple[dict[str, _Layer], bool]:
    """The layers in which tokens attend to tokens, and whether the module keeps other state."""
    layers, others, has_state = dict[str, _Layer](), set[str](), []

    def attend(call: AttentionCall) -> Heads:
        shapes = {part.shape[:-2] for part in (call.query, call.key)}
        if shapes != {(sizes.rows, sizes.primes.length)}:
            others.add(call.layer)
        else:
            knows_positions = bool(call.obstacle) and _knows_positions(call, sizes.primes)
            layers[call.layer] = _Layer(call.obstacle, knows_positions)
        return call.as_written()

    def logits(bound: Bound, tokens: Array, positions: Array, _: Any, inputs: Any) -> Logits:
        logits, changed = bound.read(tokens, positions, inputs, Hooks(attend))
        has_state.append(changed)
        return logits

    token_check.trace(logits, bound, bound.example_inputs, sizes.rows, sizes.primes.length)
    # A layer that also attends to something else stays as it is, and so shows as a meeting.
    return {name: each for name, each in layers.items() if name not in others}, any(has_state)


def _knows_positions(call: AttentionCall, primes: Primes) -> bool:
    """Whether an attention function does more with tokens than multiply them and sum over them."""
    traced = jax.make_jaxpr(call.run)(call.query, call.key, call.value, call.whole_mask())
    operations = [each.operation for each in find_meetings(traced, primes)]
    return not all(
        each.startswith(("dot_general", "reduce_max", "reduce_sum")) for each in operations
    )


def _shifts_its_input(bound: Bound, sizes: Sizes) -> bool:
    """Whether, to be trained, it moves its tokens one place on, as Flax's own examples do."""

    def trial(arrays: Any) -> tuple[Array, Array]:
        tokens = random_tokens(sizes.vocab, sizes.rows, 2)
        other = tokens.at[:, -1].set(tokens[:, -1] ^ 1)
        first, second = (arrays[0].forward(each, arrays[1]) for each in (tokens, other))
        return first, second

    return agree_in_trial(trial, (bound, with_rows(bound.example_inputs, sizes.rows)))


def _explained(meeting: Meeting) -> str:
    if meeting.kind is Kind.COUNTS:
        return (
            f"{meeting}. Have it take positions[batch, length] as an argument, and name that "
            "argument with positions="
        )
    return (
        f"{meeting}. Let them meet only in Flax's attention layer, or write the module for "
        "jd.from_decoder or jd.from_step"
    )


def _as_written(bound: Bound, tokens: Array, positions: Array, _: Any, inputs: Any) -> Logits:
    return bound.read(tokens, positions, inputs, Hooks(AttentionCall.as_written))[0]


def _around_attention(
    bound: Bound, tokens: Array, positions: Array, attention: Attention, inputs: Any
) -> Logits:
    return bound.on_our_attention(tokens, positions, attention, inputs, windows={})
