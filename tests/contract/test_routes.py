"""Any causal module gives its own tokens, by the fastest route that can."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, struct

import jaxdecode as jd
from tests import decoders
from tests.beam import oracle
from tests.contract import modules
from tests.contract.modules import Parts
from tests.decoders import GREEDY, KEY, LONGEST, PROMPTS, VOCAB, WIDTH

pytestmark = pytest.mark.usefixtures("lenient_promotion")
NEW = 12


def routed(make, route, advice=""):
    """The model, once its route and its one warning are checked."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = make()
    ours = [str(each.message) for each in caught if "exact but slow" in str(each.message)]
    assert model.route == route, ours
    assert len(ours) == (route != "decoder") and all(advice in each for each in ours), ours
    return model


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow if n >= 6 else ()) for n in range(60)]
)
def test_random_modules_give_their_own_tokens(seed):
    parts = Parts.draw(np.random.default_rng(seed + 100))
    make, forward = modules.build(["linen", "nnx"][seed % 2], parts)
    model, after = routed(make, parts.route), decoders.next_logits(lambda x, _: forward(x))
    keys, params = jax.random.split(jax.random.key(0), 2), jd.SamplingParams(temperature=[0, 1])
    output = jd.generate(keys, model, PROMPTS, params, max_new_tokens=NEW)
    assert output.tokens[0].tolist() == decoders.greedy(after, PROMPTS[0], NEW)
    drawn = output.tokens[1].tolist()
    expected = [jax.nn.log_softmax(after(PROMPTS[1] + drawn[:i]))[t] for i, t in enumerate(drawn)]
    np.testing.assert_allclose(output.logprobs[1], expected, atol=1e-4)
    beams = jd.beam_search(model, PROMPTS, num_beams=2, max_new_tokens=NEW)
    for i, prompt in enumerate(PROMPTS):
        oracle.assert_beams(beams, i, oracle.search(lambda s, p=prompt: after([*p, *s]), 2, NEW))
    sped = jd.speculative_generate(
        keys, model, jd.PromptLookup(), PROMPTS, params, max_new_tokens=NEW
    )
    assert sped.tokens.tolist() == output.tokens.tolist() and sped.drafted.any()


@pytest.mark.parametrize(
    ("library", "part", "advice"),
    [
        ("nnx", {"positions": "arange"}, "positions="),
        ("linen", {"positions": "slice"}, "positions="),
        ("nnx", {"positions": "numpy"}, "a NumPy array"),
        ("linen", {"positions": "left out"}, "modules.py:"),
        ("linen", {"mask": "window"}, ""),
        ("nnx", {"mask": "from positions"}, ""),
        ("nnx", {"mask": "numpy window", "window": 40}, ""),
        ("linen", {"mask": "dilated"}, "not one causal window"),
        ("nnx", {"mask": "chunks", "window": 30}, "not one causal window"),
        ("linen", {"attention": "sharper"}, "from_decoder"),
        ("nnx", {"attention": "sharper", "mask": "window", "window": 30}, "from_decoder"),
        ("nnx", {"attention": "rope"}, "from_decoder"),
        ("linen", {"attention": "bias"}, "from_decoder"),
        ("linen", {"attention": "inner window", "window": 25}, "from_decoder"),
        ("nnx", {"mixer": "convolution"}, "tokens meet in"),
        ("linen", {"mixer": "shift", "window": 35}, "tokens meet in `pad`"),
        ("linen", {"mixer": "gru"}, "tokens meet in `scan`"),
        ("nnx", {"mixer": "mean"}, "tokens meet in `cumsum`"),
    ],
    ids=str,
)
def test_each_part_alone(library, part, advice):
    make, forward = modules.build(library, parts := Parts(**part))
    jd.testing.assert_decodes_like(routed(make, parts.route, advice), forward, length=LONGEST)


def test_a_window_wider_than_the_first_look(monkeypatch):
    for module in ("routes", "step_route"):
        monkeypatch.setattr(f"jaxdecode.contract.flax.{module}.FIRST_LENGTH", 16)
    make, forward = modules.build("nnx", Parts(mask="window", window=70), longest=100)
    jd.testing.assert_decodes_like(routed(make, "decoder"), forward, length=100)
    for parts, route in [
        (Parts(mask="chunks", window=20), "decoder"),
        (Parts(mask="window", window=20, attention="sharper"), "step"),
    ]:
        with pytest.raises(ValueError, match=r"In a text of .* jd\.from_forward"):
            model = routed(modules.build("nnx", parts)[0], route)
            jd.generate(KEY, model, PROMPTS, max_new_tokens=30)


def test_weights_of_zero_hide_nothing_and_nor_does_jit():
    def run(module):
        model = routed(lambda: jd.from_nnx(module, positions="positions"), "forward")
        return jd.generate(KEY, model, PROMPTS, GREEDY, max_new_tokens=NEW).tokens

    module = modules.NNX(Parts(mixer="convolution"))
    routed(
        lambda: jd.from_nnx(jax.tree.map(jnp.zeros_like, module), positions="positions"), "forward"
    )
    after = decoders.next_logits(module)
    assert jax.jit(run)(module).tolist() == [decoders.greedy(after, p, NEW) for p in PROMPTS]


@pytest.mark.parametrize("part", [{"mask": "window"}, {"attention": "sharper"}, {"mixer": "mean"}])
def test_new_weights_compile_nothing(part, compilations):
    def rollout(module):
        model = routed(lambda: jd.from_nnx(module, positions="positions"), Parts(**part).route)
        return jd.generate(KEY, model, PROMPTS, max_new_tokens=NEW).logprobs

    first, second = (modules.NNX(Parts(**part), seed=seed) for seed in (1, 2))
    before, count = rollout(first), len(compilations)
    after = rollout(second)
    assert len(compilations) == count > 0 and (before != after).any()


class Stored(nnx.Module):
    """It keeps its mask among its weights, as nanoGPT does, and so reads at most 20 tokens."""

    def __init__(self, mask):
        self.inner = modules.NNX(Parts())
        self.mask = nnx.Variable(jnp.asarray(mask, jnp.float32))

    def __call__(self, tokens, positions):
        x, length = 3 * self.inner.embed(tokens) + self.inner.places(positions), tokens.shape[1]
        return self.inner.head(self.inner.blocks[0](x, self.mask[:length, :length][None, None]))


def test_a_mask_among_the_weights_is_read_from_them():
    for window in (20, 6):
        module = Stored(np.tri(20) - np.tri(20, k=-window))
        model = routed(lambda m=module: jd.from_nnx(m, positions="positions"), "decoder")
        jd.testing.assert_decodes_like(model, lambda x, m=module: m(x, jnp.arange(x.shape[1])))
    with pytest.raises(ValueError, match="at most 20 tokens"):
        jd.generate(KEY, model, PROMPTS, max_new_tokens=20)
    jax.eval_shape(
        lambda m: routed(lambda: jd.from_nnx(m, positions="positions"), "forward", "jit"), module
    )
    with pytest.raises(ValueError, match="not causal"):
        jd.from_nnx(Stored(np.ones((20, 20))), positions="positions")


class Tutorial(nnx.Module):
    """It asks for a causal mask by a flag, counts its positions, and shards explicitly."""

    def __init__(self, rngs):
        self.embed, self.places = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (VOCAB, 24))
        self.attend = nnx.MultiHeadAttention(2, WIDTH, rngs=rngs)
        self.head = nnx.Linear(
            WIDTH, VOCAB, kernel_metadata={"out_sharding": (None, None)}, rngs=rngs
        )

    def __call__(self, tokens, positions=None):
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        x = self.embed(tokens, out_sharding=jax.typeof(tokens).sharding) + self.places(positions)
        logits = self.head(x + 3 * self.attend(3 * x, is_causal=True, decode=False))
        return jax.reshard(logits, jax.typeof(tokens).sharding)


class Jitted(Tutorial):
    __call__ = nnx.jit(Tutorial.__call__)


@pytest.mark.parametrize("kind", [Tutorial, Jitted])
def test_a_module_on_an_explicit_mesh(kind):
    devices = jax.devices()[:2]
    with jax.set_mesh(jax.make_mesh((len(devices), 1), ("batch", "model"), devices=devices)):
        module = kind(nnx.Rngs(0))
        fast = routed(lambda: jd.from_nnx(module, positions="positions"), "decoder")
        slow = routed(lambda: jd.from_nnx(module), "forward", "positions=")
        for model in (fast, slow):
            jd.testing.assert_decodes_like(model, module, length=24)
        # Past its last position the module gives NaN, which would spoil the first tokens too.
        with pytest.raises(ValueError, match="at most 24 tokens"):
            jd.generate(KEY, slow, PROMPTS, max_new_tokens=21)


@pytest.mark.parametrize("attention", ["stock", "sharper", "rope"])  # One for each route.
def test_a_request_past_the_table_of_positions_is_refused(attention):
    parts = Parts(attention=attention)
    for longest in (LONGEST, 2048):  # The first look, at 2,048 tokens, sees no end of the second.
        model = routed(modules.build("nnx", parts, longest)[0], parts.route)
        search = functools.partial(jd.beam_search, model, [[1] * (longest - 2)], num_beams=2)
        with pytest.raises(ValueError, match=f"at most {longest} tokens"):
            search(max_new_tokens=4)
        assert jax.eval_shape(functools.partial(search, max_new_tokens=3)).tokens.shape == (1, 2, 3)


def test_llm_ends_an_answer_at_the_end_of_the_table_of_positions():
    make, forward = modules.build("nnx", Parts())
    prompt, after = [1] * (LONGEST - 2), decoders.next_logits(lambda x, _: forward(x))
    long, short = jd.LLM(make()).generate(KEY, [prompt, [2]], GREEDY)
    assert long.finish_reason == short.finish_reason == jd.FinishReason.LENGTH
    assert long.tokens == decoders.greedy(after, prompt, 3) and len(short.tokens) == LONGEST


@struct.dataclass
class Config:
    decode: bool = struct.field(pytree_node=False)
    convolves: bool = struct.field(pytree_node=False, default=False)


class Shifting(linen.Module):
    """As in Flax's examples: to be trained it shifts its input, and to decode it counts steps."""

    config: Config

    @linen.compact
    def __call__(self, tokens):
        decode, places = self.config.decode, jnp.arange(tokens.shape[1])
        if not decode:
            tokens = jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1]
        else:
            index = self.variable("cache", "cache_index", lambda: jnp.int32(0))
            places, index.value = places + index.value, index.value + (not self.is_initializing())
        x = 3 * linen.Embed(VOCAB, WIDTH)(tokens) + linen.Embed(LONGEST, WIDTH)(places[None])
        if self.config.convolves:
            x += linen.Conv(WIDTH, 2, padding="CAUSAL", kernel_init=linen.initializers.zeros)(x)
        mask = None if decode else linen.make_causal_mask(tokens)
        x += linen.MultiHeadAttention(2, decode=decode)(x, mask=mask)
        return linen.Dense(VOCAB)(x)


@pytest.mark.parametrize(("convolves", "route"), [(False, "step"), (True, "forward")])
def test_a_module_with_a_decoding_mode_of_its_own_steps_only_if_that_is_right(convolves, route):
    trained = Shifting(Config(False, convolves))
    variables = trained.init(KEY, jnp.zeros((1, 4), int))
    routed(lambda: jd.from_linen(Shifting(Config(True, convolves)), variables), route)
    variables = jax.tree.map(lambda weight: weight + 0.02, variables)
    model = routed(lambda: jd.from_linen(Shifting(Config(True, convolves)), variables), route)
    output = jd.generate(KEY, model, [[0, 3, 9]], GREEDY, max_new_tokens=NEW)
    text = jnp.array([[3, 9, *output.tokens[0].tolist()]])  # The shift puts token 0 first.
    expected = jax.nn.log_softmax(trained.apply(variables, text))[0, 2:].max(1)
    np.testing.assert_allclose(output.logprobs[0], expected, atol=1e-4)


def test_a_mask_of_padding_is_honoured():
    @dataclasses.dataclass(frozen=True)
    class Padded(Parts):
        def make_mask(self, tokens, positions):
            is_own = jnp.eye(tokens.shape[1], dtype=bool)
            return super().make_mask(tokens, positions) & ((tokens > 0)[:, None, None] | is_own)

    make, forward = modules.build("linen", Padded())
    jd.testing.assert_decodes_like(routed(make, "forward", "padding"), forward, length=LONGEST)


def test_a_module_that_cannot_run_says_what_to_pass():
    class Pair(modules.NNX):
        def __call__(self, tokens, positions):
            return super().__call__(tokens, positions), None if positions is None else positions

    with pytest.raises(TypeError, match=r"(?s)positions.*positions="):
        jd.from_nnx(Pair(Parts()))
    with pytest.raises(ValueError, match="return nothing else"):
        jd.from_nnx(Pair(Parts()), positions="positions")
