import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.beam import ranking


@pytest.mark.parametrize("way", [ranking._by_pairs, ranking._by_top_k])
def test_each_way_to_rank_is_a_stable_sort(way):
    values = np.array([-np.inf, -1.5, -0.0, 0.0, 2.0], np.float32)
    keys = np.random.default_rng(0).choice(values, (50, 24))
    order = jax.jit(jax.vmap(lambda row: way(row, 20, jnp.arange(24))))(jnp.asarray(keys))
    np.testing.assert_array_equal(order, np.argsort(-keys, kind="stable")[:, :20])


def test_no_candidate_is_taken_twice_under_a_diversity_rate():
    """A key that is computed twice, once with a fused multiply-add, can outrank itself."""
    rng, state = np.random.default_rng(0), jd.beam_init(200, 8, 3)
    params = jd.BeamParams(diversity_rate=rng.uniform(-1, 1, 200).astype(np.float32))
    for logits in rng.integers(0, 4, (3, 200, 8, 9)).astype(np.float32):
        state, info = jd.beam_step(state, jnp.asarray(logits), params, implementation="xla")
        for links in zip(info.parents.tolist(), info.tokens.tolist(), strict=True):
            assert len(set(zip(*links, strict=True))) == 8
