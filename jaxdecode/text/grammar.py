"""What an answer may say: a JSON schema, a regular expression or a list of choices."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from jaxdecode.text.preamble import Preamble

# With free whitespace, a small model can spend its whole budget on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Chat APIs wrap a schema in one of these keys, with only labels beside it.
_WRAPPERS = {"schema", "json_schema", "function", "parameters", "input_schema"}
_LABELS = {"name", "description", "strict"}
# llguidance holds numbers as float64, which has every integer up to here.
_EXACT_INTEGERS = 2**53


@dataclasses.dataclass(frozen=True)
class Grammar:
    """The texts that an answer may be. A `GrammarMatcher` holds a generation to it.

    It needs the `grammar` extra. Each constructor raises a `ValueError` for what it cannot enforce.
    """

    _definition: str = dataclasses.field(repr=False)
    _preamble: Preamble | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def from_json_schema(cls, schema: Mapping[str, Any] | bool) -> "Grammar":
        """JSON on one line that fits the schema, which may be in a chat API's wrapper."""
        if not isinstance(schema, Mapping | bool):
            raise TypeError(f"schema must be a dict, got {type(schema).__name__}. Use json.loads.")
        if schema is False:
            raise ValueError("The schema cannot be enforced: no value fits `false`.")
        exact = _with_exact_numbers({} if schema is True else _unwrap(schema), key=None)
        matcher = load_llguidance().LLMatcher
        return cls._checked("schema", matcher.grammar_from_json_schema(json.dumps(exact), _LAYOUT))

    @classmethod
    def from_regex(cls, pattern: str) -> "Grammar":
        """Text that matches as a whole. The syntax is Rust's: no look-around or backreferences."""
        return cls._checked("pattern", load_llguidance().LLMatcher.grammar_from_regex(pattern))

    @classmethod
    def from_choices(cls, choices: Sequence[str]) -> "Grammar":
        """Exactly one of these strings."""
        if isinstance(choices, str) or not choices or not all(isinstance(c, str) for c in choices):
            raise ValueError(f"choices must be a list of one or more strings, got {choices!r}.")
        escaped = ("".join(f"\\x{{{ord(letter):x}}}" for letter in choice) for choice in choices)
        return cls.from_regex("|".join(escaped))

    @classmethod
    def _checked(cls, what: str, definition: str) -> "Grammar":
        failed, messages = load_llguidance().LLMatcher.validate_grammar_with_warnings(definition)
        if failed:
            raise ValueError(f"The {what} cannot be enforced: {messages[0]}")
        return cls(definition)


def load_llguidance() -> ModuleType:
    """The library that compiles and matches grammars, which is an optional dependency."""
    try:
        import llguidance
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'Grammars need llguidance: install it with `pip install ".[grammar]"`.'
        ) from error
    return llguidance


def _unwrap(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Read as a schema, a wrapper has no keyword that JSON Schema knows, and allows anything."""
    keys = schema.keys() - _LABELS
    if schema.get("type") in ("json_schema", "function"):
        keys -= {"type"}
    if len(keys) == 1 and keys <= _WRAPPERS and isinstance(inner := schema[keys.pop()], Mapping):
        return _unwrap(inner)
    return schema


def _with_exact_numbers(node: Any, key: str | None) -> Any:
    """Moves bounds that float64 lacks inwards, and refuses constants that it would change."""
    if isinstance(node, Mapping):
        is_literal = key in ("const", "enum")
        return {k: _with_exact_numbers(v, key if is_literal else k) for k, v in node.items()}
    if isinstance(node, list | tuple):
        return [_with_exact_numbers(item, key) for item in node]
    if isinstance(node, float) and not math.isfinite(node):
        raise ValueError("The schema holds NaN or infinity. Use a finite number.")
    if not isinstance(node, int) or abs(node) <= _EXACT_INTEGERS:
        return node
    if key in ("const", "enum", "multipleOf"):
        raise ValueError(
            f"The schema cannot be enforced: {node} is past 2**53, and would be rounded. "
            "Make it a string."
        )
    gap = 1 << max(abs(node).bit_length() - 53, 0)  # Between floats of this size.
    return -(-node // gap) * gap if key in ("minimum", "exclusiveMinimum") else node // gap * gap
