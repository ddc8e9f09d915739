import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd

KEY, LOGITS = jax.random.key(0), jnp.zeros((2, 5))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("temperature", -0.1, ValueError),
        ("temperature", np.inf, ValueError),
        ("temperature", np.array([1, np.nan]), ValueError),
        ("temperature", "hot", TypeError),
        ("temperature", [[1], [1, 2]], ValueError),
        ("top_p", 1.0001, ValueError),
        ("top_p", -1, ValueError),
        ("min_p", np.float16(2), ValueError),
        ("top_k", 2.5, TypeError),
        ("top_k", jnp.ones(2), TypeError),
        ("top_k", True, TypeError),
        ("joint", 1, TypeError),
    ],
)
def test_bad_settings_are_named(name, value, error):
    with pytest.raises(error, match=name):
        jd.SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jd.sample(KEY, LOGITS.astype(jnp.int32)), TypeError, "logits must be float32"),
        (lambda: jd.sample(KEY, [0.0, 1.0]), TypeError, "logits must be an array"),
        (lambda: jd.sample(KEY, jnp.zeros((2, 0))), ValueError, "logits must have shape"),
        (lambda: jd.sample_from_probs(KEY, jnp.float32(1)), ValueError, "probs must have shape"),
        (lambda: jd.sample(0, LOGITS), TypeError, "key must come from"),
        (lambda: jd.sample(LOGITS, KEY), TypeError, "logits must be float32"),
        (
            lambda: jd.sample(jax.random.split(jax.random.key(0), 3), LOGITS),
            ValueError,
            r"key has shape \(3,\)",
        ),
        (lambda: jd.sample(KEY, LOGITS, {"top_k": 1}), TypeError, "params must be"),
        (lambda: jd.softmax(LOGITS, jd.SamplingParams(top_p=[1] * 5)), ValueError, "top_p has"),
        (lambda: jd.sample(KEY, LOGITS, rows=[0, 2]), ValueError, "rows must be between 0 and 1"),
        (lambda: jd.sample(KEY, LOGITS, rows=[0.0]), TypeError, "rows must be an integer"),
        (lambda: jd.sample(KEY, LOGITS[0], rows=[0]), ValueError, "rows needs"),
        (lambda: jd.sample(KEY, LOGITS, vocab_size=6), ValueError, "vocab_size must be between"),
        (lambda: jd.sample(KEY, LOGITS, implementation="cuda"), ValueError, "implementation must"),
        (lambda: jd.top_k(LOGITS, 6), ValueError, "k must be between 0 and 5"),
        (lambda: jd.top_k(LOGITS, 2.0), TypeError, "k sets a shape"),
        (lambda: jd.logprobs(LOGITS, jnp.zeros(3, jnp.int32)), ValueError, "tokens must have"),
        (lambda: jd.logprobs(LOGITS, jnp.zeros(2)), TypeError, "tokens must be an integer"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_params_are_frozen_pytrees():
    params = jd.SamplingParams(top_k=3, joint=True)
    assert jax.tree.map(lambda _: "placeholder", params).top_k == "placeholder"
    with pytest.raises(AttributeError):
        params.top_k = 4
