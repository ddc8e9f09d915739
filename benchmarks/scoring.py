"""`linear_logprobs` and its gradients beside the plain formula: `python -m benchmarks.scoring`."""

import argparse
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

import jaxdecode as jd
from benchmarks import report

WIDTH, VOCAB = 2048, 151_936


def plain(
    hidden: Float[Array, "tokens width"],
    weight: Float[Array, "vocab width"],
    tokens: Int32[Array, " tokens"],
) -> Float32[Array, " tokens"]:
    """As it is usually written, with all the logits in memory."""
    logits = jnp.matmul(hidden, weight.T, preferred_element_type=jnp.float32)
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=1)[:, 0]


def main() -> None:
    """Reads the scratch memory from the compiler, and times a few runs."""
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoring", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--runs", type=int, default=0 if on_cpu else 5, help="0 times nothing")
    parser.add_argument("--write", type=Path, help="a Markdown page to put the table in")
    options = parser.parse_args()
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
        seconds = timeit.repeat(
            lambda: jax.block_until_ready(compiled(*given)), number=1, repeat=options.runs
        )
        time = f"{min(seconds) * 1e3:,.1f}" if seconds else "-"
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
    report.publish(table, f"scoring on {jax.default_backend()}", options.write)


if __name__ == "__main__":
    main()
