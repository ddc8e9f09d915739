"""Chat templates. They come with downloaded models, so they run in Jinja's sandbox."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment


def render(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    """The text of a conversation, up to where the assistant starts to answer."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter escapes HTML, which the models never saw.
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(template).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise,
            strftime_now=datetime.datetime.now().strftime,
            **special_tokens,
        )
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise ValueError(f"The model's chat template failed: {error}") from error


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
