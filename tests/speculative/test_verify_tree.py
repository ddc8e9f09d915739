import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import oracle

KEY, DRAWS = jax.random.key(0), 40_000
BINARY = jd.Tree.from_choices([[0], [1], [0, 0], [0, 1], [1, 0], [1, 1]])


def everywhere(probs, batch=DRAWS, nodes=7):
    return jnp.broadcast_to(jnp.log(jnp.array(probs)), (batch, nodes, len(probs)))


@functools.partial(jax.jit, static_argnames=("backend", "sampled"))
def run(backend, sampled, draft, target, params):
    """One key serves the whole step."""
    if sampled:
        children = backend.sample_distinct(KEY, draft[:, :3], 2, params).reshape(-1, 6)
        tokens = jnp.pad(children, ((0, 0), (1, 0)))
    else:
        tokens = jd.scatter_drafts(backend.head_top_k(draft[:, :2], 2), BINARY)
    return backend.verify_tree(KEY, tokens, draft if sampled else None, target, BINARY, params)


@pytest.mark.heavy
@pytest.mark.parametrize(("sampled", "means"), [(True, [0.9, 1.71]), (False, [0.6, 0.96])])
def test_mean_accepted_drafts_and_the_distribution(compiled, sampled, means):
    draft, target = [0.1, 0.8, 0.1], [0.2, 0.4, 0.4]
    for top_k, temperature in [(0, 1.0), (2, 1.7), (1, 1.0)]:
        params = jd.SamplingParams(top_k=top_k, temperature=temperature)
        verdict = run(compiled, sampled, everywhere(draft), everywhere(target), params)
        tokens, accepted = jax.device_get((verdict.tokens, verdict.num_accepted))
        expected = oracle.probabilities(np.log(target), temperature, top_k=top_k)
        assert oracle.fit(tokens[:, 0], expected) > 1e-4
        if top_k == 0:
            found = [np.minimum(accepted, depth).mean() for depth in (1, 2)]
            np.testing.assert_allclose(found, means, atol=0.015)
            draft = [0.3, 0.15, 0.55]


@pytest.mark.heavy
def test_twin_siblings_favour_no_token():
    """Only the second twin has a child, so taking the longest path could favour that child."""
    tree, tokens = jd.Tree.from_choices([[0], [1], [1, 0]]), np.zeros((DRAWS, 4), int)
    drawn = np.asarray(
        jd.verify_tree(KEY, tokens, None, everywhere([0.5] * 2, nodes=4), tree).tokens
    )
    assert oracle.fit(drawn[drawn[:, 0] == 0, 1], np.full(2, 0.5)) > 1e-4


def test_the_second_of_two_distinct_samples_has_its_distribution():
    probs = np.float32([0.5, 0.3, 0.2])
    second = probs * ((probs / (1 - probs)).sum() - probs / (1 - probs))
    jd.testing.assert_samples_from(lambda key: jd.sample_distinct(key, np.log(probs), 2)[1], second)


@pytest.mark.default_emitters
def test_distinct_samples_go_on_past_the_filters_and_stop_at_the_impossible():
    logits = jnp.array([[1.0, 3.0, -jnp.inf, 2.0], [jnp.nan, 0, 0, 0]])
    drawn = jd.sample_distinct(KEY, logits, 4, jd.SamplingParams(temperature=0))
    assert drawn.tolist() == [[1, 3, 0, -1], [-1] * 4]


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.default_emitters
def test_first_steps_limits_and_bad_rows(compiled, sampled):
    target = np.array(everywhere([0.0, 1.0, 0.0], 5))
    target[0, 1:], target[3, 2], target[4, [1, 3, 4]] = np.nan, np.nan, np.nan
    tokens = [[-1] * 7] + [[0, 2, 1, 1, 1, 1, 2]] * 4
    draft = everywhere([0.3, 0.3, 0.4], 5) if sampled else None
    limits = {"eos": [[-1], [1], [-1], [-1], [-1]], "budget": [9, 9, 2, 9, 9]}
    verdict = compiled.verify_tree(KEY, tokens, draft, target, BINARY, **limits)
    assert verdict.tokens.tolist() == [[1, -1, -1]] * 2 + [[1, 1, -1], [1, -1, -1], [1, 1, 1]]
    assert verdict.done.tolist() == [False, True, True, True, False]
    assert verdict.node.tolist() == [0, 2, 5, 2, 5]


def test_typical_acceptance(backend):
    target, lossy = everywhere([0.6, 0.35, 0.05], 1, 3), {"method": "lossy_typical"}
    assert backend.verify_chain(KEY, [[1, 2]], None, target, **lossy).tokens.tolist() == [
        [1, 0, -1]
    ]


def test_typical_acceptance_takes_the_likeliest_of_the_longest_paths():
    # The entropy is 0.824, so alpha = 0.1 lets in a probability above 0.044.
    tree, target = jd.Tree.from_choices([[0], [1], [0, 0]]), everywhere([0.6, 0.35, 0.05], 3, 4)
    tokens, threshold = [[0, 1, 0, 2]] * 3, [[0.09, 0.3], [0.09, 0.1], [0.7, 9.0]]
    verdict = jd.verify_tree(
        KEY, tokens, None, target, tree, method="lossy_typical", threshold=threshold
    )
    assert verdict.tokens.tolist() == [[0, 0, -1], [1, 2, 0], [0, -1, -1]]
    assert verdict.node.tolist() == [2, 3, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "block"}, "method must be"),
        ({"threshold": 0.1}, "only with"),
        ({"method": "lossy_typical", "threshold": 0.1}, r"\(epsilon, alpha\)"),
        ({"draft_tokens": [[0] * 6]}, "tree has 7 nodes"),
        ({"target_logits": jnp.zeros((1, 6, 3))}, "target_logits must have shape"),
        ({"tree": jd.Tree.stack([BINARY] * 2)}, "stacks 2 trees"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = {"draft_tokens": [[0] * 7], "draft_logits": None, "tree": BINARY}
    with pytest.raises(ValueError, match=message):
        jd.verify_tree(KEY, **given | {"target_logits": jnp.zeros((1, 7, 3))} | changes)
