"""Stock Flax models, against their own passes over whole sequences with no cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxdecode as jd

KEY, VOCAB, WIDTH = jax.random.key(0), 30, 16
PROMPTS = [[3, 9, 4, 1, 7], [5], [2, 8, 8]]


@pytest.fixture(autouse=True)
def lenient_promotion():
    """Flax's own layers rely on it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class LinenLayer(linen.Module):
    decode: bool

    @linen.compact
    def __call__(self, x, _):
        mask = None if self.decode else linen.make_causal_mask(x[..., 0])
        attention = linen.MultiHeadDotProductAttention(2, decode=self.decode)
        return x + 3 * attention(linen.LayerNorm()(x), mask=mask), None


class LinenModel(linen.Module):
    """Its scanned layers put the cache's batch axis second, and its index has none."""

    decode: bool

    @linen.compact
    def __call__(self, tokens, *, where, deterministic):
        x = linen.Embed(VOCAB, WIDTH)(tokens) + linen.Embed(32, WIDTH)(where)
        axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
        x, _ = linen.scan(LinenLayer, length=2, **axes)(self.decode)(x, None)
        return linen.Dense(VOCAB)(linen.Dropout(0.5, deterministic=deterministic)(x))


class NNXModel(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.place = nnx.Embed(VOCAB, WIDTH, rngs=rngs), nnx.Embed(32, WIDTH, rngs=rngs)
        self.layers = nnx.List(
            [nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs) for _ in range(2)]
        )
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens, where):
        x = self.embed(tokens) + self.place(where)
        for layer in self.layers:
            x += 3 * layer(x, mask=nnx.make_causal_mask(tokens))
        return self.head(self.dropout(x))


def assert_matches_full_pass(model, full_pass):
    assert_scores(jd.generate(KEY, model, PROMPTS, max_new_tokens=8), full_pass)
    output = jd.speculative_generate(KEY, model, jd.PromptLookup(), PROMPTS, max_new_tokens=8)
    assert (output.drafted > output.accepted).any()
    assert_scores(output, full_pass)


def assert_scores(output, full_pass):
    for prompt, tokens, logprobs in zip(PROMPTS, output.tokens, output.logprobs, strict=True):
        whole = np.array([*prompt, *tokens, *[0] * (5 - len(prompt))])[None]
        expected = jax.nn.log_softmax(full_pass(whole, np.arange(13)[None])[0, len(prompt) - 1 :])
        np.testing.assert_allclose(logprobs, expected[np.arange(8), tokens], atol=1e-4)


def test_linen_attention():
    def full_pass(tokens, where):
        return LinenModel(decode=False).apply(variables, tokens, where=where, deterministic=True)

    dummy = jnp.zeros((1, 4), int)
    variables = LinenModel(decode=False).init(KEY, dummy, where=dummy, deterministic=True)
    options = {"positions": "where", "deterministic": True}
    assert_matches_full_pass(
        jd.from_linen(LinenModel(decode=True), variables, **options), full_pass
    )
    with pytest.raises(ValueError, match="decode=True"):
        model = jd.from_linen(LinenModel(decode=False), variables, **options)
        jd.generate(KEY, model, PROMPTS, max_new_tokens=2)


def test_nnx_attention():
    module = NNXModel(nnx.Rngs(0))
    model = jd.from_nnx(module, positions="where")
    assert not module.layers[0].decode and not module.dropout.deterministic
    module.eval()
    assert_matches_full_pass(model, module)
    with pytest.raises(ValueError, match="MultiHeadAttention"):
        jd.from_nnx(module.head)
