"""Whole sequences against the target's enumerated distribution, with filters and a processor."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import eagles, oracle, toys
from tests.drafters.test_auto import pretend_accelerator
from tests.marks import slow

pytestmark = pytest.mark.heavy

KEY, LENGTH, FREQUENCY = jax.random.key(0), 5, 0.4
FILTERS = {"temperature": 1.3, "top_k": 3, "top_p": 0.9}
TABLE = toys.random_table(4, spread=1.0)
TARGET, PROMPT = toys.TreeTrigram(jnp.asarray(TABLE)), [0, 1, 2, 1, 3]


def probability(sequence):
    text, product = list(PROMPT), 1.0
    for token in sequence:
        counts = np.bincount(text[len(PROMPT) :], minlength=4)
        logits = oracle.float64(TABLE[text[-2], text[-1]]) - FREQUENCY * counts
        product *= oracle.probabilities(logits, **FILTERS)[token]
        text.append(token)
    return product


@pytest.fixture(scope="module")
def expected():
    return np.array([*map(probability, itertools.product(range(4), repeat=LENGTH))])


def fit(expected, model, drafter, rows=12_000, **options):
    prompts, params = np.tile(PROMPT, (rows, 1)), jd.SamplingParams(**FILTERS)
    options |= {"max_new_tokens": LENGTH, "processors": [jd.Penalties(frequency=FREQUENCY)]}
    output = jd.speculative_generate(KEY, model, drafter, prompts, params, **options)
    assert output.accepted[:, 1].any() and (output.accepted < output.drafted).any()
    return oracle.fit(toys.sequence_numbers(output.tokens, 4), expected)


def eagle(folder):
    eagles.write(folder, *eagles.checkpoint(8, 16, 4, [0, 2, 3]))
    embedding = np.random.default_rng(0).normal(size=(4, 8)).astype("f4")
    return jd.models.load_eagle(folder, TARGET, tree=jd.DynamicTree(5, 2), embedding=embedding)


@pytest.mark.parametrize("name", ["eagle", slow("medusa"), "lookup", "model"])
def test_each_drafter_keeps_the_distribution(expected, tmp_path, pretend_costs, monkeypatch, name):
    pretend_costs(0.03)
    monkeypatch.setattr("jaxdecode.speculative.controller._MOST_TOKENS", 2**30)  # For every size.
    chain = toys.trigram(TABLE)
    model, drafter, drafts = {
        "eagle": (TARGET, eagle(tmp_path), None),
        "medusa": (
            TARGET,
            jd.MedusaDrafter(toys.random_heads(16, 3), jd.DynamicTree(6, 2), jnp.array([3, 0, 1])),
            None,
        ),
        "lookup": (chain, jd.PromptLookup(corpus=[[3, 1, 0, 2, 2, 3, 0], [0, 0, 1, 1]]), "auto"),
        "model": (chain, jd.ModelDrafter(toys.trigram(TABLE / 2)), "auto"),
    }[name]
    assert fit(expected, model, drafter, drafts=drafts) > 1e-4


@pytest.mark.parametrize("name", ["chain", slow("tree")])
def test_sampled_drafts_keep_it_among_plain_steps_and_other_sizes(
    expected, pretend_costs, monkeypatch, name
):
    """The steps are plain, wide and then narrow, in an accelerator's loops."""
    tree = jd.Tree.from_choices([[0], [1], [0, 0]])
    model, drafter, deepest = {
        "chain": (toys.trigram(TABLE), jd.ModelDrafter(toys.trigram(TABLE / 2)), 3),
        "tree": (TARGET, jd.ModelDrafter(toys.TreeTrigram(jnp.asarray(TABLE / 2)), tree), 2),
    }[name]

    def length(controller, lengths, running):
        return jnp.int32([0, 0, deepest, 1, 1, 1])[lengths.max()]

    pretend_costs(0.03)
    pretend_accelerator(monkeypatch, True)
    monkeypatch.setattr("jaxdecode.loops.adaptive._PLAIN_STEPS", 1)
    monkeypatch.setattr("jaxdecode.speculative.controller._MOST_TOKENS", 2**30)
    monkeypatch.setattr("jaxdecode.speculative.controller.Controller.length", length)
    # No other test has this many rows, so none shares the programs.
    assert fit(expected, model, drafter, rows=12_001, drafts="auto") > 1e-4


def test_a_planted_bias_fails_that_test(expected, tmp_path):
    """The target favours one token by a tenth of a nat."""
    biased = toys.TreeTrigram(jnp.asarray(TABLE + np.float32([0.1, 0, 0, 0])))
    assert fit(expected, biased, eagle(tmp_path)) < 1e-9
