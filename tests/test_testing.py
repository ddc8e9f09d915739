"""The public assertions pass what is right, and fail what has a planted fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import decoders, oracle, toys

WEIGHTS = decoders.weights()
LOGITS = np.random.default_rng(0).normal(0, 2, 300).astype("f4")


def whole(weights):
    return lambda tokens: decoders.full_pass(weights)(tokens, jnp.indices(tokens.shape)[1])


def test_a_window_that_differs_only_late_in_the_text_fails():
    model = jd.from_decoder(decoders.scanned, WEIGHTS, head=decoders.head, max_length=48)
    jd.testing.assert_decodes_like(model, whole(WEIGHTS))
    other = WEIGHTS | {"layers": WEIGHTS["layers"] | {"window": jnp.array([35, 3, 48])}}
    with pytest.raises(AssertionError, match=r"a token at a time|a chain|a tree"):
        jd.testing.assert_decodes_like(model, whole(other))


@pytest.mark.parametrize(("method", "how"), [("drop", "a chain"), ("keep_path", "a tree")])
def test_a_cache_that_keeps_the_wrong_tokens_fails(method, how):
    class Right(toys.TreeTrigram):
        def extend(self, tokens, cache):
            cache, logits = jax.lax.scan(lambda c, t: self.decode(t, c)[::-1], cache, tokens.T)
            return logits.swapaxes(0, 1), cache

    def forward(tokens):
        return table[jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1], tokens]

    table = jnp.asarray(toys.random_table(7))
    jd.testing.assert_decodes_like(Right(table), forward, length=16)
    wrong = type("Wrong", (Right,), {method: lambda self, cache, _: cache})
    with pytest.raises(AssertionError, match=how):
        jd.testing.assert_decodes_like(wrong(table), forward, length=16)


def test_a_sampler_passes_and_a_small_bias_fails():
    def draw(temperature):
        return lambda key: jd.sample(
            key, LOGITS, jd.SamplingParams(temperature=temperature, top_k=200)
        )

    probs = oracle.probabilities(oracle.float64(LOGITS), temperature=0.8, top_k=200)
    jd.testing.assert_samples_from(draw(0.8), probs, draws=30_000)
    with pytest.raises(AssertionError, match="do not follow"):
        jd.testing.assert_samples_from(
            lambda key: jax.random.categorical(
                key, LOGITS / 0.83 + np.where(probs > 0, 0, -np.inf).astype("f4")
            ),
            probs,
        )


def test_impossible_tokens_samplers_on_the_host_and_bad_arguments():
    def on_the_host(key):
        return int(jax.random.key_data(key)[0]) % 2

    jd.testing.assert_samples_from(on_the_host, [0.5, 0.5], draws=200)
    for probs in ([0.9, 0.1], [1.0, 0.0]):
        with pytest.raises(AssertionError, match=r"Token \d"):
            jd.testing.assert_samples_from(on_the_host, probs, draws=200)
    with pytest.raises(AssertionError, match="Token -1"):
        jd.testing.assert_samples_from(lambda key: -1, [1.0])
    for probs, draws, message in [([1, 1], 99, "sum to 1"), ([0.5, 0.5], 5, "too few")]:
        with pytest.raises(ValueError, match=message):
            jd.testing.assert_samples_from(on_the_host, probs, draws=draws)
