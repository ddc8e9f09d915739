import dataclasses
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import oracle, toys
from tests.marks import slow

KEY, GREEDY = jax.random.key(0), jd.SamplingParams(temperature=0)
TABLE = toys.random_table(3, spread=1.0)
TARGET = toys.trigram(TABLE)
DRAFTERS = {
    "model": jd.ModelDrafter(toys.trigram(TABLE + toys.random_table(3, seed=1, spread=1.0))),
    "lookup": jd.PromptLookup(),
}
PROMPTS = [[0, 1, 2, 1, 0], [2]]


class AnyPolicy(NamedTuple):
    """One of the policies, picked by a traced number so that they share a program."""

    which: int
    max_length = 4

    def __call__(self, *asked):
        # These costs switch between 0 and 4 drafts as the rate moves.
        throughput = jd.ThroughputPolicy([1.0, 1.6, 2.0, 2.3, 2.5])
        return jnp.array([2, jd.TablePolicy(45)(*asked), throughput(*asked)])[self.which]


def fits(backend, drafter, policies, settings, **options):
    """The p-value of whole sequences, for each policy, setting and prompt."""

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, None))
    def run(key, policy, params):
        # Twelve requests are too many for this table, until some have ended.
        budget = [6] * 6 + [1, 2, 2, 3, 3, 3]
        return backend.speculative_generate(
            key,
            TARGET,
            drafter,
            PROMPTS * 6,
            params,
            max_new_tokens=6,
            drafts=policy,
            budget=budget,
            **options,
        )

    for which in policies:
        for setting in settings:
            params = jd.SamplingParams(**{"temperature": 1, "top_k": 0, "top_p": 1} | setting)
            output = run(jax.random.split(jax.random.key(0), 4000), AnyPolicy(which), params)
            assert output.accepted.any() and (output.accepted < output.drafted).any()
            for i, prompt in enumerate(PROMPTS):
                numbers = toys.sequence_numbers(
                    np.asarray(output.tokens)[:, i:6:2].reshape(-1, 6), 3
                )
                yield oracle.fit(numbers, toys.sequence_probabilities(TABLE, prompt, 6, **setting))


@pytest.mark.parametrize(
    ("drafter", "method"),
    # Drafts that were not sampled are matched, under either method.
    [slow("model", "token"), ("model", "block"), slow("lookup", "block"), slow("lookup", "token")],
)
@pytest.mark.heavy
def test_whole_sequences_have_the_targets_distribution(compiled, drafter, method):
    jax.config.update("jax_disable_most_optimizations", False)  # These draws outlast compiling.
    settings = [{}, {"temperature": 1.4, "top_k": 2, "top_p": 0.8}]
    assert min(fits(compiled, DRAFTERS[drafter], range(3), settings, method=method)) > 1e-4


@pytest.mark.heavy
def test_the_lossy_rule_fails_that_test():
    assert (
        max(fits(jd, DRAFTERS["model"], [0], [{}], method="lossy_threshold", threshold=0.5)) < 1e-9
    )


@pytest.mark.parametrize(
    ("config", "draft_vocab"), [(toys.TINY_LLAMA, 64), (toys.TINY_T5, None)], ids=["llama", "t5"]
)
def test_greedy_output_is_that_of_plain_decoding(config, draft_vocab):
    """The Llama's drafter is unrelated and has wider logits. The T5 drafts for itself."""
    model = jd.models.random_model(KEY, config)
    draft = (
        jd.models.random_model(KEY, config | {"vocab_size": draft_vocab}) if draft_vocab else model
    )
    prompts, options = (
        [[1, 2, 3], [4], [9, 9]],
        {"max_new_tokens": 20, "eos": 7, "budget": [20, 9, 20]},
    )
    plain = jd.generate(KEY, model, prompts, GREEDY, **options)
    output = jd.speculative_generate(KEY, model, jd.ModelDrafter(draft), prompts, GREEDY, **options)
    np.testing.assert_array_equal(output.tokens, plain.tokens)
    np.testing.assert_array_equal(output.finish_reason, plain.finish_reason)
    np.testing.assert_allclose(output.logprobs, plain.logprobs, atol=1e-4)
    if draft is model:
        np.testing.assert_array_equal(output.target_calls, -((1 - output.lengths) // 5))


def cycle(vocab, width=None, nan_after=None):
    """After token t comes t + 1."""
    table = 100 * np.roll(np.eye(vocab), 1, 1)[:, :width]
    if nan_after is not None:
        table[nan_after] = np.nan
    return toys.trigram(np.tile(table, (vocab, 1, 1)))


class Scripted(NamedTuple):
    """Speculates only while a given number of requests is running."""

    lengths: jax.Array
    max_length = 3

    def __call__(self, num_requests, acceptance_rate):
        return self.lengths[num_requests]


def test_speculation_pauses_and_resumes_in_one_program():
    model, policy = cycle(30), Scripted(jnp.array([0, 3, 0, 2]))
    drafter, options = jd.ModelDrafter(model), {"max_new_tokens": 19, "budget": [4, 10, 19]}
    state, info = jd.speculative_init(
        KEY, model, drafter, [[0], [5], [2]], drafts=policy, **options
    )
    step, steps = jax.jit(jd.speculative_step).lower(model, drafter, state).compile(), []
    while not info.done.all():
        state, info = step(model, drafter, state)
        steps.append([token for token in info.tokens[2].tolist() if token >= 0])
    assert [len(tokens) for tokens in steps] == [3, *[1] * 6, 4, 4, 1]
    assert [token for tokens in steps for token in tokens] == list(range(4, 22))
    assert state.output.target_calls.tolist() == [1, 7, 10]
    assert state.output.accepted.tolist() == [[1, 1, 0], [1, 1, 0], [3, 3, 2]]


def test_statistics_limits_and_a_narrower_draft_model():
    # The drafter cannot say 6, and the target gives NaN after 8.
    model, drafter = cycle(10, nan_after=8), jd.ModelDrafter(cycle(10, width=6))

    def run(keys, prompts, eos):
        return jd.speculative_generate(
            keys, model, drafter, prompts, GREEDY, max_new_tokens=9, eos=eos
        )

    arguments = (
        jax.random.split(jax.random.key(0), 4),
        jnp.array([[0], [2], [-1], [0]]),
        jnp.array([[3], [7], [0], [0]]),
    )
    output = run(*arguments)
    rows = [[token for token in row if token >= 0] for row in output.tokens.tolist()]
    assert rows == [[1, 2, 3], [3, 4, 5, 6, 7], [], list(range(1, 9))]
    reasons = [jd.FinishReason(code).name for code in output.finish_reason.tolist()]
    assert reasons == ["EOS", "EOS", "INVALID", "INVALID"]
    assert (output.drafted[1].tolist(), output.accepted[1].tolist()) == ([2] * 4, [1, 1, 0, 0])
    assert output.acceptance_rate == np.float32(8 / output.drafted.sum().item())
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    np.testing.assert_array_equal(sharded(*arguments).tokens, output.tokens)


@pytest.mark.parametrize(
    ("prompt", "output", "shortest", "expected"),
    [
        ([1, 2, 3, 4, 9, 2, 5, 6], [1, 2], 1, [3, 4, 9]),  # The longest match,
        ([2, 3, 4, 2, 5, 6, -1, -1], [7, 2], 1, [5, 6, 7]),  # and then the latest.
        ([9, 9, 9, 9, 9, 9, 1, 2], [3, 2], 1, [3, 2, 3]),
        ([1, 2, 3, 4, 5, 6, 7, 8], [0, 2], 2, [-1, -1, -1]),
        ([1, 2, 3, 4, 5, 6, 7, 8], [9, 0], 1, [-1, -1, -1]),
    ],
)
def test_prompt_lookup(prompt, output, shortest, expected):
    drafter, tokens = jd.PromptLookup(min_ngram=shortest), jnp.array([[*output, -1]])
    request = jd.DraftRequest(
        KEY[None], tokens, jnp.array([2]), jnp.array([3]), GREEDY, 3, 10, None
    )
    draft, _ = jax.jit(drafter.propose)(drafter.init(jnp.array([prompt]), 3), request)
    assert draft.tokens.tolist() == [expected]


class Sleepy(NamedTuple):
    """A drafter that takes 20 ms for each draft."""

    def init(self, prompts, max_new_tokens):
        return None

    def propose(self, state, request):
        def sleep(counts):
            time.sleep(0.02 * np.asarray(counts).max())
            return np.zeros((len(counts), request.max_drafts), np.int32)

        shape = jax.ShapeDtypeStruct((len(request.counts), request.max_drafts), jnp.int32)
        return jd.Draft(jax.pure_callback(sleep, shape, request.counts)), None


def test_measured_costs_are_the_seconds_of_a_step(monkeypatch):
    monkeypatch.setattr("tests.guard.is_interpreting", True)  # The callback runs on the host.
    costs = jd.measure_step_costs(TARGET, Sleepy(), PROMPTS, max_drafts=2)
    np.testing.assert_allclose(costs - costs[0], [0, 0.02, 0.04], atol=0.009)
    assert jd.ThroughputPolicy(costs)(1, 0.5) == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"drafter": TARGET}, TypeError, "drafter must be"),
        ({"drafter": jd.ModelDrafter("gpt2")}, TypeError, "draft model needs"),
        ({"drafts": -1}, ValueError, "drafts must be"),
        ({"method": "typical"}, ValueError, "method must be"),
        ({"model": dataclasses.replace(TARGET, rewind=None)}, ValueError, "rewind="),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"model": TARGET, "drafter": jd.PromptLookup(), "prompts": PROMPTS}
    with pytest.raises(error, match=message):
        jd.speculative_generate(KEY, max_new_tokens=3, **arguments | changes)
