from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import oracle, toys

KEY = jax.random.key(0)
Reason = jd.FinishReason
# After token t comes t + 1, but after 8 the logits are NaN.
COUNTER = toys.trigram(
    np.where(np.arange(9)[:, None] == 8, np.nan, 100 * np.eye(9, k=1))[None].repeat(9, 0)
)


@pytest.mark.parametrize("setting", [{}, {"temperature": 1.3, "top_k": 3, "top_p": 0.85}])
@pytest.mark.heavy
def test_whole_sequences_have_the_models_distribution(compiled, setting):
    table, prompts = toys.random_table(4), np.tile([[3, 1, 2], [1, -1, -1]], (15000, 1))
    params = jd.SamplingParams(**setting)
    tokens = compiled.generate(KEY, toys.trigram(table), prompts, params, max_new_tokens=4).tokens
    for first, prompt in enumerate([[3, 1, 2], [1]]):
        expected = toys.sequence_probabilities(table, prompt, 4, **setting)
        assert oracle.fit(toys.sequence_numbers(tokens[first::2], 4), expected) > 1e-4


def test_steps_are_independent_when_the_logits_never_change(compiled):
    model = toys.trigram(np.zeros((8, 8, 8)))
    tokens = np.asarray(compiled.generate(KEY, model, [[0]] * 8, max_new_tokens=1000).tokens)
    pairs = [(tokens[:, ::2], tokens[:, 1::2]), (tokens[::2], tokens[1::2])]
    pairs.append((tokens[::2, 1:], tokens[1::2, :-1]))
    for a, b in pairs:
        assert oracle.fit(8 * a + b, np.full(64, 1 / 64)) > 1e-4


def test_each_row_stops_for_its_own_reason():
    prompts = jnp.array([[0, -1], [-1, 2], [0, 0], [5, 6], [-1, -1], [1, 1], [3, 3]])
    eos = [[3, 7], [-1, 3], [-1, -1], [0, 0], [1, 1], [4, 4], [8, 8]]
    budget = [9, 9, 2, 9, 9, 0, 9]
    output = jd.generate(KEY, COUNTER, prompts, max_new_tokens=4, eos=eos, budget=budget)
    rows = [[token for token in row if token >= 0] for row in output.tokens.tolist()]
    assert rows == [[1, 2, 3], [3], [1, 2], [7, 8], [], [], [4, 5, 6, 7]]
    np.testing.assert_array_equal(output.lengths, list(map(len, rows)))
    np.testing.assert_array_equal(output.target_calls, [2, 0, 1, 2, 0, 0, 3])
    reasons = "EOS EOS LENGTH INVALID INVALID LENGTH LENGTH"
    assert [Reason(code).name for code in output.finish_reason.tolist()] == reasons.split()
    np.testing.assert_array_equal(output.logprobs, 0)


class Counting(NamedTuple):
    """Meets the contract itself, with a cache that has a shared index and stacked layers."""

    scale: float

    def prefill(self, prompts, max_new_tokens):
        return self.decode(prompts[:, 0], (jnp.int32(0), jnp.zeros((3, len(prompts)))))

    def decode(self, tokens, cache):
        jax.debug.callback(lambda: CALLS.append(None))
        return self.scale * jax.nn.one_hot(tokens + 1, 20), (cache[0] + 1, cache[1])


CALLS = []


def test_the_loop_ends_once_all_rows_are_done():
    CALLS.clear()
    output = jd.generate(
        KEY, Counting(jnp.float32(100)), [[0], [5]], max_new_tokens=1000, eos=[4, 7]
    )
    np.testing.assert_array_equal(output.lengths, [4, 2])
    jax.effects_barrier()
    assert len(CALLS) == 4


@pytest.mark.parametrize("filtered", [False, True])
def test_logprobs_are_raw_unless_asked(filtered):
    table, setting = toys.random_table(5), {"temperature": 0.5}
    output = jd.generate(
        KEY,
        toys.trigram(table),
        [[1, 2]],
        jd.SamplingParams(**setting),
        max_new_tokens=6,
        filtered_logprobs=filtered,
    )
    history = [1, 2, *output.tokens[0].tolist()]
    expected = [
        np.log(oracle.probabilities(table[a, b], **(setting if filtered else {}))[c])
        for a, b, c in zip(history, history[1:], history[2:], strict=False)
    ]
    np.testing.assert_allclose(output.logprobs[0], expected, atol=1e-5)


def test_stepping_equals_the_loop():
    arguments = KEY, toys.trigram(toys.random_table(6)), [[1], [2, 3], [4]]
    state, info = jd.generate_init(*arguments, max_new_tokens=12, eos=0)
    step, streamed = jax.jit(jd.generate_step, donate_argnames="state"), [info.tokens]
    while not info.done.all():
        state, info = step(arguments[1], state)
        streamed.append(info.tokens)
    whole = jd.generate(*arguments, max_new_tokens=12, eos=0)
    np.testing.assert_array_equal(np.transpose(streamed), whole.tokens[:, : len(streamed)])
    state, info = step(arguments[1], state)
    np.testing.assert_array_equal(info.tokens, -1)
    jax.tree.map(np.testing.assert_allclose, state.output, whole)


def test_rows_with_their_own_keys_ignore_the_batch_the_mesh_and_vmap():
    model, keys = toys.trigram(toys.random_table(6)), jax.random.split(jax.random.key(0), 4)
    prompts, temperatures = jnp.array([[1, 2], [3, -1], [4, 5], [0, -1]]), jnp.arange(4.0)

    def run(keys, prompts, temperatures):
        params = jd.SamplingParams(temperature=temperatures)
        return jd.generate(keys, model, prompts, params, max_new_tokens=9, eos=2).tokens

    together = run(keys, prompts, temperatures)
    np.testing.assert_array_equal(run(keys[1:2], prompts[1:2, :1], 1.0), together[1:2])
    mapped = jax.vmap(run)(keys[:, None], prompts[:, None], temperatures)
    np.testing.assert_array_equal(mapped[:, 0], together)
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    np.testing.assert_array_equal(sharded(keys, prompts, temperatures), together)


def test_new_settings_and_weights_do_not_retrace():
    traces = []

    def step(weights, token, position, cache):
        traces.append(None)
        return weights, cache

    def run(number):
        model, params = (
            jd.from_step(step, jnp.arange(5.0) * number),
            jd.SamplingParams(temperature=number),
        )
        jd.generate(
            KEY, model, [[1]], params, max_new_tokens=3, eos=int(number), budget=int(number) or None
        )
        return len(traces)

    assert run(0) == run(0.7) == run(2)


class Forgetful(Counting):
    def decode(self, tokens, cache):
        return jnp.zeros((len(tokens), 5)), (cache[0], cache[1][1:])


class Verbose(Counting):
    def decode(self, tokens, cache):
        return jnp.zeros((len(tokens), 1, 5)), cache


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": lambda tokens: tokens}, TypeError, "model needs a `prefill`"),
        ({"model": type("Plain", (), {"prefill": len, "decode": len})()}, TypeError, "a pytree"),
        ({"model": Forgetful(1.0)}, ValueError, "must return a cache of the shapes"),
        ({"model": Verbose(1.0)}, ValueError, r"logits of shape \[1, vocab\]"),
        ({"prompts": [1, 2]}, ValueError, "prompts must be a list of token lists"),
        ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
        ({"prompts": ["text"]}, TypeError, "prompts must be an integer"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1"),
        ({"eos": [[1], [2]]}, ValueError, "eos has 2 rows"),
        ({"budget": -1}, ValueError, "budget must be"),
        ({"budget": [1, 2]}, ValueError, "budget has shape"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"key": KEY, "model": COUNTER, "prompts": [[1]], "max_new_tokens": 2}
    with pytest.raises(error, match=message):
        jd.generate(**arguments | changes)


@pytest.mark.gpu
def test_a_llama_shaped_model_runs_on_the_kernels():
    config = toys.TINY_LLAMA | {"vocab_size": 128256, "hidden_size": 512, "intermediate_size": 1024}
    model = jd.models.random_model(KEY, config, dtype=jnp.bfloat16)
    params = jd.SamplingParams(temperature=0.3, top_k=[50, 0, 0], top_p=0.9)

    def run(model, implementation=None):
        prompts = [[1, 2, 3], [4], [5, 6]]
        return jd.generate(
            KEY, model, prompts, params, max_new_tokens=16, implementation=implementation
        )

    program = jax.jit(run).lower(model).compile()
    assert "mosaic_gpu" in program.as_text()
    ours, reference = program(model), run(model, "xla")
    np.testing.assert_array_equal(ours.tokens, reference.tokens)
    np.testing.assert_allclose(ours.logprobs, reference.logprobs, atol=0.05)
