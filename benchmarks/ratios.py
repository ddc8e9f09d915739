"""What should cost little more than something else, on a CPU: `python -m benchmarks ratios`."""

import argparse
import functools
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

import jaxdecode as jd
from benchmarks import report
from benchmarks.timing import best
from benchmarks.whole_loop import prompts_of

_MODEL, _LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_TINY = {"model_type": "llama", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
_TINY |= {"num_hidden_layers": 2, "num_attention_heads": 4}
_VOCAB, _WIDTH, _LAYERS, _LENGTH = 10**4, 256, 4, 512
_model = functools.cache(lambda: jd.models.load_model(_MODEL))


def _pass(room: int) -> float:
    def run(budget: int) -> Any:
        key, prompts = jax.random.key(0), prompts_of(1)
        return jd.generate(key, _model(), prompts, max_new_tokens=room, budget=budget, eos=[])

    return best(lambda: run(32)) - best(lambda: run(1))


def _dtype(bits: int) -> float:
    model = jd.models.load_model(_MODEL, dtype={16: "bfloat16", 32: "float32"}[bits])
    key, prompts = jax.random.key(0), prompts_of(1, 4)
    return best(lambda: jd.generate(key, model, prompts, max_new_tokens=32, eos=[]))


def _scratch(length: int) -> float:
    read = jax.jit(lambda model, prompts: model.prefill(prompts, 1))
    sizes: Any = read.lower(_model(), prompts_of(1, length)).compile().memory_analysis()
    return sizes.temp_size_in_bytes


def _wide_pass(new: int) -> float:
    _, cache = jax.jit(lambda model: model.prefill(jnp.asarray(prompts_of(1)), 64))(_model())
    read = jax.jit(lambda model, tokens, cache: model.extend(tokens, cache)[0])
    return best(lambda: read(_model(), prompts_of(1, new), cache), repeat=20)


def _samples(count: int) -> float:
    key, prompts = jax.random.key(0), prompts_of(1, 1000)
    return best(lambda: jd.generate(key, _model(), prompts, max_new_tokens=1, num_samples=count), 3)


def _admission(most: int) -> float:
    slots = jd.slots_init(_model(), num_slots=4, max_prompt_length=most, max_new_tokens=32)

    def admit() -> Any:
        nonlocal slots
        slots, info = jd.slots_admit(jax.random.key(0), _model(), slots, 0, prompts_of(1)[0])
        return slots, info

    return best(admit)


def _beams(count: int) -> float:
    model = jd.models.random_model(jax.random.key(0), _TINY)
    return best(lambda: jd.beam_search(model, [[1] * 8], num_beams=count, max_new_tokens=600), 3)


def _loading() -> float:
    """In a process of its own, as a peak never comes down."""
    code = f"""
import resource, jax, jaxdecode as jd
weights = jax.block_until_ready(jax.tree.leaves(jd.models.load_model({_LARGE!r})))
print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / sum(w.nbytes for w in weights))
"""
    return float(subprocess.check_output([sys.executable, "-c", code]))


class _Linen(linen.Module):
    decode: bool

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = linen.Embed(_VOCAB, _WIDTH)(tokens)
        mask = None if self.decode else linen.make_causal_mask(tokens)
        for _ in range(_LAYERS):
            x += linen.MultiHeadDotProductAttention(4, decode=self.decode)(x, mask=mask)
            x += linen.Dense(_WIDTH)(linen.gelu(linen.Dense(4 * _WIDTH)(x)))
        return linen.Dense(_VOCAB)(x)


class _NNX(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def layer() -> Any:
            up, down = (
                nnx.Linear(_WIDTH, 4 * _WIDTH, rngs=rngs),
                nnx.Linear(4 * _WIDTH, _WIDTH, rngs=rngs),
            )
            attention = nnx.MultiHeadAttention(4, _WIDTH, decode=False, rngs=rngs)
            return nnx.List([attention, nnx.Sequential(up, nnx.gelu, down)])

        self.embed, self.head = (
            nnx.Embed(_VOCAB, _WIDTH, rngs=rngs),
            nnx.Linear(_WIDTH, _VOCAB, rngs=rngs),
        )
        self.layers = nnx.List([layer() for _ in range(_LAYERS)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for attention, mlp in self.layers:
            x += attention(x, mask=nnx.make_causal_mask(tokens))
            x += mlp(x)
        return self.head(x)


def _flax(kind: str) -> float:
    """The time to a first token, against the module's own pass."""
    key, prompts = jax.random.key(0), prompts_of(1, _LENGTH)
    weights: Any
    if kind == "linen":
        weights, plain = _Linen(False).init(key, prompts), jax.jit(_Linen(False).apply)
        model = jd.from_linen(_Linen(True), weights)
    else:
        weights, plain = _NNX(nnx.Rngs(0)), jax.jit(_NNX.__call__)
        model = jd.from_nnx(weights)
    ours = best(lambda: jd.generate(key, model, prompts, max_new_tokens=1), repeat=10)
    return ours / best(lambda: plain(weights, prompts), repeat=10)


def _ratio(measure: Callable[[int], float], size: int, against: int) -> Callable[[], float]:
    return lambda: measure(size) / measure(against)


_CASES: dict[str, Callable[[], float]] = {
    "A pass with room for 4,096 tokens, against 32": _ratio(_pass, 4096, 32),
    "32 tokens in bfloat16, against float32": _ratio(_dtype, 16, 32),
    "Scratch memory for a prompt of 8,000 tokens, against 800": _ratio(_scratch, 8000, 800),
    "A pass over 5 tokens, against 1": _ratio(_wide_pass, 5, 1),
    "A pass over 16 tokens, against 1": _ratio(_wide_pass, 16, 1),
    "8 first tokens for a prompt of 1,000, against 1": _ratio(_samples, 8, 1),
    "Admitting 32 tokens where `max_prompt_length` is 1,024, against 32": _ratio(
        _admission, 1024, 32
    ),
    "600 tokens of a tiny model with 32 beams, against 33": _ratio(_beams, 32, 33),
    "Peak memory while loading SmolLM2-1.7B, against its weights": _loading,
    "A small Linen model's first token after 512, against its own pass": lambda: _flax("linen"),
    "The same for NNX": lambda: _flax("nnx"),
}


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that names must match")


def run(options: argparse.Namespace) -> None:
    """Measures both sides of each ratio, one after the other."""
    rows = [
        [name, f"{ratio():.2f}x"] for name, ratio in _CASES.items() if re.search(options.only, name)
    ]
    caption = f"{_MODEL.partition('/')[2]} in float32, unless stated. {report.hardware()}."
    print(report.table(caption, ["Case", "Ratio"], rows))
