"""Times each step beside FlashInfer and today's JAX recipes: `python -m benchmarks steps`."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import logits, report, workers
from benchmarks.operations import operations
from benchmarks.workers import Cell


def add_arguments(add: Any) -> None:
    """Its own flags."""
    on_cpu = jax.default_backend() == "cpu"
    add("--logits", type=Path, help="rows in a .npy file (default: make them)")
    add("--batches", type=int, nargs="+", default=[16] if on_cpu else [1, 16, 64, 256])
    add("--only", default="^(?!Hard)" if on_cpu else "", help="a pattern that names must match")
    add("--also", nargs="*", default=[], help="back ends to time on the main draws as well")
    add("--jobs", type=int, default=1 if on_cpu else os.cpu_count(), help="processes that compile")
    add("--chart", type=Path, help="an image to draw the main rows in, with matplotlib")


def run(options: argparse.Namespace) -> None:
    """Compiles everything, then times it."""

    rows = np.load(options.logits) if options.logits else logits.make()
    chosen = [operation for operation in operations() if re.search(options.only, operation.name)]
    cells = [
        Cell(operation.name, backend, size)
        for operation in chosen
        for backend in [None, *(options.also if operation.is_main else [])]
        for size in options.batches
        if operation.runs_at(size)
    ]
    results = workers.measure(cells, rows, options.jobs)

    def series(name: str, column: str | None) -> str:
        found = [results.get(Cell(name, column, size)) for size in options.batches]
        return (
            " / ".join(_microseconds(each.time) if each else "-" for each in found)
            if any(found)
            else ""
        )

    def costs(name: str) -> list[str]:
        found = [result for cell, result in results.items() if cell[:2] == (name, None)]
        return [
            f"{max(r.compile_seconds for r in found):.1f}",
            f"{max(r.scratch for r in found) / 1e6:,.0f}",
        ]

    peers = [workers.PEER] if any(cell.column == workers.PEER for cell in results) else []
    table = [
        [name, series(name, None), *(series(name, peer) for peer in peers), *costs(name)]
        for name in dict.fromkeys(cell.name for cell in cells)
    ]
    for backend in options.also:
        names = [each.name for each in chosen if each.is_main]
        table += [
            [f"{name}, on `{backend}`", series(name, backend), *[""] * (len(peers) + 2)]
            for name in names
        ]
    batches = " / ".join(map(str, options.batches))
    caption = (
        f"Microseconds per call at batch {batches}, {rows.shape[1]:,} tokens. {report.hardware()}."
    )
    header = ["Call", "Time", *peers, "Compile, s", "Scratch, MB"]
    print(report.table(caption, header, table))
    if options.chart:
        from matplotlib.figure import Figure

        from benchmarks import chart

        times = {cell: result.time for cell, result in results.items()}
        chart.draw(figure := Figure(), times, report.hardware())
        figure.savefig(options.chart, dpi=110)


def _microseconds(time: float) -> str:
    return f"{time:,.1f}" if time < 100 else f"{time:,.0f}"
