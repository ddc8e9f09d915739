"""Times a search of a catalogue on a GPU: `python -m benchmarks search`.

The model is the random Llama of `whole_loop`. An item is 4 tokens, each one of 8,192.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxdecode as jd
from benchmarks import report
from benchmarks.timing import COPIES, Timer, best, timed
from benchmarks.whole_loop import CONFIG, prompts_of, random_llama
from benchmarks.workers import one_at_a_time

_BEAMS, _LENGTH, _CODES, _ITEMS = 256, 4, 8192, 1_000_000


def _items() -> np.ndarray:
    codes = np.random.default_rng(0).integers(_CODES, size=(_ITEMS, _LENGTH))
    return codes + _CODES * np.arange(_LENGTH)


def _search(has_catalogue: bool) -> Callable[[], float]:
    sizes: dict[str, Any] = {"num_beams": _BEAMS, "max_new_tokens": _LENGTH}
    sizes["processors"] = [jd.Catalogue(_items())] if has_catalogue else []
    run = functools.partial(jd.beam_search, random_llama(), prompts_of(1, 1000), **sizes)
    jax.block_until_ready(run())
    return lambda: best(run)


def _mask() -> Callable[[], float]:
    """A bitmask for each beam, where the beams are at all depths."""
    items, words = _items(), CONFIG["vocab_size"] // 32
    is_output = np.arange(_LENGTH) < np.arange(_BEAMS)[:, None] % _LENGTH
    history = jd.history_init([[0]] * _BEAMS, _LENGTH)
    beams = items[: COPIES * _BEAMS].reshape(COPIES, _BEAMS, _LENGTH)
    given = [history.append(np.where(is_output, each, -1)) for each in beams], jd.Catalogue(items)
    timer = Timer.of(lambda _, history, catalogue: catalogue._allowed(history, words), *given)
    return lambda: timer.microseconds(*given) / 1e6


_CASES: dict[str, Callable[[], Callable[[], float]]] = {
    "1,000 tokens in, 256 beams, 4 tokens": functools.partial(_search, has_catalogue=False),
    "The same under a million items": functools.partial(_search, has_catalogue=True),
    "Their mask, for 256 beams": _mask,
    "Building the catalogue": lambda: lambda: timed(jd.Catalogue, _items())[1],
}


@functools.cache
def _prepared(name: str) -> Callable[[], float]:
    return _CASES[name]()


def _compile(name: str) -> None:
    _prepared(name)


def _seconds(name: str) -> float:
    return _prepared(name)()


def run(options: argparse.Namespace) -> None:
    """Compiles the cases side by side, and then times each."""
    times = one_at_a_time([*_CASES], _compile, _seconds)
    rows = [[name, f"{seconds * 1e3:,.3f}"] for name, seconds in zip(_CASES, times, strict=True)]
    print(report.table(f"{report.hardware()}.", ["What", "ms"], rows))
