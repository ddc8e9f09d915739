"""From a call's arguments to a checked task for each prompt, with all its settings on the host."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32, UInt32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.axes import Shared, is_shared
from jaxdecode._core.pytrees import replace
from jaxdecode.beam.params import BeamParams
from jaxdecode.drafters.interface import Drafter
from jaxdecode.llm import texts
from jaxdecode.llm.limits import Limits
from jaxdecode.llm.own_settings import OwnSettings
from jaxdecode.llm.requests import Request
from jaxdecode.loops.options import LoopRequest, Options
from jaxdecode.processors.guidance import Guidance
from jaxdecode.processors.processor import in_order
from jaxdecode.sampling.batch import flatten_keys
from jaxdecode.sampling.params import BASIC, SamplingParams
from jaxdecode.text.grammar import Grammar
from jaxdecode.text.reply import Reading
from jaxdecode.text.tokenizer import Tokenizer

_FOR_THE_LOOP = [name for name in Options.__annotations__ if name not in ("budget", "num_samples")]


class Settings(NamedTuple):
    """The arrays that can differ between the requests of a batch. Each leads with their axis."""

    params: Any
    eos: Any
    processors: Any
    inputs: Any


@jax.tree_util.register_static
class OnDevice:
    """Stands in `Settings` for a `Shared` pytree, which is neither fetched nor copied for each row.

    Two are equal if they can share compiled programs.
    """

    def __init__(self, tree: Shared) -> None:
        leaves, structure = jax.tree.flatten(tree)
        self.tree, self._form = tree, (structure, *(leaf.shape for leaf in leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnDevice) and self._form == other._form

    def __hash__(self) -> int:
        return hash(self._form)


def is_on_device(node: Any) -> bool:
    """For `is_leaf`."""
    return isinstance(node, OnDevice)


@dataclasses.dataclass(frozen=True)
class Task:
    """A request that can run.

    Attributes:
      index: its place in the call.
      samples: how many answers it wants in a list, or `None` for one.
      key: the words of a key.
      places: for each row that it takes, what is folded into that key in turn. -1 is nothing.
      shared: the loop's options, but for those in `settings`.
      is_paged: whether its cache can be in the pool of pages.
      holds_cache: whether its row holds a cache: the model's if that is not paged, or a drafter's.
    """

    index: int
    prompt: list[int]
    budget: int
    samples: int | None
    key: UInt32[np.ndarray, " 2"]
    places: Int32[np.ndarray, "rows 2"]
    shared: LoopRequest
    settings: Settings
    is_paged: bool
    holds_cache: bool
    reading: Reading | None
    grammar: Grammar | None


class Call:
    """The arguments of one call of `LLM`, which are checked as it is made.

    Attributes:
      is_one_job: whether no other call will follow, so that compiling is most of the wait. It then
        gets only the filters that are on, and no tuning. Otherwise top-k, top-p and min-p are
        compiled in, so that turning one on compiles nothing.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer | None,
        drafter: Drafter | None,
        limits: Limits,
        options: Mapping[str, Any],
        count: int,
        own_settings: OwnSettings,
        is_one_job: bool,
    ) -> None:
        self.is_one_job = is_one_job
        self._model, self.tokenizer, self._drafter = model, tokenizer, drafter
        self.limits, self._options, self._count = limits, options, count
        self._own_settings, self._seen = own_settings, dict[Any, Any]()
        self._vocab_size = getattr(model, "vocab_size", 2**31)
        texts.check(tokenizer, options)
        options = self._with_defaults(options)
        self._own_row(self._loop(options)[1], index=0)
        self._budget(options, index=0)
        self._keys(options, {}, index=0, samples=self._samples(options))

    def check_model(self) -> None:
        """Raises what the model would raise for any prompt, if none has inputs of its own."""
        settings = self._loop(self._with_defaults(self._options))[1]
        self.limits.of_model(self._own_row(settings, index=0).inputs)

    def samples(self, prompt: Any) -> int | None:
        """How many answers a prompt gets in a list, even if it cannot run."""
        own = prompt.options if isinstance(prompt, Request) else {}
        try:
            return self._samples(self._with_defaults({**self._options, **own}))
        except (TypeError, ValueError):
            return None

    def task(self, index: int, prompt: Any) -> Task:
        """Raises a `TypeError` or a `ValueError` for a request that cannot run."""
        own = prompt.options if isinstance(prompt, Request) else {}
        prompt = prompt.prompt if isinstance(prompt, Request) else prompt
        options = self._with_defaults({**self._options, **own})
        if own:
            texts.check(self.tokenizer, options)
        tokens, samples = texts.encode(self.tokenizer, prompt, options), self._samples(options)
        if max(tokens, default=0) >= (known := self._vocab_size):
            raise ValueError(f"The prompt has the token {max(tokens)}, and the model only {known}.")
        shared, settings = self._loop(options)
        settings = self._own_row(settings, index)
        guides = [each for each in settings.processors if isinstance(each, Guidance)]
        is_paged = self.limits.has_pages and settings.inputs is None and not guides
        holds_cache = not is_paged or (self.limits.drafter_has_cache and not shared.num_beams)
        model = self.limits.of_model(settings.inputs)
        check_count("top_n", shared.top_n if shared.num_beams is None else 0, 0, model.vocab_size)
        budget = self.limits.budget(
            tokens,
            wanted=self._budget(options, index),
            usual=functools.partial(self._own_settings.max_new_tokens, len(tokens)),
            longest=max([len(tokens), *(each.negative_prompts.shape[1] for each in guides)]),
            model=model,
            spare=self.limits.places_for_drafts(shared),
            is_paged=is_paged,
            holds_cache=holds_cache,
        )
        more = self._own_settings.processors(settings.processors, len(tokens), budget)
        reading, grammar = None, None
        if self.tokenizer is not None:
            is_chat, eos = texts.is_conversation(prompt), settings.eos[settings.eos >= 0].tolist()
            continues = not is_chat and not model.has_encoder
            reading, grammar = texts.reading(
                self.tokenizer, tokens, options, eos, is_chat=is_chat, continues=continues
            )
            if reading.reasoning and "thinking_budget" in options:
                more.append(texts.thinking_budget(reading.reasoning, options["thinking_budget"]))
        if more:
            settings = settings._replace(processors=in_order([*settings.processors, *more]))
        key, places = self._keys(options, own, index, None if shared.num_beams else samples)
        return Task(
            index,
            tokens,
            budget,
            samples,
            key,
            places,
            shared,
            settings,
            is_paged,
            holds_cache,
            reading,
            grammar,
        )

    def _with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        usual = self._own_settings.options(options, has_drafter=self._drafter is not None)
        has_eos = self.tokenizer and self.tokenizer.eos and not getattr(self._model, "eos", None)
        if has_eos and getattr(options.get("params"), "eos", None) is None:
            usual.setdefault("eos", self.tokenizer.eos)  # type: ignore[union-attr]
        return usual | dict(options)

    def _samples(self, options: Mapping[str, Any]) -> int | None:
        """A search's answers are its best hypotheses, of which the loops return `top_n`."""
        beams = options.get("num_beams")
        count = options.get("num_samples", options.get("top_n") if beams else None)
        return None if count is None else check_count("num_samples", count, 1, beams or 2**16)

    def _budget(self, options: Mapping[str, Any], index: int) -> int | None:
        given = {name: options[name] for name in ("max_new_tokens", "budget") if name in options}
        if isinstance(params := options.get("params"), BeamParams):
            given.setdefault("budget", params.budget)
        found = []
        for name, value in given.items():
            budgets = self._once(np.atleast_1d, self._once(jax.device_get, value))
            if budgets.ndim > 1 or budgets.dtype.kind not in "iu":
                raise TypeError(
                    f"{name} must be an integer, or one for each prompt. Got {value!r}."
                )
            budget = self._row_of(name, budgets, index).item()
            found.append(check_count(name, budget, 0 if name == "budget" else 1))
        return min((each for each in found if each < 2**31 - 1), default=None)

    def _keys(
        self, options: Mapping[str, Any], own: Mapping[str, Any], index: int, samples: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """They are the keys that `generate` gives the rows of the same call."""
        places = np.full((samples or 1, 2), -1, np.int32)
        if "num_beams" in options:
            return np.zeros(2, np.uint32), places
        words, is_one = self._once(_key_words, options.get("key"))
        if is_one and "key" not in own:
            # `generate` numbers a call's rows in order. If this request has another number of
            # samples, its rows would repeat a neighbour's numbers, so it first folds in a negative.
            is_odd = samples != self._options.get("num_samples")
            places[:, 0] = -2 - index if is_odd else -1
            places[:, 1] = np.arange(len(places)) + (0 if is_odd else index * len(places))
        elif is_one or samples is not None:
            places[:, 1] = np.arange(len(places))
        return self._row_of("key", words, index)[0], places

    def _loop(self, options: Mapping[str, Any]) -> tuple[LoopRequest, Settings]:
        def checked(params: Any, beams: Any, samples: Any, *values: Any) -> Any:
            given: Any = dict(zip(_FOR_THE_LOOP, values, strict=True))
            given |= {} if beams is None else {"top_n": samples or 1}
            request = LoopRequest.of(None, self._model, params, 1, given, self._drafter, beams)
            request.check_shared("LLM")
            params = request.params
            if isinstance(params, SamplingParams) and not self.is_one_job:
                off = {name: value for name, value in BASIC.items() if vars(params)[name] is None}
                params = replace(params, **off)
            settings = Settings(params, request.eos, request.processors, request.inputs)
            shared = replace(request, **dict.fromkeys(Settings._fields), budget=None)
            return shared, jax.tree.map(_on_host, settings, is_leaf=is_shared)

        given = [options.get(name) for name in _FOR_THE_LOOP]
        samples = self._samples(options) if "num_beams" in options else None
        return self._once(checked, options.get("params"), options.get("num_beams"), samples, *given)

    def _own_row(self, settings: Settings, index: int) -> Settings:
        if self._once(_is_shared, settings):
            return settings
        name = jax.tree_util.keystr
        return jax.tree.map_with_path(lambda p, x: self._row_of(name(p)[1:], x, index), settings)

    def _row_of(self, name: str, array: np.ndarray, index: int) -> np.ndarray:
        if len(array) not in (1, self._count):
            each = f", or have a row for each of the {self._count} prompts" * (self._count > 1)
            raise ValueError(f"{name} must be one value for all{each}. Got shape {array.shape}.")
        return array if len(array) == 1 else array[index : index + 1]

    def _once(self, function: Callable[..., Any], *values: Any) -> Any:
        """Most requests bring the same objects, and checking one costs a trip to the device."""
        if (key := (function.__name__, *map(id, values))) not in self._seen:
            self._seen[key] = function(*values), values  # While they live, no others get their ids.
        return self._seen[key][0]


def _on_host(value: Any) -> np.ndarray | OnDevice:
    if is_shared(value):
        return OnDevice(value)
    array = np.atleast_1d(jax.device_get(value))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _is_shared(settings: Settings) -> bool:
    return all(len(leaf) == 1 for leaf in jax.tree.leaves(settings))


def _key_words(key: Any) -> tuple[UInt32[np.ndarray, "keys 2"], bool]:
    """And whether it is one key for all, and not a key for each."""
    shape = np.shape(key) if hasattr(key, "dtype") else ()
    is_typed = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    shape = (shape if is_typed else shape[:-1])[:1]
    return jax.device_get(flatten_keys(key, shape).words), not shape
