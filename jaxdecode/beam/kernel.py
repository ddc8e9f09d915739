"""A step's arrays as the kernel that merges its candidates takes them."""

from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode._core.pytrees import replace
from jaxdecode._core.stopping import as_eos
from jaxdecode.beam.params import BeamParams, Settings
from jaxdecode.beam.state import BeamInfo, BeamState, Links


def merge(
    kernel: ModuleType,
    state: BeamState,
    params: BeamParams,
    logprobs: Float32[Array, "batch beams count"],
    tokens: Int32[Array, "batch beams count"],
    stops: Bool[Array, "batch beams count"] | None,
) -> tuple[BeamState, BeamInfo]:
    """For one group with a pool."""
    # A setting that requests share is left as one entry, since each broadcast would be a launch.
    settings = Settings(
        as_eos(params.eos), *(jnp.ravel(getattr(params, name)) for name in Settings._fields[1:])
    )
    offered = kernel.Offered(logprobs, tokens, None if stops is None else stops.astype(jnp.int32))
    pool, layout = jax.tree.flatten(state._pool)
    new, links, history = kernel.merge(
        kernel.Beams(state.scores, state.steps, state.done, pool),
        jax.tree.map(lambda part: lax.collapse(part, 1), offered),
        settings,
        lax.collapse(state._history, 2),
    )
    state = replace(
        state,
        scores=new.scores,
        steps=new.steps,
        done=new.done,
        _history=history.reshape(state._history.shape),
        _pool=jax.tree.unflatten(layout, new.pool),
    )
    return state, BeamInfo(**Links(*links)._asdict(), done=new.done)
