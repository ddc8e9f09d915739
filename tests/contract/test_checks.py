"""What `from_decoder`, `from_step` and `from_forward` refuse, and what they must not."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdecode as jd
from tests import decoders, toys
from tests.decoders import GREEDY, KEY, LONGEST, PROMPTS, VOCAB, WIDTH

pytestmark = pytest.mark.usefixtures("lenient_promotion")
WEIGHTS = decoders.weights() | {"gate": jnp.zeros(WIDTH)}


def with_layer(extra):
    """A decoder with one more layer, whose gate of zero hides it from a look at the logits."""

    def apply(w, tokens, positions, attention):
        x = decoders.scanned(w, tokens, positions, attention)
        return x + w["gate"] * extra(x, positions)

    return apply


def experts(x, positions, capacity=None):
    """Sorts the tokens by expert, and puts the results back."""
    flat, matrices = x.reshape(-1, WIDTH), jnp.sin(jnp.arange(2.0 * WIDTH**2)).reshape(2, WIDTH, -1)
    choice = (flat[:, 0] > flat[:, 1]).astype(int)
    order, sizes = jnp.argsort(choice), jnp.bincount(choice, length=2)
    result = lax.ragged_dot(flat[order], matrices, sizes)[jnp.argsort(order)]
    if capacity:
        ranks = jnp.where(choice, choice.cumsum(), (1 - choice).cumsum())
        result *= (ranks <= capacity * len(flat))[:, None]
    return result.reshape(x.shape)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda x, _: x.cumsum(1), r"tokens meet in `cumsum` at .*test_checks\.py:\d+.*from_step"),
        (lambda x, _: jnp.roll(x, 1, 1), "tokens meet in"),
        (lambda x, _: x.mean(1, keepdims=True), "`reduce_sum`"),
        (lambda x, _: jnp.tri(x.shape[1]) @ x, "`dot_general`"),
        (lambda x, _: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1,) * 3, "SAME"), "window"),
        (lambda x, _: jnp.fft.fft(x, axis=1).real, "`fft`"),
        (lambda x, _: x.reshape(len(x), WIDTH, -1).swapaxes(1, 2), "`reshape`"),
        (lambda x, _: x[:, jnp.maximum(jnp.arange(x.shape[1]) - 1, 0)], "from_forward"),
        (lambda x, _: x.at[:, 0].set(0), "`scatter`"),
        (lambda x, _: jnp.arange(x.shape[1])[:, None], "counts positions.*Use the `positions`"),
        (lambda x, positions: positions[0][:, None], "tokens meet in"),
        (lambda x, positions: experts(x, positions, capacity=0.5), "`cumsum`"),
    ],
)
def test_tokens_that_meet_outside_attention_are_refused(extra, message):
    with pytest.raises(ValueError, match=message):
        jd.from_decoder(with_layer(extra), WEIGHTS, head=decoders.head)


def test_so_are_those_of_a_model_with_no_attention_with_inputs_or_under_jit():
    def summing(table, tokens, positions, attention, *inputs):
        return table[tokens].cumsum(1)

    with pytest.raises(ValueError, match="cumsum"):
        jax.jit(lambda table: jd.from_decoder(summing, table))(jnp.eye(VOCAB))
    model = jd.from_decoder(lambda w, t, p, a, inputs: summing(w, t, p, a), jnp.eye(VOCAB))
    with pytest.raises(ValueError, match="cumsum"):
        jd.score(model, PROMPTS, PROMPTS, inputs=jnp.zeros(2))
    with pytest.raises(ValueError, match="cumsum"):
        jd.from_decoder(decoders.scanned, WEIGHTS, head=lambda w, x: (x @ w["head"]).cumsum(1))


def recording(x, positions):
    jax.debug.callback(lambda mean: None, x.mean())
    return x


@pytest.mark.parametrize(
    "extra",
    [
        experts,
        recording,
        lambda x, _: lax.map(jnp.tanh, x.reshape(-1, WIDTH)).reshape(x.shape),
        lambda x, _: jnp.sort(x.at[..., :2].set(1), axis=2) + (x.mean(), x)[1].cumsum(2),
        lambda x, p: jnp.take_along_axis(x, p[..., None] % WIDTH, axis=2) + np.ones(x.shape),
    ],
)
def test_tokens_that_are_treated_alone_are_not(extra):
    weights = WEIGHTS | {"gate": jnp.full(WIDTH, 0.3)}
    model = jd.from_decoder(apply := with_layer(extra), weights, head=decoders.head)
    whole = decoders.full_pass(weights, apply)
    jd.testing.assert_decodes_like(model, lambda x: whole(x, jnp.indices(x.shape)[1]), length=12)


@pytest.mark.parametrize("config", [toys.TINY_LLAMA, toys.TINY_T5], ids=["llama", "t5"])
@pytest.mark.heavy
def test_the_bundled_architectures_pass_the_check_that_they_skip(config):
    from dataclasses import replace

    decoder = replace(jd.models.random_model(KEY, config).decoder, is_proven=False)
    jax.eval_shape(lambda: jd.generate(KEY, decoder, PROMPTS, max_new_tokens=2))


def recurrent(w, token, position, state):
    state = jnp.tanh(w["tokens"][token] + w["gate"] * state)
    return state @ w["head"], state


def ring(w, token, position, last):
    last = last.at[position % 4].set(w["tokens"][token])
    return jnp.where((jnp.arange(4) <= position)[:, None], last, 0).sum(0) @ w["head"], last


@pytest.mark.parametrize(("step", "shape"), [(recurrent, WIDTH), (ring, (4, WIDTH))])
def test_a_rewind_that_forgets_nothing_is_refused_for_a_target(step, shape):
    options = {"init_cache": lambda *_: jnp.zeros(shape), "rewind": lambda state, count: state}

    def speculate(weights):
        model = jd.from_step(step, weights, **options)
        return jd.speculative_generate(KEY, model, jd.PromptLookup(), PROMPTS, max_new_tokens=6)

    for run in (speculate, jax.jit(speculate)):
        with pytest.raises(ValueError, match="rewind= does not forget"):
            run(WEIGHTS)


class Small(equinox.Module):
    """A causal model in Equinox, written for one sequence."""

    embed: equinox.nn.Embedding
    attend: equinox.nn.MultiheadAttention
    mlp: equinox.nn.MLP
    places: jax.Array
    is_causal: bool

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens) + self.places[: len(tokens)]
        mask = jnp.tri(len(x), dtype=bool) if self.is_causal else None
        return 9 * jax.vmap(self.mlp)(x + 3 * self.attend(x, x, x, mask=mask))


def small(is_causal=True):
    keys = jax.random.split(jax.random.key(0), 3)
    with jax.debug_key_reuse(False):
        return Small(
            equinox.nn.Embedding(VOCAB, WIDTH, key=keys[0]),
            equinox.nn.MultiheadAttention(2, WIDTH, key=keys[1]),
            equinox.nn.MLP(WIDTH, VOCAB, WIDTH, 1, key=keys[2]),
            WEIGHTS["places"],
            is_causal,
        )


def batched(module, tokens):
    return jax.vmap(module)(tokens)


@pytest.mark.heavy
def test_any_causal_function_runs_every_loop():
    model = jd.from_forward(batched, module := small(), max_length=LONGEST)
    assert model.route == "forward"
    decoders.assert_every_loop(model, lambda tokens, _: batched(module, tokens), trees=False)

    def ours(places):
        changed = equinox.tree_at(lambda m: m.places, module, places)
        model = jd.from_forward(batched, changed, max_length=LONGEST)
        return jd.score(model, [[3, 9]], [[4, 1]]).logprobs.sum()

    def plain(places):
        logits = equinox.tree_at(lambda m: m.places, module, places)(jnp.array([3, 9, 4]))
        return jax.nn.log_softmax(logits)[jnp.array([1, 2]), jnp.array([4, 1])].sum()

    found, expected = (jax.jit(jax.grad(f))(module.places) for f in (ours, plain))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(ValueError, match="at most 48 tokens"):
        jd.generate(KEY, model, PROMPTS, max_new_tokens=45)
    with pytest.raises(TypeError, match="forward route"):
        medusa = jd.MedusaDrafter(None, jd.Tree.from_choices([[0]]))
        jd.speculative_generate(KEY, model, medusa, PROMPTS, max_new_tokens=2)


def test_a_function_of_one_length_with_inputs():
    def apply(w, tokens, offsets):
        return (jnp.tri(LONGEST) @ (w["tokens"][tokens] + w["places"])) @ w["head"] + offsets[
            :, None
        ]

    offsets = WEIGHTS["head"][:2]
    model = jd.from_forward(apply, WEIGHTS, max_length=LONGEST, example_inputs=offsets)
    jd.testing.assert_decodes_like(model, lambda x: apply(WEIGHTS, x, offsets), inputs=offsets)


def test_a_function_that_is_not_causal_is_refused_or_under_jit_invalid():
    with pytest.raises(ValueError, match="not causal"):
        jd.from_forward(batched, small(is_causal=False), max_length=LONGEST)
    with pytest.raises(ValueError, match=r"logits \[batch, length, vocab\]"):
        jd.from_forward(lambda m, tokens: batched(m, tokens)[:, -1], small(), max_length=LONGEST)

    @equinox.filter_jit
    def run(module):
        model = jd.from_forward(batched, module, max_length=LONGEST)
        return jd.generate(KEY, model, PROMPTS, GREEDY, max_new_tokens=1).finish_reason

    assert run(small(is_causal=False)).tolist() == [jd.FinishReason.INVALID] * 2
