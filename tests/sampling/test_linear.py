"""`linear_logprobs` against the plain formula, on kept sets from the float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import oracle
from tests.processors.oracle import pack

RNG = np.random.default_rng(0)
# Several chunks of rows and blocks of the vocabulary, each with a last one that is not full.
HIDDEN, WEIGHT = (
    RNG.normal(0, 0.7, (3, 25, 8)).astype("f4"),
    RNG.normal(0, 1, (300, 8)).astype("f4"),
)
FOR_VALUE, FOR_ENTROPY = RNG.normal(0, 1, (2, 3, 25)).astype("f4")


def plain(hidden, weight, tokens, is_kept, temperature):
    logits = jnp.where(is_kept, hidden @ weight.T / temperature, -1e30)
    logprobs = jax.nn.log_softmax(logits)
    value = jnp.take_along_axis(logprobs, jnp.maximum(tokens, 0)[..., None], axis=2)[..., 0]
    entropy = -(jnp.exp(logprobs) * jnp.where(is_kept, logprobs, 0)).sum(2)
    return jnp.where(tokens < 0, 0, value), jnp.where(tokens < 0, 0, entropy)


def with_gradients(function, hidden=HIDDEN, weight=WEIGHT):
    @jax.jit
    def run(hidden, weight):
        results, pull_back = jax.vjp(function, hidden, weight)
        return results, pull_back((FOR_VALUE, FOR_ENTROPY))

    return jax.tree.leaves(run(hidden, weight))


def ours(*arguments, **options):
    def function(hidden, weight):
        scored = jd.linear_logprobs(hidden, weight, *arguments, **options)
        return scored.value, scored.entropy

    return function


def assert_close(found, expected, tolerance=1e-4):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(a, "f4"), b, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("way", ["raw", "filters", "kept", "kept_bitmask"])
def test_values_and_gradients_are_those_of_the_plain_formula(way):
    setting = {} if way == "raw" else {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    logits = oracle.float64(HIDDEN) @ WEIGHT[:290].T
    is_kept = np.apply_along_axis(oracle.probabilities, 2, logits, **setting) > 0
    is_kept = np.pad(is_kept, ((0, 0), (0, 0), (0, 10)))
    tokens = (is_kept * RNG.random(is_kept.shape)).argmax(2)
    tokens[1, 20:], hidden, options = -1, HIDDEN.copy(), {"vocab_size": 290}
    hidden[1, 22] = np.nan
    if way == "kept":
        options["kept"] = np.sort(np.where(is_kept, np.arange(300), -1), axis=2)[..., -40:]
    if way == "kept_bitmask":
        options["kept_bitmask"] = pack(is_kept.reshape(75, -1)).reshape(3, 25, -1)
    if way in options:  # The scored token counts as kept.
        tokens[0, 0] = is_kept[0, 0].argmin()
        is_kept[0, 0, tokens[0, 0]] = True
    expected = with_gradients(
        lambda *both: plain(*both, tokens, is_kept, setting.get("temperature", 1))
    )
    assert_close(
        with_gradients(ours(tokens, jd.SamplingParams(**setting), **options), hidden), expected
    )


@pytest.mark.parametrize("setting", [{"typical_p": 0.7}, {"xtc_probability": 0.5}])
def test_other_filters_and_settings_for_each_row(setting):
    params = jd.SamplingParams(temperature=[0.0, 0.7, 1.5], **setting)
    tokens = jd.sample(jax.random.key(0), HIDDEN @ WEIGHT.T, params)

    def whole(hidden, weight):
        logits = hidden @ weight.T
        return jd.logprobs(logits, tokens, params).value, jd.entropy(logits, params)

    assert_close(with_gradients(ours(tokens, params)), with_gradients(whole))


def test_bfloat16_and_bad_rows():
    hidden, weight = (jnp.asarray(each, jnp.bfloat16) for each in (HIDDEN, WEIGHT))
    tokens = RNG.integers(300, size=(3, 25))
    tokens[0, 0] = -1
    expected = with_gradients(
        lambda *both: plain(*both, tokens, True, 1), hidden.astype("f4"), weight.astype("f4")
    )
    tokens[0, 0] = 5
    found = with_gradients(ours(tokens), hidden.at[0, 0].set(jnp.nan), weight)
    assert [each.dtype for each in found] == [jnp.float32] * 2 + [jnp.bfloat16] * 2
    assert np.isnan(found[0][0, 0]) and np.isnan(found[1][0, 0])
    assert_close([each.at[0, 0].set(0) for each in found[:2]], expected[:2])
    assert_close(found[2:], expected[2:], tolerance=0.05)
    assert np.isnan(jd.linear_logprobs(HIDDEN[0, :2], WEIGHT, [300, 1]).value).tolist() == [
        True,
        False,
    ]


def test_scratch_memory_is_under_a_quarter_of_the_plain_formulas():
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8192, 2048), (151_936, 2048)]]

    def scratch(value):
        gradient = jax.grad(lambda *given: value(*given).sum(), argnums=(0, 1))
        lowered = jax.jit(gradient).lower(*shapes, jax.ShapeDtypeStruct((8192,), jnp.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    def whole(hidden, weight, tokens):
        return jnp.take_along_axis(jax.nn.log_softmax(hidden @ weight.T), tokens[:, None], axis=1)

    assert scratch(lambda *given: jd.linear_logprobs(*given).value) < scratch(whole) / 4


def test_bad_arguments_are_named():
    tokens = np.zeros((3, 25), int)
    for arguments, options, message in [
        ((HIDDEN, WEIGHT.T, tokens), {}, "Transpose"),
        ((HIDDEN, WEIGHT, tokens[0]), {}, r"tokens must have shape \(3, 25\)"),
        ((HIDDEN, WEIGHT, tokens), {"kept": tokens}, "kept must have"),
        ((HIDDEN, WEIGHT, tokens), {"kept_bitmask": np.zeros((3, 25, 4), "i4")}, "has 4 words"),
        ((HIDDEN, WEIGHT, tokens, jd.SamplingParams(top_p=[1, 1])), {}, "top_p has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.linear_logprobs(*arguments, **options)


def test_the_temperature_has_its_gradient():
    rng, tokens = np.random.default_rng(0), jnp.array([3, 0, -1])
    hidden, weight = (jnp.asarray(rng.normal(size=shape), "f4") for shape in [(3, 4), (9, 4)])

    def ours(temperature):
        scored = jd.linear_logprobs(
            hidden, weight, tokens, jd.SamplingParams(temperature=temperature)
        )
        return (scored.value + scored.entropy).sum()

    def plain(temperature):
        logprobs = jax.nn.log_softmax(hidden[:2] @ weight.T / temperature)
        return logprobs[jnp.arange(2), tokens[:2]].sum() - (jnp.exp(logprobs) * logprobs).sum()

    found, expected = (jax.grad(each)(jnp.float32(0.7)) for each in (ours, plain))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
