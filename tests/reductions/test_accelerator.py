"""XLA's routes for accelerators, against the step-by-step ones that a CPU takes."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.reductions.xla import control
from tests import rows
from tests.meshes import mesh_of, place

KEY = jax.random.key(0)


@pytest.fixture
def draw_on(monkeypatch):
    def draw(accelerator, logits, params):
        monkeypatch.setattr(control, "on_accelerator", lambda: accelerator)
        jax.clear_caches()
        return np.asarray(jd.sample(KEY, logits, params, implementation="xla"))

    yield draw
    jax.clear_caches()


@pytest.mark.heavy
@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_fixed_sequence_draws_the_tokens_of_the_steps(draw_on, is_sharded):
    if is_sharded and jax.default_backend() != "cpu":
        pytest.skip("the mesh is of CPU devices")
    kinds = list(rows.KINDS) * (8 if is_sharded else 60)
    logits = np.asarray(rows.make(kinds, 1000).at[0, 5].set(jnp.nan))
    params = rows.stack(rows.random_settings(len(kinds)), joint=is_sharded)
    placed = place(logits, mesh_of(2, 4)) if is_sharded else logits
    np.testing.assert_array_equal(draw_on(True, placed, params), draw_on(False, logits, params))


@pytest.mark.parametrize("top_k", [None, np.resize([0, 50], 200)])
def test_usual_rows_never_reach_the_steps(draw_on, monkeypatch, top_k):
    module = importlib.import_module("jaxdecode.reductions.xla.draw")
    monkeypatch.setattr(module, "_draw_in_steps", lambda group, noise, wanted: -wanted.astype(int))
    params = jd.SamplingParams(top_k=top_k, top_p=0.9, min_p=0.001)
    assert (draw_on(True, rows.make(["peaked"] * 200, 1001), params) >= 0).all()


@pytest.mark.heavy
def test_a_shortlist_of_many_wide_rows_draws_the_tokens_of_the_steps(draw_on):
    kinds = list(rows.KINDS) * 8
    # In the first row, more tokens tie for best than a shortlist holds.
    logits = rows.make(kinds, 9001).at[0, 100::77].set(1e3).at[0, :100].set(0)
    temperature, top_k = np.resize([0, 1, 0.7], len(kinds)), np.resize([0, 50, 1, 9], len(kinds))
    params = jd.SamplingParams(temperature=temperature, top_k=top_k)
    assert len(kinds) >= 32
    np.testing.assert_array_equal(draw_on(True, logits, params), draw_on(False, logits, params))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 33])
def test_an_unstable_top_k_is_exact_on_rows_that_are_mostly_masked(count):
    logits = np.full((count, 131072), -np.inf, np.float32)
    logits[:, [0, 5, 70000, 131071]], logits[1, 9], logits[2] = [3, 2, 1, 0], np.nan, np.nan
    params = jd.SamplingParams(top_k=3, top_p=0.95)
    probs = np.asarray(jd.softmax(logits, params, implementation="xla"))
    assert np.flatnonzero(probs[0]).tolist() == [0, 5, 70000] and np.isnan(probs[1:3]).all()
    assert jd.sample(KEY, logits, params, implementation="xla")[1:3].tolist() == [-1, -1]
