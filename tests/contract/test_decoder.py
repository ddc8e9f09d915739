from typing import NamedTuple

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import decoders, oracle, toys
from tests.beam import oracle as beam_oracle
from tests.decoders import GREEDY, KEY, PROMPTS, VOCAB, WIDTH
from tests.marks import slow

WEIGHTS = decoders.weights()
MODEL = jd.from_decoder(decoders.scanned, WEIGHTS, head=decoders.head)
AFTER = decoders.next_logits(decoders.full_pass(WEIGHTS))
FEATURES = jnp.asarray(np.random.default_rng(0).normal(size=(2, 2, WIDTH)), jnp.float32)


@pytest.mark.parametrize("apply", [slow(decoders.unrolled), decoders.scanned])
def test_a_users_decoder_runs_every_loop(apply):
    model = jd.from_decoder(apply, WEIGHTS, head=decoders.head)
    decoders.assert_every_loop(model, decoders.full_pass(WEIGHTS))


def with_features(w, tokens, positions, attention, features):
    """Adds a request's own features to every token."""
    table = w["tokens"][tokens] + jnp.take_along_axis(features, positions[..., None] % 2, axis=1)
    return jax.lax.scan(lambda x, w: (decoders.layer(x, w, attention), None), table, w["layers"])[0]


def test_inputs_reach_every_loop():
    model = jd.from_decoder(with_features, WEIGHTS, head=decoders.head)
    decoders.assert_every_loop(model, decoders.full_pass(WEIGHTS, with_features), FEATURES)


def feature_step(table, token, position, features):
    return table[token] + features[position % 2, :VOCAB], features


def test_inputs_reach_a_model_with_its_own_cache():
    table = WEIGHTS["tokens"][:, :VOCAB]
    options = {"init_cache": lambda _, length, inputs: inputs, "rewind": lambda cache, _: cache}

    def full_pass(tokens, positions, features):
        return table[tokens] + features[0][positions % 2, :VOCAB]

    model = jd.from_step(feature_step, table, **options)
    decoders.assert_every_loop(model, full_pass, FEATURES, trees=False)


class Layerwise(equinox.Module):
    """Its leaves include a function and a Python int, and its layers differ in shape."""

    embed: equinox.nn.Embedding
    mlp: equinox.nn.MLP
    heads: int

    def __call__(self, tokens, positions, attention):
        x = jax.vmap(jax.vmap(self.embed))(tokens)
        for heads in (self.heads, 1, self.heads):
            parts = jax.vmap(jax.vmap(self.mlp))(x).reshape(*tokens.shape, heads, -1)
            seen = jax.jit(lambda f, x: f(4 * x, x, x, window=9, softcap=3.0), static_argnums=0)
            x += 5 * seen(attention, parts).reshape(x.shape)
        return x @ self.embed.weight[::-1].T


def test_an_equinox_module_with_function_leaves():
    with jax.numpy_dtype_promotion("standard"), jax.debug_key_reuse(False):
        mlp = equinox.nn.MLP(WIDTH, WIDTH, 8, 1, activation=jax.nn.gelu, key=jax.random.key(1))
        module = Layerwise(equinox.nn.Embedding(VOCAB, WIDTH, key=jax.random.key(2)), mlp, 2)
    after = decoders.next_logits(lambda *given: module(*given, decoders.plain_attention))
    output = jd.generate(
        KEY, jd.from_decoder(Layerwise.__call__, module), PROMPTS, max_new_tokens=6
    )
    assert_logprobs(output.tokens[0], output.logprobs[0], PROMPTS[0], after)

    def step(module, token, position, cache):
        return module.mlp(module.embed(token)), cache

    output = jd.generate(KEY, jd.from_step(step, module), [[1]], GREEDY, max_new_tokens=1)
    assert output.tokens[0, 0] == step(module, 1, 0, None)[0].argmax()


def assert_logprobs(tokens, logprobs, prompt, after=AFTER):
    tokens = tokens.tolist()
    expected = [jax.nn.log_softmax(after(prompt + tokens[:i]))[t] for i, t in enumerate(tokens)]
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)


def test_samples_share_their_prompt_and_have_the_models_distribution():
    params, budget = jd.SamplingParams(temperature=[1.0, 0.0]), [2, 3]
    output = jd.generate(
        KEY, MODEL, PROMPTS, params, max_new_tokens=3, budget=budget, num_samples=4000
    )
    assert output.tokens.shape == (2, 4000, 3) and output.lengths[:, 0].tolist() == budget
    assert (np.asarray(output.tokens[1]) == decoders.greedy(AFTER, PROMPTS[1], 3)).all()
    first = oracle.probabilities(AFTER(PROMPTS[0]))
    pairs = [p * oracle.probabilities(AFTER([*PROMPTS[0], t])) for t, p in enumerate(first)]
    assert oracle.fit(toys.sequence_numbers(output.tokens[0, :, :2], VOCAB), np.ravel(pairs)) > 1e-4


def test_samples_of_a_model_with_its_own_cache_under_guidance():
    model, guidance = (
        toys.trigram(toys.random_table(5)),
        jd.Guidance([2.0, 0.5], negative_prompts=[[1], [2]]),
    )
    options = {"max_new_tokens": 6, "processors": [guidance, jd.Penalties(repetition=[1.0, 3.0])]}
    one = jd.generate(KEY, model, [[0, 1], [3]], GREEDY, **options)
    several = jd.generate(KEY, model, [[0, 1], [3]], GREEDY, num_samples=3, **options)
    np.testing.assert_array_equal(several.tokens, np.repeat(one.tokens[:, None], 3, axis=1))


def test_long_beams_move_only_what_differs_and_lose_nothing():
    beams = jd.beam_search(
        MODEL, PROMPTS, jd.BeamParams(budget=[40, 20]), num_beams=4, max_new_tokens=40
    )
    for i, (prompt, budget) in enumerate(zip(PROMPTS, [40, 20], strict=True)):
        found = beam_oracle.search(lambda s, p=prompt: AFTER([*p, *s]), 4, budget)
        beam_oracle.assert_beams(beams, i, found)


def test_nan_in_a_dropped_slot_or_another_row_changes_nothing():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA)

    @jax.jit
    def run(dropped, other):
        _, cache = model.prefill(jnp.array([[1, 2, 3], [other, 1, -1]]), 8)
        _, cache = model.extend(jnp.full((2, 3), dropped), cache)
        return model.decode(jnp.array([4, 4]), model.drop(cache, jnp.array([3, 3])))[0]

    clean, spoilt = run(7, 7), run(99, 99)  # An id past the vocabulary reads as NaN.
    np.testing.assert_array_equal(spoilt[0], clean[0])
    assert np.isfinite(clean).all() and np.isnan(spoilt[1]).all()


def test_gradients_pass_through_the_cache():
    tokens = jnp.array([[3, 9, 4, 1, 7, 2]])

    def cached(w):
        model = jd.from_decoder(decoders.scanned, WEIGHTS | w, head=decoders.head)
        _, cache = model.prefill(tokens[:, :3], 200)
        return jnp.sin(model.extend(tokens[:, 3:], cache)[0]).sum()

    def plain(w):
        return jnp.sin(decoders.full_pass(WEIGHTS | w)(tokens, jnp.arange(6)[None])[:, 3:]).sum()

    found, expected = (jax.jit(jax.grad(f))({"tokens": WEIGHTS["tokens"]}) for f in (cached, plain))
    np.testing.assert_allclose(found["tokens"], expected["tokens"], atol=1e-3)


def test_under_vmap_and_shard_map():
    prompts = jnp.array([[1, 2], [3, -1], [4, 5], [0, -1]])

    def run(prompts):
        return jd.beam_search(MODEL, prompts, num_beams=2, max_new_tokens=5).tokens

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("batch",))
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    np.testing.assert_array_equal(sharded(np.asarray(prompts)), run(prompts))
    np.testing.assert_array_equal(jax.vmap(run)(prompts[:, None])[:, 0], run(prompts))


def test_a_prompts_memory_is_linear_in_its_length():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA | {"max_position_embeddings": 10**5})

    def scratch(length):
        read = jax.jit(lambda prompts: model.prefill(prompts, 1))
        prompts = jax.ShapeDtypeStruct((1, length), jnp.int32)
        return read.lower(prompts).compile().memory_analysis().temp_size_in_bytes

    assert scratch(32000) < 12 * scratch(3200)


class Carrying(NamedTuple):
    features: jax.Array

    def prefill(self, prompts, max_new_tokens):
        return self.decode(prompts[:, 0], self.features + jnp.zeros((len(prompts), 1)))

    def decode(self, tokens, cache):
        return cache, cache


def attending(change):
    def apply(w, tokens, positions, attention):
        return change(attention, w[tokens][:, :, None])[:, :, 0]

    return jd.from_decoder(apply, jnp.eye(VOCAB))


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (MODEL, FEATURES, "a fifth argument exactly when"),
        (jd.from_decoder(with_features, WEIGHTS), None, "a fifth argument exactly when"),
        (MODEL, {"audio": FEATURES[:1]}, r"inputs\['audio'\] must .* each of the 2 prompts"),
        (Carrying(FEATURES[:, 0]), None, "pass them to the loop as inputs="),
        (Carrying(FEATURES[:, 0]), FEATURES, "an argument named `inputs`"),
        (jd.from_decoder(decoders.scanned, WEIGHTS, max_length=5), None, "at most 5 tokens"),
        (jd.from_decoder(lambda w, tokens, *_: tokens, None), None, "apply must return one array"),
        (attending(lambda f, x: f(x[:, :, 0], x, x)), None, r"\[batch, new, heads, size\]"),
        (attending(lambda f, x: f(x, x, x, window=0)), None, "window must be"),
        (attending(lambda f, x: jax.vmap(f)(*[x[:, None]] * 3)[:, 0]), None, "under vmap"),
        (attending(lambda f, x: jax.lax.cond(x.sum() > 0, f, f, x, x, x)), None, "vmap, cond"),
    ],
)
def test_mistakes_are_named(model, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.beam_search(model, PROMPTS, num_beams=2, max_new_tokens=3, inputs=inputs)
