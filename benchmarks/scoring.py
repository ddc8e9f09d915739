"""`linear_logprobs` and its gradients beside the plain formula: `python -m benchmarks scoring`."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

import jaxdecode as jd
from benchmarks import report
from benchmarks.timing import best

WIDTH, VOCAB = 2048, 151_936


def plain(
    hidden: Float[Array, "tokens width"],
    weight: Float[Array, "vocab width"],
    tokens: Int32[Array, " tokens"],
) -> Float32[Array, " tokens"]:
    """As it is usually written, with all the logits in memory."""
    logits = jnp.matmul(hidden, weight.T, preferred_element_type=jnp.float32)
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=1)[:, 0]


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--tokens", type=int, default=8192)
    add(
        "--runs",
        type=int,
        default=0 if jax.default_backend() == "cpu" else 5,
        help="0 times nothing",
    )


def run(options: argparse.Namespace) -> None:
    """Reads the scratch memory from the compiler, and times a few runs."""
    on_cpu = jax.default_backend() == "cpu"
    dtype, keys = (
        jnp.dtype("float32" if on_cpu else "bfloat16"),
        jax.random.split(jax.random.key(0), 3),
    )
    given = (
        jax.random.normal(keys[0], (options.tokens, WIDTH), dtype),
        0.05 * jax.random.normal(keys[1], (VOCAB, WIDTH), dtype),
        jax.random.randint(keys[2], (options.tokens,), 0, VOCAB),
    )

    def measure(logprobs: Callable[..., Array]) -> list[str]:
        loss = jax.value_and_grad(lambda *arrays: logprobs(*arrays).sum(), argnums=(0, 1))
        compiled = jax.jit(loss).lower(*given).compile()
        sizes = compiled.memory_analysis()
        assert sizes is not None
        time = f"{best(lambda: compiled(*given), options.runs) * 1e3:,.1f}" if options.runs else "-"
        return [f"{sizes.temp_size_in_bytes / 1e6:,.0f}", time]

    rows = [
        ["`linear_logprobs`", *measure(lambda *arrays: jd.linear_logprobs(*arrays).value)],
        ["`log_softmax(hidden @ weight.T)`", *measure(plain)],
    ]
    caption = (
        f"Values and gradients for {options.tokens:,} tokens of width {WIDTH:,}, in {dtype}, with "
        f"a vocabulary of {VOCAB:,}. {report.hardware()}."
    )
    table = report.table(caption, ["", "Scratch, MB", "Time, ms"], rows)
    print(table)
