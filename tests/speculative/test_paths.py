import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdecode as jd
from tests import toys

BATCH, NODES, DEPTH = 6, 10, 4


def walk(drafts, targets, paths, eos, budget):
    """One request, in plain Python."""
    best = None
    for index, path in enumerate(paths):
        nodes = [0]
        for node in path[1:]:
            if node < 0 or drafts[node] < 0 or drafts[node] != targets[nodes[-1]]:
                break
            nodes.append(node)
        if path[0] == 0 and (best is None or len(nodes) > len(best[1])):
            best = index, nodes
    (index, nodes), tokens, done = best, [], budget == 0
    for node in nodes:
        if done:
            break
        tokens += [targets[node]] if targets[node] >= 0 else []
        done = targets[node] in (-1, eos) or len(tokens) == budget
    accepted = min(len(nodes) - 1, len(tokens))
    return tokens, accepted, done, index, nodes[accepted], nodes[: len(tokens)]


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 3))
@pytest.mark.default_emitters
def test_acceptance_and_packing_equal_plain_python(seed, vocab):
    rng = np.random.default_rng(seed)
    paths = np.full((BATCH, NODES, DEPTH + 1), -1)
    for row in paths:
        choices = toys.random_choices(rng.integers(1, NODES + 1), rng.integers(10**6), DEPTH)
        own = np.asarray(jd.Tree.from_choices(choices).paths)
        row[rng.permutation(NODES)[: len(own)], : own.shape[1]] = own
    drafts, targets = (
        np.where(rng.random((BATCH, NODES)) < 0.07, -1, rng.integers(vocab, size=(BATCH, NODES)))
        for _ in range(2)
    )
    eos, budget = rng.integers(-1, 6, (BATCH, 1)), rng.integers(0, 9, BATCH)
    verdict = jd.accept_paths(drafts, targets, paths, eos=eos, budget=budget)
    packed, verdict = jax.device_get((jd.pack_paths(verdict), verdict))
    starts, offsets = [0], []
    for i in range(BATCH):
        tokens, *rest, nodes = walk(drafts[i], targets[i], paths[i], eos[i, 0], budget[i])
        padding = [-1] * (DEPTH + 1 - len(tokens))
        assert verdict.tokens[i].tolist() == tokens + padding
        assert verdict.nodes[i].tolist() == nodes + padding and verdict.length[i] == len(tokens)
        assert [verdict.num_accepted[i], verdict.done[i], verdict.path[i], verdict.node[i]] == rest
        offsets += [node - 1 for node in nodes[1:]]
        starts.append(len(offsets))
    assert packed.cumulative_lengths.tolist() == starts
    assert packed.offsets.tolist() == offsets + [-1] * (BATCH * DEPTH - len(offsets))


def test_a_tree_of_the_root_alone():
    tree = jd.Tree.from_choices([])
    drafts = jd.scatter_drafts(jd.head_top_k(jnp.zeros((1, 2, 5)), tree.width), tree, root=3)
    verdict = jd.accept_paths(drafts, [[4]], tree.paths)
    assert (drafts.tolist(), verdict.tokens.tolist()) == ([[3]], [[4]])
    assert jd.pack_paths(verdict).cumulative_lengths.tolist() == [0, 0]


@pytest.mark.triton
@pytest.mark.default_emitters
def test_each_heads_best_tokens_fill_each_requests_tree(backend):
    logits = np.random.default_rng(0).normal(size=(2, 3, 2, 300)).astype(jnp.bfloat16)
    logits[0, 0], logits[1, 1, 1] = np.nan, np.nan
    best = backend.head_top_k(logits, 3, k=[[3, 1], [2, 3]], node=[2, 1], vocab_size=290)
    order = np.argsort(-logits[..., :290].astype(np.float32), kind="stable")
    (a, b, c), d, (e, f) = order[0, 2, 0, :3], order[0, 2, 1, 0], order[1, 1, 0, :2]
    assert best.tolist() == [[[a, b, c], [d, -1, -1]], [[e, f, -1], [-1, -1, -1]]]
    trees = [jd.Tree.from_choices(each) for each in ([[0], [2], [2, 0], [2, 1]], [[0], [1]])]
    drafts = jd.scatter_drafts(best, jd.Tree.stack(trees), root=[7, 8])
    assert drafts.tolist() == [[7, a, c, d, -1], [8, e, f, -1, -1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.accept_paths([[1, 2]], [[1]], [[0, 1]]), "target_tokens must"),
        (lambda: jd.accept_paths([[1, 2]], [[1, 2]], [[0, 2]]), "paths must be between"),
        (lambda: jd.accept_paths([[1, 2]], [[1, 2]], [[1, 0]]), "start at node 0"),
        (lambda: jd.accept_paths([[1, 2]], [[1, 2]], [0, 1]), "paths must have shape"),
        (lambda: jd.head_top_k(jnp.zeros((1, 2, 3, 4)), 2), "with `node`"),
        (lambda: jd.head_top_k(jnp.zeros((1, 2, 4)), 2, k=3), "k must be between"),
        (lambda: jd.scatter_drafts([[[1]]], jd.Tree.from_choices([[1]])), "needs 2 guesses"),
        (lambda: jd.scatter_drafts([[[1]]], [[0]]), "tree must come from"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
