"""Times passes, prompts, streams and slots on a GPU: `python -m benchmarks whole_loop`.

The model is a random Llama of 1.2 billion parameters in bfloat16. `--transformers` needs `torch`
and `transformers`.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from benchmarks import report
from benchmarks.timing import best, timed
from benchmarks.workers import one_at_a_time

CONFIG: Any = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
CONFIG |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIG |= {"max_position_embeddings": 16384, "tie_word_embeddings": True}
PROMPT, FEW, MANY = 32, 36, 100  # A pass's time is the difference between these two budgets.
# A random model's rows are flat. This temperature makes them about as peaked as real ones.
TEMPERATURE, TOP_P = 0.2, 0.9
_CACHED_BYTES = 16 * 2 * 8 * 64 * 2  # For each token: layers, keys and values, groups and size.


class Case(NamedTuple):
    """A compiled measurement, the cached tokens that a pass reads, and a remark."""

    seconds: Callable[[], float]
    cached_tokens: float | None = None
    remark: str = ""


def prompts_of(batch: int, length: int = PROMPT) -> np.ndarray:
    """Random tokens."""
    return np.random.default_rng(0).integers(10**4, size=(batch, length), dtype=np.int32)


def random_llama(sizes: dict[str, Any] = CONFIG) -> Any:
    """In bfloat16. The sizes may name another architecture."""
    config = {"model_type": "llama"} | sizes
    return jd.models.random_model(jax.random.key(0), config, dtype=jnp.bfloat16)


def per_pass(run: Callable[[int], Any]) -> float:
    """The seconds of one pass, from a function of the budget."""
    return (best(lambda: run(MANY)) - best(lambda: run(FEW))) / (MANY - FEW)


def sampling() -> jd.SamplingParams:
    """The settings of every draw."""
    return jd.SamplingParams(temperature=TEMPERATURE, top_p=TOP_P)


def _pass(model: Any, batch: int, room: int, length: int = PROMPT) -> Case:
    prompts = prompts_of(batch, length)

    def run(budget: int) -> Any:
        key = jax.random.key(0)
        return jd.generate(key, model, prompts, sampling(), max_new_tokens=room, budget=budget)

    jax.block_until_ready(run(2))
    return Case(lambda: per_pass(run), batch * (length + (FEW + MANY) / 2))


def _beams(model: Any, batch: int, beams: int) -> Case:
    def run(budget: int) -> Any:
        params = jd.BeamParams(budget=budget)
        return jd.beam_search(model, prompts_of(batch), params, num_beams=beams, max_new_tokens=128)

    jax.block_until_ready(run(2))
    return Case(lambda: per_pass(run), batch * (PROMPT + beams * (FEW + MANY) / 2))


def _prompt(model: Any, length: int) -> Case:
    prompts = jnp.asarray(prompts_of(1, length))
    read = jax.jit(lambda model, prompts: model.prefill(prompts, 1)).lower(model, prompts).compile()
    scratch = read.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
    return Case(
        lambda: best(lambda: read(model, prompts)), remark=f"{scratch / 1e9:.2f} GB of scratch"
    )


def _stepping(model: Any) -> Case:
    step = jax.jit(jd.generate_step, donate_argnames="state")

    def run(budget: int) -> None:
        key, prompts = jax.random.key(0), prompts_of(1)
        state, info = jd.generate_init(key, model, prompts, sampling(), max_new_tokens=128)
        for _ in range(budget):
            state, info = step(model, state)
            np.asarray(info.tokens)

    run(2)
    return Case(lambda: per_pass(run))


def _stream(model: Any) -> Case:
    def seconds() -> float:
        infos = jd.stream(jax.random.key(0), model, prompts_of(1), sampling(), max_new_tokens=256)
        next(infos)
        tokens, spent = timed(lambda: sum(info.tokens.size for info in infos))
        return spent / tokens

    seconds()
    return Case(lambda: min(seconds() for _ in range(5)))


def _slots(model: Any, steps: int | None) -> Case:
    """Steps 64 running slots, or with `steps=None` admits to one of them."""
    key, prompts, sizes = jax.random.key(0), prompts_of(64), {"max_prompt_length": 1024}
    slots = jd.slots_init(model, sampling(), num_slots=64, max_new_tokens=1024, **sizes)  # type: ignore[arg-type]

    def fill() -> None:
        nonlocal slots
        for slot, prompt in enumerate(prompts):
            slots, info = jd.slots_admit(key, model, slots, slot, prompt.tolist())
            np.asarray(info.tokens)

    def run(steps: int) -> None:
        nonlocal slots
        for _ in range(32 // steps):
            slots, info = jd.slots_step(model, slots, steps=steps)
            np.asarray(info.tokens)

    fill()
    if steps is None:
        return Case(lambda: best(fill, repeat=3) / 64)
    run(steps)
    return Case(lambda: best(lambda: run(steps), repeat=3) / 32)


CASES: dict[str, Callable[[Any], Case]] = {
    "A pass, batch 1": functools.partial(_pass, batch=1, room=128),
    "A pass, batch 1, room for 8,192": functools.partial(_pass, batch=1, room=8192),
    "A pass, batch 64": functools.partial(_pass, batch=64, room=128),
    "A pass, batch 64, room for 4,096": functools.partial(_pass, batch=64, room=4096),
    "A pass after 8,192 tokens, batch 1": functools.partial(_pass, batch=1, room=128, length=8192),
    "A pass after 2,048 tokens, batch 64": functools.partial(
        _pass, batch=64, room=128, length=2048
    ),
    "A step of 4 beams, batch 16": functools.partial(_beams, batch=16, beams=4),
    "A prompt of 2,048 tokens": functools.partial(_prompt, length=2048),
    "A prompt of 8,192 tokens": functools.partial(_prompt, length=8192),
    "`generate_step`, reading each token": _stepping,
    "`stream`, for each token": _stream,
    "`slots_step`, 64 slots of 1,024 + 1,024": functools.partial(_slots, steps=1),
    "`slots_step`, for each of 8 steps in a call": functools.partial(_slots, steps=8),
    "`slots_admit`, 32 tokens": functools.partial(_slots, steps=None),
}


_PEERS = {"Transformers: a pass, batch 1": 1, "Transformers: a pass, batch 64": 64}


@functools.cache
def _prepared(name: str) -> Case:
    """A case, compiled once in this process."""
    if name in _PEERS:
        from benchmarks import transformers_peer

        prompts = prompts_of(_PEERS[name])
        run = transformers_peer.compiled_generate(CONFIG, prompts, TEMPERATURE, TOP_P, MANY)
        tokens = len(prompts) * (PROMPT + (FEW + MANY) / 2)
        return Case(functools.partial(per_pass, run), tokens, transformers_peer.VERSIONS)
    return CASES[name](random_llama())


def _compile(name: str) -> None:
    _prepared(name)


def _measure(name: str) -> tuple[float, float | None, str]:
    case = _prepared(name)
    return case.seconds(), case.cached_tokens, case.remark


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that names must match")
    add("--bandwidth", type=float, default=4.8, help="the GPU's, in TB/s (default: an H200's)")
    add("--transformers", action="store_true", help="time its passes too")


def run(options: argparse.Namespace) -> None:
    """Compiles the cases side by side, and then times each."""
    names = [name for name in CASES if re.search(options.only, name)]
    names += _PEERS if options.transformers else []
    caption = f"{report.hardware()}."
    weights = jax.tree.leaves(jax.eval_shape(random_llama))
    weight_bytes, rows = sum(leaf.size * leaf.dtype.itemsize for leaf in weights), []
    results = one_at_a_time(names, _compile, _measure)
    for name, (seconds, cached_tokens, remark) in zip(names, results, strict=True):
        remarks = [remark] if remark else []
        if cached_tokens is not None:
            share = (weight_bytes + cached_tokens * _CACHED_BYTES) / seconds / options.bandwidth
            remarks.insert(0, f"{share / 1e12:.0%} of the bandwidth")
        rows.append([name, f"{seconds * 1e6:,.0f}", ". ".join(remarks)])
        print(*rows[-1], sep=" | ", flush=True)
    print(report.table(caption, ["What", "µs", ""], rows))
