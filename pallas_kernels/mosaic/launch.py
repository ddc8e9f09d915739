"""Launching a kernel, and reading a row's settings inside it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int32

from pallas_kernels.contract import Keys, Noise, Rows, Rule
from pallas_kernels.mosaic import cluster, warpgroups
from pallas_kernels.mosaic.primitives import Ref, is_interpreted
from pallas_kernels.threefry import threefry


def launch(
    body: Callable[..., None],
    programs: int,
    inputs: tuple[Any, ...],
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    scratch: tuple[Any, ...] = (),
    num_warpgroups: int = 1,
    cluster_size: int = 1,
) -> tuple[Array, ...]:
    """Runs `body(program, *inputs, *outputs, *scratch)` on references.

    Each input, and each entry of `scratch`, may be a pytree.
    """
    leaves, scratch_leaves = jax.tree.leaves(inputs), jax.tree.leaves(scratch)
    tree = jax.tree.structure((*inputs, *outputs, *scratch))

    def program(*refs: Ref) -> None:
        with warpgroups.reduction_scratch(refs[-1]), cluster.of_size(cluster_size):
            body(lax.axis_index("program"), *jax.tree.unflatten(tree, refs[:-1]))

    threads: Any = (
        {} if is_interpreted() else {"num_threads": num_warpgroups, "thread_name": warpgroups.AXIS}
    )
    if cluster_size > 1:
        threads |= {"cluster": (cluster_size,), "cluster_names": (cluster.AXIS,)}
    kernel = plgpu.kernel(
        program,
        out_type=outputs,
        scratch_types=(*scratch_leaves, warpgroups.scratch_type(num_warpgroups)),
        grid=(programs,),
        grid_names=("program",),
        kernel_name=f"jaxdecode_{body.__name__}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        **threads,
    )
    with jax.enable_x64(False):  # Python's numbers stay 32 bits wide, whatever the caller has set.
        return tuple(kernel(*leaves))


def split_index(index: Int32[Array, ""], size: int) -> tuple[Int32[Array, ""], Int32[Array, ""]]:
    """`divmod` for an index that is not negative."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def entry(batch: Rows, ref: Ref, row: Int32[Array, ""]) -> Array:
    """The entry of `ref` for this row."""
    return ref[split_index(row, batch.count // ref.shape[0])[0]]


def own_row(ref: Ref, row: Int32[Array, ""]) -> Int32[Array, ""]:
    """This row, unless all rows share the one that `ref` has."""
    return row if ref.shape[0] > 1 else jnp.int32(0)


def is_eos(
    tokens: Int32[Array, " threads"], eos: Ref, row: Int32[Array, ""]
) -> Bool[Array, " threads"]:
    """Whether each token is one of this row's EOS ids."""
    found = tokens != tokens  # All false. Mosaic GPU has no boolean constants.
    for column in range(eos.shape[1]):
        found |= (tokens >= 0) & (tokens == eos[own_row(eos, row), column])
    return found


def rule_of(batch: Rows, row: Int32[Array, ""]) -> Rule:
    """The rule of this row."""
    return batch.rule({name: entry(batch, ref, row) for name, ref in batch.settings.items()})


def noise_of(keys: Keys, count: int, row: Int32[Array, ""]) -> Noise:
    """The noise of this row, out of `count`."""
    key, place = split_index(row, count // keys.words.shape[0])
    return keys.noise(threefry, (keys.words[key, 0], keys.words[key, 1]), place)


def source_of(batch: Rows, row: Int32[Array, ""]) -> tuple[Int32[Array, ""], Array]:
    """The row of the scores to read, which is always in range, and whether the index given was."""
    if batch.source is None:
        return row, row >= 0
    source = entry(batch, batch.source, row)
    exists = (source >= 0) & (source < batch.scores.shape[0])
    return jnp.where(exists, source, 0), exists
