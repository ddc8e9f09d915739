"""Compiling in several processes, and then timing in one at a time."""

import importlib.util
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.operations import operations

PEER = "FlashInfer"


class Cell(NamedTuple):
    """An operation at a batch size. The column is `None`, a back end or `PEER`."""

    name: str
    column: str | None
    size: int


class Result(NamedTuple):
    """Microseconds per call, and what the program cost to compile and needs in bytes."""

    time: float
    compile_seconds: float = 0.0
    scratch: int = 0


_timers: dict[Cell, Callable[[], Result]] = {}


def one_at_a_time(
    cases: Sequence[Any], prepare: Callable[[Any], Any], measure: Callable[[Any], Any]
) -> Iterator[Any]:
    """Prepares all cases side by side, and then yields what is measured for each.

    Each has a process of its own: XLA can crash if one thread runs cuDNN while another compiles.
    """
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in cases]
    wait([pool.submit(prepare, case) for pool, case in zip(pools, cases, strict=True)])
    for pool, case in zip(pools, cases, strict=True):
        with pool:
            yield pool.submit(measure, case).result()


def measure(cells: list[Cell], rows: np.ndarray, jobs: int) -> dict[Cell, Result]:
    """The best time of each cell, and FlashInfer's on the same logits if it is installed."""
    context = multiprocessing.get_context("spawn")
    shares = [share for i in range(jobs) if (share := cells[i::jobs])]
    if jax.default_backend() == "gpu" and importlib.util.find_spec("flashinfer"):
        has_peer = {operation.name for operation in operations() if operation.peer}
        shares.append(
            [c._replace(column=PEER) for c in cells if c.name in has_peer and not c.column]
        )
    pools = [ProcessPoolExecutor(1, context) for _ in shares]
    try:
        for job in [
            pool.submit(_prepare, share, rows) for pool, share in zip(pools, shares, strict=True)
        ]:
            job.result()
        sweeps = [
            {
                cell: result
                for pool in pools
                for cell, result in pool.submit(_sweep).result().items()
            }
            for _ in range(timing.SWEEPS)
        ]
    finally:
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
    return {cell: min(sweep[cell] for sweep in sweeps) for cell in sweeps[0]}


def _prepare(cells: list[Cell], rows: np.ndarray) -> None:
    on_device = jnp.asarray(rows.astype(jnp.bfloat16))
    for cell in cells:
        try:
            _timers[cell] = timer(cell, on_device)
        except Exception as error:  # The peer builds itself as it runs, and can fail in any way.
            if cell.column != PEER:
                raise
            print(f"Leaving out {cell}: {error!r:.200}", file=sys.stderr)


def timer(cell: Cell, rows: jax.Array) -> Callable[[], Result]:
    """Compiles a cell, and returns what times it."""
    backend = None if cell.column == PEER else cell.column
    [operation] = [each for each in operations(backend) if each.name == cell.name]
    picks = np.random.default_rng(0).integers(len(rows), size=(timing.COPIES, cell.size))
    prepare, params = (
        jax.jit(lambda rows, pick: operation.prepare(rows[pick])),
        operation.params_at(cell.size),
    )

    def inputs() -> list[object]:  # Made afresh, since all the cells' together would not fit.
        return jax.block_until_ready([prepare(rows, pick) for pick in picks])

    if cell.column == PEER:
        from benchmarks import flashinfer_peer

        flashinfer_peer.microseconds(operation.peer, inputs(), params)  # It compiles on first use.
        return lambda: Result(flashinfer_peer.microseconds(operation.peer, inputs(), params))
    loop = timing.Timer.of(operation.call, inputs(), params)
    return lambda: Result(loop.microseconds(inputs(), params), loop.compile_seconds, loop.scratch)


def _sweep() -> dict[Cell, Result]:
    return {cell: time() for cell, time in _timers.items()}
