"""A request's text: the tokens of its prompt, how its answers are read, and what they must fit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdecode._core.arguments import check_count
from jaxdecode.processors.bans import ForcedTokens
from jaxdecode.processors.thinking import ThinkingBudget
from jaxdecode.text.grammar import Grammar
from jaxdecode.text.preamble import Preamble
from jaxdecode.text.reasoning import Reasoning
from jaxdecode.text.reply import Reading
from jaxdecode.text.tokenizer import Tokenizer
from jaxdecode.text.tool_calls import Tools

_FOR_CHATS = ("tools", "tool_choice", "variables")


def is_conversation(prompt: Any) -> bool:
    """Whether it is a list of messages, and not of token ids."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) or hasattr(first, "role")


def check(tokenizer: Tokenizer | None, options: Mapping[str, Any]) -> None:
    """Refuses options that would be wrong for any prompt."""
    for name in ("stop", "grammar", "thinking_budget", *_FOR_CHATS):
        if name in options and tokenizer is None:
            raise ValueError(f"{name} needs a tokenizer. Pass one to LLM.")
    if not isinstance(grammar := options.get("grammar"), Grammar | None):
        raise TypeError(f"grammar must be a jd.text.Grammar, got {type(grammar).__name__}.")
    if tokenizer is None:
        return
    if "stop" in options:
        tokenizer.stream(stop=options["stop"])
    if "thinking_budget" in options:
        check_count("thinking_budget", options["thinking_budget"], 0)
        if not (reasoning := Reasoning.after(tokenizer, [])) or reasoning.tokens is None:
            raise ValueError(
                "thinking_budget needs a model that reasons, and this tokenizer has no tokens such "
                "as <think> and </think>."
            )


def encode(tokenizer: Tokenizer | None, prompt: Any, options: Mapping[str, Any]) -> list[int]:
    """The tokens of a string, of a conversation, or of ids that may be padded with -1."""
    if not is_conversation(prompt):
        for name in (name for name in _FOR_CHATS if name in options):
            raise ValueError(f"{name} is for a conversation. Call llm.chat, or give messages.")
    if isinstance(prompt, str) or is_conversation(prompt):
        if tokenizer is None:
            raise ValueError("A prompt of text needs a tokenizer. Pass one to LLM, or give ids.")
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        tools, variables = options.get("tools") or None, options.get("variables", {})
        return tokenizer.encode_chat(prompt, tools=tools, **variables)
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and not (ids.dtype.kind in "iu" and ids.max() < 2**31)):
        raise TypeError(
            f"A prompt must be a string, a list of token ids or a list of messages. "
            f"Got {prompt!r:.60}."
        )
    if (ids < -1).any():
        raise ValueError(f"The prompt has the token {ids.min()}, and ids start at 0.")
    return ids[ids >= 0].tolist()


def reading(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    options: Mapping[str, Any],
    eos: Sequence[int],
    *,
    is_chat: bool,
    continues: bool,
) -> tuple[Reading, Grammar | None]:
    """How to read the answers, and the grammar that they follow."""
    reasons = is_chat or "thinking_budget" in options
    reasoning = Reasoning.after(tokenizer, tokens) if reasons else None
    grammar, choice = options.get("grammar"), options.get("tool_choice", "auto")
    tools, mark = None, ""
    if options.get("tools") and choice != "none":
        tools = Tools.of(
            options["tools"], tokenizer._tool_template or tokenizer.chat_template or ""
        )
    if choice not in ("auto", "none"):
        if tools is None or grammar is not None:
            raise ValueError(
                f"tool_choice={choice!r} needs tools=, and takes the place of grammar=."
            )
        mark, grammar = tools.forced(choice)
    if grammar is not None:
        if min(eos, default=-1) < 0:
            raise ValueError("A grammar needs EOS ids to end its answers. Pass eos=.")
        # Marks that are ordinary text could be a part of what the grammar allows.
        reasoning = reasoning if reasoning and reasoning.tokens else None
        if reasoning or mark:
            marks, is_open = (reasoning.tokens, reasoning.is_open) if reasoning else (None, False)
            preamble = Preamble(marks, is_open, tuple(tokenizer.encode(mark, special=False)))
            grammar = dataclasses.replace(grammar, _preamble=preamble)
    stop = options.get("stop", ())
    return Reading(
        tokenizer,
        after=tokens if continues else None,
        stop=[stop] if isinstance(stop, str) else list(stop),
        clean_up=grammar is None and tools is None,
        # An EOS that is not a special token has text, which would not fit the grammar.
        hidden=eos if grammar or tools else (),
        reasoning=reasoning,
        tools=tools,
    ), grammar


def thinking_budget(reasoning: Reasoning, budget: int) -> ThinkingBudget:
    """The processor that keeps reasoning to so many tokens, not counting its marks."""
    assert reasoning.tokens is not None
    start, end = reasoning.tokens
    forced = jax.device_get(ForcedTokens(end, position=budget + (not reasoning.is_open)))
    fields: Any = np.array([start], np.int32), np.array([reasoning.is_open])
    return ThinkingBudget(forced, *fields)
