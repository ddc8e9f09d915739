"""Stock Flax models, against their own passes over whole sequences with no cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxdecode as jd
from tests import decoders
from tests.decoders import KEY, LONGEST, PROMPTS, VOCAB, WIDTH

pytestmark = pytest.mark.usefixtures("lenient_promotion")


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
        x = linen.Embed(VOCAB, WIDTH)(tokens) + linen.Embed(LONGEST, WIDTH)(where)
        axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
        x, _ = linen.scan(LinenLayer, length=2, **axes)(self.decode)(x, None)
        return linen.Dense(VOCAB)(linen.Dropout(0.5, deterministic=deterministic)(x))


class NNXModel(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.place = (
            nnx.Embed(VOCAB, WIDTH, rngs=rngs),
            nnx.Embed(LONGEST, WIDTH, rngs=rngs),
        )
        self.layers = nnx.List(
            [nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs) for _ in range(2)]
        )
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens, where):
        x = self.embed(tokens) + self.place(where)
        for layer in self.layers:
            x += 3 * layer(x, mask=nnx.make_causal_mask(tokens))
        return self.head(self.dropout(x))


def assert_scores(output, full_pass):
    after = decoders.next_logits(full_pass)
    for prompt, tokens, found in zip(PROMPTS, output.tokens.tolist(), output.logprobs, strict=True):
        expected = [jax.nn.log_softmax(after(prompt + tokens[:i]))[t] for i, t in enumerate(tokens)]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_linen_attention():
    def full_pass(tokens, where):
        return LinenModel(decode=False).apply(variables, tokens, where=where, deterministic=True)

    dummy = jnp.zeros((1, 4), int)
    variables = LinenModel(decode=False).init(KEY, dummy, where=dummy, deterministic=True)
    options = {"positions": "where", "deterministic": True}
    model = jd.from_linen(LinenModel(decode=True), variables, **options)
    assert model.route == "decoder"
    decoders.assert_every_loop(model, full_pass)
    whole = jd.from_linen(LinenModel(decode=False), variables, **options)
    assert whole.route == "decoder"
    jd.testing.assert_decodes_like(whole, lambda x: full_pass(x, jnp.indices(x.shape)[1]))


def test_nnx_attention():
    module = NNXModel(nnx.Rngs(0))
    model = jd.from_nnx(module, positions="where")
    assert model.route == "decoder"
    assert not module.layers[0].decode and not module.dropout.deterministic
    module.eval()
    decoders.assert_every_loop(model, module)


class CountingLinen(linen.Module):
    """It keeps its own position in the cache, as Flax's language model example does."""

    decode: bool

    @linen.compact
    def __call__(self, tokens):
        where = jnp.arange(tokens.shape[1])
        if self.decode:
            index = self.variable("cache", "cache_index", lambda: jnp.int32(0))
            where, index.value = where + index.value, index.value + (not self.is_initializing())
        x = linen.Embed(VOCAB, WIDTH)(tokens) + linen.Embed(LONGEST, WIDTH)(where[None])
        return linen.Dense(VOCAB)(LinenLayer(self.decode)(x, None)[0])


def sharper(query, key, value, **options):
    return nnx.dot_product_attention(3 * query, key, value, **options)


@pytest.mark.filterwarnings("ignore:.*exact but slow")
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_other_state_or_attention_runs_a_token_at_a_time_and_says_why(kind):
    if kind == "linen":
        variables = CountingLinen(decode=False).init(KEY, jnp.zeros((1, 4), int))
        model, why = jd.from_linen(CountingLinen(decode=True), variables), "counts positions"

        def full_pass(tokens, _):
            return CountingLinen(decode=False).apply(variables, tokens)
    else:
        module = NNXModel(nnx.Rngs(0))
        module.layers[1].attention_fn = sharper
        module.eval()
        model, why = jd.from_nnx(module, positions="where"), "attention function of its own"
        full_pass = module
    assert model.route == "step" and why in model.reason
    output = jd.speculative_generate(KEY, model, jd.PromptLookup(), PROMPTS, max_new_tokens=8)
    assert (output.drafted > output.accepted).any()
    assert_scores(output, full_pass)
    medusa = jd.MedusaDrafter(None, jd.Tree.from_choices([[0]]))
    with pytest.raises(TypeError, match=why):
        jd.speculative_generate(KEY, model, medusa, PROMPTS, max_new_tokens=8)


class Listening(NNXModel):
    def __call__(self, tokens, where, audio):
        x = self.embed(tokens) + self.place(where)
        x += 3 * self.layers[0](x, mask=nnx.make_causal_mask(tokens))
        return self.head(x + 3 * self.layers[1](x, audio, decode=False))


def test_a_flax_module_attends_to_its_inputs():
    module, audio = Listening(nnx.Rngs(0)), jax.random.normal(jax.random.key(1), (2, 7, WIDTH))
    model = jd.from_nnx(module, positions="where", example_inputs={"audio": audio})
    assert model.route == "decoder"
    output = jd.beam_search(model, PROMPTS, num_beams=2, max_new_tokens=4, inputs={"audio": audio})
    after, tokens = decoders.next_logits(module, audio[1:]), output.tokens[1, 1].tolist()
    expected = [jax.nn.log_softmax(after(PROMPTS[1] + tokens[:i]))[t] for i, t in enumerate(tokens)]
    np.testing.assert_allclose(output.logprobs[1, 1], expected, atol=1e-4)
