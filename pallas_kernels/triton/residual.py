"""The last position whose residual is large enough, and a token from that residual."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Int32

from pallas_kernels.contract import Keys, Residuals, Rows
from pallas_kernels.triton.launch import describe, key_options, launch
from pallas_kernels.triton.noise import gumbel, key_of
from pallas_kernels.triton.reading import read, reader_of, source_of
from pallas_kernels.triton.row import WARPS
from pallas_kernels.triton.rule import INF, rule_of, weight
from pallas_kernels.triton.summary import TILE_BLOCKS, tile_quarter

# The places of the leaves of `Residuals`, and within each of its two cuts.
_MIN_MASS, _SCALE, _TARGET_CUT, _DRAFT_CUT = map(tl.constexpr, (0, 1, 2, 6))
_PEAK, _FLOOR, _MASS, _GREEDY_TOKEN = map(tl.constexpr, range(4))


def residual(
    target: Rows, draft: Rows | None, residuals: Residuals, keys: Keys
) -> tuple[Int32[Array, " requests"], Int32[Array, " requests"]]:
    """Each request's chosen position, and its token there, or -1 if the target is invalid."""
    requests, positions = residuals.min_mass.shape
    (targets, spec), (drafts, draft_spec) = describe(target), describe(draft or target)
    inputs = targets, drafts, tuple(jax.tree.leaves(residuals))
    static: Any = {
        "spec": spec,
        "draft_spec": draft_spec,
        "has_draft": draft is not None,
        "positions": positions,
    }
    sums = jax.ShapeDtypeStruct((requests * positions, spec.blocks), jnp.float32)
    [masses] = launch(
        jaxdecode_residual_masses, requests * spec.tiles, inputs, (sums,), 4, **static
    )
    outputs = (jax.ShapeDtypeStruct((requests,), jnp.int32),) * 2
    static |= key_options(keys, requests)
    position, token = launch(
        jaxdecode_residual, requests, (*inputs, keys.words, masses), outputs, WARPS, **static
    )
    return position, token


@triton.jit
def jaxdecode_residual_masses(
    target: tl.tuple,
    draft: tl.tuple,
    residuals: tl.tuple,
    masses: tl.tensor,
    spec: tl.constexpr,
    draft_spec: tl.constexpr,
    has_draft: tl.constexpr,
    positions: tl.constexpr,
) -> None:
    """One tile of one request. The rows of positions that are ruled out are left unwritten."""
    place = tl.program_id(0) // spec.tiles * positions
    blocks, tokens = tile_quarter(tl.program_id(0) % spec.tiles, spec)
    for _position in range(positions):
        if tl.load(residuals[_MIN_MASS] + place) < INF:
            total = tl.zeros(tokens.shape, tl.float32)
            for quarter in tl.static_range(4):
                some = tokens + quarter * (spec.block_size // 4)
                total += _weights(
                    target, draft, residuals, place, some, spec, draft_spec, has_draft, positions
                )
            tl.store(masses + place.to(tl.int64) * spec.blocks + blocks, tl.sum(total, 1))
        place += 1


@triton.jit
def jaxdecode_residual(
    target: tl.tuple,
    draft: tl.tuple,
    residuals: tl.tuple,
    words: tl.tensor,
    masses: tl.tensor,
    chosen: tl.tensor,
    drawn: tl.tensor,
    spec: tl.constexpr,
    draft_spec: tl.constexpr,
    has_draft: tl.constexpr,
    positions: tl.constexpr,
    rows_per_key: tl.constexpr,
    folds: tl.constexpr,
) -> None:
    """One request."""
    request, blocks = tl.program_id(0), tl.arange(0, spec.blocks)
    key, first = key_of(words, request, rows_per_key, folds), request * positions
    place, mass, falls_short = first + positions, tl.zeros(blocks.shape, tl.float32), request >= 0
    while falls_short & (place > first):
        place -= 1
        min_mass = tl.load(residuals[_MIN_MASS] + place)
        if min_mass < INF:
            mass = tl.load(
                masses + place.to(tl.int64) * spec.blocks + blocks,
                blocks < spec.tiles * TILE_BLOCKS,
                0.0,
            )
            falls_short = tl.sum(mass) <= min_mass
    stream = request * 0 + 2 * spec.residual_attempt
    block = tl.argmax(tl.log(mass) + gumbel(key, stream, blocks, spec), 0)
    tokens = block * spec.block_size + tl.arange(0, spec.block_size)
    weights = _weights(
        target, draft, residuals, place, tokens, spec, draft_spec, has_draft, positions
    )
    token = block * spec.block_size + tl.argmax(
        tl.log(weights) + gumbel(key, stream + 1, tokens, spec), 0
    )
    tl.store(chosen + request, place - first)
    tl.store(drawn + request, tl.where(tl.sum(mass) > 0, token, -1))


@triton.jit
def _weights(
    target: tl.tuple,
    draft: tl.tuple,
    residuals: tl.tuple,
    place: tl.tensor,
    tokens: tl.tensor,
    spec: tl.constexpr,
    draft_spec: tl.constexpr,
    has_draft: tl.constexpr,
    positions: tl.constexpr,
) -> tl.tensor:
    """The residual of some tokens at one position of one request."""
    p = _probabilities(target, place, residuals, _TARGET_CUT, place, tokens, spec)
    if has_draft:  # It lacks the last position.
        row = place // positions * (positions - 1) + tl.minimum(place % positions, positions - 2)
        q = _probabilities(draft, row, residuals, _DRAFT_CUT, place, tokens, draft_spec)
    else:
        q = (tokens == tl.load(residuals[_DRAFT_CUT + _GREEDY_TOKEN] + place)).to(tl.float32)
    return tl.maximum(tl.load(residuals[_SCALE] + place) * p - q, spec.residual_floor * p)


@triton.jit
def _probabilities(
    batch: tl.tuple,
    row: tl.tensor,
    residuals: tl.tuple,
    cut: tl.constexpr,
    place: tl.tensor,
    tokens: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    peak, floor = tl.load(residuals[cut + _PEAK] + place), tl.load(residuals[cut + _FLOOR] + place)
    mass, greedy_token = (
        tl.load(residuals[cut + _MASS] + place),
        tl.load(residuals[cut + _GREEDY_TOKEN] + place),
    )
    scores = read(reader_of(batch, source_of(batch, row, spec)[0], spec), tokens, spec)
    keeps = ((greedy_token < 0) | (tokens == greedy_token)) & (scores >= floor) & (peak >= floor)
    return tl.where(keeps, weight(rule_of(batch, row, spec), scores, peak, spec) * (1 / mass), 0.0)
