"""Times each step beside `jnp.argmax` and today's JAX recipes: `python -m benchmarks`."""

import argparse
import concurrent.futures
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import logits, report, timing
from benchmarks.operations import operations


def main() -> None:
    """Compiles everything, then times it."""
    platform = jax.default_backend()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--logits", type=Path, help="rows in a .npy file (default: make them)")
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[16] if platform == "cpu" else [1, 16, 64, 256]
    )
    parser.add_argument("--only", default="", help="a pattern that names must match")
    parser.add_argument("--write", type=Path, help="a Markdown page to put the table in")
    options = parser.parse_args()

    rows = (np.load(options.logits) if options.logits else logits.make()).astype(jnp.bfloat16)
    rng = np.random.default_rng(0)
    inputs = {
        size: [jnp.asarray(rows[rng.integers(len(rows), size=size)]) for _ in range(timing.COPIES)]
        for size in options.batches
    }
    chosen = [operation for operation in operations() if re.search(options.only, operation.name)]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        timers = {
            (operation.name, size): pool.submit(timing.compile_timer, operation, copies[0])
            for operation in chosen
            for size, copies in inputs.items()
            if size % operation.rows_per_request == 0 and size <= operation.most_rows
        }

    sweeps = [
        {(name, size): timer.result()(inputs[size]) for (name, size), timer in timers.items()}
        for _ in range(timing.SWEEPS)
    ]

    def cell(name: str, size: int) -> str:
        if (name, size) not in timers:
            return "-"
        time = min(sweep[name, size] for sweep in sweeps)
        return f"{time:,.1f}" if time < 100 else f"{time:,.0f}"

    cells = [[each.name, *(cell(each.name, size) for size in inputs)] for each in chosen]
    caption = f"Microseconds per call, {rows.shape[1]:,} tokens. {report.hardware()}."
    header = ["Call", *(f"Batch {size}" for size in inputs)]
    report.publish(report.table(caption, header, cells), f"steps on {platform}", options.write)


if __name__ == "__main__":
    main()
