"""A list of prompts in, and their answers out."""

import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from jaxdecode._core.arguments import check_count
from jaxdecode._core.keys import as_keys
from jaxdecode.drafters.interface import Drafter
from jaxdecode.llm import own_settings, texts
from jaxdecode.llm.job import Job, Kept
from jaxdecode.llm.limits import Limits
from jaxdecode.llm.requests import Answer, Event, Params, Prompt, Request, RequestOptions, given
from jaxdecode.llm.tasks import Call
from jaxdecode.loops.generate import choose_method
from jaxdecode.text.tokenizer import Tokenizer

Prompts = Sequence[Prompt | Request]


class LLM:
    """Answers any number of prompts, by continuous batching over a paged cache.

    Args:
      model: a name on the Hub, a folder, or any model of the loops. A name brings its tokenizer
        and its own generation settings. It runs in its checkpoint's dtype on an accelerator that
        has that, and otherwise in float32.
      tokenizer: needed only for text.
      drafter: speculates, as in `speculative_generate`.
      max_length: the most tokens of a prompt and its answer together. The default is the model's.
      cache_tokens: the size of the cache. By default it grows with the job, to 70% of the device's
        free memory.
      generation_config: settings for the requests that give none, from `load_generation_config`.
      **loading: for a name, the options of `load_model`.

    Example:
      >>> def count(weights, token, position, cache):
      ...     return 100 * jax.nn.one_hot(token + 1, 10), cache
      >>> llm = jd.LLM(jd.from_step(count))
      >>> prompts = [[0], jd.Request([1, 2, 3], eos=5)]
      >>> [answer.tokens for answer in llm.generate(jax.random.key(0), prompts, max_new_tokens=3)]
      [[1, 2, 3], [4, 5]]
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer | None = None,
        *,
        drafter: Drafter | None = None,
        max_length: int | None = None,
        cache_tokens: int | None = None,
        generation_config: Any = None,
        **loading: Any,
    ) -> None:
        if not isinstance(tokenizer, Tokenizer | None):
            raise TypeError(
                f"tokenizer must be from jd.models.load_tokenizer, got {type(tokenizer).__name__}."
            )
        self._max_length = None if max_length is None else check_count("max_length", max_length, 2)
        self._cache_tokens = cache_tokens
        if cache_tokens is not None:
            check_count("cache_tokens", cache_tokens, 1)
        if isinstance(model, str | os.PathLike):
            model, own_tokenizer, own_config = own_settings.load(model, loading)  # type: ignore[arg-type]
            tokenizer, generation_config = (
                tokenizer or own_tokenizer,
                generation_config or own_config,
            )
        elif loading:
            raise TypeError(f"{next(iter(loading))} is for loading a model by its name.")
        self._kept = Kept()
        self._is_one_job = False  # See `Call`.
        self.tokenizer, self.drafter, self.model = tokenizer, drafter, model
        self._generation_config = generation_config
        self._own_settings = own_settings.OwnSettings(generation_config)

    @property
    def model(self) -> Any:
        """Setting it drops the cache. Weights of the same shapes compile nothing."""
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        choose_method(model, self.drafter)
        self._model, self._kept.cache = model, None
        # The new model may be on other devices than the old one, where its jobs left this.
        self._kept.evidence = jax.device_get(self._kept.evidence)

    @property
    def drafter(self) -> Drafter | None:
        """Setting it makes `"auto"` forget how drafts have fared."""
        return self._drafter

    @drafter.setter
    def drafter(self, drafter: Drafter | None) -> None:
        self._drafter, self._kept.evidence = drafter, {}

    def generate(
        self,
        key: PRNGKeyArray | None,
        prompts: Prompts,
        params: Params = None,
        *,
        progress: bool | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[Any]:
        """An `Answer` for each prompt, in order, or with `num_samples` a list of them.

        A request that cannot run is answered with `FinishReason.INVALID` and an `error`.

        Args:
          key: one key, or one for each prompt. A search needs none.
          prompts: each is a string, a list of token ids, a list of messages, or a `Request`.
          params: shared, or with a row for each prompt, as any option may have.
          progress: shows a bar. By default it does so on a terminal or in a notebook.
          **options: any of `Options`, and:
            `max_new_tokens`, by default the model's own limit, or else as many as fit;
            `stop`, strings that an answer ends before; `grammar`, a `jd.text.Grammar`;
            `num_beams`, to search, whereupon `num_samples` is the number of hypotheses; and for
            conversations, those of `chat`.
        """
        prompts = _as_list("prompts", prompts)
        events = self._events(key, prompts, params, options, streams=False)
        found: list[dict[Any, Any]] = [{} for _ in prompts]
        hides = None if progress is None else not progress
        with tqdm(total=len(prompts), unit="prompt", disable=hides, leave=False, delay=1) as bar:
            for event in events:
                found[event.index][event.sample] = event.answer
                bar.update(not event.sample)
        return [each.get(None) or [each[i] for i in range(len(each))] for each in found]

    def chat(
        self,
        key: PRNGKeyArray | None,
        conversations: Prompts,
        params: Params = None,
        *,
        progress: bool | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[Any]:
        """As `generate`, through the chat template. Reasoning and tool calls are split off.

        Args:
          conversations: each is a user's message, a list of messages, or a `Request` of either.
          **options: those of `generate`, and:
            `tools`, as in `Tokenizer.encode_chat`; `tool_choice`, which is `"auto"`, `"none"`,
            or `"required"` or a tool's name to force a call that fits its schema;
            `thinking_budget`, the most tokens of reasoning; and `variables` for the template,
            such as `{"enable_thinking": False}`. A `grammar` starts after the reasoning.
        """
        if self.tokenizer is None or self.tokenizer.chat_template is None:
            raise ValueError("chat needs a tokenizer that has a chat template. Call generate.")
        conversations = _as_list("conversations", conversations)
        return self.generate(
            key, list(map(_as_chat, conversations)), params, progress=progress, **options
        )

    def stream(
        self,
        key: PRNGKeyArray | None,
        prompts: Prompts,
        params: Params = None,
        **options: Unpack[RequestOptions],
    ) -> Iterator[Event]:
        """Yields the answers of `generate` as they grow. Leaving the loop stops them.

        An event has its prompt's `index`, its `sample`, the new `tokens`, `text` and `reasoning`,
        and at the end of an answer the whole `answer`.
        """
        return self._events(key, _as_list("prompts", prompts), params, options, streams=True)

    def transcribe(
        self,
        key: PRNGKeyArray,
        clips: Sequence[Any],
        params: Params = None,
        *,
        language: str | Sequence[str] | None = None,
        task: str | None = None,
        timestamps: bool = True,
        retries: Sequence[float] = (0.2, 0.4, 0.6, 0.8, 1.0),
        progress: bool | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[Answer]:
        """Whisper's transcript of each recording, of any length, with its `segments`.

        A window that is silent gives no text. One whose text is unlikely, or repeats itself, is
        tried again at rising temperatures. An unreadable file gets an answer with an `error`.

        Args:
          key: for those tries.
          clips: files or arrays, as in `jd.models.audio_features`.
          params: for the first try at each window.
          language: as in `GenerationConfig.whisper_prompts`, and so is `task`.
          timestamps: if not, each 30 seconds are one segment, whatever words that cuts.
          retries: the temperatures of the further tries. The last one's text is kept in any case.
          progress: as in `generate`, and so are the options, which all clips and windows share.
        """
        if isinstance(clips, str | os.PathLike) or getattr(clips, "ndim", 2) < 2:
            raise TypeError("clips must be a list of files or arrays. Wrap one clip in [].")
        languages = [language] * len(clips) if isinstance(language, str | None) else language
        if len(languages) != len(clips):
            raise ValueError(
                f"language has {len(languages)} codes, but there are {len(clips)} clips."
            )
        speech = importlib.import_module("jaxdecode.llm.speech")  # It loads Flax.
        config, chosen = self._generation_config, given(options, params=params)
        transcriber = speech.Transcriber(
            self, config, as_keys(key, ()), timestamps, retries, chosen
        )
        hides = None if progress is None else not progress
        with tqdm(total=0, unit="s", desc="Audio", disable=hides, leave=False, delay=1) as bar:
            return transcriber.run(clips, languages, task, bar)

    def _events(
        self, key: Any, prompts: Prompts, params: Params, options: Any, streams: bool
    ) -> Iterator[Event]:
        if not len(prompts):
            return iter(())
        call = self._call(given(options, key=key, params=params), len(prompts))
        return Job(call, prompts, self._kept, streams).events()

    def _call(self, options: Mapping[str, Any], count: int) -> Call:
        """Checks the options that so many prompts share."""
        model, drafter = self._model, self.drafter
        limits = Limits(choose_method(model, drafter), self._max_length, self._cache_tokens)
        if self._kept.pool_tokens is not None:
            limits.pool_tokens = self._kept.pool_tokens
        settings = self._own_settings, self._is_one_job
        return Call(model, self.tokenizer, drafter, limits, options, count, *settings)


def _as_list(name: str, prompts: Any) -> Prompts:
    if isinstance(prompts, jax.Array):
        prompts = jax.device_get(prompts)
    is_list = np.iterable(prompts) and not isinstance(prompts, str | bytes | dict)
    prompts = list(prompts) if is_list else prompts
    if not is_list or texts.is_conversation(prompts) or any(map(_is_token, prompts[:1])):
        raise TypeError(f"{name} must be a list of them, even if there is one. Wrap it in [].")
    return prompts


def _is_token(value: Any) -> bool:
    return isinstance(value, int | np.integer)


def _as_chat(prompt: Any) -> Any:
    if isinstance(prompt, Request):
        return Request(_as_chat(prompt.prompt), **prompt.options)
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
