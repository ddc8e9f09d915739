"""Turning a batch into a kernel's arguments, and launching the kernel."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl
from jaxtyping import Array

from pallas_kernels.contract import Keys, Rows, changes_scores, shares_summary
from pallas_kernels.limits import TILE_BLOCKS, too_large

POOL = 2048
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}
# XLA assembles the kernels with the `ptxas` that it finds, which on Colab is older than Triton's.
# Every one from CUDA 12.5 on reads this version, which knows the GPUs up to Hopper.
_PTX_VERSION = 85

# jax-triton passes plain tuples but not named ones, so a kernel indexes a batch's arrays by these.
SCORES, SOURCE, TEMPERATURE, TOP_K, TOP_P, MIN_P, FLOOR = map(tl.constexpr, range(7))
REPETITION, PRESENCE, FREQUENCY, BAND_FLOOR, CENTER, RADIUS = map(tl.constexpr, range(7, 13))
COUNTS, BITMASK, BIAS_RUNS, BIAS_TABLE = map(tl.constexpr, range(13, 17))


def is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, under `TRITON_INTERPRET=1`."""
    return triton.knobs.runtime.interpret


def size_obstacle(vocab: int, k: int) -> str | None:
    """Why the vocabulary or k is too large for these kernels, or `None` if neither is."""
    return too_large(vocab, k, max_vocab=2**20)


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that is static about a batch.

    The fields from `source` to `radius` say how many neighbouring rows each entry of that array
    serves, or are 0 if there is no such array. Those from `block_size` on are `Rows.constants`.

    Attributes:
      tiles: how many tiles hold a row.
      blocks: the power of two that holds their blocks.
      unused_bits: the low bits of a float32 that are 0 in every score.
      total: whether scores are in the order of `lax.top_k`, where NaNs lie at the ends.
      shares_summary: whether there is a summary per stored row, and not per drawn row.
    """

    source: int
    temperature: int
    top_k: int
    top_p: int
    min_p: int
    floor: int
    repetition: int
    presence: int
    frequency: int
    band_floor: int
    center: int
    radius: int
    counts_width: int
    bitmask_width: int
    bias_runs_width: int
    bias_table_width: int
    stored: int
    width: int
    vocab: int
    tiles: int
    blocks: int
    unused_bits: int
    joint: bool
    from_probs: bool
    has_filters: bool
    total: bool
    shares_summary: bool
    block_size: int
    rounds: int
    independent_top_p: float
    residual_attempt: int
    first_stream: int
    rounding: float
    residual_floor: float
    no_limit: int

    def __repr__(self) -> str:  # Triton puts this in the names of functions.
        values = (int(value) if isinstance(value, bool) else value for value in vars(self).values())
        return "Spec_" + re.sub(r"\W", "_", " ".join(map(str, values)))


def describe(batch: Rows, total: bool = False) -> tuple[tuple[Array, ...], Spec]:
    """A batch's arrays, from `SCORES` to `BIAS_TABLE`, and what is static."""
    edits, constants = batch.edits, batch.constants
    strengths, band, biases = (edits.strengths, edits.band, edits.biases) if edits else (None,) * 3
    tables: dict[str, Any] = {
        "counts": edits and edits.counts,
        "bitmask": edits and edits.bitmask,
        "bias_runs": biases and biases.runs,
        "bias_table": biases and biases.table,
    }
    entries = {"source": batch.source}
    for name in ("temperature", "top_k", "top_p", "min_p", "floor"):
        entries[name] = batch.settings.get(name)
    for name in ("repetition", "presence", "frequency"):
        entries[name] = getattr(strengths, name) if strengths else None
    entries["band_floor"], entries["center"], entries["radius"] = band or (None,) * 3
    rows_per_entry = {
        name: 0 if each is None else batch.count // len(each) for name, each in entries.items()
    }
    tiles = triton.cdiv(batch.vocab, constants.BLOCK * TILE_BLOCKS)
    spec = Spec(
        **rows_per_entry,
        **{f"{name}_width": 0 if each is None else each.shape[1] for name, each in tables.items()},
        stored=batch.scores.shape[0],
        width=batch.scores.shape[1],
        vocab=batch.vocab,
        tiles=tiles,
        blocks=triton.next_power_of_2(tiles * TILE_BLOCKS),
        unused_bits=0 if changes_scores(batch) else 23 - int(jnp.finfo(batch.scores.dtype).nmant),
        joint=batch.joint,
        from_probs=batch.from_probs,
        has_filters=batch.has_filters,
        total=total,
        shares_summary=shares_summary(batch),
        block_size=constants.BLOCK,
        rounds=constants.ROUNDS,
        independent_top_p=constants.INDEPENDENT_TOP_P,
        residual_attempt=constants.RESIDUAL_ATTEMPT,
        first_stream=constants.FIRST_STREAM,
        rounding=constants.ROUNDING,
        residual_floor=constants.RESIDUAL_FLOOR,
        no_limit=constants.NO_LIMIT,
    )
    arrays = batch.scores, *entries.values(), *tables.values()
    # The scores stand in for an array that is absent, and is never read.
    return tuple(batch.scores if each is None else each for each in arrays), spec


def key_options(keys: Keys, count: int) -> dict[str, Any]:
    """The static arguments of `noise.key_of`."""
    return {"rows_per_key": count // len(keys.words), "folds": keys.shared}


def scratch_type(rows: int, spec: Spec) -> jax.ShapeDtypeStruct:
    """Each row's list of blocks, and its pool of scores and tokens."""
    return jax.ShapeDtypeStruct((rows, spec.blocks + 2 * POOL), jnp.int32)


def launch(
    kernel: Any,
    programs: int,
    inputs: tuple[Any, ...],
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    warps: int,
    **static: Any,
) -> tuple[Array, ...]:
    """Runs `kernel(*inputs, *outputs, **static)`. An input is an array or a tuple of arrays."""
    capability = float(getattr(jax.local_devices()[0], "compute_capability", 0))
    ptx = {"ptx_version": _PTX_VERSION} if capability < 10 else {}
    options = {"grid": programs, "num_warps": warps, "backend_options": _OPTIONS | ptx}
    return jax_triton.triton_call(*inputs, kernel=kernel, out_type=outputs, **options, **static)
