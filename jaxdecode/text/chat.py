"""Chat templates. They come with downloaded models, so they run in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxdecode.text.tools import Tool, tool_schema

# Marks the end of the last message, to cut off what the template puts after it. Its space shows
# whether the template trims messages.
_END_OF_LAST = "JAXDECODE_END_OF_LAST_MESSAGE "


def render(
    template: str,
    messages: Sequence[Any],
    tools: Sequence[Tool] | None,
    continue_last: bool,
    variables: Mapping[str, Any],
) -> str:
    """The text of a conversation, up to where the model is to write."""
    conversation = [_with_tool_calls(_with_reasoning(each)) for each in _plain(list(messages))]
    if continue_last:
        _mark_the_end(conversation)
    context = {"add_generation_prompt": not continue_last, "documents": None, **_plain(variables)}
    context |= {"messages": conversation, "tools": tools and list(map(tool_schema, tools))}
    text = _render(template, context)
    for name in ("tools", "documents"):
        if context[name] and _renders_as(text, template, context | {name: None}):
            raise ValueError(
                f"This model's chat template ignores {name}=, so the model would not see them. "
                "Put them in a message, or use a model that was trained on them."
            )
    if not continue_last:
        return text
    before, mark, after = text.rpartition(_END_OF_LAST.strip())
    if not mark:
        raise ValueError("continue_last cannot work: this template leaves the last message out.")
    return before if after.startswith(" ") else before.rstrip()


def _render(template: str, context: Mapping[str, Any]) -> str:
    try:
        return _compile(template).render(context)
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise ValueError(f"The model's chat template failed: {error}") from error


def _renders_as(text: str, template: str, context: Mapping[str, Any]) -> bool:
    try:
        return _render(template, context) == text
    except ValueError:
        return False


def _plain(value: Any) -> Any:
    """A copy made of lists and dictionaries. Clients of chat APIs hold messages as objects."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    elif hasattr(value, "model_dump"):  # Pydantic.
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _with_reasoning(message: Any) -> dict[str, Any]:
    """Templates disagree on what a message's reasoning is called, so it gets both usual names."""
    if not isinstance(message, dict):
        raise TypeError(f'messages must be like {{"role": ..., "content": ...}}, got {message!r}.')
    for name in ("reasoning_content", "thinking", "reasoning"):
        if (reasoning := message.get(name)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _with_tool_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Tool calls as templates expect them, from the forms in which chat APIs send them."""
    if not message.get("tool_calls"):  # Templates take the key itself as the sign of a call.
        return {name: value for name, value in message.items() if name != "tool_calls"}
    for call in message["tool_calls"]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            function["arguments"] = _Arguments(function["arguments"])
    return message


class _Arguments(dict[str, Any]):
    """A call's arguments from a JSON string. Most templates want an object, and some the text."""

    def __init__(self, text: str) -> None:
        self._text = text.strip() or "{}"
        try:
            super().__init__(**json.loads(self._text))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"A tool call's arguments must be a JSON object, got {text!r}."
            ) from error

    def __str__(self) -> str:
        return self._text

    def __radd__(self, before: str) -> str:
        return before + self._text


def _mark_the_end(conversation: list[dict[str, Any]]) -> None:
    content = conversation[-1].get("content") if conversation else None
    if isinstance(content, str):
        conversation[-1]["content"] += _END_OF_LAST
    elif texts := [block for block in content or [] if "text" in block]:
        texts[-1]["text"] += _END_OF_LAST
    else:
        raise ValueError("continue_last needs a last message that has text in its content.")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    # Jinja's own filter escapes HTML, which the models never saw.
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
