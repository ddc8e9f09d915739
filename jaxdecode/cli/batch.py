"""`jaxdecode batch`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxdecode._core.keys import any_key
from jaxdecode.cli.batch_files import Line, answered, only_writer, read_lines
from jaxdecode.cli.loading import load
from jaxdecode.cli.openai import Translator
from jaxdecode.cli.options import DEFAULT_MODEL
from jaxdecode.llm import LLM, Answer, Request

_AT_ONCE = 8192  # Lines in a call of the model, which tokenizes them all before it starts.


def run(options: argparse.Namespace) -> None:
    """Appends a line to the output for each request that has none there."""
    lines, out = read_lines(options.input.expanduser()), options.out.expanduser()
    options.model = options.model or _named_model(lines)
    with only_writer(out):
        _append_answers(lines, out, options)


def _append_answers(lines: Sequence[Line], out: Path, options: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(options).items() if name not in ("input", "out")}
    flags = json.dumps(given, default=str, sort_keys=True)
    ids = {line.digest: line.id(flags) for line in lines}
    done = answered(out, set(ids.values()))
    left, errors = [line for line in lines if ids[line.digest] not in done], 0
    with (
        out.open("a", encoding="utf-8", newline="\n") as file,
        tqdm(total=len(lines), initial=len(done), unit="line", disable=None) as bar,
    ):
        for line, body, error in _results(left, ids, options) if left else ():
            id_ = ids[line.digest]
            response = {"status_code": 400 if error else 200, "request_id": id_, "body": body}
            record = {"id": id_, "custom_id": line.custom_id, "response": response}
            failure = error and {"code": "invalid_request", "message": error}
            print(json.dumps(record | {"error": failure}), file=file, flush=True)
            errors += bool(error)
            bar.update()
    earlier = f", after {len(done):,} from before" if done else ""
    print(f"Wrote {len(left) - errors:,} answers and {errors:,} errors{earlier}.", file=sys.stderr)


def _named_model(lines: Sequence[Line]) -> str:
    names = sorted({str(line.body["model"]) for line in lines if line.body.get("model")})
    if len(names) > 1:
        raise ValueError(f"The requests name {names[0]} and {names[1]}. Choose one with --model.")
    return names[0] if names else DEFAULT_MODEL


def _results(
    lines: Sequence[Line], ids: dict[str, str], options: argparse.Namespace
) -> Iterator[tuple[Line, Any, str | None]]:
    """Each line, as it finishes, with its response's body or its error."""
    llm, config, asked = load(options, new_tokens=None)
    assert llm.tokenizer is not None
    translator = Translator(options.model, llm.tokenizer, config, options.seed)
    for first in range(0, len(lines), _AT_ONCE):
        requests: dict[str, list[Request]] = {}
        some = {line.digest: line for line in lines[first : first + _AT_ONCE]}
        for line in some.values():
            try:
                if line.error:
                    raise ValueError(line.error)
                requests[line.digest] = translator.requests(line.custom_id, line.url, line.body)
            except (TypeError, ValueError) as error:
                yield line, None, str(error)
        for digest, answers in _answers(llm, requests, asked):
            line, failure = some[digest], next((each.error for each in answers if each.error), None)
            id_ = ids[digest].rpartition("_")[2]
            yield line, None if failure else translator.response(id_, line.body, answers), failure


def _answers(
    llm: LLM, requests: dict[str, list[Request]], asked: dict[str, Any]
) -> Iterator[tuple[str, list[Answer]]]:
    """Each group of requests, with its answers in order, once it has them all."""
    flat = [(name, request) for name, group in requests.items() for request in group]
    found: dict[str, dict[Any, Answer]] = {}
    events = llm._events(any_key(), [request for _, request in flat], None, asked, streams=False)
    for event in events:
        assert event.answer is not None
        name, request = flat[event.index]
        (answers := found.setdefault(name, {}))[event.index, event.sample] = event.answer
        samples = 1 if event.sample is None else request.options["num_samples"]
        if len(answers) == len(requests[name]) * samples:
            yield (
                name,
                [answer for _, answer in sorted(found.pop(name).items(), key=lambda x: x[0])],
            )
