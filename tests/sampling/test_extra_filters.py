import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.reductions import Columns
from jaxdecode.sampling import moments
from tests import oracle, references, rows

KEY = jax.random.key(0)
LOGITS = references.processor_inputs()[2]
SETTINGS = {"temperature": 1.6, "top_k": 9, "top_p": 0.95, "min_p": 0.03}
SETTINGS |= {"typical_p": 0.6, "epsilon": 0.05, "eta": 0.08}


@pytest.mark.parametrize("names", ["typical_p", "epsilon", "eta", " ".join(SETTINGS)])
def test_filters_equal_transformers(compiled, names):
    params = jd.SamplingParams(**{name: SETTINGS[name] for name in names.split()})
    expected = [oracle.probabilities(np.array(row)) for row in references.load("processors")[names]]
    np.testing.assert_allclose(compiled.softmax(LOGITS, params), expected, atol=1e-5)


def sigma_then_xtc(row, temperature, top_n_sigma, xtc_probability, xtc_threshold):
    keep = row >= row.max() - (top_n_sigma or np.inf) * row[np.isfinite(row)].std()
    probs = oracle.probabilities(row, temperature, keep)
    rest = np.where(probs > probs[probs >= xtc_threshold].min(initial=1), 0, probs)
    return (1 - xtc_probability) * probs + xtc_probability * rest / rest.sum()


@pytest.mark.heavy
def test_top_n_sigma_and_xtc_equal_their_definitions(compiled):
    logits = np.array(rows.make(["peaked", "masked", "wide", "peaked"], 700))
    names = "temperature", "top_n_sigma", "xtc_probability", "xtc_threshold"
    values = [
        (0.8, 1.0, 0.5, 0.05),
        (2.0, 1.5, 1.0, 0.1),
        (1.0, 2.0, 0.0, 0.01),
        (1.0, 0, 1.0, 0.9),
    ]
    settings = [dict(zip(names, row, strict=True)) for row in values]
    expected = [
        sigma_then_xtc(oracle.float64(row), **s) for row, s in zip(logits, settings, strict=True)
    ]
    np.testing.assert_allclose(compiled.softmax(logits, rows.stack(settings)), expected, atol=1e-5)
    shared = jd.SamplingParams(**settings[0])
    drawn = compiled.sample_from_probs(
        KEY, jax.nn.softmax(logits), shared, rows=np.zeros(20_000, int)
    )
    assert oracle.fit(drawn, expected[0]) > 1e-4


def test_the_kernels_take_a_floor(backend):
    logits, params = (
        rows.make(["peaked", "tied"], 500, jnp.bfloat16),
        jd.SamplingParams(epsilon=0.01),
    )
    probs = np.array([oracle.probabilities(row) for row in oracle.float64(logits)])
    kept = np.asarray(backend.filter_logits(logits, params), np.float32) > -np.inf
    np.testing.assert_array_equal(kept, probs >= 0.01)
    assert kept[[0, 1], backend.sample(KEY, logits, params)].all()


@pytest.mark.triton
@pytest.mark.parametrize(("dtype", "filters"), [(jnp.float32, []), (jnp.bfloat16, ["top_k"])])
def test_typical_sampling_keeps_the_oracles_set_and_draws_from_it(backend, dtype, filters):
    kinds = ["peaked", "wide", "tied", "masked", "infinite", "sorted", "far", "flat"]
    kinds = kinds[: 5 if backend.name == "mosaic" else 3] if backend.interpreted else kinds * 6
    logits = rows.make(kinds, 5001 if backend.interpreted else 30001, dtype)
    each = rows.random_settings(len(kinds), seed=4, names=["temperature", *filters])
    shares = np.resize([0.9, 0.2, 0.5, 0.0, 0.99], len(kinds))
    params = rows.stack([s | {"typical_p": share} for s, share in zip(each, shares, strict=True)])
    kept = oracle.float64(backend.filter_logits(logits, params)) > -np.inf
    for i, row in enumerate(oracle.float64(logits)):
        probs = oracle.probabilities(row, **each[i])
        sure, maybe = (oracle.typical(probs, shares[i], slack) for slack in (-1e-4, 1e-4))
        assert kept[i].any() and (kept[i] >= sure).all() and (kept[i] <= maybe).all(), (i, each[i])
    warm = [setting["temperature"] * (setting.get("top_k") != 1) for setting in each]
    expected = jd.sample(
        KEY,
        np.where(kept, logits, np.array(-np.inf, dtype)),
        jd.SamplingParams(temperature=warm),
        implementation="xla",
    )
    np.testing.assert_array_equal(backend.sample(KEY, logits, params), expected)


@pytest.mark.parametrize("way", [moments._in_one_pass, moments._in_three_passes])
def test_each_way_to_find_the_variance_is_exact_far_from_zero(way, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda each, **_: way(each))
    logits = np.array(rows.make(["wide", "masked", "peaked", "infinite"], 3000)) + np.float32(1000)
    found = moments.Moments.of(jnp.asarray(logits), Columns(3000, 2990))
    finite = [row[np.isfinite(row)] for row in oracle.float64(logits[:, :2990])]
    expected = [[len(row), row.max(), row.mean(), len(row) * row.var()] for row in finite]
    np.testing.assert_allclose(np.hstack(found), expected, rtol=2e-4)


def test_off_values_greedy_rows_and_bad_rows():
    logits = np.array(
        [[0.0, -30.0, 1.0], [1.0, 1.0, 0.0], [np.inf, 0, np.inf], [np.nan, 0, 0], [0, 0, 0]], "f4"
    )
    off = {"top_n_sigma": 0, "typical_p": 1, "epsilon": 0, "xtc_probability": 0}
    params = jd.SamplingParams(temperature=[1, 0, 1, 1, 1], eta=jnp.array([0, 0, 0, 0, 2.0]), **off)
    expected = [oracle.probabilities(logits[0]), [1, 0, 0], [0.5, 0, 0.5], *[[np.nan] * 3] * 2]
    np.testing.assert_allclose(jd.softmax(logits, params), expected, rtol=1e-5)


def test_a_trainer_scores_over_the_very_set_that_was_sampled_from(compiled):
    logits = jnp.log(jnp.array([[0.15, 0.5, 0.3, 0.05], [0.25] * 4, [jnp.nan] * 4]))
    params = jd.SamplingParams(temperature=0.9, top_p=0.8)
    drawn = compiled.sample_with_logprobs(KEY, logits, params, max_kept=3)
    assert drawn.kept.tolist() == [[1, 2, -1], [0, 1, -2], [-1] * 3]
    assert drawn.overflow.tolist() == [False, True, False]
    same = compiled.logprobs(logits, drawn.token, params, kept=drawn.kept)
    np.testing.assert_allclose(same.value, drawn.logprob, atol=1e-6)

    # The trainer's own top-p would keep token 3, and its token 0 is outside the set.
    trainer, tokens = logits.at[0, 3].set(0.0), jnp.array([0, 1, -1])

    def score(logits):
        scored = compiled.logprobs(logits, tokens, params, kept=drawn.kept, top_n=4)
        return scored.value.sum(), scored

    gradient, scored = jax.grad(score, has_aux=True)(trainer)
    probs = oracle.probabilities(oracle.float64(trainer[0]), 0.9, np.arange(4) < 3)
    np.testing.assert_allclose(scored.value, [np.log(probs[0]), -np.log(4), 0], atol=1e-6)
    np.testing.assert_allclose(
        gradient[::2], [(np.eye(4)[0] - probs) / 0.9, np.zeros(4)], atol=1e-6
    )
    assert scored.top_tokens[0].tolist() == [1, 2, 0, -1] and scored.rank[0] == 4
