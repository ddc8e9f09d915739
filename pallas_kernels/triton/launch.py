"""Turning a batch into a kernel's arguments, and launching the kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl
from jaxtyping import Array

from pallas_kernels.contract import Keys, Rows

BLOCK, TILE_BLOCKS, POOL = 128, 32, 2048
_MAX_VOCAB, _MAX_K = 2**20, POOL // 2
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "floor")
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}

# A kernel takes a batch as a plain tuple. These are the places of its arrays.
SCORES, SOURCE, TEMPERATURE, TOP_K, TOP_P, MIN_P, FLOOR = map(tl.constexpr, range(7))
REPETITION, PRESENCE, FREQUENCY, COUNTS, BITMASK = map(tl.constexpr, range(7, 12))


def is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, under `TRITON_INTERPRET=1`."""
    return triton.knobs.runtime.interpret


def size_obstacle(vocab: int, k: int) -> str | None:
    """Why a row's summary or its k best would not fit on one multiprocessor, if they would not."""
    if vocab > _MAX_VOCAB:
        return f"the kernels take at most {_MAX_VOCAB:,} tokens, and the vocabulary has {vocab:,}"
    return f"the top-k kernel returns at most {_MAX_K:,} values, not {k:,}" if k > _MAX_K else None


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that is static about a batch.

    The fields from `source` to `frequency` say how many neighbouring rows each entry of that array
    serves, or are 0 if there is no such array.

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
    counts_width: int
    bitmask_width: int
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

    def __repr__(self) -> str:  # Triton puts this in the names of functions.
        return "Spec_" + "_".join(str(int(value)) for value in vars(self).values())


def describe(batch: Rows, total: bool = False) -> tuple[tuple[Array, ...], Spec]:
    """A batch's arrays, from `SCORES` to `BITMASK`, and what is static."""
    edits = batch.edits
    strengths = (edits and edits.strengths) or (None,) * 3
    counts, bitmask = (edits.counts, edits.bitmask) if edits else (None, None)
    entries = batch.source, *map(batch.settings.get, _SETTINGS), *strengths
    tiles, temperature = -(-batch.vocab // (BLOCK * TILE_BLOCKS)), batch.settings.get("temperature")
    fields: Any = (
        *(0 if each is None else batch.count // len(each) for each in entries),
        *(0 if each is None else each.shape[1] for each in (counts, bitmask)),
        *batch.scores.shape,
        batch.vocab,
        tiles,
        triton.next_power_of_2(tiles * TILE_BLOCKS),
        0 if counts is not None else 23 - int(jnp.finfo(batch.scores.dtype).nmant),
        batch.joint,
        batch.from_probs,
        batch.has_filters,
        total,
        batch.source is not None and (temperature is None or len(temperature) == 1),
    )
    # The scores stand in for an array that is absent, and is never read.
    arrays = (batch.scores if each is None else each for each in (None, *entries, counts, bitmask))
    return tuple(arrays), Spec(*fields)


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
    options = {"grid": programs, "num_warps": warps, "backend_options": _OPTIONS}
    return jax_triton.triton_call(*inputs, kernel=kernel, out_type=outputs, **options, **static)
