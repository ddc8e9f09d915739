"""Inputs that have broken other decoders."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import oracle, rows

KEY = jax.random.key(0)
INF = np.inf


def params(*settings, joint=False):
    """A row for each setting, with all four compiled in so that tests share programs."""
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    return rows.stack([off | setting for setting in settings], joint)


FOUR_FILTERS = params({}, {"top_k": 3}, {"top_p": 0.9}, {"min_p": 0.1})


def four(row, dtype=jnp.float32):
    return jnp.asarray([row] * 4, dtype)


def kept_sets(backend, row, *settings, joint=False):
    settings += ({},) * (4 - len(settings))
    filtered = backend.filter_logits(four(row), params(*settings, joint=joint))
    return [set(np.flatnonzero(kept).tolist()) for kept in np.asarray(filtered) > -INF]


@pytest.mark.parametrize("spoil", [np.nan, -np.nan])
def test_a_nan_spoils_only_its_own_row(backend, spoil):
    logits = rows.make(["peaked"] * 4, 40001)
    clean = np.asarray(backend.sample(KEY, logits, FOUR_FILTERS))
    for row, column in [(0, 0), (1, 5), (2, 127), (3, 40000)][:: 2 if backend.interpreted else 1]:
        tokens = backend.sample(KEY, logits.at[row, column].set(spoil), FOUR_FILTERS)
        np.testing.assert_array_equal(tokens, np.where(np.arange(4) == row, -1, clean))


@pytest.mark.default_emitters
def test_invalid_rows_have_no_token_and_nan_probabilities(backend):
    logits = jnp.array([[-INF] * 4, [0, np.nan, 1, 2], [0, 0, 0, 99], [-INF] * 4])
    np.testing.assert_array_equal(backend.sample(KEY, logits, FOUR_FILTERS), [-1, -1, 3, -1])
    is_nan = np.isnan(backend.softmax(logits, FOUR_FILTERS))
    np.testing.assert_array_equal(is_nan.sum(1), [4, 4, 0, 4])


def test_bad_traced_settings_spoil_only_their_rows(backend):
    logits = four([0, 0, 0, 99])
    for name, values in [
        ("temperature", [-1, np.nan, INF, 1]),
        ("top_p", [-0.1, np.nan, 1.1, 1]),
        ("min_p", [-0.1, np.nan, 1.1, 0]),
    ]:
        bad = jd.SamplingParams(**vars(FOUR_FILTERS) | {name: jnp.array(values)})
        np.testing.assert_array_equal(backend.sample(KEY, logits, bad), [-1, -1, -1, 3])


@pytest.mark.default_emitters
def test_bad_probabilities_spoil_only_their_rows(backend):
    probs = jnp.array([[0, 0], [-0.1, 1], [np.nan, 1], [0, 1]])
    np.testing.assert_array_equal(backend.sample_from_probs(KEY, probs), [-1, -1, -1, 1])


def test_neighbouring_floats_are_told_apart(backend):
    row = [-INF, 1, np.nextafter(np.float32(1), np.float32(2)), -INF]
    sets = kept_sets(backend, row, {"top_k": 1}, {"top_k": 3}, {"top_p": 0.1}, {"top_k": 2})
    assert sets == [{2}, {1, 2}, {2}, {1, 2}]


@pytest.mark.parametrize("vocab", [1, 127, 40001, pytest.param(50257, marks=pytest.mark.slow)])
def test_the_last_token_of_a_ragged_vocabulary(backend, vocab):
    logits = jnp.full((4, vocab), -100.0).at[:, -1].set(-50)
    np.testing.assert_array_equal(backend.sample(KEY, logits, FOUR_FILTERS), vocab - 1)


def test_tiny_temperatures_in_float16(backend):
    logits = four([7, 9, 8], jnp.float16)
    cold = jd.SamplingParams(temperature=[0, 1e-8, 1e-4, 1e-38])
    np.testing.assert_array_equal(backend.sample(KEY, logits, cold), 1)
    np.testing.assert_array_equal(backend.softmax(logits, cold), [[0, 1, 0]] * 4)


def test_a_tiny_top_p_gives_the_best_token(backend):
    tiny = params(*[{"top_p": top_p} for top_p in (0, 1e-8, 0, 1e-8)])
    logits = rows.make(["wide", "wide", "ascending", "ascending"], 40001)
    np.testing.assert_array_equal(backend.sample(KEY, logits, tiny), logits.argmax(1))


def test_filters_that_are_off_keep_the_rarest_token(backend):
    settings = [{"top_k": k} for k in (0, -1, 4, 2**40)]
    assert kept_sets(backend, np.log([0.5, 0.3, 0.2, 1e-12]), *settings) == [{0, 1, 2, 3}] * 4


def test_greedy_takes_the_lowest_of_tied_maxima(backend):
    greedy = [{"top_k": 1}, {"temperature": 0}] * 2
    logits = jnp.zeros((4, 40001)).at[:, jnp.array([40000, 301, 300, 9000])].set(5)
    np.testing.assert_array_equal(backend.sample(KEY, logits, params(*greedy)), 300)
    assert kept_sets(backend, [0, 5, 5, 5], *greedy) == [{1}] * 4


def test_the_order_of_the_filters(backend):
    row, both = np.log([0.5, 0.3, 0.15, 0.05]), {"top_k": 2, "top_p": 0.6}
    sets = kept_sets(backend, row, {"temperature": 0.5, "top_p": 0.9}, both, {"min_p": 0.2})
    assert sets[:3] == [{0, 1}, {0}, {0, 1, 2}]
    assert kept_sets(backend, row, both, joint=True)[0] == {0, 1}


def test_bfloat16_logits_keep_their_tail(compiled):
    draws, expected = 400_000, 9.11e-4
    logits = jnp.array([[0, -7]], jnp.bfloat16)
    share = np.mean(compiled.sample(KEY, logits, rows=jnp.zeros(draws, jnp.int32)))
    assert abs(share - expected) < 4 * (expected / draws) ** 0.5


def test_extreme_random_bits_never_give_a_masked_token(backend, stuck_bits):
    vocab = 333 + stuck_bits % 2  # A shape of its own, so that the patched program is not reused.
    logits = jnp.full((4, vocab), -INF).at[:, 200].set(-3).at[:, 260].set(-4)
    assert set(backend.sample(KEY, logits, FOUR_FILTERS).tolist()) <= {200, 260}


def test_a_row_with_its_own_key_ignores_the_batch(compiled):
    kinds = list(rows.KINDS) * 2
    logits, each = rows.make(kinds, 40001), rows.random_settings(len(kinds))
    keys = jax.random.split(jax.random.key(0), len(kinds))
    together = compiled.sample(keys, logits, rows.stack(each))
    for chosen in np.random.default_rng(0).integers(len(kinds), size=(8, 4)):
        apart = compiled.sample(keys[chosen], logits[chosen], rows.stack([each[i] for i in chosen]))
        np.testing.assert_array_equal(apart, together[chosen])


def test_parameters_align_with_the_leading_axis(backend):
    logits, temperatures = rows.make(["wide"] * 16, 20).reshape(4, 4, 20), [0.5, 1, 2, 4]
    probs = backend.softmax(logits, jd.SamplingParams(temperature=temperatures))
    for i, j in np.ndindex(4, 4):
        expected = oracle.probabilities(oracle.float64(logits[i, j]), temperatures[i])
        np.testing.assert_allclose(probs[i, j], expected, rtol=1e-5)


def test_twenty_settings_take_one_trace(compiled):
    traces = []

    @jax.jit
    def step(params):
        traces.append(params)
        return compiled.sample(KEY, jnp.arange(4.0), params)

    for setting in rows.random_settings(18):
        step(jd.SamplingParams(**setting))
    step(jd.SamplingParams(temperature=0, top_k=np.int64(3), top_p=1, min_p=0))
    step(jd.SamplingParams(temperature=jnp.bfloat16(1), top_k=jnp.uint8(3), top_p=1, min_p=0))
    assert len(traces) == 1


def test_padding_columns_are_ignored(backend):
    logits = rows.make(["peaked"] * 4, 300, jnp.bfloat16)
    padded = jnp.pad(logits, ((0, 0), (0, 84)), constant_values=99).at[1, 300].set(jnp.nan)
    tokens = backend.sample(KEY, padded, FOUR_FILTERS, vocab_size=300)
    np.testing.assert_array_equal(tokens, jd.sample(KEY, logits, FOUR_FILTERS))
    probs = backend.softmax(padded, vocab_size=300)
    np.testing.assert_allclose(probs, jnp.pad(jd.softmax(logits), ((0, 0), (0, 84))), rtol=1e-5)
    np.testing.assert_array_equal(
        backend.top_k(padded, 5, vocab_size=300)[1], jd.top_k(logits, 5)[1]
    )


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(compiled):
    best = jnp.arange(16385, dtype=jnp.int32) * 7
    logits = jax.jit(lambda: jax.nn.one_hot(best, 131072, dtype=jnp.bfloat16) * 60)()
    np.testing.assert_array_equal(compiled.sample(KEY, logits, jd.SamplingParams(top_p=0.9)), best)
    np.testing.assert_array_equal(compiled.top_k(logits, 1)[1][:, 0], best)


def test_the_differences_from_vllm_are_as_the_docs_state():
    probs = jnp.array([0.5, 0.2, 0.12] + [0.02] * 9)
    assert (jd.renormalize(probs, jd.SamplingParams(min_p=0.1, top_p=0.8)) > 0).sum() == 3
    min_p_first = jd.renormalize(probs, jd.SamplingParams(min_p=0.1))
    assert (jd.renormalize(min_p_first, jd.SamplingParams(top_p=0.8)) > 0).sum() == 2
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    for claim in ("keeps 3 tokens here and 2 there", "in the output only", "breaks ties"):
        assert claim in page
