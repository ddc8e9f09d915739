"""Request slots: a batch whose rows come and go, for continuous batching."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32, PRNGKeyArray

from jaxdecode._core.arguments import as_int32, check_count, is_on_host, jitted, pad_to
from jaxdecode._core.keys import any_key, as_keys
from jaxdecode._core.prompts import as_prompts
from jaxdecode._core.pytrees import pytree
from jaxdecode.beam.params import BeamParams
from jaxdecode.loops.drafters import Drafter, tree_of
from jaxdecode.loops.generation import FinishReason
from jaxdecode.loops.model import Model, check_model
from jaxdecode.loops.slot_loop import Loop
from jaxdecode.loops.slot_settings import Settings
from jaxdecode.loops.slot_state import Table
from jaxdecode.loops.speculate import check_speculation
from jaxdecode.loops.speculation import Proposal
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.processors.processor import Processors
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.chain import Method
from jaxdecode.speculative.policies import Policy
from jaxdecode.trees.tree import Tree

_donating = functools.partial(jax.jit, donate_argnames="slots")


@pytree
class Slots:
    """A fixed number of places for requests. Each call that takes it consumes it.

    Attributes:
      occupied: whether each slot holds a request, running or finished.
    """

    occupied: Bool[Array, " slots"]
    _table: Table
    _defaults: Settings
    _loop: Loop

    @property
    def finished(self) -> Bool[Array, " slots"]:
        """Whether each slot holds a request that has ended, and waits to be released."""
        return self.occupied & self._table.state.done


def slots_init(
    model: Model,
    params: SamplingParams | BeamParams | None = None,
    *,
    num_slots: int,
    max_prompt_length: int,
    max_new_tokens: int,
    eos: Any = None,
    processors: Processors = (),
    num_beams: int | None = None,
    drafter: Drafter | None = None,
    drafts: int | Policy | None = None,
    method: Method = "block",
    threshold: Any = None,
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Slots:
    """Free slots for `generate`, or with `num_beams` or `drafter` for one of the other loops.

    `params`, `eos` and `processors` are what a request gets unless it brings its own. They also
    fix what is compiled: a request can set the four basic filters and any that are set here, give
    processors of these kinds, and give lists no longer than these. The other arguments are as in
    the loops, and hold for all requests.

    Example:
      >>> model = jd.from_step(lambda _, token, place, cache: (100 * jnp.eye(9)[token + 1], cache))
      >>> slots = jd.slots_init(model, num_slots=2, max_prompt_length=4, max_new_tokens=3)
      >>> slots, _ = jd.slots_admit(jax.random.key(0), model, slots, 1, [4, 5], budget=2)
      >>> slots, info = jd.slots_step(model, slots)
      >>> print(info.tokens, slots.finished)
      [-1  7] [False  True]
      >>> slots, output = jd.slots_release(slots, 1)
      >>> output.tokens
      Array([ 6,  7, -1], dtype=int32)
    """
    check_model(model)
    if drafter is not None and num_beams is not None:
        raise ValueError("Slots cannot both speculate and search. Pass drafter or num_beams.")
    options = None
    if drafter is not None:
        # Every step runs the same pass, so that no request's rounding depends on the others.
        options = check_speculation(model, drafter, drafts, method, threshold, always_verify=True)
    loop = Loop(
        options,
        None if num_beams is None else check_count("num_beams", num_beams, 1),
        check_count("max_prompt_length", max_prompt_length, 1),
        check_count("max_new_tokens", max_new_tokens, 1),
        filtered_logprobs,
        vocab_size,
        implementation,
    )
    tree = None if drafter is None else tree_of(drafter)
    defaults = Settings.defaults(params, eos, processors, tree, num_beams is not None)
    slots = _init(model, drafter, defaults, loop, check_count("num_slots", num_slots, 1))
    # `jit` can hand back the caller's own arrays, or one array twice, and both would be donated.
    return jax.tree.map(jnp.copy, slots)


def slots_admit(
    key: PRNGKeyArray | None,
    model: Model,
    slots: Slots,
    slot: ArrayLike,
    prompt: ArrayLike | Sequence[int],
    params: SamplingParams | BeamParams | None = None,
    *,
    eos: Any = None,
    budget: Any = None,
    processors: Processors = (),
    tree: Tree | None = None,
    drafter: Drafter | None = None,
    bitmask: ArrayLike | None = None,
) -> tuple[Slots, Any]:
    """Reads a prompt into a slot, in place of all that it held, and takes the first token.

    Args:
      key: the request's own. A beam search needs none.
      model: the slots' model.
      slots: consumed.
      slot: which one.
      prompt: a list of tokens, or an array padded with -1.
      params: settings that it leaves at `None` are the slots' own.
      eos: an id or a list of ids.
      budget: the most tokens to emit, if below `max_new_tokens`.
      processors: each takes the place of the slots' own of its kind.
      tree: a tree that fits within the drafter's.
      drafter: the slots' drafter, if they have one.
      bitmask: for the first token, as in `process`.

    Returns:
      The slots, and the loop's info for this request, with no batch axis.
    """
    loop = _check(slots)._loop
    if key is None and loop.num_beams is None:
        raise TypeError("key must come from jax.random.key or jax.random.PRNGKey, got None.")
    if np.ndim(prompt) != 1 or not np.size(prompt):
        raise ValueError(
            f"prompt must be one list of tokens, with at least one. Got shape {np.shape(prompt)}."
        )
    if (length := np.shape(prompt)[0]) > loop.max_prompt_length:
        raise ValueError(
            f"prompt has {length} tokens, but max_prompt_length is {loop.max_prompt_length}."
        )
    shape = 1, loop.max_prompt_length
    if is_on_host(prompt):  # So that no length compiles a program of its own.
        prompts = as_prompts([[*np.asarray(prompt), *[-1] * (shape[1] - length)]])
    else:
        prompts = pad_to(as_prompts(as_int32("prompt", prompt)[None]), shape)
    return _admit(
        model,
        drafter,
        slots,
        _as_slot(slot, slots),
        as_keys(any_key() if key is None else key, ()),
        prompts,
        # Copies, since the slots' own are about to be donated.
        jax.tree.map(jnp.copy, slots._defaults.for_request(params, eos, budget, processors, tree)),
        as_bitmask(bitmask),
    )


def slots_step(
    model: Model,
    slots: Slots,
    order: ArrayLike | Sequence[int] | None = None,
    *,
    drafter: Drafter | None = None,
    proposal: Proposal | None = None,
    bitmask: ArrayLike | None = None,
) -> tuple[Slots, Any]:
    """Takes one step for some slots. Those that are free or finished give token -1.

    Args:
      model: the slots' model.
      slots: consumed.
      order: the slots to step, each at most once, with -1 as padding. Their caches are copied out
        and back. A list is padded to `num_slots`, so that all lists share one program. An array
        keeps its width, which is the batch that the model runs on. `None` steps all, in place.
      drafter: the slots' drafter, if they have one.
      proposal: from `slots_propose` with the same `order`, as in `speculative_step`.
      bitmask: as in the loop's step, with a row for each row of the info.

    Returns:
      The slots, and the loop's info, with a row for each entry of the padded `order`.
    """
    order = _as_order(order, _check(slots))
    return _step(model, drafter, slots, order, proposal, as_bitmask(bitmask))


def slots_propose(
    slots: Slots, order: ArrayLike | Sequence[int] | None = None, *, drafter: Drafter
) -> Proposal:
    """The drafts of the next `slots_step`, for a caller that must see them to mask them.

    It does not consume `slots`. Pass the result to `slots_step`, before any other call on them.
    """
    return _propose(drafter, slots, _as_order(order, _check(slots)))


def slots_release(slots: Slots, slot: ArrayLike) -> tuple[Slots, Any]:
    """Frees a slot, whether or not its request has finished. It consumes `slots`.

    Returns:
      The slots, and the request's `Generation`, `Speculation` or `Beams`, with no batch axis.
      For a slot that holds no request it has no tokens, and its finish reason is `INVALID`.
    """
    return _release(slots, _as_slot(slot, _check(slots)))


def _check(slots: Slots) -> Slots:
    if not isinstance(slots, Slots):
        raise TypeError(f"slots must come from jd.slots_init, got {type(slots).__name__}.")
    if not isinstance(slots.occupied, jax.core.Tracer) and slots.occupied.is_deleted():
        raise ValueError("slots was consumed by an earlier call. Use the slots that it returned.")
    return slots


def _as_order(order: Any, slots: Slots) -> Int32[Array, " some"] | None:
    if order is None:
        return None
    count = len(slots.occupied)
    if isinstance(order, list | tuple):
        order = [*order, *[-1] * (count - len(order))]
    chosen = as_int32("order", order, -1, count - 1)
    if chosen.ndim != 1 or not chosen.size:
        raise ValueError(f"order must be a list of slots, got shape {chosen.shape}.")
    if is_on_host(order) and np.bincount(np.asarray(order) + 1)[1:].max(initial=0) > 1:
        raise ValueError(f"order names a slot twice: {np.asarray(order).tolist()}.")
    return chosen


def _as_slot(slot: ArrayLike, slots: Slots) -> Int32[Array, ""]:
    index = as_int32("slot", slot, 0, len(slots.occupied) - 1)
    if index.ndim:
        raise ValueError(f"slot must be one number, got shape {index.shape}.")
    return index


@jitted("count")
def _init(
    model: Model, drafter: Drafter | None, defaults: Settings, loop: Loop, count: int
) -> Slots:
    empty = jnp.full((1, loop.max_prompt_length), -1, jnp.int32)
    loop = loop.inspect(model, drafter, empty)

    def ended(batch: int) -> Any:
        given = any_key()[None], empty, defaults
        copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch, *leaf.shape[1:])), given)
        return loop.start(model, drafter, copies[0], copies[1], copies[2], None)[0]

    table = Table.of(ended(1), jax.eval_shape(lambda: ended(2)), count)
    return Slots(jnp.zeros(count, bool), table, defaults, loop)


@_donating
def _admit(
    model: Model,
    drafter: Drafter | None,
    slots: Slots,
    slot: Int32[Array, ""],
    key: PRNGKeyArray,
    prompts: Int32[Array, "1 length"],
    settings: Settings,
    bitmask: Any,
) -> tuple[Slots, Any]:
    slot = _or_padding(slot, slots)
    # A request with no place to go is run as an empty prompt, whose info is token -1 and done.
    prompts = jnp.where(slot >= 0, prompts, -1)
    state, info = slots._loop.start(model, drafter, key[None], prompts, settings, bitmask)
    table = slots._table.put(slot[None], state, with_shared=False)
    occupied = slots.occupied | _is_slot(slots, slot)
    return dataclasses.replace(slots, occupied=occupied, _table=table), _only_row(info)


@_donating
def _step(
    model: Model,
    drafter: Drafter | None,
    slots: Slots,
    order: Int32[Array, " some"] | None,
    proposal: Proposal | None,
    bitmask: Any,
) -> tuple[Slots, Any]:
    table = slots._table
    if order is None:
        state, info = slots._loop.step(model, drafter, table.state, proposal, bitmask)
        return dataclasses.replace(slots, _table=Table(state, table.shares)), info
    order = _stepped(order, slots)
    state, info = slots._loop.step(model, drafter, _take(slots, order), proposal, bitmask)
    return dataclasses.replace(slots, _table=table.put(order, state, with_shared=True)), info


@_donating
def _release(slots: Slots, slot: Int32[Array, ""]) -> tuple[Slots, Any]:
    table, is_released = slots._table, _is_slot(slots, slot)
    was_held = (slots.occupied & is_released).any()
    freed = Table(table.state._stop(is_released), table.shares)
    slots = dataclasses.replace(slots, occupied=slots.occupied & ~is_released, _table=freed)
    output = _only_row(table.take(slot[None]).output)
    return slots, jax.tree.map(functools.partial(jnp.where, was_held), output, _invalid(output))


@jitted()
def _propose(
    drafter: Drafter | None, slots: Slots, order: Int32[Array, " some"] | None
) -> Proposal:
    state = slots._table.state if order is None else _take(slots, _stepped(order, slots))
    # Copies, since the step that takes the proposal donates the slots.
    return jax.tree.map(jnp.copy, slots._loop.propose(drafter, state))


def _take(slots: Slots, order: Int32[Array, " some"]) -> Any:
    return slots._table.take(order)._stop(order < 0)


def _or_padding(index: Int32[Array, "*some"], slots: Slots) -> Int32[Array, "*some"]:
    """An index on the device cannot be checked, so one that names no slot becomes -1."""
    return jnp.where((index >= 0) & (index < len(slots.occupied)), index, -1)


def _stepped(order: Int32[Array, " some"], slots: Slots) -> Int32[Array, " some"]:
    """The order, with each slot only where it is first named."""
    is_repeat = jnp.tril(order[:, None] == order[None], k=-1).any(1)
    return _or_padding(jnp.where(is_repeat, -1, order), slots)


def _invalid(output: Any) -> Any:
    """An output of the same shapes that holds no tokens."""
    fills = {"tokens": -1, "scores": -jnp.inf, "finish_reason": FinishReason.INVALID.value}
    empty = {name: jnp.full_like(part, fills.get(name, 0)) for name, part in vars(output).items()}
    return dataclasses.replace(output, **empty)


def _is_slot(slots: Slots, slot: Int32[Array, ""]) -> Bool[Array, " slots"]:
    return jnp.arange(len(slots.occupied), dtype=jnp.int32) == slot


def _only_row(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch)
