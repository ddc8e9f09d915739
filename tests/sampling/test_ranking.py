import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdecode as jd
from tests import oracle, rows


def reference_top_k(logits, k):
    """On the CPU, since on a GPU its order of -0 and +0 depends on the shape."""
    with jax.default_device(jax.devices("cpu")[0]):
        return lax.top_k(jnp.asarray(np.asarray(logits).astype(np.float32)), k)


def assert_top_k(backend, logits, k):
    values, indices = backend.top_k(logits, k)
    expected_values, expected_indices = reference_top_k(logits, k)
    assert (values.dtype, indices.dtype) == (logits.dtype, jnp.int32)
    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_array_equal(oracle.float64(values), expected_values)


@pytest.mark.parametrize(
    ("vocab", "k", "dtype"), [(5, 5, jnp.float16), (9001, 8, jnp.bfloat16), (6000, 20, jnp.float32)]
)
@pytest.mark.default_emitters
@pytest.mark.triton
def test_top_k_equals_lax(backend, vocab, k, dtype):
    assert_top_k(backend, rows.make(list(rows.KINDS), vocab, dtype), k)


@pytest.mark.parametrize(
    ("vocab", "k", "dtype"),
    [
        pytest.param(131072, 50, jnp.bfloat16, marks=pytest.mark.slow),
        (50257, 1, jnp.float16),
        (50257, 1000, jnp.float32),
    ],
)
@pytest.mark.heavy
def test_top_k_equals_lax_at_real_sizes(compiled, vocab, k, dtype):
    assert_top_k(compiled, rows.make(list(rows.KINDS) * 2, vocab, dtype), k)


def test_top_k_survives_a_wrong_guess_of_its_threshold(compiled):
    assert_top_k(compiled, rows.misleading(131072, [2, -2, -np.inf]), 1000)


def test_top_k_orders_nans_and_infinities_as_lax_does(backend):
    logits = np.array(rows.make(["wide"] * 4, 6000))
    logits[0, [5, 4000]], logits[1, 7], logits[2], logits[3] = np.nan, -np.nan, -np.inf, np.nan
    assert_top_k(backend, jnp.asarray(logits), 3)


@pytest.mark.default_emitters
def test_logprobs_match_the_oracle(compiled):
    kinds = ["peaked", "wide", "tied", "masked"] * 3
    logits = rows.make(kinds, 2000, jnp.bfloat16)
    each = rows.random_settings(len(kinds), names=["top_k"])
    wide = oracle.float64(logits)
    tokens = np.argsort(-wide, kind="stable")[np.arange(12), np.arange(12) * 3]
    for params, settings in [(None, [{}] * 12), (rows.stack(each), each)]:
        scored = compiled.logprobs(logits, tokens, params, top_n=4)
        for i, row in enumerate(wide):
            with np.errstate(divide="ignore"):
                expected = np.log(oracle.probabilities(row, **settings[i]))
            best = np.argsort(-row, kind="stable")[:4]
            np.testing.assert_allclose(scored.value[i], expected[tokens[i]], atol=1e-5)
            assert scored.rank[i] == 1 + (row > row[tokens[i]]).sum()
            np.testing.assert_allclose(scored.top_values[i], expected[best], atol=1e-5)
            np.testing.assert_array_equal(
                scored.top_tokens[i], np.where(expected[best] > -np.inf, best, -1)
            )


def test_logprobs_of_no_token_and_of_bad_ones():
    logits = jnp.array([[jnp.nan, 0], [0, 0], [jnp.nan, 0], [0, 0], [0, 0]])
    scored = jd.logprobs(logits, jnp.array([-1, -1, 1, 2, -2]))
    np.testing.assert_array_equal(scored.value, [0, 0, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(scored.rank, 0)
    assert scored.top_tokens.shape == (5, 0)
