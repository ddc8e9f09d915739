"""One step of stochastic beam search (Kool et al., 2019), which samples without replacement.

Give every whole sequence Gumbel noise on top of its log-probability, and the best few are such a
sample. A prefix's score is the greatest among its sequences. That can be drawn from the top down,
so a beam search on these scores finds them exactly.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, PRNGKeyArray

from jaxdecode.beam.ranking import keep_best
from jaxdecode.beam.state import BeamInfo, BeamState, Drawn, Links
from jaxdecode.beam.step import advance
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.ranking import top_k


def best_children(
    keys: PRNGKeyArray,
    logprobs: Float32[Array, "batch beams vocab"],
    implementation: Implementation | None,
) -> tuple[Float32[Array, "batch beams count"], Int32[Array, "batch beams count"]]:
    """Each beam's greatest sums of a log-probability and noise, and their tokens."""

    def noise(key: PRNGKeyArray) -> Float32[Array, "beams vocab"]:
        # In the usual mode, noise stops at 16.6 and so rare tokens win too seldom.
        return jax.random.gumbel(key, logprobs.shape[1:], jnp.float32, mode="high")

    perturbed = logprobs + jax.vmap(noise)(keys)
    return top_k(perturbed, min(logprobs.shape[1:]), implementation=implementation)


def choose(
    state: BeamState,
    noisy: Float32[Array, "beams count"],
    children: Links,
    endings: Int32[Array, "beams count"],
    budget: Int32[Array, ""],
) -> tuple[BeamState, BeamInfo]:
    """Keeps one request's best children. `endings` is the `FinishReason` that each would have."""
    assert state._drawn is not None
    gumbels, reasons = state._drawn
    is_live, is_first = state.scores > -jnp.inf, jnp.indices(noisy.shape, jnp.int32)[1] == 0
    failed = (is_live & (reasons == 0) & ~(noisy[:, 0] > -jnp.inf)).any() | (budget <= 0)
    # A beam's best child takes over its score, and the others are truncated to lie below that.
    totals = state.scores[:, None] + noisy
    gaps = noisy - noisy[:, :1]
    truncated = -jnp.logaddexp(-gumbels[:, None], jnp.log(-jnp.expm1(gaps)) - totals)
    # A sequence that has ended is its own only child.
    has_ended = (reasons != 0)[:, None]
    exists = is_live[:, None] & jnp.where(has_ended, is_first, noisy > -jnp.inf) & ~failed
    scores = jnp.where(exists, jnp.where(has_ended, gumbels[:, None], truncated), -jnp.inf)
    links = children._replace(
        tokens=jnp.where(has_ended, -1, children.tokens),
        logprobs=jnp.where(has_ended, 0, children.logprobs),
    )
    sums = jnp.where(exists, state.scores[:, None] + links.logprobs, -jnp.inf)
    candidates = scores, jnp.where(has_ended, reasons[:, None], endings), sums, links
    gumbels, reasons, sums, links = keep_best(
        scores.ravel(), len(sums), jax.tree.map(jnp.ravel, candidates)
    )
    done = ((reasons != 0) | (sums == -jnp.inf)).all() | (state.steps + 1 >= budget)
    return advance(state, sums, links, done, _drawn=Drawn(gumbels, reasons))
