"""Writes docs/api.md from the public docstrings: `python -m scripts.api_reference`."""

import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxdecode as jd

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_INTRODUCTION = """# API reference

Built from the docstrings by `python -m scripts.api_reference`. Examples assume `import jax`,
`import jax.numpy as jnp` and `import jaxdecode as jd`.
"""


def public() -> Iterator[tuple[str, Any]]:
    """Each public name and its object, with a class's public methods and properties after it."""
    modules = {
        f"jd.{name}": getattr(jd, name) for name in ("models", "testing", "text", "training")
    }
    for prefix, module in ({"jd": jd} | modules).items():
        for name in sorted(module.__all__, key=str.lower):
            yield f"{prefix}.{name}", (thing := getattr(module, name))
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
                is_code = callable(value) or isinstance(value, property | classmethod)
                if is_code and not member.startswith("_"):
                    yield f"{prefix}.{name}.{member}", getattr(thing, member)


def signature(name: str, thing: Any) -> str:
    """How it is called, without annotations. A class that users never build lists its fields."""
    if isinstance(thing, property) or getattr(thing, "_is_protocol", False):
        return name
    if isinstance(thing, enum.EnumType):
        return f"{name}: {', '.join(f'{each.name} = {each.value}' for each in thing)}"
    parameters = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
    given = [each for each in parameters.values() if each.name != "self"]
    if inspect.isclass(thing) and any(each.name.startswith("_") for each in given):
        fields = ", ".join(each.name for each in given if not each.name.startswith("_"))
        return f"{name}: {fields}" if fields else name
    plain = [each.replace(annotation=each.empty) for each in given]
    return f"{name}{inspect.Signature(plain)}"


def page() -> str:
    """The whole reference."""
    sections = [_INTRODUCTION]
    for name, thing in public():
        level = (
            "###"
            if re.sub(r"jd\.(models\.|testing\.|text\.|training\.)?", "", name).count(".")
            else "##"
        )
        text = f"{signature(name, thing)}\n\n{inspect.getdoc(thing)}"
        sections.append(f"{level} `{name}`\n\n```text\n{text}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
