"""A model for lm-evaluation-harness. Importing this module registers it as `"jaxdecode"`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int32
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxdecode._core.arguments import round_up
from jaxdecode.llm import LLM, Request
from jaxdecode.loops.score import score
from jaxdecode.processors.penalties import Penalties
from jaxdecode.sampling.params import BASIC, SamplingParams

_TOKENS_AT_ONCE, _NARROWEST, _USUAL_LENGTH = 2048, 64, 2048


@register_model("jaxdecode")
class Harness(TemplateLM):
    """For causal models.

    Args:
      pretrained: an `LLM` with a tokenizer, or a name for one.
      seed: for tasks that sample.
      **options: for a name, those of `LLM`. The harness's `batch_size` and `device` are not needed.
    """

    def __init__(self, pretrained: LLM | str, seed: int = 0, **options: Any) -> None:
        super().__init__()
        for name in ("batch_size", "max_batch_size", "device"):
            options.pop(name, None)
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        if self.llm.tokenizer is None or getattr(self.llm.model, "has_encoder", False):
            raise ValueError("pretrained must be a causal model, with a tokenizer.")
        self._tokenizer, self._key = self.llm.tokenizer, jax.random.key(seed)
        own = getattr(self.llm.model, "max_length", None)
        self.max_length = min(filter(None, [own, self.llm._max_length]), default=_USUAL_LENGTH)

    @property
    def eot_token_id(self) -> int:
        """The tokenizer's EOS."""
        return self._tokenizer.eos[0] if (eos := self._special("eos_token")) is None else eos

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context is scored after."""
        return self.eot_token_id if (bos := self._special("bos_token")) is None else bos

    @property
    def tokenizer_name(self) -> str:
        """What the harness caches chat prompts under."""
        return str(getattr(self.llm.model, "vocabulary", None))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's report."""
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """The text of a conversation."""
        return self._tokenizer._render_chat(chat_history, None, not add_generation_prompt, {})

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        """A chat template writes its own BOS, which is not added again."""
        has_bos = string.startswith(self._tokenizer._special_tokens.get("bos_token") or ())
        special = not has_bos if add_special_tokens is None else add_special_tokens
        return self._tokenizer.encode(string, special=special)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """All the requests run as one job."""
        self._key, key = jax.random.split(self._key)
        jobs = [self._request(*request.args) for request in requests]
        answers = self.llm.generate(key, jobs, progress=False if disable_tqdm else None)
        for request, answer in zip(requests, answers, strict=True):
            if answer.error:
                raise ValueError(f"A request failed. {answer.error}")
            self.cache_hook.add_partial("generate_until", request.args, answer.text)
        return [answer.text for answer in answers]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        """A long text is scored in windows, as the harness defines them."""
        windows, owners = [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            ):
                windows.append((None, *make_disjoint_window(window)))
                owners.append(number)
        sums = [total for total, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), sums, minlength=len(requests)).tolist()

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        texts = [(context + ending)[-self.max_length - 1 :] for _, context, ending in requests]
        by_width, results = dict[int, list[int]](), [(0.0, True)] * len(texts)
        for index, text in enumerate(texts):
            if len(requests[index][2]) >= len(text):
                raise ValueError(f"A continuation is longer than max_length={self.max_length}.")
            width = min(round_up(len(text) - 1, _NARROWEST), self.max_length)
            by_width.setdefault(width, []).append(index)
        for width, indices in by_width.items():
            rows = max(_TOKENS_AT_ONCE // width, 1)
            for some in (indices[i : i + rows] for i in range(0, len(indices), rows)):
                tokens = np.full((rows, width + 1), -1, np.int32)
                for row, index in enumerate(some):
                    tokens[row, : len(texts[index])] = texts[index]
                logprobs, is_best = jax.device_get(_scored(self.llm.model, tokens))
                for row, index in enumerate(some):
                    end = len(texts[index]) - 1
                    own = row, slice(end - len(requests[index][2]), end)
                    results[index] = float(logprobs[own].sum()), bool(is_best[own].all())
        return results

    def _request(self, context: str, settings: dict[str, Any]) -> Request:
        given = dict(normalize_gen_kwargs(settings))
        budget, stops = given.pop("max_gen_toks"), list(filter(None, given.pop("until")))
        filters = {name: given.pop(name) for name in BASIC if name in given}
        params = SamplingParams(**filters if given.pop("do_sample") else {"temperature": 0})
        penalty = given.pop("repetition_penalty", None)
        if given:
            raise ValueError(f"These generation settings are not supported: {sorted(given)}.")
        # As in the harness's own models, a long context loses its start.
        tokens = self.tok_encode(context)[-max(self.max_length - budget, 1) :]
        processors = [] if penalty is None else [Penalties(repetition=penalty)]
        options: Any = {"max_new_tokens": budget, "stop": stops, "processors": processors}
        return Request(tokens or [self.prefix_token_id], params=params, **options)

    def _special(self, name: str) -> int | None:
        return self._tokenizer._backend.token_to_id(self._tokenizer._special_tokens.get(name) or "")


@jax.jit
def _scored(model: Any, tokens: Int32[Array, "rows length"]) -> tuple[Array, Array]:
    """For each token but the first, its log-probability, and whether it is the likeliest."""
    given = model, tokens[:, :1], tokens[:, 1:]
    return score(*given).logprobs, score(*given, SamplingParams(temperature=0)).logprobs == 0
