"""Every filter against the float64 oracle."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdecode as jd
from tests import oracle, rows

BATCH = 6
BATCHES = st.lists(
    st.tuples(st.sampled_from(list(rows.KINDS)), rows.SETTINGS), min_size=BATCH, max_size=BATCH
)


def assert_filtered(logits, each, joint, keep=None, probs=None):
    """Checks a kept set, or probabilities, of every row."""
    for i, (row, setting) in enumerate(zip(logits, each, strict=True)):
        sure, maybe = (oracle.kept(row, **setting, joint=joint, slack=s) for s in (-2e-5, 2e-5))
        if keep is None:
            chosen = sure | (maybe & (probs[i] > 0))
        else:
            chosen = keep[i]
            assert (chosen >= sure).all() and (chosen <= maybe).all(), (i, setting)
        assert row[chosen].min() > row[~chosen].max(initial=-np.inf) or chosen.sum() == 1
        if probs is not None:
            expected = oracle.probabilities(row, setting.get("temperature", 1), keep=chosen)
            np.testing.assert_allclose(probs[i], expected, 2e-4, 1e-30, err_msg=f"{i} {setting}")


@pytest.mark.parametrize(
    ("vocab", "dtype", "joint"),
    [
        (300, jnp.float32, False),
        pytest.param(9001, jnp.bfloat16, False, marks=pytest.mark.slow),
        (12288, jnp.float16, True),
    ],
)
def test_softmax_matches_the_oracle(backend, vocab, dtype, joint):
    @settings(max_examples=3 if backend.interpreted else 60)
    @given(BATCHES, st.integers(0, 1000))
    def check(batch, seed):
        kinds, each = zip(*batch, strict=True)
        logits = rows.make(kinds, vocab, dtype, seed)
        probs = backend.softmax(logits, rows.stack(each, joint))
        assert probs.dtype == jnp.float32
        assert_filtered(oracle.float64(logits), each, joint, probs=np.asarray(probs))

    check()


@pytest.mark.parametrize(
    ("vocab", "dtype", "joint"),
    [
        (50257, jnp.float32, False),
        pytest.param(131072, jnp.bfloat16, False, marks=pytest.mark.slow),
        (40001, jnp.float16, True),
    ],
)
@pytest.mark.heavy
def test_filter_logits_keeps_the_oracles_set(compiled, vocab, dtype, joint):
    @settings(max_examples=25)
    @given(BATCHES, st.integers(0, 1000))
    def check(batch, seed):
        kinds, each = zip(*batch, strict=True)
        logits = rows.make(kinds, vocab, dtype, seed)
        filtered = compiled.filter_logits(logits, rows.stack(each, joint))
        assert filtered.dtype == dtype
        logits, filtered = oracle.float64(logits), oracle.float64(filtered)
        keep = filtered > -np.inf
        np.testing.assert_array_equal(filtered[keep], logits[keep])
        assert_filtered(logits, each, joint, keep=keep)

    check()


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_each_filter_alone(backend, name):
    kinds = list(rows.KINDS)[:: 3 if backend.interpreted else 1]
    each = rows.random_settings(len(kinds), seed=3, names=[name])
    logits = rows.make(kinds, 5000)
    probs = np.asarray(backend.softmax(logits, rows.stack(each)))
    assert_filtered(oracle.float64(logits), each, False, probs=probs)


@pytest.mark.parametrize("setting", [{"top_p": 0.8}, {"top_k": 7000, "top_p": 0.9}])
@pytest.mark.default_emitters
def test_a_wrong_guess_of_the_threshold_is_put_right(backend, setting):
    logits = rows.misleading(20480 if backend.interpreted else 65536, [2, -2, -np.inf])
    keep = np.asarray(backend.filter_logits(logits, jd.SamplingParams(**setting))) > -np.inf
    assert_filtered(oracle.float64(logits), [setting] * 3, False, keep=keep)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("vocab", "dtype", "setting"),
    [
        (131072, jnp.bfloat16, {"top_p": 0.9}),
        (151936, jnp.float32, {"top_k": 3000, "top_p": 0.95}),
        (70001, jnp.float32, {"typical_p": 0.8}),
    ],
)
def test_the_multiprocessors_that_share_a_row_do_not_change_its_result(vocab, dtype, setting):
    """Smaller batches give a row more of them."""
    logits = rows.make(["wide", "peaked", "tied", "far", "sorted", "flat"] * 11, vocab, dtype)
    params = jd.SamplingParams(**setting)

    def results(count):
        drawn = jd.sample(jax.random.key(0), logits[:count], params)
        return jd.softmax(logits[:count], params), drawn

    alone = results(66)
    if "typical_p" not in setting:
        assert_filtered(
            oracle.float64(logits[:6]), [setting] * 6, False, probs=np.asarray(alone[0])
        )
    for count in (6, 24, 64):
        for shared, expected in zip(results(count), alone, strict=True):
            np.testing.assert_array_equal(shared, expected[:count])


@pytest.mark.parametrize(
    ("dtype", "names"), [(jnp.float32, list(rows.CHOICES)), (jnp.bfloat16, ["top_p", "min_p"])]
)
@pytest.mark.default_emitters
@pytest.mark.triton
def test_renormalize_matches_the_oracle(backend, dtype, names):
    kinds = ["peaked", "wide", "flat", "tied", "sorted", "masked"] * (
        1 if backend.interpreted else 8
    )
    each = rows.random_settings(len(kinds), names=names)
    probs = np.stack([oracle.probabilities(row) for row in oracle.float64(rows.make(kinds, 6001))])
    probs = jnp.asarray(probs.astype(dtype))
    with np.errstate(divide="ignore"):
        logits = np.log(oracle.float64(probs))
    assert_filtered(
        logits, each, False, probs=np.asarray(backend.renormalize(probs, rows.stack(each)))
    )


@pytest.mark.default_emitters
def test_entropy_matches_the_oracle(compiled):
    kinds = list(rows.KINDS) * 3
    logits, params = rows.make(kinds, 3000), rows.stack(rows.random_settings(len(kinds)))
    probs = oracle.float64(compiled.softmax(logits, params))
    expected = -(probs * np.log(np.where(probs > 0, probs, 1))).sum(1)
    np.testing.assert_allclose(compiled.entropy(logits, params), expected, atol=2e-5)
    raw = [oracle.probabilities(row) for row in oracle.float64(logits)]
    expected = [-(p[p > 0] * np.log(p[p > 0])).sum() for p in raw]
    np.testing.assert_allclose(compiled.entropy(logits), expected, atol=2e-5)


def test_min_p_is_exact_at_a_temperature_finer_than_the_floats(compiled):
    logits = jnp.array([1.0, np.nextafter(np.float32(1), np.float32(0))])
    # The second token has e^-1 of the first one's probability.
    params = jd.SamplingParams(temperature=2.0**-24, min_p=[0.5, 0.3])
    probs = compiled.softmax(jnp.stack([logits, logits]), params)
    np.testing.assert_array_equal(probs > 0, [[True, False], [True, True]])


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_filters_work_in_each_variant(self):
        kinds = list(rows.KINDS)
        logits, each = rows.make(kinds, 300), rows.random_settings(len(kinds))
        probs = self.variant(jd.softmax)(logits, rows.stack(each))
        keep = self.variant(jd.filter_logits)(logits, rows.stack(each)) > -np.inf
        assert_filtered(oracle.float64(logits), each, False, np.asarray(keep), np.asarray(probs))
