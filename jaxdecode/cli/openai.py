"""The bodies of OpenAI's completions and chat completions, to requests and from answers."""

import functools
import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdecode._core.stopping import FinishReason
from jaxdecode.llm import Answer, Request
from jaxdecode.models import generation_config
from jaxdecode.processors.bans import MinLength
from jaxdecode.processors.bias import LogitBias
from jaxdecode.processors.penalties import Penalties
from jaxdecode.sampling.params import BASIC, SamplingParams
from jaxdecode.text.grammar import Grammar
from jaxdecode.text.tokenizer import Tokenizer

_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_NUMBER = (int, float)
# What is honoured, and its type. The last few are vLLM's additions.
_TYPES: dict[str, Any] = {"messages": list, "prompt": (str, list), "stop": (str, list)}
_TYPES |= dict.fromkeys(["temperature", "top_p", "presence_penalty", "frequency_penalty"], _NUMBER)
_TYPES |= dict.fromkeys(["max_tokens", "max_completion_tokens", "n", "seed", "top_logprobs"], int)
_TYPES |= {"logprobs": int, "logit_bias": dict, "response_format": dict}
_TYPES |= {"tools": list, "tool_choice": (str, dict), "chat_template_kwargs": dict}
_TYPES |= {"top_k": int, "min_p": _NUMBER, "repetition_penalty": _NUMBER}
_TYPES |= {"min_tokens": int, "thinking_token_budget": int}
# What changes no token.
_INERT = {"model", "user", "metadata", "store", "stream", "service_tier", "parallel_tool_calls"}
_RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
_RENAMED |= {"stop": "stop", "tools": "tools", "chat_template_kwargs": "variables"}
_RENAMED |= {"thinking_token_budget": "thinking_budget"}


class Translator:
    """Translates for one model. What a body leaves out is as in its `GenerationConfig`."""

    def __init__(
        self, name: str, tokenizer: Tokenizer, config: generation_config.GenerationConfig, seed: int
    ) -> None:
        self._name, self._tokenizer, self._config, self._seed = name, tokenizer, config, seed
        # Lines with equal settings then share one object, which `LLM` checks once.
        self._params = functools.cache(self._new_params)
        self._processors = functools.cache(self._new_processors)
        self._grammar = functools.cache(lambda text: Grammar.from_json_schema(json.loads(text)))

    def requests(self, custom_id: str, url: str | None, body: dict[str, Any]) -> list[Request]:
        """One for each of a body's prompts. A bad body is a `ValueError` or a `TypeError`."""
        body = _checked(url, body)
        options = {
            new: body[old] for old, new in _RENAMED.items() if body.get(old) not in (None, [])
        }
        if filters := tuple((name, body[name]) for name in BASIC if name in body):
            options["params"] = self._params(filters)
        edits = [body.get(f"{kind}_penalty") for kind in ("repetition", "presence", "frequency")]
        biases = tuple(body.get("logit_bias", {}).items())
        options["processors"] = self._processors(*edits, biases, body.get("min_tokens")) or None
        options["num_samples"] = body.get("n", 1)
        options["top_n"] = (
            body.get("top_logprobs") if "messages" in body else body.get("logprobs")
        ) or None
        if (choice := body.get("tool_choice")) and (
            body.get("tools") or choice not in ("auto", "none")
        ):
            named = isinstance(choice, dict) and choice.get("function", choice)
            options["tool_choice"] = (
                str(named.get("name")) if isinstance(named, dict) else str(choice)
            )
        if (form := body.get("response_format", {})).get("type", "text") != "text":
            if form["type"] != "json_object" and not _has_schema(form):
                raise ValueError(
                    "response_format must be text, json_object, or json_schema with one."
                )
            schema = {"type": "object"} if form["type"] == "json_object" else form
            options["grammar"] = self._grammar(json.dumps(schema))
        # An answer must not depend on which other lines are still to run.
        seeds = [body["seed"]] if "seed" in body else [self._seed, custom_id]
        return [
            Request(prompt, key=_key([*seeds, place]), **options)
            for place, prompt in enumerate(_prompts(body))
        ]

    def response(self, id_: str, body: dict[str, Any], answers: Sequence[Answer]) -> dict[str, Any]:
        """From all the samples of all of a body's prompts."""
        is_chat, choices = body.get("messages") is not None, []
        for index, answer in enumerate(answers):
            reason = "length" if answer.finish_reason == FinishReason.LENGTH else "stop"
            reason = "tool_calls" if answer.tool_calls and reason == "stop" else reason
            content = (
                {"message": _message(answer, f"{id_}{index}")} if is_chat else {"text": answer.text}
            )
            has_logprobs = body.get("logprobs") if is_chat else body.get("logprobs") is not None
            logprobs = self._logprobs(answer, is_chat) if has_logprobs else None
            choices.append(
                {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
            )
        read = sum(len(answer.prompt_tokens) for answer in answers[:: int(body.get("n") or 1)])
        written = sum(len(answer.tokens) for answer in answers)
        return {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{id_}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self._name,
            "choices": choices,
            "usage": {
                "prompt_tokens": read,
                "completion_tokens": written,
                "total_tokens": read + written,
            },
        }

    def _new_params(self, filters: tuple[tuple[str, float], ...]) -> SamplingParams:
        # As with the flags, a filter asks for sampling even of a model that is greedy by default.
        settings = {**self._config.settings, "do_sample": True}
        config = generation_config.GenerationConfig(settings, (), {})
        given: Any = vars(generation_config.sampling_params(config)) | dict(filters)
        return SamplingParams(**given)

    def _new_processors(
        self, repetition: Any, presence: Any, frequency: Any, biases: Any, least: int | None
    ) -> list[Any]:
        found: list[Any] = []
        if repetition is not None or presence or frequency:
            usual = self._config.settings["repetition_penalty"]
            repetition = usual if repetition is None else repetition
            found.append(
                Penalties(repetition=repetition, presence=presence or 0, frequency=frequency or 0)
            )
        if biases:
            found.append(LogitBias({int(token): bias for token, bias in biases}))
        return [*found, MinLength(least, self._tokenizer.eos)] if least else found

    def _logprobs(self, answer: Answer, is_chat: bool) -> dict[str, Any]:
        def entry(token: int, value: float) -> dict[str, Any]:
            source = self._tokenizer._bytes_with(special=True)
            data = source.of([token], source.plain_token) if source.has_text(token) else b""
            text = data.decode(errors="replace")
            return {"token": text, "logprob": max(float(value), -9999.0), "bytes": list(data)}

        chosen = list(map(entry, answer.tokens, answer.logprobs))
        best: list[list[Any]] = [[] for _ in chosen]
        if answer.top_tokens is not None and answer.top_values is not None:
            for top, tokens, values in zip(best, answer.top_tokens, answer.top_values, strict=True):
                top += map(entry, tokens[tokens >= 0].tolist(), values)
        if is_chat:
            return {
                "content": [x | {"top_logprobs": top} for x, top in zip(chosen, best, strict=True)]
            }
        texts = [each["token"] for each in chosen]
        return {
            "tokens": texts,
            "token_logprobs": [each["logprob"] for each in chosen],
            "top_logprobs": [{each["token"]: each["logprob"] for each in top} for top in best],
            "text_offset": np.cumsum([0, *map(len, texts)])[:-1].tolist(),
        }


def _checked(url: str | None, body: dict[str, Any]) -> dict[str, Any]:
    """The fields that are set, and that matter."""
    body = {name: value for name, value in body.items() if value is not None and name not in _INERT}
    if url is not None and str(url) not in _URLS:
        raise ValueError(f"url must be {' or '.join(_URLS)}, got {url!r}.")
    wanted = [_URLS[url]] if url else list(_URLS.values())
    if [name for name in _URLS.values() if name in body] not in [[name] for name in wanted]:
        raise ValueError(f"The request needs {' or '.join(wanted)}, and only that.")
    for name, value in body.items():
        if _TYPES.get(name) is int and isinstance(value, float) and value.is_integer():
            body[name] = value = int(value)  # pandas writes a column that has gaps as floats.
        if name not in _TYPES and value is not False:
            raise ValueError(f"{name} is not supported. There are: {', '.join(_TYPES)}.")
        is_flag = isinstance(value, bool) and name != "logprobs"
        if name in _TYPES and (is_flag or not isinstance(value, _TYPES[name])):
            raise TypeError(f"{name} has the wrong type: {value!r:.60}.")
    return body


def _has_schema(form: dict[str, Any]) -> bool:
    return isinstance(inner := form.get("json_schema"), dict) and isinstance(
        inner.get("schema"), dict
    )


def _prompts(body: dict[str, Any]) -> list[Any]:
    if "prompt" in body:
        prompt = body["prompt"]
        is_many = (
            isinstance(prompt, list) and prompt and all(isinstance(x, str | list) for x in prompt)
        )
        return prompt if is_many else [prompt]
    if not body["messages"] or not all(
        isinstance(x, dict) and "role" in x for x in body["messages"]
    ):
        raise ValueError('messages must be a list of {"role": ..., "content": ...}.')
    return [[message | {"content": _text(message)} for message in body["messages"]]]


def _text(message: dict[str, Any]) -> str:
    """Most templates take only a string, and would print a list of parts as Python does."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message["role"] == "assistant"):
        return content or ""
    if not isinstance(content, list) or not all(
        isinstance(x, dict) and isinstance(x.get("text"), str) for x in content
    ):
        raise ValueError(
            f"A message's content must be text, or a list of text parts. Got {content!r:.60}."
        )
    return "\n".join(part["text"] for part in content)


def _key(seeds: list[Any]) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(json.dumps(seeds).encode()).digest()[:8], "<u4")


def _message(answer: Answer, seed: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text}
    if answer.reasoning is not None:
        message["reasoning"] = answer.reasoning
    for number, call in enumerate(answer.tool_calls):
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        # Mistral's template takes only ids of nine letters and digits.
        call_id = hashlib.sha256(f"{seed} {number}".encode()).hexdigest()[:9]
        message.setdefault("tool_calls", []).append(
            {"id": call_id, "type": "function", "function": function}
        )
        message["content"] = answer.text or None
    return message
