"""Small causal modules from interchangeable parts, in Linen and in NNX, as users write them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jaxdecode as jd
from tests.decoders import KEY, LONGEST, VOCAB, WIDTH

PARTS = {
    "positions": ["argument", "none", "arange", "slice", "numpy", "left out"],
    "mask": ["causal", "window", "from positions", "dilated", "chunks", "numpy window"],
    "attention": ["stock", "sharper", "rope", "bias", "inner window"],
    "mixer": ["none", "convolution", "shift", "gru", "mean"],
}


@dataclasses.dataclass(frozen=True)
class Parts:
    positions: str = "argument"
    mask: str = "causal"
    attention: str = "stock"
    mixer: str = "none"
    window: int = 3

    @classmethod
    def draw(cls, rng):
        """Each part is the plain one about half of the time, so that every route comes up."""
        chosen = {k: str(rng.choice(v[:1] if rng.random() < 0.45 else v)) for k, v in PARTS.items()}
        return cls(**chosen, window=int(rng.integers(2, 9)))

    @property
    def route(self):
        """The fastest that is right."""
        if self.mixer != "none" or self.positions not in ("argument", "none"):
            return "forward"
        if self.mask == "from positions" and self.positions == "none":
            return "decoder" if self.attention == "stock" else "forward"
        if self.attention == "stock":
            return "forward" if self.mask in ("dilated", "chunks") else "decoder"
        return "step" if (self.attention, self.mask) == ("sharper", "causal") else "forward"

    def placed(self, embed, table, tokens, positions):
        length = tokens.shape[1]
        match self.positions:
            case "none":
                return 0
            case "slice":
                return table[:length]
            case "numpy":
                return embed(np.arange(length, dtype=np.int32)[None])
        return embed(jnp.arange(length)[None] if positions is None else positions)

    def make_mask(self, tokens, positions):
        xp = np if self.mask == "numpy window" else jnp
        places = xp.arange(tokens.shape[1])[None]
        if self.mask == "from positions" and positions is not None:
            places = positions
        query, key = places[:, None, :, None], places[:, None, None]
        match self.mask:
            case "causal":
                return key <= query
            case "dilated":
                return (key <= query) & ((query - key) % 2 == 0)
            case "chunks":
                return (key <= query) & (query // self.window == key // self.window)
        return (key <= query) & (query - key < self.window)

    def attention_fn(self, stock):
        return stock if self.attention == "stock" else _own_attention(self, stock)

    def mixed(self, x, convolution, gru):
        match self.mixer:
            case "convolution":
                return x + convolution(x)
            case "shift":
                return x + jnp.pad(x, ((0, 0), (self.window, 0), (0, 0)))[:, : x.shape[1]]
            case "gru":
                return x + gru(x)
            case "mean":
                return x + x.cumsum(1) / jnp.arange(1, x.shape[1] + 1)[:, None]
        return x


@functools.cache
def _own_attention(parts, stock):
    def rotated(x):
        angles = jnp.arange(x.shape[1])[:, None, None] * 0.5 ** jnp.arange(x.shape[3] // 2)
        (a, b), cos, sin = jnp.split(x, 2, 3), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], 3)

    def attention_fn(query, key, value, mask=None, **_):
        back = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
        match parts.attention:
            case "sharper":
                return stock(3 * query, key, value, mask=mask)
            case "rope":
                return stock(rotated(3 * query), rotated(key), value, mask=mask)
            case "bias":
                return stock(query, key, value, bias=-0.5 * back[None, None], mask=mask)
        return stock(query, key, value, mask=mask & (back < 10 + parts.window))

    return attention_fn


class Linen(linen.Module):
    parts: Parts
    decode: bool = False
    longest: int = LONGEST

    @linen.compact
    def __call__(self, tokens, positions=None):
        parts, places = self.parts, linen.Embed(self.longest, WIDTH)
        x = 3 * linen.Embed(VOCAB, WIDTH)(tokens)
        x += 3 * parts.placed(places, places.embedding, tokens, positions)
        mask = None if self.decode else parts.make_mask(tokens, positions)
        for _ in range(2):
            x = parts.mixed(
                x,
                lambda x: linen.Conv(WIDTH, 3, padding="CAUSAL")(x),
                lambda x: linen.RNN(linen.GRUCell(WIDTH))(x),
            )
            attention_fn = parts.attention_fn(linen.dot_product_attention)
            attend = linen.MultiHeadAttention(2, decode=self.decode, attention_fn=attention_fn)
            x += 2 * attend(linen.LayerNorm()(x), mask=mask)
        return linen.Dense(VOCAB)(x)


class Block(nnx.Module):
    def __init__(self, parts, rngs):
        if parts.mixer == "convolution":
            self.convolution = nnx.Conv(WIDTH, WIDTH, 3, padding="CAUSAL", rngs=rngs)
        if parts.mixer == "gru":
            self.gru = nnx.RNN(nnx.GRUCell(WIDTH, WIDTH, rngs=rngs))
        options = {"decode": False, "attention_fn": parts.attention_fn(nnx.dot_product_attention)}
        self.attend = nnx.MultiHeadAttention(2, WIDTH, **options, rngs=rngs)
        self.parts, self.norm = parts, nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, x, mask):
        zeros = jnp.zeros_like(x[:, 0])
        x = self.parts.mixed(
            x, lambda x: self.convolution(x), lambda x: self.gru(x, initial_carry=zeros)
        )
        return x + 2 * self.attend(self.norm(x), mask=mask)


class NNX(nnx.Module):
    def __init__(self, parts, longest=LONGEST, seed=0):
        rngs, self.parts = nnx.Rngs(seed), parts
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.places = nnx.Embed(longest, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(parts, rngs) for _ in range(2)])
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens, positions=None):
        placed = self.parts.placed(self.places, self.places.embedding[...], tokens, positions)
        x, mask = 3 * (self.embed(tokens) + placed), self.parts.make_mask(tokens, positions)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def build(library, parts, longest=LONGEST):
    """A function that makes the model, and the module's own pass over whole texts."""
    named = {"positions": "positions"} if parts.positions == "argument" else {}
    if library == "nnx":
        module = nnx.jit(lambda: NNX(parts, longest))()
        return functools.partial(jd.from_nnx, module, **named), jax.jit(lambda x: module(x))
    whole, decoding = (Linen(parts, decode, longest) for decode in (False, True))
    variables = jax.jit(whole.init)(KEY, jnp.zeros((1, 4), int))
    make = functools.partial(jd.from_linen, decoding, variables, **named)
    return make, jax.jit(functools.partial(whole.apply, variables))
