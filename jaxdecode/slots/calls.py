"""LoopRequest slots: a batch whose rows come and go, for continuous batching."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int32, PRNGKeyArray

from jaxdecode._core.arguments import as_int32, check_count, is_on_host, pad_to, round_up
from jaxdecode._core.keys import any_key, as_keys
from jaxdecode._core.prompts import as_prompts
from jaxdecode._core.pytrees import replace
from jaxdecode.beam.params import BeamParams
from jaxdecode.contract.protocols import Model
from jaxdecode.drafters.interface import Drafter
from jaxdecode.loops.drafting import Proposal
from jaxdecode.loops.generate import choose_method, drafting_half
from jaxdecode.loops.method import Method, unshared
from jaxdecode.loops.options import LoopRequest, Options
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.processors.processor import Processors
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.slots import programs
from jaxdecode.slots.programs import Slots
from jaxdecode.slots.settings import Settings
from jaxdecode.slots.versions import UNKNOWN, version_of
from jaxdecode.trees.tree import Tree

_NARROWEST = 32  # Prompts are read at this width times a power of two.


def slots_init(
    model: Model,
    params: SamplingParams | BeamParams | None = None,
    *,
    num_slots: int,
    max_prompt_length: int,
    max_new_tokens: int,
    drafter: Drafter | None = None,
    num_beams: int | None = None,
    **options: Unpack[Options],
) -> Slots:
    """Free slots for `generate`, or with `num_beams` or `drafter` for one of the other loops.

    `params`, `eos`, `budget` and `processors` hold for a request unless it brings its own. They
    fix what is compiled: a request can set the four basic filters and any that are set here, give
    processors of these kinds, and give lists no longer than these. `inputs` are one request's, and
    fix the shapes of those that each must bring. The other `Options` hold for all requests. With
    `num_samples`, a slot holds all the samples of its request.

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
    request = LoopRequest.of(None, model, params, max_new_tokens, options, drafter, num_beams)
    method = choose_method(model, drafter, has_beams=num_beams is not None)
    count = check_count("num_slots", num_slots, 1)
    length = check_count("max_prompt_length", max_prompt_length, 1)
    slots = programs.init(
        method, replace(request, **Settings.defaults(request)._asdict()), count, length
    )
    return unshared(replace(slots, _state=method.with_costs(slots._state)))


def slots_admit(
    key: PRNGKeyArray | None,
    model: Model,
    slots: Slots,
    slot: ArrayLike | Sequence[int],
    prompt: ArrayLike | Sequence[Any],
    params: SamplingParams | BeamParams | None = None,
    *,
    eos: Any = None,
    budget: Any = None,
    processors: Processors = (),
    tree: Tree | None = None,
    drafter: Drafter | None = None,
    bitmask: ArrayLike | None = None,
    inputs: Any = None,
    resume: bool | ArrayLike | Sequence[int] = False,
) -> tuple[Slots, Any]:
    """Reads a prompt into a slot, in place of all that it held, and takes the first token.

    With a list of slots it admits a prompt to each, in one pass. The key and the settings are then
    shared or per request, as in the loops. Each number of requests compiles once for each width
    that prompts are rounded up to: 32, 64, 128 and so on.

    Args:
      key: the request's own. A beam search needs none.
      model: the slots' model.
      slots: consumed.
      slot: which one, or a list.
      prompt: a list of tokens, or an array padded with -1. For a list of slots, one for each.
      params: settings that it leaves at `None` are the slots' own.
      eos: an id or a list of ids, if not the slots' own.
      budget: the most tokens to emit, if below `max_new_tokens`.
      processors: each takes the place of the slots' own of its kind.
      tree: a tree that fits within the drafter's.
      drafter: the slots' drafter, if they have one.
      bitmask: for the first token, as in `process`.
      inputs: as in the loops, with a first axis for the requests.
      resume: the slot's number in `slots.conversations`, or a list of them. `prompt` then follows
        that conversation's last prompt and output, released or not, as in a chat. The result is as
        if all of it were the prompt, so all of it must fit `max_prompt_length`. It is refused if
        another conversation has taken the slot. `True` serves while the slot has had no other.

    Returns:
      The slots, and the loop's info, which for one slot has no batch axis.
    """
    method, defaults = _method(model, slots, drafter), slots._defaults
    if key is None and defaults.num_beams is None:
        raise TypeError("key must come from jax.random.key or jax.random.PRNGKey, got None.")
    is_one = np.ndim(slot) == 0
    chosen = _as_slot(slot, slots) if is_one else _as_distinct("slot", slot, slots, low=0)
    if is_one and (np.ndim(prompt) != 1 or not np.size(prompt)):
        raise ValueError(
            f"prompt must be one list of tokens, with at least one. Got shape {np.shape(prompt)}."
        )
    prompts = _as_rounded_prompts([prompt] if is_one else prompt, slots._prompts.shape[1])
    if len(prompts) != chosen.size:
        raise ValueError(
            f"prompt must hold one prompt for each of {chosen.size} slots, got {len(prompts)}."
        )
    version, conversations = version_of(method.runner), _as_conversations(resume, chosen)
    reuses_cache = conversations is not None and _check_resume(
        slots, chosen, prompts, conversations, version.number
    )
    own = Settings(params, eos, budget, processors, tree, inputs)
    settings = Settings(*(getattr(defaults, name) for name in Settings._fields)).for_requests(
        chosen.size, own, has_beams=defaults.num_beams is not None
    )
    keys = as_keys(any_key() if key is None else key, chosen.shape)
    after, info = programs.admit(
        method,
        programs.without_defaults(slots),
        chosen,
        request=replace(defaults, key=keys, **settings._asdict()),
        prompts=prompts,
        bitmask=as_bitmask(bitmask),
        resume=conversations,
        reuses_cache=reuses_cache,
        version=version.on_device,
    )
    return replace(after, _defaults=slots._defaults), info


def slots_step(
    model: Model,
    slots: Slots,
    order: ArrayLike | Sequence[int] | None = None,
    *,
    drafter: Drafter | None = None,
    proposal: Proposal | None = None,
    bitmask: ArrayLike | None = None,
    steps: int = 1,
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
      steps: takes so many steps in one call, which hides the host's time. The info's tokens are
        then `[rows, new]`, padded with -1, and a search's have a last axis for the steps. Static.

    Returns:
      The slots, and the loop's info, with a row for each entry of the padded `order`.
    """
    method = _method(model, slots, drafter)
    if check_count("steps", steps, 1) > 1 and not (proposal is None and bitmask is None):
        raise ValueError("A bitmask or a proposal is for one step. Leave out steps=.")
    after, info = programs.step(
        method,
        programs.without_defaults(slots),
        order=_as_order(order, slots),
        proposal=proposal,
        bitmask=as_bitmask(bitmask),
        steps=steps,
        version=version_of(method.runner).on_device,
    )
    return replace(after, _defaults=slots._defaults), info


def slots_propose(
    slots: Slots, order: ArrayLike | Sequence[int] | None = None, *, drafter: Drafter
) -> Proposal:
    """The drafts of the next `slots_step`, for a caller that must see them to mask them.

    It does not consume `slots`. A request that is admitted or stepped meanwhile gets no drafts.
    """
    if _check(slots)._defaults.drafts is None:
        raise ValueError("slots_propose is for slots that speculate. Give slots_init a drafter=.")
    return programs.propose(drafting_half(drafter), slots, _as_order(order, slots))


def slots_release(slots: Slots, slot: ArrayLike) -> tuple[Slots, Any]:
    """Frees a slot, whether or not its request has finished. It consumes `slots`.

    Returns:
      The slots, and the request's `Generation`, `Speculation` or `Beams`, with no batch axis.
      For a slot that holds no request it has no tokens, and its finish reason is `INVALID`.
    """
    return programs.release(slots, _as_slot(slot, _check(slots)))


def _method(model: Model, slots: Slots, drafter: Drafter | None) -> Method:
    defaults = _check(slots)._defaults
    if (drafter is None) != (defaults.drafts is None):
        raise ValueError("Pass drafter= to every call on slots that speculate, and to no other.")
    return choose_method(model, drafter, has_beams=defaults.num_beams is not None)


def _check(slots: Slots) -> Slots:
    if not isinstance(slots, Slots):
        raise TypeError(f"slots must come from jd.slots_init, got {type(slots).__name__}.")
    if not isinstance(slots.occupied, jax.core.Tracer) and slots.occupied.is_deleted():
        raise ValueError("slots was consumed by an earlier call. Use the slots that it returned.")
    return slots


def _as_order(order: Any, slots: Slots) -> Int32[Array, " some"] | None:
    if order is None:
        return None
    if isinstance(order, list | tuple):
        order = [*order, *[-1] * (len(slots.occupied) - len(order))]
    return _as_distinct("order", order, slots, low=-1)


def _as_distinct(name: str, given: Any, slots: Slots, low: int) -> Int32[Array, " some"]:
    chosen = as_int32(name, given, low, len(slots.occupied) - 1)
    if chosen.ndim != 1 or not chosen.size:
        raise ValueError(f"{name} must be a list of slots, got shape {chosen.shape}.")
    if is_on_host(given) and np.bincount(np.asarray(given) + 1)[1:].max(initial=0) > 1:
        raise ValueError(f"{name} names a slot twice: {np.asarray(given).tolist()}.")
    return chosen


def _as_rounded_prompts(prompts: Any, most: int) -> Int32[Array, "some width"]:
    """Prompts at one of a few widths, so that no length compiles a program of its own."""
    if not all(np.ndim(prompt) == 1 for prompt in prompts):
        raise ValueError("For a list of slots, prompt must be a list of token lists.")
    if (length := max(map(len, prompts), default=0)) > most:
        raise ValueError(f"prompt has {length} tokens, but max_prompt_length is {most}.")
    if is_on_host(prompts):
        prompts = [prompt[prompt != -1] for prompt in map(np.asarray, prompts)]
        length = max(map(len, prompts), default=0)
    width = min(round_up(length, _NARROWEST), most)
    if is_on_host(prompts):
        return as_prompts([[*prompt, *[-1] * (width - len(prompt))] for prompt in prompts])
    return pad_to(as_prompts(prompts), (len(prompts), width))


def _as_conversations(resume: Any, chosen: Int32[Array, "..."]) -> Int32[Array, "..."] | None:
    if isinstance(resume, bool | np.bool_):
        return as_int32("resume", np.full(chosen.shape, programs.ONLY_ONE)) if resume else None
    if (numbers := as_int32("resume", resume, 0)).shape != chosen.shape:
        raise ValueError(f"resume must have a number for each slot, got shape {numbers.shape}.")
    return numbers


def _check_resume(
    slots: Slots,
    chosen: Int32[Array, "..."],
    prompts: Int32[Array, "some width"],
    conversations: Int32[Array, "..."],
    version: int,
) -> bool:
    """Refuses what cannot resume, while the slots are still whole. Says if their caches serve."""
    if slots._defaults.num_samples is not None:
        raise ValueError(
            "resume= cannot tell which of a slot's samples the conversation goes on from. "
            "Admit the prompt and that sample as a new prompt."
        )
    found, most = programs.resumed(slots, chosen, prompts, conversations), slots._prompts.shape[1]
    if isinstance(found.lengths, jax.core.Tracer):
        return False
    found = jax.device_get(found)
    if not found.is_own.all():
        slot = jax.device_get(chosen).ravel()[found.is_own.argmin()]
        raise ValueError(
            f"Slot {slot} has been used by another conversation. To resume the one that it holds, "
            "pass resume= its number from slots.conversations. To go on with one that it has "
            "lost, admit all of that as the prompt."
        )
    if (length := found.lengths.max()) > most:
        raise ValueError(
            f"With resume= the conversation has {length} tokens, but max_prompt_length is {most}."
        )
    return version != UNKNOWN and bool((found.versions == version).all())


def _as_slot(slot: ArrayLike | Sequence[int], slots: Slots) -> Int32[Array, ""]:
    index = as_int32("slot", slot, 0, len(slots.occupied) - 1)
    if index.ndim:
        raise ValueError(f"slot must be one number, got shape {index.shape}.")
    return index
