"""The last position whose residual is large enough, and a token from that residual.

Stage 1 sums the residual by block, for the positions that are not ruled out. Neither distribution
is ever written out.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.contract import Keys, Residuals, Rows, Rule
from pallas_kernels.limits import TILE_BLOCKS
from pallas_kernels.mosaic import primitives, warpgroups
from pallas_kernels.mosaic.counting import Count, Flag
from pallas_kernels.mosaic.launch import launch, noise_of, rule_of, source_of, split_index
from pallas_kernels.mosaic.primitives import Layout, Ref, strided
from pallas_kernels.mosaic.reading import padding
from pallas_kernels.mosaic.row import block_indices, first_best, iota, load_summary
from pallas_kernels.mosaic.summary import count_blocks, tile_layout, tile_tokens


class Operands(NamedTuple):
    """What both stages read."""

    target: Rows
    draft: Rows | None
    residuals: "_Packed"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Packed:
    """`Residuals` as one array, `[requests, leaves, positions]`, which XLA makes in one launch."""

    words: Any
    tree: Any = dataclasses.field(metadata={"static": True})
    dtypes: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, residuals: Residuals) -> "_Packed":
        leaves, tree = jax.tree.flatten(residuals)
        words = jnp.stack([lax.bitcast_convert_type(leaf, jnp.int32) for leaf in leaves], axis=1)
        return cls(words, tree, tuple(leaf.dtype for leaf in leaves))

    def at(self, request: Count, position: Count) -> Residuals:
        leaves = [
            lax.bitcast_convert_type(self.words[request, index, position], dtype)
            for index, dtype in enumerate(self.dtypes)
        ]
        return jax.tree.unflatten(self.tree, leaves)


def residual(
    target: Rows, draft: Rows | None, residuals: Residuals, keys: Keys
) -> tuple[Int32[Array, " requests"], Int32[Array, " requests"]]:
    """Each request's chosen position, and its token there, or -1 if the target is invalid."""
    requests, positions = residuals.min_mass.shape
    block_size = target.constants.BLOCK

    def residual(
        request: Count, operands: Operands, keys: Keys, masses: Ref, chosen: Ref, drawn: Ref
    ) -> None:
        def falls_short(position: Count) -> Flag:
            def total() -> Float32[Array, ""]:
                return warpgroups.reduce_sum(load_summary(masses, request * positions + position))

            wanted = operands.residuals.at(request, position).min_mass
            must_count = (wanted >= 0) & (wanted < jnp.inf)
            return (position > 0) & (lax.cond(must_count, total, lambda: jnp.float32(0)) <= wanted)

        position = lax.while_loop(falls_short, lambda at: at - 1, jnp.int32(positions - 1))
        noise = noise_of(keys, requests, request)
        attempt = jnp.int32(target.constants.RESIDUAL_ATTEMPT)
        mass = load_summary(masses, request * positions + position)
        blocks = block_indices(len(mass))
        block = first_best(jnp.log(mass) + noise.for_blocks(attempt, blocks), blocks)
        tokens = block * block_size + iota(block_size, strided(block_size))
        weights = _weights(operands, request, position, tokens, strided(block_size))
        token = first_best(jnp.log(weights) + noise.for_tokens(attempt, tokens), tokens)
        chosen[request], drawn[request] = (
            position,
            jnp.where(warpgroups.reduce_sum(mass) > 0, token, -1),
        )

    operands = Operands(target, draft, _Packed.of(residuals))
    output = jax.ShapeDtypeStruct((requests,), jnp.int32)
    position, token = launch(residual, requests, (operands, keys, _masses(operands)), (output,) * 2)
    return position, token


def _masses(operands: Operands) -> Float32[Array, "rows blocks"]:
    """Each block's residual. The rows of positions that are ruled out are left unwritten."""
    target, _, residuals = operands
    (requests, _, positions), dtype = residuals.words.shape, target.scores.dtype
    blocks = count_blocks(target)
    tiles = blocks // TILE_BLOCKS

    def residual_masses(program: Count, operands: Operands, masses: Ref) -> None:
        request, tile = split_index(program, tiles)

        @pl.loop(jnp.int32(0), jnp.int32(positions))
        def _(position: Count) -> None:
            @pl.when(operands.residuals.at(request, position).min_mass < jnp.inf)
            def _() -> None:
                tokens = tile_tokens(target, tile)
                weights = _weights(operands, request, position, tokens, tile_layout(dtype))
                place = pl.ds(tile * TILE_BLOCKS, TILE_BLOCKS)
                masses[request * positions + position, place] = weights.sum(axis=1)

    output = jax.ShapeDtypeStruct((requests * positions, blocks), jnp.float32)
    return launch(residual_masses, requests * tiles, (operands,), (output,))[0]


def _weights(
    operands: Operands,
    request: Count,
    position: Count,
    tokens: Int32[Array, "*shape"],
    layout: Layout,
) -> Float32[Array, "*shape"]:
    """The residual of some tokens at one position."""
    target, draft, residuals = operands
    positions = residuals.words.shape[2]

    def read(batch: Rows, each: int) -> tuple[Rule, Array]:
        row = request * each + jnp.minimum(position, each - 1)
        rule, (source, _) = rule_of(batch, row), source_of(batch, row)
        fill = padding(batch.scores.dtype, rule.masked)
        return rule, primitives.gather_runs(batch.scores, source, tokens, layout, batch.vocab, fill)

    return residuals.at(request, position).weights(
        read(target, positions), read(draft, positions - 1) if draft else None, tokens
    )
