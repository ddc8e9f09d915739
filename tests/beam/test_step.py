import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxdecode as jd
from tests import rows
from tests.beam import oracle

INF = np.inf


def run(backend, logits_after, state, params, steps, **options):
    """Steps a search from the host. `logits_after(request, tokens)` gives a beam's logits."""
    batch, width = state.scores.shape
    sequences, infos = [[[]] * width for _ in range(batch)], []
    for _ in range(steps):
        logits = [
            [logits_after(i, tokens) for tokens in beams] for i, beams in enumerate(sequences)
        ]
        state, info = backend.beam_step(state, jnp.asarray(np.array(logits)), params, **options)
        links = zip(sequences, info.parents.tolist(), info.tokens.tolist(), strict=True)
        sequences = [[[*old[p], t] for p, t in zip(*new, strict=True)] for old, *new in links]
        infos.append(info)
    return state, infos


def random_logits(vocab, seed=0, dtype=np.float32):
    """Every sequence has logits of its own, which favour the first few tokens and ban some."""

    def logits_after(request, tokens):
        rng = np.random.default_rng([seed, request, zlib.crc32(str(tokens).encode())])
        logits = rng.normal(0, 1.5, vocab) + np.log(vocab) * (np.arange(vocab) < 6)
        return np.where((rng.random(vocab) < 0.1) & (np.arange(vocab) > 0), -INF, logits).astype(
            dtype
        )

    return logits_after


def constant(probabilities, batch=1, width=2):
    with np.errstate(divide="ignore"):
        return jnp.asarray(np.tile(np.log(probabilities), (batch, width, 1)), jnp.float32)


REQUEST = st.fixed_dictionaries(
    {
        "eos": st.lists(st.integers(-1, 4), min_size=3, max_size=3),
        "penalty": st.sampled_from([1.0, -1.0, 0.0, 0.6, 2.0]),
        "mode": st.integers(0, 2),
        "diversity": st.sampled_from([0.0, 0.0, 0.4, -0.3]),
        "steps": st.sampled_from([6, 6, 1, 4]),
    }
)


@pytest.mark.parametrize(
    ("width", "vocab", "pool", "dtype"),
    [
        (1, 7, True, np.float32),
        pytest.param(3, 1301, True, jnp.bfloat16, marks=pytest.mark.slow),
        (3, 9, False, np.float32),
        (8, 5, True, np.float32),
        (128, 6, True, np.float32),
        pytest.param(128, 300, False, np.float32, marks=pytest.mark.slow),
    ],
)
def test_requests_with_mixed_settings_match_the_oracle(backend, width, vocab, pool, dtype):
    if backend.interpreted and width > 3:
        pytest.skip("too slow to interpret")

    @settings(max_examples=2 if backend.interpreted or width > 8 else 25)
    @given(st.lists(REQUEST, min_size=3, max_size=3), st.integers(0, 1000))
    def check(requests, seed):
        names = {"eos": "eos", "length_penalty": "penalty", "early_stopping": "mode"}
        names |= {"diversity_rate": "diversity", "budget": "steps"}
        params = jd.BeamParams(**{a: [each[b] for each in requests] for a, b in names.items()})
        logits_after, gaps = random_logits(vocab, seed, dtype), []
        searches = [
            oracle.search(lambda s, i=i: logits_after(i, s), width, pool=pool, gaps=gaps, **each)
            for i, each in enumerate(requests)
        ]
        assume(not any(0 < gap < 3e-6 for gap in gaps))  # Else float32 rounding decides.
        state, _ = run(backend, logits_after, jd.beam_init(3, width, 6, pool=pool), params, 6)
        beams = jd.beam_finalize(state, params)
        assert state.done.all()
        for i, (each, expected) in enumerate(zip(requests, searches, strict=True)):
            oracle.assert_beams(beams, i, expected)
            lengths = np.maximum(np.asarray(beams.lengths[i]), 1.0)
            scores = np.asarray(beams.logprobs[i]).sum(1) / lengths ** each["penalty"]
            np.testing.assert_allclose(
                scores[: len(expected)], [s for s, _ in expected], 1e-4, 1e-5
            )

    check()


@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [(50257, jnp.bfloat16), pytest.param(131072, jnp.float32, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("width", [4, 128])
@pytest.mark.heavy
def test_every_kind_of_row_at_real_sizes(compiled, vocab, dtype, width):
    logits = rows.make(list(rows.KINDS), vocab, dtype)
    state = jd.beam_init(len(logits), width, 2)
    _, info = compiled.beam_step(state, jnp.repeat(logits[:, None], width, 1))
    for i, row in enumerate(np.asarray(logits).astype(np.float64)):
        best = np.argsort(-row, kind="stable")[:width]
        expected = np.asarray(jd.logprobs(jnp.tile(logits[i], (width, 1)), best).value)
        np.testing.assert_array_equal(info.tokens[i], np.where(expected > -INF, best, -1))
        np.testing.assert_allclose(
            info.logprobs[i], np.where(expected > -INF, expected, 0), 1e-6, 1e-5
        )


def test_eos_ids_cannot_crowd_out_live_beams(backend):
    logits, params = constant([0.3, 0.25, 0.2, 0.15, 0.1]), jd.BeamParams(eos=[0, 1, 2])
    state, info = backend.beam_step(jd.beam_init(1, 2, 5), logits, params)
    np.testing.assert_array_equal(info.tokens, [[3, 4]])
    np.testing.assert_array_equal(jd.beam_finalize(state, params).tokens[0, :, 0], [0, 1])


@pytest.mark.default_emitters
def test_never_waits_for_a_longer_and_better_hypothesis(backend):
    def logits_after(_, tokens):
        eos = {0: 0.6, 4: 0.99}.get(len(tokens), 0.01)
        return np.log([eos, 1 - eos], dtype=np.float32)

    params = jd.BeamParams(eos=0, early_stopping=["never", False, True])
    beams = jd.beam_finalize(
        run(backend, logits_after, jd.beam_init(3, 1, 6), params, 6)[0], params
    )
    np.testing.assert_allclose(beams.scores[:, 0], [-0.191, -0.511, -0.511], atol=1e-3)
    np.testing.assert_array_equal(beams.tokens[0, 0], [1, 1, 1, 1, 0, -1])


def test_ties_go_to_the_lowest_parent_then_token_and_spare_beams_are_dead(backend):
    logits = constant([0.5, 0, 0.5], width=5)
    state, first = backend.beam_step(jd.beam_init(1, 5, 4), logits)
    state, second = backend.beam_step(state, logits)
    assert (first.tokens.tolist(), first.parents.tolist()) == (
        [[0, 2, -1, -1, -1]],
        [[0, 0, 2, 3, 4]],
    )
    assert (second.tokens.tolist(), second.parents.tolist()) == (
        [[0, 2, 0, 2, -1]],
        [[0, 0, 1, 1, 4]],
    )
    np.testing.assert_allclose(state.scores, [[np.log(0.25)] * 4 + [-INF]], rtol=1e-6)


@pytest.mark.parametrize("pool", [True, False])
@pytest.mark.default_emitters
def test_a_nan_ends_its_own_request_with_no_hypothesis(backend, pool):
    logits, params = constant([0.3, 0.5, 0.2], batch=3), jd.BeamParams(eos=0)
    # Before the first step beam 1 is dead, so what it holds does not matter.
    state, _ = backend.beam_step(
        jd.beam_init(3, 2, 4, pool=pool), logits.at[:, 1].set(np.nan), params
    )
    clean = jd.beam_finalize(backend.beam_step(state, logits, params)[0], params)
    state, info = backend.beam_step(state, logits.at[1, 0, 2].set(np.nan), params)
    beams = jd.beam_finalize(state, params)
    assert info.done[1] and (info.tokens[1] == -1).all() and (clean.lengths > 0).all()
    oracle.assert_beams(beams, 1, [])
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[::2], b[::2]), beams, clean)


def test_a_beam_with_no_possible_token_dies_alone(backend):
    logits = constant([0.3, 0.5, 0.2])
    state, _ = backend.beam_step(jd.beam_init(1, 2, 4), logits)
    state, info = backend.beam_step(state, logits.at[0, 0].set(-INF))
    assert info.parents.tolist() == [[1, 1]] and not info.done[0]
    assert backend.beam_step(state, jnp.full_like(logits, -INF))[1].done[0]


def test_bad_traced_settings_and_no_budget_give_no_hypothesis():
    params = jd.BeamParams(
        length_penalty=jnp.array([np.nan, 1, 1, 1, 1]),
        early_stopping=jnp.array([0, 3, 0, 0, 0]),
        diversity_rate=jnp.array([0, 0, INF, 0, 0]),
        budget=[1, 1, 1, 0, 1],
    )
    state, _ = jd.beam_step(jd.beam_init(5, 2, 3), constant([0.6, 0.4], batch=5), params)
    np.testing.assert_array_equal(jd.beam_finalize(state, params).lengths[:, 0], [0, 0, 0, 0, 1])


@pytest.mark.parametrize("pool", [True, False])
def test_a_done_request_no_longer_changes(pool):
    params = jd.BeamParams(eos=0, budget=2)
    state, _ = run(jd, random_logits(5), jd.beam_init(1, 2, 4, pool=pool), params, 2)
    later, info = jd.beam_step(state, jnp.full((1, 2, 5), np.nan), params)
    jax.tree.map(np.testing.assert_array_equal, later, state)
    assert (info.tokens.tolist(), info.parents.tolist()) == ([[-1, -1]], [[0, 1]])


def test_without_the_pool_an_ended_beam_repeats_its_eos_for_free():
    logits, params = constant([0.1, 0.5, 0.4]), jd.BeamParams(eos=[0, 1])
    state, _ = jd.beam_step(jd.beam_init(1, 2, 4, pool=False), logits, params)
    later, info = jd.beam_step(state, logits.at[0, 0].set(np.nan), params)
    assert (info.tokens[0, 0], info.logprobs[0, 0], later.scores[0, 0]) == (
        1,
        0,
        state.scores[0, 0],
    )


@pytest.mark.parametrize("shape", [(9,), (2, 9), (2, 2, 9)])
def test_bias_comes_before_the_softmax(compiled, shape):
    bias = np.random.default_rng(0).normal(0, 2, shape).astype(np.float32)
    bias[..., 1] = -INF
    logits = rows.make(["wide"] * 4, 9, jnp.bfloat16).reshape(2, 2, 9)
    summed = logits.astype(jnp.float32) + bias.reshape(shape[:-1] + (1,) * (3 - len(shape)) + (9,))
    state, _ = compiled.beam_step(jd.beam_init(2, 2, 3), summed)
    steps = compiled.beam_step(state, logits, bias=bias), compiled.beam_step(state, summed)
    jax.tree.map(np.testing.assert_allclose, *steps)


def test_finalize_at_any_step_adds_the_live_beams():
    logits_after, params = random_logits(7, seed=2), jd.BeamParams(eos=1, length_penalty=2)
    oracle.assert_beams(jd.beam_finalize(jd.beam_init(1, 3, 9), params), 0, [])
    for steps in (1, 2, 3):
        state, _ = run(jd, logits_after, jd.beam_init(1, 3, 9), params, steps)
        expected = oracle.search(lambda s: logits_after(0, s), 3, steps, eos=[1], penalty=2)
        assert not state.done[0]
        oracle.assert_beams(jd.beam_finalize(state, params), 0, expected)
        oracle.assert_beams(jd.beam_finalize(state, params, top_n=2), 0, expected[:2])


def test_gather_tree():
    params = jd.BeamParams(eos=1, length_penalty=0)
    state, infos = run(jd, random_logits(9), jd.beam_init(1, 4, 3, pool=False), params, 3)
    tokens, parents = (
        jnp.stack([vars(i)[name] for i in infos], -1) for name in ("tokens", "parents")
    )
    expected = jd.beam_finalize(state, params).tokens
    np.testing.assert_array_equal(jd.gather_tree(tokens, parents, eos=1), expected)

    tokens, parents = [[[1, 2, 3], [4, 5, 6], [7, 8, 9]]], [[[0, 2, 1], [0, 0, 0], [0, 1, -1]]]
    assert jd.gather_tree(tokens, parents).tolist() == [[[1, 5, 3], [7, 2, 6], [-1, -1, 9]]]
    assert jd.gather_tree(tokens, parents, eos=[7, 5])[0, :2].tolist() == [[1, 5, -1], [7, -1, -1]]


def test_vmap_and_one_trace(compiled):
    traces = []

    @jax.jit
    def step(logits, params):
        traces.append(None)
        return compiled.beam_step(jd.beam_init(1, 2, 3), logits, params)[1].tokens

    logits = rows.make(["wide"] * 6, 9).reshape(3, 1, 2, 9)
    each = [jd.BeamParams(eos=1), jd.BeamParams(eos=2, early_stopping="never", length_penalty=0)]
    each.append(jd.BeamParams(eos=3, early_stopping=True, diversity_rate=1, budget=2))
    apart = [step(*pair) for pair in zip(logits, each, strict=True)]
    assert len(traces) == 1
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    np.testing.assert_array_equal(jax.vmap(step)(logits, stacked), apart)


STATE, LOGITS = jd.beam_init(2, 3, 4), jnp.zeros((2, 3, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.BeamParams(early_stopping="always"), ValueError, "early_stopping"),
        (lambda: jd.BeamParams(early_stopping=[3]), ValueError, "early_stopping"),
        (lambda: jd.BeamParams(length_penalty=np.nan), ValueError, "length_penalty"),
        (lambda: jd.BeamParams(eos=1.0), TypeError, "eos"),
        (lambda: jd.beam_init(1, 0, 4), ValueError, "num_beams"),
        (lambda: jd.beam_step(STATE, LOGITS[:, :2]), ValueError, r"\[2, 3, vocab\]"),
        (lambda: jd.beam_step(LOGITS, LOGITS), TypeError, "state must"),
        (lambda: jd.beam_step(STATE, LOGITS, jd.SamplingParams()), TypeError, "jd.BeamParams"),
        (lambda: jd.beam_step(STATE, LOGITS, jd.BeamParams(budget=[1] * 3)), ValueError, "budget"),
        (lambda: jd.beam_step(STATE, LOGITS, bias=jnp.zeros(4)), ValueError, "bias must end"),
        (lambda: jd.beam_step(STATE, LOGITS, bias=jnp.zeros((3, 5))), ValueError, "bias"),
        (lambda: jd.beam_finalize(STATE, top_n=4), ValueError, "top_n"),
        (lambda: jd.gather_tree([[1]], [[0]]), ValueError, "tokens and parents"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
