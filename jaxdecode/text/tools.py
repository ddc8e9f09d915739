"""Describing a Python function to a chat model, in the JSON that Transformers gives it."""

import contextlib
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from docstring_parser import ParseError
from docstring_parser.google import GoogleParser, Section, SectionType

Tool: TypeAlias = Mapping[str, Any] | Callable[..., Any]

_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_TYPES |= {list: "array", tuple: "array", dict: "object"}
# Transformers knows only these sections. Any other before them is a part of the description.
_DOCSTRINGS = GoogleParser(
    [
        Section("Args", "param", SectionType.MULTIPLE),
        Section("Returns", "returns", SectionType.SINGULAR),
        Section("Raises", "raises", SectionType.SINGULAR),
    ]
)


def tool_schema(tool: Tool) -> Mapping[str, Any]:
    """A tool's JSON schema. A function needs type hints, and a docstring with an `Args:` part."""
    if isinstance(tool, Mapping):
        return tool
    if not inspect.isroutine(tool) or not (docstring := inspect.getdoc(tool)):
        raise TypeError(f"tools must be JSON schemas, or functions with docstrings. Got {tool!r}.")
    try:
        parsed = _DOCSTRINGS.parse(docstring)
    except ParseError as error:
        raise ValueError(f"The tool {tool.__name__} has a malformed docstring: {error}") from error
    described = {each.arg_name: each.description or "" for each in parsed.params}
    hints, arguments = typing.get_type_hints(tool), inspect.signature(tool).parameters

    properties = {}
    for name in arguments:
        if name not in hints or name not in described:
            raise ValueError(
                f"The tool {tool.__name__} needs a type hint and a line under `Args:` for {name}."
            )
        properties[name] = _schema(hints[name]) | _argument(tool.__name__, described[name])
    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    if required := [name for name, each in arguments.items() if each.default is each.empty]:
        parameters["required"] = required
    summary = _as_written(parsed.description, docstring)
    function = {"name": tool.__name__, "description": summary, "parameters": parameters}
    if "return" in hints:
        returns = parsed.returns and _as_written(parsed.returns.description, docstring)
        meaning = {"description": returns} if returns else {}
        # The model never writes the result, so a type that JSON lacks does no harm here.
        with contextlib.suppress(TypeError):
            function["return"] = _schema(hints["return"]) | meaning
    return {"type": "function", "function": function}


def _as_written(text: str | None, docstring: str) -> str:
    """A part of a docstring with its indentation, which the parser drops and Transformers keeps."""
    found = re.search(r"\s+".join(map(re.escape, (text or "").split())), docstring)
    return found[0] if found else ""


def _argument(tool: str, text: str) -> dict[str, Any]:
    """An argument's description on one line, and the choices that it may end in."""
    description = " ".join(filter(None, map(str.strip, text.splitlines())))
    if not (choices := re.search(r"\(choices:(.*)\)$", description, re.IGNORECASE)):
        return {"description": description}
    try:
        values = [
            each.strip() if isinstance(each, str) else each for each in json.loads(choices[1])
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(f"The tool {tool} must give a JSON list in {choices[0]}.") from error
    return {"enum": values, "description": description[: choices.start()].strip()}


def _schema(hint: Any) -> dict[str, Any]:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Literal or isinstance(kind, enum.EnumType):
        values = list(inner) or [member.value for member in typing.cast(Any, kind)]
        return _one_of_types([_schema(type(value))["type"] for value in values]) | {"enum": values}
    if kind in (typing.Union, types.UnionType):
        cases = [_schema(each) for each in inner if each is not type(None)]
        if all(case.keys() == {"type"} for case in cases):
            cases = [_one_of_types(sorted(case["type"] for case in cases))]
        either = cases[0] if len(cases) == 1 else {"anyOf": cases}
        return either | ({"nullable": True} if type(None) in inner else {})
    if kind is Any:
        return {}
    if kind not in _TYPES:
        raise TypeError(f"A tool's type hint {hint!r} has no JSON form. Pass a schema instead.")
    schema: dict[str, Any] = {"type": _TYPES[kind]}
    if inner and kind is tuple:
        schema["prefixItems"] = list(map(_schema, inner))
    elif inner:
        schema["items" if kind is list else "additionalProperties"] = _schema(inner[-1])
    return schema


def _one_of_types(names: list[str]) -> dict[str, Any]:
    distinct = list(dict.fromkeys(names))
    return {"type": distinct[0] if len(distinct) == 1 else distinct}
