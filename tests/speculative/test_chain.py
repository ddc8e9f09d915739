import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import oracle, rows
from tests.backends import Backend

KEY, DRAWS = jax.random.key(0), 60_000
METHODS = pytest.mark.parametrize("method", ["token", "block"])


def tiled(row, *shape):
    return jnp.asarray(np.tile(np.float32(row), (*shape, 1)))


def certain(tokens, vocab=5):
    """Logits that leave no choice."""
    return jnp.where(jax.nn.one_hot(jnp.array(tokens), vocab) > 0, 0, -jnp.inf)


@pytest.mark.default_emitters
def test_verify_ids():
    drafts = [[1, 2, 3], [1, 0, 3], [1, -1, 3], [-1, -1, -1], [1, 9, 3], [1, 2, 3], [1, 2, 3]]
    targets = [[1, 2, 3, 4]] * 4 + [[1, 9, 3, 4], [1, 2, 3, 4], [1, -1, 3, 4]]
    verdict = jd.verify_ids(drafts, targets, eos=9, budget=[5, 5, 5, 5, 5, 2, 5])
    expected = [[1, 2, 3, 4], [1, 2], [1, 2], [1], [1, 9], [1, 2], [1]]
    assert verdict.tokens.tolist() == [row + [-1] * (4 - len(row)) for row in expected]
    assert verdict.length.tolist() == list(map(len, expected))
    assert verdict.num_accepted.tolist() == [3, 1, 1, 0, 2, 2, 1]
    assert verdict.num_passing.tolist() == [3, 2, 1, 0, 3, 3, 2]
    assert verdict.done.tolist() == [False] * 4 + [True] * 3


@pytest.mark.parametrize(
    ("method", "means"), [("token", [0.6, 0.96, 1.176]), ("block", [0.6, 1.04, 1.384])]
)
@pytest.mark.default_emitters
def test_mean_accepted_drafts(compiled, method, means):
    target, draft = tiled([0.2, 0.4, 0.4], DRAWS, 4), tiled([0.1, 0.8, 0.1], DRAWS, 3)
    drafts = jd.sample_from_probs(KEY, draft)
    for depth, mean in enumerate(means, 1):
        cut = drafts.at[:, depth:].set(-1)
        verdict = compiled.verify_chain_from_probs(KEY, cut, draft, target, method=method)
        assert np.mean(verdict.num_accepted) == pytest.approx(mean, abs=0.02)
        assert np.mean(verdict.num_passing) == pytest.approx(0.6 * depth, abs=0.02)


@METHODS
def test_one_key_can_draft_and_verify(compiled, method):
    target, draft = np.array([0.1, 0.6, 0.3]), tiled(np.log([0.5, 0.45, 0.05]), DRAWS, 1)
    drafts = jd.sample(KEY, draft)
    verdict = compiled.verify_chain(
        KEY, drafts, draft, tiled(np.log(target), DRAWS, 2), method=method
    )
    assert oracle.fit(verdict.tokens[:, 0], target) > 1e-4


@METHODS
@pytest.mark.heavy
def test_filters_apply_to_both_sides(compiled, method):
    draws, rng = DRAWS // 4, np.random.default_rng(0)
    target = oracle.float64(rows.make(["peaked"], 300))[0]
    draft = tiled(target + rng.normal(0, 1, 300), draws, 2)
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
    for ours, theirs in [
        ({"top_k": 5}, {"top_k": 5}),
        ({"temperature": 1.5, "top_p": 0.9}, {"top_p": 0.5}),
        ({}, {"temperature": 0}),
        ({"temperature": 0}, {}),
    ]:
        params, draft_params = jd.SamplingParams(**off | ours), jd.SamplingParams(**off | theirs)
        drafts = jd.sample(KEY, draft, draft_params)
        options = {"method": method, "draft_params": draft_params}
        verdict = compiled.verify_chain(
            KEY, drafts, draft, tiled(target, draws, 3), params, **options
        )
        assert oracle.fit(verdict.tokens[:, 0], oracle.probabilities(target, **ours)) > 1e-4


@METHODS
def test_a_deterministic_drafter(compiled, method):
    target, drafts = np.array([0.1, 0.6, 0.3]), jnp.ones((DRAWS, 2), int)
    verdict = compiled.verify_chain(
        KEY, drafts, None, tiled(np.log(target), DRAWS, 3), method=method
    )
    assert oracle.fit(verdict.tokens[:, 0], target) > 1e-4
    assert np.mean(verdict.num_accepted) == pytest.approx(0.6 + 0.36, abs=0.02)


@pytest.mark.parametrize(
    ("method", "vocab", "dtype"), [("block", 4501, jnp.bfloat16), ("token", 256, jnp.float32)]
)
@pytest.mark.triton
def test_back_ends_give_the_same_verdict(backend, method, vocab, dtype):
    if backend.name == "xla":
        pytest.skip("the reference itself")
    batch, vocab = (6, vocab) if backend.interpreted else (1000, vocab * 8 + vocab % 2)
    kinds = itertools.islice(itertools.cycle(rows.KINDS), batch * 3)
    target = rows.make(kinds, vocab, dtype).reshape(batch, 3, vocab)
    draft = target[:, :2] + 0.7 * jax.random.normal(jax.random.key(0), (batch, 2, vocab), dtype)
    params = jd.SamplingParams(temperature=np.resize([1, 0.7, 0, 1.5], batch))
    drafts = jd.sample(KEY, draft, params).at[::5, 1].set(-1)
    ours, expected = (
        each.verify_chain(KEY, drafts, draft, target, params, method=method).tokens
        for each in (backend, Backend("xla", False))
    )
    assert (ours != expected).any(1).sum() <= batch // 1000


def test_the_lossy_threshold():
    target, draft = tiled([0.2, 0.4, 0.4], 3, 3), tiled([0.1, 0.8, 0.1], 3, 2)
    options = {"method": "lossy_threshold", "threshold": [0.45, 0.55, 3]}
    verdict = jd.verify_chain_from_probs(KEY, [[0, 1]] * 3, draft, target, **options)
    assert verdict.num_accepted.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("method", "threshold"), [("lossy_threshold", 0.5), ("lossy_typical", None)]
)
def test_the_distribution_test_catches_the_lossy_rules(method, threshold):
    target, draft = np.array([0.1, 0.6, 0.3]), tiled(np.log([0.5, 0.45, 0.05]), DRAWS, 1)
    drafts, logits = jd.sample(KEY, draft), tiled(np.log(target), DRAWS, 2)
    first = jd.verify_chain(KEY, drafts, draft, logits, method=method, threshold=threshold).tokens[
        :, 0
    ]
    assert oracle.fit(first, target) < 1e-4


@METHODS
def test_an_impossible_draft_is_rejected_whatever_the_bits(compiled, stuck_bits, method):
    vocab = 6 + stuck_bits % 2  # A shape of its own, so that the patched program is not reused.
    # The second draft is impossible under its own logits too, which leaves no residual at all.
    target, draft = certain([[1, 2]] * 2, vocab), certain([[0], [1]], vocab)
    verdict = compiled.verify_chain(KEY, [[0], [0]], draft, target, method=method)
    assert verdict.tokens.tolist() == [[1, -1]] * 2


@METHODS
@pytest.mark.default_emitters
def test_padding_limits_and_invalid_rows(backend, method):
    target, draft = certain([[1, 2, 4, 3]] * 8), certain([[1, 2, 4]] * 8)
    drafts = np.array([[1, 2, 4]] * 8)
    drafts[1], drafts[2], drafts[7] = [1, -1, 4], [1, 2, -1], [1, 77, 4]
    target, draft = target.at[1, 2:].set(np.nan), draft.at[1, 1:].set(np.nan)
    target, draft = target.at[5, 1, 0].set(np.nan), draft.at[6, 1].set(np.nan)
    limits = {"eos": [[-1]] * 3 + [[2]] + [[-1]] * 4, "budget": [9] * 4 + [1] + [9] * 3}
    verdict = backend.verify_chain(KEY, drafts, draft, target, method=method, **limits)
    expected = [[1, 2, 4, 3], [1, 2], [1, 2, 4], [1, 2], [1], [1], [1, 2], [1, 2]]
    assert verdict.tokens.tolist() == [row + [-1] * (4 - len(row)) for row in expected]
    assert verdict.num_accepted.tolist() == [3, 1, 2, 2, 1, 1, 1, 1]
    assert np.flatnonzero(verdict.done).tolist() == [3, 4, 5]


def test_no_drafts_and_differently_padded_widths(backend):
    assert backend.verify_chain(KEY, [[]], None, certain([[3]])).tokens.tolist() == [[3]]
    draft, target = (
        certain([[1]], 9).at[..., 5:].set(9),
        certain([[1, 2]], 6).at[..., 5].set(np.nan),
    )
    verdict = backend.verify_chain(KEY, [[1]], draft.astype(jnp.bfloat16), target, vocab_size=5)
    assert verdict.tokens.tolist() == [[1, 2]]


def test_a_request_with_its_own_key_ignores_the_batch_and_vmap(compiled):
    keys, target = (
        jax.random.split(jax.random.key(0), 8),
        rows.make(["wide"] * 24, 9).reshape(8, 3, 9),
    )
    draft = target[::-1, :2]
    arguments = keys, jd.sample(KEY, draft), draft, target
    together = compiled.verify_chain(*arguments).tokens
    mapped = jax.vmap(compiled.verify_chain)(*(each[::-1, None] for each in arguments)).tokens
    np.testing.assert_array_equal(mapped[::-1, 0], together)
    shared = jax.vmap(lambda key: compiled.verify_chain(key[None], *(a[:1] for a in arguments[1:])))
    np.testing.assert_array_equal(shared(keys).tokens[0, 0], together[0])


DRAFT, TARGET = jnp.zeros((1, 2, 5)), jnp.zeros((1, 3, 5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"draft_tokens": [1, 2]}, "draft_tokens must have shape"),
        ({"target_logits": DRAFT}, r"target_logits must have shape \[1, 3, vocab\]"),
        ({"draft_logits": TARGET}, r"draft_logits must have shape \[1, 2, vocab\]"),
        ({"draft_logits": DRAFT[..., :4]}, "pass vocab_size"),
        ({"method": "fast"}, "method must be"),
        ({"threshold": 0.5}, "Pass threshold with"),
        ({"method": "lossy_threshold"}, "Pass threshold with"),
        ({"params": jd.SamplingParams(top_k=[[1, 2, 3]])}, "top_k has shape"),
        ({"budget": -1}, "budget must be"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"draft_tokens": [[1, 2]], "draft_logits": DRAFT, "target_logits": TARGET}
    with pytest.raises(ValueError, match=message):
        jd.verify_chain(KEY, **arguments | changes)
