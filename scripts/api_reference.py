"""Writes docs/api.md from the public docstrings: `python -m scripts.api_reference`."""

import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, is_typeddict

import jaxdecode as jd

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_INTRODUCTION = """# API reference

Built from the docstrings by `python -m scripts.api_reference`. Examples assume `import jax`,
`import jax.numpy as jnp` and `import jaxdecode as jd`.
"""


# Most programs need no other names.
_FIRST = ["LLM", "sample", "SamplingParams", "generate", "Options", "beam_search"]
_FIRST += ["speculative_generate", "from_nnx", "models.load_model", "models.load_tokenizer"]
# The rest go by where they are defined. The first pattern that matches wins.
_TASKS = {
    "Many prompts": r"llm",
    "Generating": r"loops\.(output|sampling|stream)|generate_|stopping",
    "Sampling steps": r"sampling\.(?!linear)|reductions",
    "Processors": r"processors",
    "Beam search": r"beam",
    "Speculation": r"speculative_|step_costs|loops\.(speculation|drafting)|policies|drafters",
    "Verifying drafts in your own loop": r"speculative|trees",
    "Request slots": r"slots",
    "Scoring": r"score|linear",
    "Your own model": r"contract|testing",
    "Text and grammars": r"text",
    "Bundled models": r"models",
    "Training a drafter": r"training",
}


def by_task() -> dict[str, dict[str, Any]]:
    """Each public name and its object."""
    modules = {f"{name}.": getattr(jd, name) for name in ("models", "testing", "text", "training")}
    public = {
        prefix + name: getattr(module, name)
        for prefix, module in ({"": jd} | modules).items()
        for name in sorted(module.__all__, key=str.lower)
    }
    tasks = {"Start here": {name: public.pop(name) for name in _FIRST}}
    tasks |= {task: {} for task in _TASKS}
    for name, thing in public.items():
        place = f"{thing.__module__}.{name}"
        task = next(task for task, pattern in _TASKS.items() if re.search(pattern, place))
        tasks[task][name] = thing
    return tasks


def with_members(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """An object, and after a class its public methods and properties."""
    yield name, thing
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        is_code = callable(value) or isinstance(value, property | classmethod)
        if is_code and not member.startswith("_"):
            yield f"{name}.{member}", getattr(thing, member)


def signature(name: str, thing: Any) -> str:
    """How it is called, without annotations. A class that users never build lists its fields."""
    if isinstance(thing, property) or getattr(thing, "_is_protocol", False) or is_typeddict(thing):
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
    index, sections = ["| Task | Names |", "| --- | --- |"], []
    for task, things in by_task().items():
        links = (f"[`{name}`](#jd{name.replace('.', '').lower()})" for name in things)
        index.append(f"| {task} | {', '.join(links)} |")
        sections.append(f"## {task}\n")
        for name, thing in things.items():
            for number, (path, part) in enumerate(with_members(f"jd.{name}", thing)):
                text = f"{signature(path, part)}\n\n{inspect.getdoc(part)}"
                sections.append(f"{'####' if number else '###'} `{path}`\n\n```text\n{text}\n```\n")
    return "\n".join([_INTRODUCTION, *index, "", *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
