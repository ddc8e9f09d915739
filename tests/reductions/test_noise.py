import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.reductions.noise import gumbel, uniform
from pallas_kernels.threefry import threefry


def test_threefry_equals_jax():
    key, numbers = jax.random.key(12345678901), jnp.arange(100, dtype=jnp.uint32)
    expected = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, numbers))
    ours = threefry(tuple(jax.random.key_data(key)), (jnp.uint32(0), numbers))
    np.testing.assert_array_equal(jnp.stack(ours, 1), expected)


def test_gumbel_is_accurate_far_into_the_winning_tail():
    """A token of probability p wins when its uniform is below about p."""
    high = np.unique(np.r_[0, np.geomspace(1, 0.99 * 2**32, 5000)].astype(np.uint32))
    low = np.full_like(high, 2**20)
    exact = (high + (low + 0.5) / 2**32) / 2**32
    expected = -np.log(-np.log1p(-exact))
    assert expected[0] > -np.log(1e-12)
    np.testing.assert_allclose(
        gumbel(uniform(jnp.asarray(high), jnp.asarray(low))), expected, atol=1e-5
    )


def test_gumbel_is_finite_at_both_ends():
    ends = jnp.array([0, 2**32 - 1], jnp.uint32)
    assert np.isfinite(gumbel(uniform(ends, ends))).all()
