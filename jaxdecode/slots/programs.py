"""The compiled halves of the calls on slots."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.arguments import pad_to
from jaxdecode._core.axes import put_rows, take_rows
from jaxdecode._core.keys import any_key
from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import pad_on_the_right
from jaxdecode._core.pytrees import pytree, replace
from jaxdecode._core.stopping import FinishReason
from jaxdecode.contract.decoder_cache import ends_at
from jaxdecode.contract.runner import Prefill, Resume
from jaxdecode.loops.drafting import Proposal
from jaxdecode.loops.method import Method, State, unshared
from jaxdecode.loops.options import LoopRequest
from jaxdecode.loops.output import PADDING
from jaxdecode.reductions import vary_like
from jaxdecode.sampling.batch import key_per_row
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
    _state: State
    _prompts: Int32[Array, "slots max_prompt_length"]
    _defaults: LoopRequest

    @property
    def finished(self) -> Bool[Array, " slots"]:
        """Whether each slot holds a request that has ended, and waits to be released."""
        return self.occupied & self._is_idle

    @property
    def _is_idle(self) -> Bool[Array, " slots"]:
        done = self._state.done
        return done if done.ndim == 1 else done.all(1)

    def _take(self, chosen: Int32[Array, " some"]) -> Any:
        return take_rows(self._state, chosen, len(self.occupied))

    def _put(self, chosen: Int32[Array, " some"], state: State, with_shared: bool) -> State:
        return put_rows(self._state, chosen, len(self.occupied), state, with_shared)


@program("count", "max_prompt_length")
def init(method: Method, defaults: LoopRequest, count: int, max_prompt_length: int) -> Slots:
    """`slots_init`, on checked arguments. Each slot gets the state of an empty prompt."""
    prompts = jnp.full((count, max_prompt_length), -1, jnp.int32)
    request = replace(defaults, key=vary_like(key_per_row(any_key(), 1), (method, defaults)))
    no, zeros = jnp.zeros(count, bool), jnp.zeros(count, jnp.int32)
    state = take_rows(method.init(request, _prefill(request, prompts[:1], 1))[0], zeros, count=1)
    return Slots(no, zeros, no, zeros + UNKNOWN, state, prompts, defaults)


def without_defaults(slots: Slots) -> Slots:
    """What a program donates. Each buffer costs time, and a request may use the defaults' own."""
    return dataclasses.replace(slots, _defaults=None)  # type: ignore[arg-type]


@program("reuses_cache", donate="slots")
def admit(
    method: Method,
    slots: Slots,
    chosen: Int32[Array, "..."],
    *,
    request: LoopRequest,
    prompts: Int32[Array, "some width"],
    bitmask: Any,
    resume: Int32[Array, "..."] | None,
    reuses_cache: bool,
    version: Int32[Array, ""],
) -> tuple[Slots, Any]:
    """`slots_admit`, on checked arguments. `resume` has each request's conversation."""
    places, width = _distinct(chosen.ravel(), slots), prompts.shape[1]
    most, earlier = slots._prompts.shape[1], None
    if resume is not None:
        places = jnp.where(_is_own(slots, places, resume), places, -1)
    # A request with no place to go is run as an empty prompt, whose info is token -1 and done.
    is_valid = (places >= 0) & (prompts >= 0).any(1)
    if resume is not None:
        before = _conversations(slots, places)
        # The cache lacks the newest token, so that is read along with the new ones.
        cached = jnp.maximum((before >= 0).sum(1, dtype=jnp.int32) - 1, 0)
        prompts = pad_on_the_right(jnp.concatenate([before, prompts], axis=1))
        is_valid &= prompts[:, most] < 0
        # A search's best hypothesis has left the beams, and so is in no row's cache.
        if reuses_cache and request.num_beams is None:
            earlier = Resume(slots._take(places).cache, cached)
        prompts, width = prompts[:, :most], most if earlier is None else width + 1
    prompts = jnp.where(is_valid[:, None], pad_to(prompts, (len(prompts), most)), -1)
    request = replace(request, key=key_per_row(request.key, *chosen.shape).reshape(-1))  # type: ignore[arg-type]
    state, info = method.init(request, _prefill(request, prompts, width, earlier), bitmask)

    def put(old: Array, new: Any) -> Array:
        return old.at[places].set(new, mode="drop", wrap_negative_indices=False)

    last, count = slots.conversations[places], len(slots.occupied)
    is_new = (last == 0) | (resume is None)
    # A request that is replaced in the middle of its answer has been given up by its caller.
    could_go_on = (last > 0) & slots._is_idle[places]
    slots = dataclasses.replace(
        slots,
        occupied=put(slots.occupied, True),
        conversations=put(
            slots.conversations,
            jnp.where(last == 0, places + 1, last + jnp.where(is_new, count, 0)),
        ),
        _is_reused=put(slots._is_reused, slots._is_reused[places] | (is_new & could_go_on)),
        _versions=put(slots._versions, version),
        _state=slots._put(places, state, with_shared=False),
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
    whole = jnp.concatenate([before := _conversations(slots, places), prompts], axis=1)
    lengths = (whole >= 0).sum(1, dtype=jnp.int32)
    # A cache can run past its text, as after a stop sequence among drafts. A recurrent state could
    # not be cut back to it, so that text is read afresh.
    cached = (before >= 0).sum(1, dtype=jnp.int32) - 1
    is_level = ends_at(slots._take(places).cache, jnp.maximum(cached, 0))
    versions = jnp.where(is_level, slots._versions[places], UNKNOWN)
    return Resumed(_is_own(slots, places, resume), lengths, versions)


@program("steps", donate="slots")
def step(
    method: Method,
    slots: Slots,
    order: Int32[Array, " some"] | None,
    proposal: Proposal | None,
    bitmask: Any,
    steps: int,
    version: Int32[Array, ""],
) -> tuple[Slots, Any]:
    """`slots_step`, on checked arguments."""
    order = None if order is None else _distinct(order, slots)
    state = _in_order(slots, order)
    state, info = (
        method.step(state, bitmask, proposal) if steps == 1 else method.steps(state, steps)
    )
    state = state if order is None else slots._put(order, state, with_shared=True)
    # A step with other weights leaves a cache that no one set of weights would have written.
    versions = jnp.where((slots._versions != version) & ~slots._is_idle, UNKNOWN, slots._versions)
    return dataclasses.replace(slots, _state=state, _versions=versions), info


@program(donate="slots")
def release(slots: Slots, slot: Int32[Array, ""]) -> tuple[Slots, Any]:
    """`slots_release`, on checked arguments."""
    is_released = jnp.arange(len(slots.occupied), dtype=jnp.int32) == slot
    was_held, output = (
        (slots.occupied & is_released).any(),
        _only_row(slots._take(slot[None]).output),
    )
    state, occupied = slots._state._stop(is_released), slots.occupied & ~is_released
    output = jax.tree.map(functools.partial(jnp.where, was_held), output, _invalid(output))
    return dataclasses.replace(slots, occupied=occupied, _state=state), output


@program()
def propose(method: Method, slots: Slots, order: Int32[Array, " some"] | None) -> Proposal:
    """`slots_propose`, on checked arguments. The step that takes the proposal donates the slots."""
    order = None if order is None else _distinct(order, slots)
    return unshared(method.propose(_in_order(slots, order)))


def _prefill(
    request: LoopRequest, prompts: Array, width: int, resume: Resume | None = None
) -> Prefill:
    room, inputs, copies = request.max_new_tokens, request.inputs, request.copies
    return Prefill(prompts, room, inputs, copies, in_slots=True, width=width, resume=resume)


def _conversations(slots: Slots, places: Int32[Array, " some"]) -> Int32[Array, "some length"]:
    """Each slot's prompt and its output, or its best hypothesis, with padding after each."""
    answers = slots._take(places).output.tokens
    answers = answers if answers.ndim == 2 else answers[:, 0]
    return jnp.concatenate([slots._prompts[places], answers], axis=1)


def _is_own(
    slots: Slots, places: Int32[Array, " some"], resume: Int32[Array, "..."]
) -> Bool[Array, " some"]:
    """Whether each slot holds the conversation that a request means."""
    is_named = slots.conversations[places] == resume.ravel()
    return jnp.where(resume.ravel() == ONLY_ONE, ~slots._is_reused[places], is_named)


def _in_order(slots: Slots, order: Int32[Array, " some"] | None) -> Any:
    return slots._state if order is None else slots._take(order)._stop(order < 0)


def _distinct(index: Int32[Array, " some"], slots: Slots) -> Int32[Array, " some"]:
    """On the device nothing can be refused, so a repeat or a slot that is none becomes -1."""
    is_repeat = jnp.tril(index[:, None] == index[None], k=-1).any(1)
    return jnp.where((index >= 0) & (index < len(slots.occupied)) & ~is_repeat, index, -1)


def _invalid(output: Any) -> Any:
    """An output of the same shapes that holds no tokens."""
    fills = {**PADDING, "scores": -jnp.inf, "finish_reason": FinishReason.INVALID.value}
    empty = {
        name: jnp.full_like(part, fills.get(name, 0))
        for name, part in vars(output).items()
        if part is not None
    }
    return dataclasses.replace(output, **empty)


def _only_row(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch)
