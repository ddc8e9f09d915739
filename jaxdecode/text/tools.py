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

Tool: TypeAlias = Mapping[str, Any] | Callable[..., Any]

_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_TYPES |= {list: "array", tuple: "array", dict: "object"}


def tool_schema(tool: Tool) -> Mapping[str, Any]:
    """A tool's JSON schema. A function needs type hints, and a docstring with an `Args:` part."""
    if isinstance(tool, Mapping):
        return tool
    if not inspect.isroutine(tool) or not (docstring := inspect.getdoc(tool)):
        raise TypeError(f"tools must be JSON schemas, or functions with docstrings. Got {tool!r}.")
    summary, *parts = re.split(r"^\s*(Args|Returns|Raises):", docstring, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    entries = re.split(r"^\s*(\w+)(?: \(.*?\))?:", sections.get("Args", ""), flags=re.MULTILINE)
    described = dict(zip(entries[1::2], entries[2::2], strict=True))
    hints, arguments = typing.get_type_hints(tool), inspect.signature(tool).parameters

    properties = {}
    for name in arguments:
        if name not in hints or name not in described:
            raise ValueError(
                f"The tool {tool.__name__} needs a type hint and a line under `Args:` for {name}."
            )
        description, _, choices = " ".join(described[name].split()).partition("(choices:")
        options = {"enum": json.loads(choices.removesuffix(")"))} if choices else {}
        properties[name] = _schema(hints[name]) | options | {"description": description.strip()}
    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    if required := [name for name, each in arguments.items() if each.default is each.empty]:
        parameters["required"] = required
    function = {"name": tool.__name__, "description": summary.strip(), "parameters": parameters}
    if "return" in hints:
        meaning = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        # The model never writes the result, so a type that JSON lacks does no harm here.
        with contextlib.suppress(TypeError):
            function["return"] = _schema(hints["return"]) | meaning
    return {"type": "function", "function": function}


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
