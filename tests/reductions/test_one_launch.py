"""The kernels that replace runs of small operations, against those operations in XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.contract.layer_caches import KeysAndValues
from jaxdecode.processors.trie import Trie
from jaxdecode.speculative.paths import match_paths
from jaxdecode.speculative.verdict import Limits
from tests import toys

pytestmark = pytest.mark.parametrize("backend", ["mosaic"], indirect=True)


def assert_same(found, expected):
    def same(found, expected):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-5)

    jax.tree.map(same, found, expected)


def test_a_beam_step_with_stops_bad_settings_and_requests_that_are_done(backend):
    params = jd.BeamParams(
        eos=[[0, -1], [0, 1], [2, -1], [0, -1]],
        length_penalty=jnp.array([0.7, 1, np.nan, 0]),
        early_stopping=["never", True, False, False],
        diversity_rate=[0, -0.5, 0, 0],
        budget=[9, 9, 9, 1],
    )
    history = jax.tree.map(lambda x: x.reshape(4, 3, *x.shape[1:]), jd.history_init([[0]] * 12, 1))
    options = {"processors": [jd.StopSequences([[3]])], "history": history}
    state, rng = jd.beam_init(4, 3, 3), np.random.default_rng(0)
    for _ in range(3):
        logits = jnp.float32(rng.normal(size=(4, 3, 7)))
        found = backend.beam_step(state, logits, params, **options)
        state, info = jd.beam_step(state, logits, params, **options, implementation="xla")
        # What an empty place of the pool holds is arbitrary.
        assert_same(*((x.scores, x.steps, x._history, y) for x, y in (found, (state, info))))
        assert_same(jd.beam_finalize(found[0], params), jd.beam_finalize(state, params))
    assert state.steps.tolist()[2:] == [1, 1] and state.steps[0] > 1


@pytest.mark.parametrize("is_shared", [False, True])
def test_accepting_paths(backend, is_shared):
    rng, batch, nodes = np.random.default_rng(0), 12 if backend.interpreted else 500, 12
    paths = np.full((1 if is_shared else batch, nodes, 5), -1, np.int32)
    for seed, row in enumerate(paths):
        own = np.asarray(jd.Tree.from_choices(toys.random_choices(nodes, seed, 4)).paths)
        row[rng.permutation(nodes)[: len(own)], : own.shape[1]] = own
    paths[1:2] = -1
    drafts, targets = jnp.int32(
        rng.choice([-1, 0, 1, 2], (2, batch, nodes), p=[0.05, 0.7, 0.2, 0.05])
    )
    each = rng.integers(-1, 5, (batch, 2)), rng.integers(0, 9, batch)
    given = drafts, targets, jnp.asarray(paths), Limits.of(*((2, 4) if is_shared else each))
    assert "jaxdecode_accept" in str(jax.make_jaxpr(lambda: match_paths(*given, "mosaic"))())
    assert_same(match_paths(*given, "mosaic"), expected := match_paths(*given, "xla"))
    assert len(np.unique(expected.length)) > 2


def test_a_trie_under_vmap(backend, pretend_gpu):
    rng, words = np.random.default_rng(0), 1100
    items = rng.integers(32 * words, size=(40_000, 3))  # The root's children take three rounds.
    items[:300, 0], items[::7, 2] = items[0, 0], -1
    count = 5 if backend.interpreted else 400
    texts = np.int32(items[np.r_[0, items[:, 0].argmin(), items[:, 0].argmax(), 1:count]])
    texts[3::4, 1:], texts[4::4, 1], texts[5::4] = -1, 0, -1
    trie = jax.device_put(Trie.of(items))

    def follow(text):
        walk = trie.walk(text[None])
        return walk, trie.bitmask(jnp.where(text[1] == 0, -1, walk.nodes), words)

    expected = jax.vmap(lambda text: trie._walk(text[None]))(texts)
    nodes = jnp.where(texts[:, 1] == 0, -1, expected.nodes[:, 0])
    pretend_gpu(9)
    assert "jaxdecode_bitmask" in str(jax.make_jaxpr(jax.vmap(follow))(texts))
    walk, bitmask = jax.jit(jax.vmap(follow))(texts)
    jax.tree.map(np.testing.assert_array_equal, walk, expected)
    np.testing.assert_array_equal(bitmask[:, 0], trie._bitmask(nodes, words))


def test_a_draw_with_its_threshold_is_the_draw_and_the_threshold(backend):
    count, vocab = (8, 300) if backend.interpreted else (600, 50257)
    rng, key = np.random.default_rng(0), jax.random.key(0)
    logits = jnp.bfloat16(rng.normal(0, 3, (count, vocab))).at[1, 5].set(np.nan)
    settings = {"top_p": [0.05, 0.9, 0.5, 1, 0.8], "temperature": [1, 2, 0.7, 1, 1, 0, 1.5]}
    for more in ({}, {"top_k": [0, 0, 20], "min_p": [0, 0.01]})[: 2 - backend.interpreted]:
        params = jd.SamplingParams(**{k: np.resize(v, count) for k, v in (settings | more).items()})
        drawn = backend.sample_with_logprobs(key, logits, params)
        np.testing.assert_array_equal(drawn.token, backend.sample(key, logits, params))
        expected = jd.logprobs(logits, drawn.token, params, implementation="xla").value
        np.testing.assert_allclose(drawn.logprob, expected, atol=1e-4)


@pytest.mark.parametrize("dtype, beams, size", [("bfloat16", 3, 64), ("float32", 2, 16)])
def test_beams_get_their_parents_entries_also_in_a_ring(backend, pretend_gpu, dtype, beams, size):
    rng, room = np.random.default_rng(0), 32
    batch, heads = (4, (1, 2)) if backend.interpreted else (200, (3, 2))
    lengths = np.repeat(np.resize([13, 75, 0, 32, 41], (batch, 1)), beams, axis=1)
    parents = rng.integers(beams, size=lengths.shape)
    parents[1] = np.roll(np.arange(beams), 1)  # Moved twice, these would end up elsewhere.
    common = rng.integers(lengths[:, :1] + 1)
    common[1] = 3
    agreed = np.where(parents == np.arange(beams), lengths, common)
    # The last token that each entry held. Beams hold the same where that is a common one.
    tokens = lengths[:, :1] - 1 - (lengths[:, :1] - 1 - np.arange(room)) % room
    whole = rng.normal(size=(2, batch, beams, *heads, room, size))
    whole = np.where((tokens < common)[:, None, None, None, :, None], whole[:, :, :1], whole)
    cache = KeysAndValues(*jnp.asarray(whole, dtype).reshape(2, batch * beams, *whole.shape[3:]))
    given = cache, *jnp.int32([parents, agreed, lengths])
    pretend_gpu(9)
    assert "jaxdecode_reorder" in str(jax.make_jaxpr(KeysAndValues.follow)(*given))
    rows = (beams * np.arange(batch)[:, None] + parents).ravel()
    found = jax.jit(KeysAndValues.follow)(*given)
    assert_same(found, jax.tree.map(lambda old: np.asarray(old)[rows], cache))


@pytest.mark.parametrize("check_vma", [False, True])
def test_reordering_traces_under_shard_map(backend, pretend_gpu, check_vma):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data"), "check_vma": check_vma}
    follow = jax.jit(jax.shard_map(KeysAndValues.follow, mesh=mesh, **specs))
    cache, beams = KeysAndValues(*np.zeros((2, 6, 1, 1, 64, 64), "f4")), np.zeros((2, 3), "i4")
    pretend_gpu(9)
    traced = follow.trace(cache, beams, beams, beams)
    assert ("jaxdecode_reorder" in str(traced.jaxpr)) != check_vma
    assert traced.out_info.keys.shape == cache.keys.shape
