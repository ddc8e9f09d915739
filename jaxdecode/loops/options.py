"""The options of the loops, which are declared and checked here alone."""

import dataclasses
from typing import Any, Literal, TypedDict

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray, UInt32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.axes import SHARED, Axes
from jaxdecode._core.prompts import Prompts, as_inputs, as_prompts
from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode._core.stopping import as_budget, as_eos
from jaxdecode.beam.params import BeamParams, beam_params_or_default
from jaxdecode.beam.state import check_groups
from jaxdecode.contract.door import own_eos
from jaxdecode.contract.runner import Prefill
from jaxdecode.drafters.interface import AnyTree, Drafter, spec_of, tree_of
from jaxdecode.processors.catalogue import check_catalogues
from jaxdecode.processors.processor import Processors, in_order
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.batch import VocabOptions
from jaxdecode.sampling.params import SamplingParams, params_or_default
from jaxdecode.speculative.chain import Method, as_threshold
from jaxdecode.speculative.policies import Policy, as_policy


class Options(TypedDict, total=False):
    """The keyword arguments of every loop, its `_init` form, `stream` and `slots_init`.

    A static one compiles again when it changes.

    Attributes:
      eos: an id or a list of ids that end every row, or `[batch, n]` padded with -1. By default a
        model from `load_model` stops at its own. `[]` runs on.
      budget: a lower limit than `max_new_tokens`, shared or per row, that does not recompile.
      processors: logit processors, shared or per row. See `process`.
      inputs: what the model reads besides tokens, such as audio or image features: a pytree of
        arrays with a row for each prompt.
      vocab_size: the model's logits from this column on are padding. Static.
      implementation: forces a back end. Static.
      top_n: also reports so many of the most likely tokens at each place. A beam search returns
        so many hypotheses, and by default all. Static.

    For sampling, with or without a drafter:
      num_samples: draws so many continuations of each prompt, which is read and cached only once.
        The result's arrays are then `[batch, num_samples, ...]`. Static.
      filtered_logprobs: reports log-probabilities after the processors, the temperature and the
        filters, and not the model's raw ones. Static.
      max_kept: also lists the tokens that each was drawn from, up to so many, for `score`. Static.
      kept_bitmask: also packs all of those tokens, at a bit for each of the vocabulary. Static.

    With a drafter:
      drafts: how many tokens to draft at each step, or how deep a tree. A number is static, and by
        default it is 4, or the whole tree. `"auto"` times a few lengths on this machine, once for
        each set of shapes, and at each step takes the one that should be fastest. A policy, such
        as `TablePolicy`, is asked at each step.
      method: see `verify_chain`. For a tree, `"block"` and `"token"` both mean the exact rules of
        `verify_tree`. Static.
      threshold: see `verify_chain`.

    With beams:
      pool: see `beam_init`. Static.
      num_groups: see `beam_init`. Static.
      bias: see `beam_step`.
    """

    eos: Any
    budget: Any
    processors: Processors
    inputs: Any
    vocab_size: int | None
    implementation: Implementation | None
    top_n: int | None
    num_samples: int | None
    filtered_logprobs: bool
    max_kept: int | None
    kept_bitmask: bool
    drafts: int | Literal["auto"] | Policy | None
    method: Method
    threshold: Any
    pool: bool
    num_groups: int
    bias: Float[Array, "... vocab"] | None


@pytree
class LoopRequest:
    """A loop's arguments, checked and cast on the host before `jit` hides them. See `Options`.

    In a state, `key` is plain words. JAX's key-reuse checker would lose track of typed keys as the
    state is gathered, scattered and carried round loops.
    """

    key: PRNGKeyArray | UInt32[Array, "batch 2"] | None
    params: Any
    max_new_tokens: int = static()
    num_beams: int | None = static()
    tree: AnyTree | None
    eos: Int32[Array, "#batch ids"]
    budget: Int32[Array, "..."]
    processors: tuple[Any, ...] = ()
    inputs: Any = None
    vocab_size: int | None = static(default=None)
    implementation: Implementation | None = static(default=None)
    top_n: int = static(default=0)
    num_samples: int | None = static(default=None)
    filtered_logprobs: bool = static(default=False)
    max_kept: int | None = static(default=None)
    kept_bitmask: bool = static(default=False)
    drafts: Policy | None = None
    method: Method = static(default="block")
    threshold: Float32[Array, "..."] | None = None
    pool: bool = static(default=True)
    num_groups: int = static(default=1)
    bias: Float[Array, "... vocab"] | None = None

    @classmethod
    def of(
        cls,
        key: PRNGKeyArray | None,
        model: Any,
        params: SamplingParams | BeamParams | None,
        max_new_tokens: int,
        options: Options,
        drafter: Drafter | None = None,
        num_beams: int | None = None,
    ) -> "LoopRequest":
        """Refuses an option that is unknown, or that means nothing to the method."""
        given = _given(options, has_drafter=drafter is not None, has_beams=num_beams is not None)
        for name, least in {"top_n": 0, "num_samples": 1, "max_kept": 1}.items():
            given |= {name: check_count(name, given[name], least)} if name in given else {}
        if not isinstance(flag := given.get("kept_bitmask", False), bool):
            raise TypeError(f"kept_bitmask must be True or False, got {type(flag).__name__}.")
        params, eos, budget = split_params(params, given, has_beams=num_beams is not None)
        given |= {"eos": as_eos(eos := own_eos(model, eos)), "budget": as_budget(budget)}
        given["processors"] = in_order(given.get("processors", ()))
        check_catalogues(given["processors"], eos, getattr(model, "vocab_size", None))
        tree, method = tree_of(drafter), given.get("method", "block")
        if drafter is not None:
            if tree is not None and method == "lossy_threshold":
                raise ValueError(
                    "method='lossy_threshold' is for chains. A tree has 'lossy_typical'."
                )
            usual = spec_of(drafter).drafts if tree is None else tree.depth
            given["drafts"] = as_policy(given.get("drafts", usual))
            given["threshold"] = as_threshold(method, given.get("threshold"))
        num_beams = None if num_beams is None else check_count("num_beams", num_beams, 1)
        if num_beams is not None:
            given["num_groups"] = check_groups(given.get("num_groups", 1), num_beams)
        max_new_tokens = check_count("max_new_tokens", max_new_tokens, 1)
        return cls(key, params, max_new_tokens, num_beams, tree, **given)

    def _stated_axes(self) -> dict[str, Axes]:
        return {"threshold": SHARED, "bias": SHARED}

    def check_shared(self, driver: str) -> None:
        """Where requests come and go, one `bias` and one `threshold` serve them all."""
        if self.bias is not None and np.ndim(self.bias) > 1:
            raise ValueError(
                f"In {driver}, bias must be [vocab]. A request's own is a jd.LogitBias."
            )
        shared_size = 2 if self.method == "lossy_typical" else 1
        if self.threshold is not None and self.threshold.size > shared_size:
            raise ValueError(f"In {driver}, threshold must be the same for all requests.")

    def prefill(self, prompts: Prompts) -> Prefill:
        """What the model is to read first. The prompts may still be padded on the left."""
        return as_prefill(prompts, self.inputs, self.max_new_tokens, self.copies)

    @property
    def copies(self) -> int | None:
        """How many rows each prompt has, if they get an axis of their own."""
        return self.num_beams or self.num_samples

    @property
    def vocab_options(self) -> VocabOptions:
        """How to read the logits."""
        return VocabOptions(self.vocab_size, self.implementation, None)

    @property
    def keys(self) -> PRNGKeyArray:
        """Each row's key."""
        assert self.key is not None
        return jax.random.wrap_key_data(self.key, impl="threefry2x32")


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(LoopRequest)}
_NOT_FOR_BEAMS = {
    "num_samples": "It returns several hypotheses as it is. Set top_n=",
    "filtered_logprobs": "Its scores are the model's, with no temperature and no filter",
    "max_kept": "It draws nothing, and so has no kept set",
    "kept_bitmask": "It draws nothing, and so has no kept set",
}
_OTHER_LOOPS = {
    "drafter": "Call jd.speculative_generate, or jd.speculative_init",
    "num_beams": "Call jd.beam_search, or jd.beam_search_init",
    "matcher": "A grammar runs on the host between steps: call jd.stream, or pass steps a bitmask=",
}


def _given(options: Options, has_drafter: bool, has_beams: bool) -> dict[str, Any]:
    """The options that differ from their defaults."""
    if has_drafter and has_beams:
        raise ValueError(
            "Drafts are verified against one row's draws, and a beam search draws nothing. "
            "Pass drafter or num_beams."
        )
    given = {}
    for name, value in options.items():
        if name not in Options.__annotations__:
            advice = _OTHER_LOOPS.get(name, f"There are: {', '.join(Options.__annotations__)}")
            raise TypeError(f"{name} is not an option of this call. {advice}.")
        if value is None or (type(value) is type(_DEFAULTS[name]) and value == _DEFAULTS[name]):
            continue
        if has_beams and name in _NOT_FOR_BEAMS:
            raise ValueError(f"{name} means nothing to a beam search. {_NOT_FOR_BEAMS[name]}.")
        if not has_beams and name in ("pool", "bias"):
            raise ValueError(f"{name} is for a beam search. To bias draws, use jd.LogitBias.")
        if not has_beams and name == "num_groups":
            raise ValueError("num_groups is for a beam search. Pass num_beams= too.")
        if not has_drafter and name in ("drafts", "method", "threshold"):
            raise ValueError(f"{name} is for speculation, and nothing drafts. Pass drafter= too.")
        given[name] = value
    return given


def split_params(params: Any, options: Any, has_beams: bool) -> tuple[Any, Any, Any]:
    """Checked params, the EOS ids and the budget. Those of `BeamParams` give way to the options."""
    eos, budget = options.get("eos"), options.get("budget")
    if not has_beams:
        return params_or_default(params), eos, budget
    params = beam_params_or_default(params)
    eos, budget = params.eos if eos is None else eos, params.budget if budget is None else budget
    return replace(params, eos=None, budget=None), eos, budget


def as_prefill(prompts: Prompts, inputs: Any, room: int, copies: int | None) -> Prefill:
    """Checks a loop's prompts and inputs."""
    padded = as_prompts(prompts)
    return Prefill(padded, room=room, inputs=as_inputs(inputs, len(padded)), copies=copies)
