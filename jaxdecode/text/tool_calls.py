"""Reading the tool calls in an answer, and the grammar of one call."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdecode.text.grammar import Grammar
from jaxdecode.text.stream import hold_back
from jaxdecode.text.tools import Tool, tool_schema

_HERMES, _MISTRAL, _LLAMA = "<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"
_GEMMA, _GEMMA_END, _GEMMA_QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
MARKS = (_HERMES, "</tool_call>", _MISTRAL, "[CALL_ID]", "[ARGS]", _LLAMA)
MARKS += (_GEMMA, _GEMMA_END, _GEMMA_QUOTE)  # type: ignore[assignment]
_GEMMA_CALL = re.compile(r"call:([\w.-]+)(\{.*?\})<tool_call\|>", re.DOTALL)
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:\"]+)(?=\s*:)")
_BETWEEN_CALLS = re.compile(r"(\s|;|<[/|]?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)*")
_NAME_FIRST = re.compile(r"([\w.-]+)\s*(\[CALL_ID\]\s*\w+\s*)?\[ARGS\]\s*")
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A function that the model wants called."""

    name: str
    arguments: dict[str, Any]


class Tools(NamedTuple):
    """The tools that a model was offered, and how it calls them.

    Attributes:
      parameters: each one's JSON schema, by name.
      mark: what starts a call. Llama 3 may leave it out, and answer with bare JSON.
      in_list: whether calls come in a JSON list.
    """

    parameters: Mapping[str, Mapping[str, Any]]
    mark: str
    in_list: bool

    @classmethod
    def of(cls, tools: Sequence[Tool], template: str) -> "Tools":
        """The chat template shows the format, since it has to write earlier calls in it."""
        functions = [each.get("function", each) for each in map(tool_schema, tools)]
        if not all(isinstance(each, Mapping) and "name" in each for each in functions):
            raise ValueError("Each of tools needs a name.")
        parameters = {each["name"]: each.get("parameters") or {} for each in functions}
        mark = next((each for each in (_GEMMA, _HERMES, _MISTRAL) if each in template), _LLAMA)
        return cls(parameters, mark, in_list=mark == _MISTRAL or f"{_HERMES}[" in template)

    def split(self, text: str, is_whole: bool) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and once it is whole the calls. More can only add to each.

        A call that is cut off or malformed, or that names no tool, leaves it all as text.
        """
        is_bare = self.mark == _LLAMA and text.lstrip().startswith("{")
        before, mark, rest = ("", "", text) if is_bare else text.partition(self.mark)
        if not is_whole:
            return (before if mark else hold_back(before, [self.mark])[0]).rstrip(), []
        try:
            calls = list(self._calls(rest))
        except (ValueError, RecursionError):
            calls = []
        return before.rstrip() if calls else text, calls

    def forced(self, choice: str) -> tuple[str, Grammar]:
        """The mark and the grammar of one call: of the named tool, or if `"required"` of any."""
        if choice != "required" and choice not in self.parameters:
            raise ValueError(
                f"tool_choice must be 'auto', 'none', 'required' or one of "
                f"{list(self.parameters)}, got {choice!r}."
            )
        key, cases = "parameters" if self.mark == _LLAMA else "arguments", []
        for number, name in enumerate(self.parameters if choice == "required" else [choice]):
            # With an id of its own, a schema's references still start from it when it is nested.
            own = {"$id": f"urn:tool:{number}", "type": "object", **self.parameters[name]}
            fields = {"name": {"const": name}, key: {"additionalProperties": False} | own}
            cases.append(
                {"type": "object", "properties": fields, "required": list(fields)}
                | {"additionalProperties": False}
            )
        schema: dict[str, Any] = {"anyOf": _with_nulls(cases)}
        if self.in_list:
            schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": 1}
        return "" if self.mark == _LLAMA else self.mark, Grammar.from_json_schema(schema)

    def _calls(self, text: str) -> Iterator[ToolCall]:
        at = 0
        while (at := _BETWEEN_CALLS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if found := _XML_CALL.match(text, at):
                yield self._from_xml(*found.groups())
                at = found.end()
            elif found := _GEMMA_CALL.match(text, at):
                yield self._from_json({"name": found[1], "arguments": _gemma_as_json(found[2])})
                at = found.end()
            elif found := _NAME_FIRST.match(text, at):
                arguments, at = json.JSONDecoder().raw_decode(text, found.end())
                yield self._from_json({"name": found[1], "arguments": arguments})
            elif at and text[at] not in "{[" and "</tool_call>" in text[:at]:
                if (at := text.find(self.mark, at)) < 0:  # Remarks may follow a closed call.
                    return
            else:
                value, at = json.JSONDecoder().raw_decode(text, at)
                yield from map(self._from_json, value if isinstance(value, list) else [value])

    def _from_json(self, call: Any) -> ToolCall:
        if not isinstance(call, dict) or str(call.get("name")) not in self.parameters:
            raise ValueError("It is no call of a tool.")
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError("Its arguments are no object.")
        return ToolCall(call["name"], arguments)

    def _from_xml(self, name: str, body: str) -> ToolCall:
        """Qwen3-Coder writes a string as it is, so only the schema tells it from a number."""
        schemas, arguments = self.parameters.get(name, {}).get("properties", {}), {}
        for argument, value in _XML_ARGUMENT.findall(body):
            is_text = "string" in schemas.get(argument, {}).get("type", "string")
            in_json = {"True": "true", "False": "false", "None": "null"}.get(value, value)
            arguments[argument] = value if is_text else json.loads(in_json)
        return self._from_json({"name": name, "arguments": arguments})


def _gemma_as_json(arguments: str) -> str:
    """Gemma 4 leaves keys bare, and puts a string between two special tokens with no escapes."""
    parts = arguments.split(_GEMMA_QUOTE)
    parts[::2] = [_BARE_KEY.sub(r'"\1"', re.sub(r"\bNone\b", "null", x)) for x in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return "".join(parts)


def _with_nulls(schema: Any) -> Any:
    """Schemas of Python functions say `nullable`, which is no keyword of JSON Schema."""
    if isinstance(schema, list):
        return list(map(_with_nulls, schema))
    if not isinstance(schema, Mapping):
        return schema
    inner = {name: _with_nulls(value) for name, value in schema.items()}
    if inner.get("nullable") is not True:
        return inner
    del inner["nullable"]
    return {"anyOf": [inner, {"type": "null"}]}
