from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import oracle, toys

KEY = jax.random.key(0)
TABLE = toys.random_table(3, spread=1.0)
TARGET = toys.TreeTrigram(jnp.asarray(TABLE))
SMALL = toys.TreeTrigram(jnp.asarray(TABLE + toys.random_table(3, seed=1, spread=1.0)))
# Ranks have gaps, which a drafter that samples must close.
TREE = jd.Tree.from_choices([[0], [2], [0, 0], [0, 1], [2, 1], [0, 0, 2]])
MEDUSA = jd.MedusaDrafter(toys.random_heads(9, 3), TREE)
PROMPTS = [[0, 1, 2, 1, 0], [2]]


def fits(backend, drafter, settings, **options):
    for setting in settings:
        params = jd.SamplingParams(**{"temperature": 1, "top_k": 0} | setting)
        prompts = np.tile([[0, 1, 2], [2, -1, -1]], (12_000, 1))
        output = backend.speculative_generate(
            KEY, TARGET, drafter, prompts, params, max_new_tokens=6, **options
        )
        assert output.accepted[:, 2].any() and (options or (output.accepted < output.drafted).any())
        for i, prompt in enumerate([[0, 1, 2], [2]]):
            numbers = toys.sequence_numbers(np.asarray(output.tokens)[i::2], 3)
            yield oracle.fit(numbers, toys.sequence_probabilities(TABLE, prompt, 6, **setting))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "drafter", [MEDUSA, jd.ModelDrafter(SMALL, TREE)], ids=["matching", "rejection"]
)
def test_whole_sequences_have_the_targets_distribution(compiled, drafter):
    assert min(fits(compiled, drafter, [{}, {"temperature": 1.4, "top_k": 2}])) > 1e-4


@pytest.mark.heavy
def test_typical_acceptance_fails_that_test():
    assert max(fits(jd, MEDUSA, [{}], method="lossy_typical")) < 1e-9


@pytest.mark.parametrize("config", [toys.TINY_LLAMA, toys.TINY_T5], ids=["llama", "t5"])
def test_medusa_with_a_tree_for_each_request_draws_the_tokens_of_generate(config):
    model = jd.models.random_model(KEY, config | {"vocab_size": 5})
    trees = [jd.Tree.from_choices(toys.random_choices(n, n, ranks=5)) for n in (25, 1, 12, 30)]
    drafter = jd.MedusaDrafter(toys.random_heads(32, 5), jd.Tree.stack(trees))
    given = [[1, 2, 3], [4], [2, 2], [0]], jd.SamplingParams(temperature=[0, 0, 1, 2])
    options = {"max_new_tokens": 24, "eos": [[-1], [-1], [-1], [3]], "budget": [24, 9, 20, 24]}
    plain = jd.generate(KEY, model, *given, **options)
    output = jd.speculative_generate(KEY, model, drafter, *given, **options)
    np.testing.assert_array_equal(output.tokens, plain.tokens)
    np.testing.assert_array_equal(output.finish_reason, plain.finish_reason)
    np.testing.assert_allclose(output.logprobs, plain.logprobs, atol=1e-4)
    assert output.accepted[:, 1].any() and not output.drafted[1].any()


def test_a_model_that_drafts_a_tree_for_itself_is_always_accepted():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA)
    drafter = jd.ModelDrafter(model, TREE)
    output = jd.speculative_generate(KEY, model, drafter, PROMPTS, max_new_tokens=13)
    assert output.accepted.tolist() == [[3] * 3] * 2 and output.target_calls.tolist() == [3, 3]


class Scripted(NamedTuple):
    depths: jax.Array
    max_length = 3

    def __call__(self, num_requests, acceptance_rate):
        return self.depths[num_requests]


def test_a_policy_cuts_the_tree_down_and_turns_it_off():
    """Every token is 0, and so is every head's best guess."""
    model = toys.TreeTrigram(jnp.broadcast_to(jnp.array([100.0, 0, 0]), (3, 3, 3)))
    heads = jd.models.MedusaHeads(jnp.zeros((3, 1, 9, 9)), jnp.zeros((3, 1, 9)), jnp.zeros((3, 9)))
    drafter = jd.MedusaDrafter(heads, jd.Tree.from_choices([[0], [1], [0, 0], [0, 0, 0]]))
    options = {
        "max_new_tokens": 19,
        "budget": [6, 8, 19],
        "drafts": Scripted(jnp.array([0, 3, 0, 1])),
    }
    state, info = jd.speculative_init(KEY, model, drafter, [[0]] * 3, **options)
    lengths = []
    while not info.done.all():
        state, info = jd.speculative_step(model, drafter, state)
        lengths.append(int((info.tokens[2] >= 0).sum()))
    # The first step, and the first after a pause, has no hidden state to draft from.
    assert lengths == [1, 2, 2, 1, 1, 1, 4, 4, 2]
    fixed, _ = jd.speculative_init(KEY, model, drafter, [[0]], max_new_tokens=4, drafts=1)
    assert fixed._request.tree.num_nodes == 3


@pytest.mark.parametrize("drafter", [MEDUSA, jd.ModelDrafter(SMALL, TREE)], ids=["medusa", "model"])
def test_under_shard_map(drafter):
    def run(keys, prompts):
        return jd.speculative_generate(keys, TARGET, drafter, prompts, max_new_tokens=8).tokens

    given = jax.random.split(jax.random.key(0), 4), jnp.array([[0], [1], [2], [-1]])
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    np.testing.assert_array_equal(sharded(*given), run(*given))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": toys.trigram(TABLE)}, "extend_tree.*jd.TreeModel"),
        ({"drafter": jd.MedusaDrafter(toys.random_heads(8, 3), TREE)}, "hidden states of width 8"),
        ({"drafter": jd.MedusaDrafter(toys.random_heads(9, 3, 2), TREE)}, "each of 3 heads"),
        ({"method": "lossy_threshold", "threshold": 0.5}, "for chains"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"model": TARGET, "drafter": MEDUSA, "prompts": PROMPTS}
    with pytest.raises((TypeError, ValueError), match=message):
        jd.speculative_generate(KEY, max_new_tokens=3, **arguments | changes)
