"""The compiled halves of the calls on slots."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, PRNGKeyArray

from jaxdecode._core.arguments import pad_to
from jaxdecode._core.keys import any_key
from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import pad_on_the_right
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.stopping import FinishReason
from jaxdecode.contract.runner import Runner
from jaxdecode.drafters.interface import Drafter
from jaxdecode.loops.speculative_step import Proposal, next_drafts
from jaxdecode.reductions import vary_like
from jaxdecode.sampling.batch import key_per_row
from jaxdecode.slots.loop import Loop
from jaxdecode.slots.settings import Settings
from jaxdecode.slots.table import Table
from jaxdecode.slots.versions import UNKNOWN

ONLY_ONE = -1  # Stands for `resume=True`: the one conversation that a slot could be asked for.


@pytree
class Slots:
    """A fixed number of places for requests. Each call that takes it consumes it.

    Attributes:
      occupied: whether each slot holds a request, running or finished.
      conversations: a number for the conversation that each slot holds or last held, which
        `resume=` takes. No two have the same, and a slot that was never used has 0.
    """

    occupied: Bool[Array, " slots"]
    conversations: Int32[Array, " slots"]
    _is_reused: Bool[Array, " slots"]  # Whether it has lost a conversation that could go on.
    _versions: Int32[Array, " slots"]  # Of the weights that wrote each cache. See `version_of`.
    _table: Table
    _prompts: Int32[Array, "slots max_prompt_length"]
    _defaults: Settings
    _loop: Loop

    @property
    def finished(self) -> Bool[Array, " slots"]:
        """Whether each slot holds a request that has ended, and waits to be released."""
        return self.occupied & self._table.state.done


@program("count")
def init(
    runner: Runner, drafter: Drafter | None, defaults: Settings, loop: Loop, count: int
) -> Slots:
    """`slots_init`, on checked arguments."""
    runner, drafter = loop.with_rows_apart(runner, drafter, defaults.inputs)

    def ended(batch: int) -> Any:
        settings = jax.tree.map(lambda leaf: jnp.repeat(leaf, batch, axis=0), defaults)
        empty = jnp.full((batch, loop.max_prompt_length), -1, jnp.int32)
        prefill = dataclasses.replace(loop.prefill(empty, settings.inputs), width=1)
        keys = vary_like(key_per_row(any_key(), batch), (runner, defaults))
        return loop.start(runner, drafter, keys, prefill, settings, bitmask=None)[0]

    table = Table.of(ended(1), jax.eval_shape(lambda: ended(2)), count)
    prompts = jnp.full((count, loop.max_prompt_length), -1, jnp.int32)
    no, zeros = jnp.zeros(count, bool), jnp.zeros(count, jnp.int32)
    return Slots(no, zeros, no, zeros + UNKNOWN, table, prompts, defaults, loop)


def without_defaults(slots: Slots) -> Slots:
    """What a program donates. Each buffer costs time, and a request may use the defaults' own."""
    return dataclasses.replace(slots, _defaults=None)  # type: ignore[arg-type]


@program("reuses_cache", donate="slots")
def admit(
    runner: Runner,
    drafter: Drafter | None,
    slots: Slots,
    chosen: Int32[Array, "..."],
    *,
    keys: PRNGKeyArray,
    prompts: Int32[Array, "some width"],
    settings: Settings,
    bitmask: Any,
    resume: Int32[Array, "..."] | None,
    reuses_cache: bool,
    version: Int32[Array, ""],
) -> tuple[Slots, Any]:
    """`slots_admit`, on checked arguments. `resume` has each request's conversation."""
    loop, places, width = slots._loop, _distinct(chosen.ravel(), slots), prompts.shape[1]
    most, earlier = loop.max_prompt_length, None
    if resume is not None:
        places = jnp.where(_is_own(slots, places, resume), places, -1)
    first_inputs = jax.tree.map(lambda leaf: leaf[:1], settings.inputs)
    runner, drafter = loop.with_rows_apart(runner, drafter, first_inputs)
    # A request with no place to go is run as an empty prompt, whose info is token -1 and done.
    is_valid = (places >= 0) & (prompts >= 0).any(1)
    if resume is not None:
        before = _conversations(slots, places)
        # The cache lacks the newest token, so that is read along with the new ones.
        cached = jnp.maximum((before >= 0).sum(1, dtype=jnp.int32) - 1, 0)
        prompts = pad_on_the_right(jnp.concatenate([before, prompts], axis=1))
        is_valid &= prompts[:, most] < 0
        earlier = loop.resume(slots._table.take(places), cached) if reuses_cache else None
        prompts, width = prompts[:, :most], most if earlier is None else width + 1
    prompts = jnp.where(is_valid[:, None], pad_to(prompts, (len(prompts), most)), -1)
    prefill = dataclasses.replace(
        loop.prefill(prompts, settings.inputs), width=width, resume=earlier
    )
    keys = key_per_row(keys, *chosen.shape).reshape(-1)
    state, info = loop.start(runner, drafter, keys, prefill, settings, bitmask)

    def put(old: Array, new: Any) -> Array:
        return old.at[places].set(new, mode="drop", wrap_negative_indices=False)

    last, count = slots.conversations[places], len(slots.occupied)
    is_new = (last == 0) | (resume is None)
    # A request that is replaced in the middle of its answer has been given up by its caller.
    could_go_on = (last > 0) & slots._table.state.done[places]
    slots = dataclasses.replace(
        slots,
        occupied=put(slots.occupied, True),
        conversations=put(
            slots.conversations,
            jnp.where(last == 0, places + 1, last + jnp.where(is_new, count, 0)),
        ),
        _is_reused=put(slots._is_reused, slots._is_reused[places] | (is_new & could_go_on)),
        _versions=put(slots._versions, version),
        _table=slots._table.put(places, state, with_shared=False),
        _prompts=put(slots._prompts, prompts),
    )
    return slots, info if chosen.ndim else _only_row(info)


class Resumed(NamedTuple):
    """For each request that is to resume: whether it may, its length, and its cache's version."""

    is_own: Bool[Array, " some"]
    lengths: Int32[Array, " some"]
    versions: Int32[Array, " some"]


@program()
def resumed(
    slots: Slots,
    chosen: Int32[Array, "..."],
    prompts: Int32[Array, "some width"],
    resume: Int32[Array, "..."],
) -> Resumed:
    """What the host must know before these slots go on with these further tokens."""
    places = chosen.ravel()
    whole = jnp.concatenate([_conversations(slots, places), prompts], axis=1)
    lengths = (whole >= 0).sum(1, dtype=jnp.int32)
    return Resumed(_is_own(slots, places, resume), lengths, slots._versions[places])


@program("steps", donate="slots")
def step(
    runner: Runner,
    drafter: Drafter | None,
    slots: Slots,
    order: Int32[Array, " some"] | None,
    proposal: Proposal | None,
    bitmask: Any,
    example_inputs: Any,
    steps: int,
    version: Int32[Array, ""],
) -> tuple[Slots, Any]:
    """`slots_step`, on checked arguments."""
    loop, table = slots._loop, slots._table
    runner, drafter = loop.with_rows_apart(runner, drafter, example_inputs)
    order = None if order is None else _distinct(order, slots)
    state = table.state if order is None else _take(slots, order)
    if steps == 1:
        state, info = loop.step(runner, drafter, state, proposal, bitmask)
    else:
        state, info = loop.steps(runner, drafter, state, steps)
    table = (
        Table(state, table.shares) if order is None else table.put(order, state, with_shared=True)
    )
    # A step with other weights leaves a cache that no one set of weights would have written.
    is_mixed = (slots._versions != version) & ~slots._table.state.done
    versions = jnp.where(is_mixed, UNKNOWN, slots._versions)
    return dataclasses.replace(slots, _table=table, _versions=versions), info


@program(donate="slots")
def release(slots: Slots, slot: Int32[Array, ""]) -> tuple[Slots, Any]:
    """`slots_release`, on checked arguments."""
    table, is_released = slots._table, _is_slot(slots, slot)
    was_held = (slots.occupied & is_released).any()
    freed = Table(table.state._stop(is_released), table.shares)
    slots = dataclasses.replace(slots, occupied=slots.occupied & ~is_released, _table=freed)
    output = _only_row(table.take(slot[None]).output)
    return slots, jax.tree.map(functools.partial(jnp.where, was_held), output, _invalid(output))


@program()
def propose(drafter: Drafter, slots: Slots, order: Int32[Array, " some"] | None) -> Proposal:
    """`slots_propose`, on checked arguments."""
    _, drafter = slots._loop.with_rows_apart(None, drafter, slots._defaults.inputs)
    state = slots._table.state if order is None else _take(slots, _distinct(order, slots))
    # Copies, since the step that takes the proposal donates the slots.
    return jax.tree.map(jnp.copy, next_drafts(drafter, state))


def _conversations(slots: Slots, places: Int32[Array, " some"]) -> Int32[Array, "some length"]:
    """Each slot's prompt and output, with padding after each."""
    answers = slots._loop.answers(slots._table.take(places))
    return jnp.concatenate([slots._prompts[places], answers], axis=1)


def _is_own(
    slots: Slots, places: Int32[Array, " some"], resume: Int32[Array, "..."]
) -> Bool[Array, " some"]:
    """Whether each slot holds the conversation that a request means."""
    is_named = slots.conversations[places] == resume.ravel()
    return jnp.where(resume.ravel() == ONLY_ONE, ~slots._is_reused[places], is_named)


def _take(slots: Slots, order: Int32[Array, " some"]) -> Any:
    return slots._table.take(order)._stop(order < 0)


def _distinct(index: Int32[Array, " some"], slots: Slots) -> Int32[Array, " some"]:
    """On the device nothing can be refused, so a repeat or a slot that is none becomes -1."""
    is_repeat = jnp.tril(index[:, None] == index[None], k=-1).any(1)
    return jnp.where((index >= 0) & (index < len(slots.occupied)) & ~is_repeat, index, -1)


def _invalid(output: Any) -> Any:
    """An output of the same shapes that holds no tokens."""
    fills = {"tokens": -1, "scores": -jnp.inf, "finish_reason": FinishReason.INVALID.value}
    empty = {
        name: jnp.full_like(part, fills.get(name, 0))
        for name, part in vars(output).items()
        if part is not None
    }
    return dataclasses.replace(output, **empty)


def _is_slot(slots: Slots, slot: Int32[Array, ""]) -> Bool[Array, " slots"]:
    return jnp.arange(len(slots.occupied), dtype=jnp.int32) == slot


def _only_row(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch)
