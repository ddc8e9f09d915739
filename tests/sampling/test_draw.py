"""Every sampler against the oracle's distribution, and the back ends against each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import oracle, rows

KEY = jax.random.key(0)
SIGNIFICANCE = 1e-4
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
# A kind of row and a setting for each route: accepted by bounds, counted up, out of rounds,
# shortlisted, bisected, tied.
ROUTES = [
    ("peaked", {}),
    ("peaked", {"temperature": 0.7, "top_p": 0.9}),
    ("peaked", {"temperature": 1.5, "top_p": 0.5}),
    ("sorted", {"top_p": 0.6}),
    ("wide", {"top_p": 0.02}),
    ("peaked", {"min_p": 0.05}),
    ("wide", {"min_p": 0.3, "top_p": 0.9}),
    ("peaked", {"top_k": 50, "top_p": 0.9}),
    ("tied", {"top_k": 20}),
    ("wide", {"top_k": 700, "top_p": 0.8, "min_p": 0.1}),
    ("zeros", {"top_k": 5}),
    ("masked", {"top_k": 50, "top_p": 0.95}),
    ("infinite", {"top_p": 0.9}),
]


def repeat(sampler, scores, params, draws=None):
    on_kernels = getattr(sampler, "keywords", {}).get("implementation") == "mosaic"
    draws = draws or (500_000 if on_kernels else 20_000)
    return sampler(KEY, scores, params, rows=jnp.zeros(draws, jnp.int32))


@pytest.mark.parametrize(("dtype", "joint"), [(jnp.float32, False), (jnp.bfloat16, True)])
@pytest.mark.heavy
def test_draws_have_the_oracles_distribution(compiled, dtype, joint):
    jax.config.update("jax_disable_most_optimizations", False)  # These draws outlast compiling.
    routes = [route for route in ROUTES if not joint or "top_k" in route[1]]
    for kind, setting in routes:
        logits = rows.make([kind], 1001 if compiled.name == "xla" else 9001, dtype)
        tokens = repeat(compiled.sample, logits, jd.SamplingParams(**OFF | setting, joint=joint))
        expected = oracle.probabilities(oracle.float64(logits[0]), **setting, joint=joint)
        assert oracle.fit(tokens, expected) > SIGNIFICANCE, (kind, setting)


@pytest.mark.parametrize("setting", [{}, {"top_p": 0.9}, {"temperature": 0.6, "min_p": 0.02}])
@pytest.mark.heavy
def test_draws_from_probabilities(compiled, setting):
    logits = oracle.float64(rows.make(["peaked"], 3000))
    probs = jnp.asarray(3 * oracle.probabilities(logits[0]), jnp.float32)[None]
    tokens = repeat(compiled.sample_from_probs, probs, jd.SamplingParams(**setting))
    assert oracle.fit(tokens, oracle.probabilities(logits[0], **setting)) > SIGNIFICANCE


def test_the_distribution_test_catches_a_planted_bias():
    logits = rows.make(["peaked"], 1001)
    tokens = repeat(jd.sample, logits, jd.SamplingParams(temperature=1.05))
    assert oracle.fit(tokens, oracle.probabilities(oracle.float64(logits[0]))) < SIGNIFICANCE


@pytest.mark.default_emitters
def test_a_draw_agrees_with_softmax_where_rounding_decides(compiled):
    """The mass above a token equals top_p, so it may stay or go, but in both calls alike."""
    logits = jnp.log(jnp.array([[0.5, 0.3, 0.15, 0.05]]))
    for top_p in (0.5, 0.8, 0.95):
        params = jd.SamplingParams(top_p=top_p)
        expected = oracle.float64(compiled.softmax(logits, params)[0])
        tokens = repeat(compiled.sample, logits, params)
        assert oracle.fit(tokens, expected / expected.sum()) > SIGNIFICANCE


@pytest.mark.gpu
def test_rare_tokens_are_drawn_at_their_true_rate():
    vocab, draws = 131072, 2_000_000
    logits = jnp.full((1, vocab), np.log(1e-8), jnp.float32).at[0, 0].set(0)
    rare = int((repeat(jd.sample, logits, None, draws) > 0).sum())
    expected = draws * vocab * 1e-8
    assert abs(rare - expected) < 4 * expected**0.5


@pytest.mark.parametrize(
    ("vocab", "dtype", "joint", "names"),
    [
        (9001, jnp.bfloat16, False, list(rows.CHOICES)),
        (8192, jnp.float32, True, ["top_k", "top_p"]),
        (301, jnp.float16, False, ["temperature"]),
    ],
)
def test_back_ends_draw_the_same_tokens(backend, vocab, dtype, joint, names):
    if backend.name == "xla":
        pytest.skip("the reference itself")
    kinds = list(rows.KINDS) * (2 if backend.interpreted else 200)
    logits = rows.make(kinds, vocab, dtype)
    params = rows.stack(rows.random_settings(len(kinds), names=names), joint)
    expected = jd.sample(KEY, logits, params, implementation="xla")
    assert (backend.sample(KEY, logits, params) != expected).sum() <= len(kinds) // 1000


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [
        (50257, jnp.bfloat16),
        (50257, jnp.float32),
        (128256, jnp.float16),
        (151936, jnp.bfloat16),
        (2**20 + 1, jnp.bfloat16),
    ],
)
def test_back_ends_agree_on_real_vocabulary_sizes(vocab, dtype):
    logits = rows.make(list(rows.KINDS), vocab, dtype)
    source = np.arange(2000) % len(logits)
    params = rows.stack(rows.random_settings(len(source)))
    xla, mosaic = (
        jd.sample(KEY, logits, params, rows=source, implementation=name)
        for name in ("xla", "mosaic")
    )
    assert (xla != mosaic).sum() <= 2


def test_shared_rows_equal_copied_rows(backend):
    logits, source = rows.make(["peaked", "wide", "tied"], 300), np.array([[2, 0], [0, 1]])
    for params in (None, jd.SamplingParams(temperature=[0.5, 2.0])):
        shared = backend.sample(KEY, logits, params, rows=source)
        np.testing.assert_array_equal(shared, jd.sample(KEY, logits[source], params))


def test_a_traced_row_out_of_range_gives_no_token(backend):
    logits = jnp.eye(2) * 100
    tokens = backend.sample(KEY, logits, rows=jnp.array([1, 2, -1, 0]))
    np.testing.assert_array_equal(tokens, [1, -1, -1, 0])


def test_rows_index_the_first_axis_of_deeper_logits():
    logits = rows.make(["wide"] * 6, 50).reshape(3, 2, 50)
    source = np.array([2, 2, 0, 1])
    np.testing.assert_array_equal(
        jd.sample(KEY, logits, rows=source), jd.sample(KEY, logits[source])
    )


def test_rows_that_share_a_key_fold_in_their_index(compiled):
    logits = jnp.zeros((3, 4, 1000))
    keys = jax.random.split(jax.random.key(0), 3)
    folded = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))(keys, jnp.arange(4))
    tokens = compiled.sample(keys, logits)
    np.testing.assert_array_equal(tokens, compiled.sample(folded, logits))
    assert len(np.unique(tokens)) > 9


def test_every_kind_of_key_works():
    logits = jnp.zeros((64, 1000))
    raw = jax.random.PRNGKey(0)
    np.testing.assert_array_equal(jd.sample(raw, logits), jd.sample(KEY, logits))
    per_row = jd.sample(jax.random.split(raw, 64), logits)
    np.testing.assert_array_equal(
        per_row, jd.sample(jax.random.split(jax.random.key(0), 64), logits)
    )
    assert len(np.unique(jd.sample(jax.random.key(0, impl="rbg"), logits))) > 55


@pytest.mark.default_emitters
def test_sample_with_logprobs_scores_its_own_draw(compiled):
    kinds = list(rows.KINDS) * 2
    each = rows.random_settings(len(kinds), names=["temperature", "top_k"])
    logits = rows.make(kinds, 700).at[-1, 3].set(jnp.nan)
    drawn = compiled.sample_with_logprobs(KEY, logits, rows.stack(each))
    np.testing.assert_array_equal(drawn.token, compiled.sample(KEY, logits, rows.stack(each)))
    assert (drawn.token[-1], drawn.logprob[-1], drawn.raw_logprob[-1]) == (-1, 0, 0)
    for i, row in enumerate(oracle.float64(logits[:-1])):
        token = int(drawn.token[i])
        filtered, raw = oracle.probabilities(row, **each[i]), oracle.probabilities(row)
        np.testing.assert_allclose(drawn.logprob[i], np.log(filtered[token]), atol=1e-4)
        np.testing.assert_allclose(np.exp(drawn.raw_logprob[i]), raw[token], 1e-4, 1e-30)
