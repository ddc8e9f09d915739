"""A few tokens times a matrix of 8 or 4 bits, which is read once and widened in registers.

The tensor cores take the weights as their rows and the tokens as their columns. To fill the GPU, a
row's inputs are split among several programs, and the caller adds up their sums.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float, Float32, Int8, Int32, Shaped

from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.fragments import LAYOUT, SIZE, Words
from pallas_kernels.mosaic.launch import launch, split_index
from pallas_kernels.mosaic.primitives import Ref, scatter
from pallas_kernels.mosaic.row import filled, iota
from pallas_kernels.mosaic.tensor_cores import MATRIX, add_product, matrix_buffer
from pallas_kernels.mosaic.widening import RUN_BITS, Packed, Weights

__all__ = ["fits", "multiply"]

_MOST_TOKENS, _MOST_SPLITS = 64, 16
_TILE, _STAGES = 64, 2  # A program's rows, and the steps of tokens in flight.


class _Plan(NamedTuple):
    """How the work is cut up.

    Attributes:
      runs: of a row, that a thread loads in a step.
      programs: how many to aim for.
      prefetches: whether a step starts by loading the weights of the next.
      shares_tokens: whether a program keeps them in shared memory.
    """

    runs: int
    programs: int
    prefetches: bool
    shares_tokens: bool


def _plan(tokens: int, bits: int) -> _Plan:
    """The quickest of a few that were timed on an H200, with the matrices of Llama 3 8B."""
    if tokens <= 8:
        return _Plan(2, 512, True, False) if bits == 4 else _Plan(4, 512, False, False)
    return _Plan(2, 256 if tokens > 16 else 400 if bits == 4 else 512, True, True)


def fits(tokens: int, inputs: int, groups: int, bits: int) -> bool:
    """Whether `multiply` takes these sizes."""
    run = RUN_BITS // bits
    return 0 < tokens <= _MOST_TOKENS and not (inputs % (4 * run) or inputs // groups % run)


def multiply(
    x: BFloat16[Array, "tokens in"],
    values: Shaped[Array, "out in"],
    scales: Float[Array, "out groups"],
    zeros: Int8[Array, "out groups"] | None,
) -> Float32[Array, "tokens out"]:
    """`x @ ((values - zeros) * scales).T`. Weights in groups are rounded to bfloat16."""
    (outputs, inputs), bits = values.shape, jax.dtypes.itemsize_bits(values.dtype)
    tokens, runs, has_groups = len(x), inputs * bits // (4 * RUN_BITS), scales.shape[1] > 1
    plan = _plan(tokens, bits)
    plan = plan._replace(runs=math.gcd(plan.runs, runs))
    blocks, steps = pl.cdiv(outputs, _TILE), runs // plan.runs
    choices = [count for count in range(1, _MOST_SPLITS + 1) if not steps % count]
    splits = next((count for count in choices if blocks * count >= plan.programs), choices[-1])
    scratch: tuple[Any, ...] = ()
    if plan.shares_tokens:
        x = jnp.pad(fragments.in_order_of_matrix(x, 16 // bits), ((0, -tokens % 8), (0, 0)))
        buffer = matrix_buffer((_STAGES, len(x), inputs // steps), x.dtype)
        scratch = buffer, plgpu.Barrier(num_barriers=_STAGES)

    def narrow_product(program: Array, x: Ref, weights: Weights, out: Ref, *scratch: Ref) -> None:
        block, split = split_index(program, splits)
        share = _Share(weights, plan, block * _TILE, split * (steps // splits), steps // splits)
        product = _by_warpgroup if plan.shares_tokens else _by_warps
        product(share, x, out.at[split, :, pl.ds(block * _TILE, _TILE)], *scratch)

    output = jax.ShapeDtypeStruct((splits, tokens, blocks * _TILE), jnp.float32)
    operands = x, Weights(values, scales if has_groups else None, zeros)
    [parts] = launch(narrow_product, blocks * splits, operands, (output,), scratch)
    # Unlike a reduction, a few additions fuse into whatever reads the result.
    sums = functools.reduce(jnp.add, list(parts))[:, :outputs]
    return sums if has_groups else sums * scales.T.astype(jnp.float32)


class _Share(NamedTuple):
    """The rows of one program, and the steps along them that it takes."""

    weights: Weights
    plan: _Plan
    first_row: Int32[Array, ""]
    first_step: Int32[Array, ""]
    steps: int

    def rows(self) -> list[Words]:
        """Each quad's upper and lower row, counted from the program's first."""
        warp, quad = iota(SIZE, LAYOUT) >> 7, fragments.quads()
        return [16 * warp + quad + half for half in (0, 8)]

    def first_run(self, step: Any) -> Int32[Array, ""]:
        return 4 * self.plan.runs * (self.first_step + step)

    def fold(self, add: Callable[[Any, list[Packed], Any], Any], sums: Any) -> Any:
        """`sums = add(step, weights, sums)` for each step, with the weights of each of `rows`."""
        # Rows past the end repeat the last, and the caller drops their sums.
        rows = [
            jnp.minimum(self.first_row + x, self.weights.values.shape[0] - 1) for x in self.rows()
        ]

        def load(step: Any) -> list[Packed]:
            return [self.weights.load(row, self.first_run(step), self.plan.runs) for row in rows]

        def take(step: Any, carry: Any) -> Any:
            sums, loaded = carry
            ahead = load(jnp.minimum(step + 1, self.steps - 1)) if loaded else None
            return add(step, loaded or load(step), sums), ahead

        start = sums, load(0) if self.plan.prefetches else None
        return lax.fori_loop(0, self.steps, take, start)[0]


def _by_warps(share: _Share, x: Ref, out: Ref) -> None:
    """Each warp loads the tokens for itself, so none ever waits for another."""
    tokens, thread = x.shape[0], fragments.threads_in_quads()
    columns = [jnp.minimum(fragments.quads() + first, tokens - 1) for first in range(0, tokens, 8)]
    parts = share.weights.per_run // 8  # Runs of the tokens for each run of weights.

    def add(step: Any, packed: list[Packed], sums: list[Array]) -> list[Array]:
        upper, lower = map(share.weights.widened, packed)
        for run, (i, column) in itertools.product(range(share.plan.runs), enumerate(columns)):
            first = (share.first_run(step) + 4 * run + thread) * parts
            inputs = [fragments.load_words(x, column, first + part) for part in range(parts)]
            sums[i] = fragments.add_product(sums[i], upper[run], lower[run], inputs)
        return sums

    sums = share.fold(add, [filled(0, SIZE, LAYOUT, jnp.float32) for _ in columns])
    index, (upper, _) = iota(SIZE, LAYOUT), share.rows()
    for i, total in enumerate(sums):
        scatter(out, (8 * i + 2 * thread + (index & 1), upper + 4 * (index & 2)), total, LAYOUT)


def _by_warpgroup(share: _Share, x: Ref, out: Ref, buffer: Ref, arrived: Ref) -> None:
    """The tensor cores read the tokens from shared memory, which pays once there are many."""
    _, tokens, width = buffer.shape

    def copy(step: Any, stage: Any) -> None:
        source = x.at[:, pl.ds((share.first_step + step) * width, width)]
        plgpu.copy_gmem_to_smem(source, buffer.at[stage], arrived.at[stage])

    def add(step: Any, packed: list[Packed], sums: Array) -> Array:
        stage = lax.rem(step, jnp.int32(_STAGES))
        plgpu.barrier_wait(arrived.at[stage])
        matrix = fragments.as_matrix(*map(share.weights.widened, packed))
        sums = add_product(sums, matrix, buffer.at[stage], transpose=True)
        # Every warp must be done with this stage before the next copy overwrites it.
        plgpu.commit_smem()
        pl.when(step + _STAGES < share.steps)(lambda: copy(step + _STAGES, stage))
        return sums

    for stage in range(min(_STAGES, share.steps)):
        copy(stage, stage)
    nothing = plgpu.layout_cast(jnp.zeros((_TILE, tokens), jnp.float32), MATRIX)
    row, token = (
        plgpu.broadcasted_iota(jnp.int32, nothing.shape, i, layout=MATRIX) for i in (0, 1)
    )
    scatter(out, (token, row), share.fold(add, nothing), MATRIX)
