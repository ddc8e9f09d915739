"""What `LLM` takes and gives."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, Unpack

import numpy as np
from jaxtyping import ArrayLike, Bool, Float32, Int32, PRNGKeyArray

from jaxdecode._core.stopping import FinishReason
from jaxdecode.beam.params import BeamParams
from jaxdecode.loops.options import Options
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.text.grammar import Grammar
from jaxdecode.text.tool_calls import ToolCall
from jaxdecode.text.tools import Tool

Params: TypeAlias = SamplingParams | BeamParams | None
# Text, token ids, or a conversation's messages.
Prompt: TypeAlias = str | ArrayLike | Sequence[Any]


class RequestOptions(Options, total=False):
    """What a call of `LLM`, or one `Request`, takes besides `Options`. See `LLM.generate`."""

    max_new_tokens: Any
    stop: str | Sequence[str] | None
    grammar: Grammar | None
    num_beams: int | None
    tools: Sequence[Tool] | None
    tool_choice: str | None
    thinking_budget: int | None
    variables: Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True, init=False)
class Request:
    """A prompt with settings of its own, which take the place of the call's.

    Attributes:
      prompt: a string, a list of token ids, or a conversation.
      options: `params`, `key` and any option of `LLM.generate`. Those that are `None` are left out.
    """

    prompt: Prompt
    options: Mapping[str, Any]

    def __init__(
        self,
        prompt: Prompt,
        *,
        params: Params = None,
        key: PRNGKeyArray | np.ndarray | None = None,
        **options: Unpack[RequestOptions],
    ) -> None:
        vars(self).update(prompt=prompt, options=given(options) | given({}, params=params, key=key))


def given(options: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """The options that are set. It refuses an unknown one."""
    for name in options.keys() - RequestOptions.__annotations__.keys():
        raise TypeError(
            f"{name} is not an option. There are: {', '.join(RequestOptions.__annotations__)}."
        )
    return {name: value for name, value in {**options, **more}.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Segment:
    """A stretch of speech: its times in seconds, its text, and its tokens with their timestamps."""

    start: float
    end: float
    text: str
    tokens: list[int]


@dataclasses.dataclass(frozen=True)
class Answer:
    """One continuation of a prompt.

    Attributes:
      text: without special tokens, a stop string, reasoning or tool calls. It needs a tokenizer.
      tokens: all the new tokens, with their EOS.
      logprobs: one for each of them.
      finish_reason: a `FinishReason`. `INVALID` comes with an `error`.
      prompt_tokens: the prompt as the model read it.
      cached_tokens: how many of those were not read again.
      reasoning: what a chat's answer thought first, if anything.
      tool_calls: a chat's calls, each with a `name` and a dictionary of `arguments`.
      error: why the request could not run, or failed.
      target_calls: as in `Generation`, and so are the fields after `score`, for this one row.
      segments: those of a transcript, each with a `start`, an `end`, a `text` and `tokens`.
      score: that of a search's hypothesis.
    """

    text: str | None
    tokens: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    prompt_tokens: list[int] = dataclasses.field(default_factory=list, repr=False)
    cached_tokens: int = 0
    reasoning: str | None = None
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    error: str | None = None
    target_calls: int = 0
    score: float | None = None
    top_tokens: Int32[np.ndarray, "new top_n"] | None = None
    top_values: Float32[np.ndarray, "new top_n"] | None = None
    kept: Int32[np.ndarray, "new max_kept"] | None = None
    overflow: Bool[np.ndarray, " new"] | None = None
    kept_bitmask: Int32[np.ndarray, "new words"] | None = None
    segments: list[Segment] | None = None


@dataclasses.dataclass(frozen=True)
class Event:
    """What has been added to one answer.

    Attributes:
      index: its prompt's place in the list.
      sample: which of that prompt's answers it is, or `None` without `num_samples`.
      tokens: the new tokens.
      text: the text that is newly settled. An answer's pieces join to its `text`.
      reasoning: the same for its reasoning.
      answer: the whole answer, in its last event.
    """

    index: int
    sample: int | None
    tokens: list[int]
    text: str | None
    reasoning: str = ""
    answer: Answer | None = None
