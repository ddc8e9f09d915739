"""Functions that shard explicitly run as they are written, and give the tokens of one device."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import toys
from tests.marks import slow

KEY, GREEDY, NEW = jax.random.key(0), jd.SamplingParams(temperature=0), 6
PROMPTS = [[3, 9, 4, 3, 9], [5], [1, 2]]  # The mesh cannot split three rows, nor a slot's one.
MESH = jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
SPECS = {"tokens": P("y"), "qkv": P(None, None, "y"), "out": P("y"), "head": P(None, "y")}
SHAPES = {"tokens": (12, 8), "qkv": (8, 3, 2, 4), "out": (2, 4, 8), "head": (8, 12)}
PLAIN = {n: np.random.default_rng(0).normal(0, 0.7, s).astype("f4") for n, s in SHAPES.items()}
WEIGHTS = {name: jax.device_put(x, NamedSharding(MESH, SPECS[name])) for name, x in PLAIN.items()}


def apply(w, tokens, positions, attention, to=P):
    """`to` gives a spec, or `None` for the same model on one device."""

    @jax.checkpoint
    def layer(x, _):
        query, key, value = jnp.unstack(jnp.einsum("bnw,wphd->pbnhd", attention.tap(x), w["qkv"]))
        assert to() is None or jax.typeof(query).sharding.spec == P("x", None, "y", None)
        seen = attention(query, key, value, window=3)
        gate = jax.nn.sigmoid(value[..., 0])
        seen += attention.delta_rule(query, key / 4, value, -gate, gate)
        start = w["out"][:, :, 0]
        seen += attention.scan(lambda old, new: (jnp.tanh(old + new * start),) * 2, start, value)
        seen += attention.previous(key, 2)[:, :, 0]
        return jnp.tanh(x + jnp.einsum("bnhd,hdw->bnw", seen, w["out"], out_sharding=to("x"))), None

    x = w["tokens"].at[tokens].get(out_sharding=to("x"))
    return jax.lax.scan(layer, x, length=2)[0]


def head(w, x, to=P):
    return jnp.einsum("bnw,wv->bnv", x, w["head"], out_sharding=to("x", None, "y"))


def init_cache(w, length, to=P):
    return jnp.zeros((length, 2, 4), out_sharding=to(None, "y"))


def step(w, token, position, cache, to=P):
    x = w["tokens"].at[token].get(out_sharding=to())
    cache = jax.lax.dynamic_update_index_in_dim(
        cache, jnp.tensordot(x, w["qkv"], 1)[0], position, 0
    )
    seen = jnp.where((jnp.arange(len(cache)) <= position)[:, None, None], cache, 0).sum(0)
    return jnp.einsum("hd,hdw->w", jnp.tanh(seen), w["out"], out_sharding=to()) @ w["head"], cache


def forward(w, tokens, to=P):
    return head(w, jnp.tanh(w["tokens"].at[tokens].get(out_sharding=to("x")).cumsum(1)), to)


class OwnModel(NamedTuple):
    w: dict
    to = P

    def prefill(self, prompts, max_new_tokens):
        x = self.w["tokens"].at[jnp.maximum(prompts, 0)].get(out_sharding=self.to(None, None, "y"))
        return self.logits(total := jnp.where(prompts[..., None] >= 0, x, 0).sum(1)), total

    def decode(self, tokens, total):
        assert self.to() is None or "y" in jax.typeof(total).sharding.spec
        total += self.w["tokens"].at[tokens].get(out_sharding=self.to(None, "y"))
        return self.logits(total), total

    def logits(self, total):
        return jnp.dot(jnp.tanh(total), self.w["head"], out_sharding=self.to())


class PlainOwnModel(OwnModel):
    to = staticmethod(lambda *_: None)


@functools.cache
def model(route, is_sharded):
    w, to = (WEIGHTS, P) if is_sharded else (jax.device_put(PLAIN), PlainOwnModel.to)

    def bound(function):
        return functools.partial(function, to=to)

    if route == "decoder":
        return jd.from_decoder(bound(apply), w, head=bound(head))
    if route == "step":
        return jd.from_step(bound(step), w, init_cache=bound(init_cache), rewind=lambda c, _: c)
    if route == "forward":
        return jd.from_forward(bound(forward), w, max_length=32)
    return (OwnModel if is_sharded else PlainOwnModel)(w)


def sample(model):
    return jd.generate(KEY, model, PROMPTS, max_new_tokens=NEW, num_samples=2).tokens


def search(model):
    return jd.beam_search(model, PROMPTS, num_beams=3, max_new_tokens=NEW).tokens


def chain(model):
    drafter = jd.ModelDrafter(model)
    return jd.speculative_generate(KEY, model, drafter, PROMPTS, GREEDY, max_new_tokens=NEW).tokens


def tree(model):
    drafter = jd.MedusaDrafter(toys.random_heads(8, 12), jd.Tree.from_choices([[0], [1], [0, 0]]))
    return jd.speculative_generate(KEY, model, drafter, PROMPTS, max_new_tokens=NEW).tokens


def serve(model):
    slots = jd.slots_init(model, GREEDY, num_slots=2, max_prompt_length=6, max_new_tokens=NEW)
    slots, _ = jd.slots_admit(KEY, model, slots, 1, PROMPTS[0])
    return jd.slots_release(jd.slots_step(model, slots, steps=NEW)[0], 1)[1].tokens


def llm(model):
    return [each.tokens for each in jd.LLM(model).generate(KEY, PROMPTS, max_new_tokens=NEW)]


def gradient(model):
    slopes = jax.jit(jax.grad(lambda m: jd.score(m, PROMPTS, [[1, 2, 3]] * 3).logprobs.sum()))(
        model
    )
    return np.concatenate([np.ravel(jax.device_get(each)) for each in jax.tree.leaves(slopes)])


QUICK = {("decoder", tree), ("step", serve), ("forward", sample), ("own", search)}
CASES = [
    (route, loop) if (route, loop) in QUICK else slow(route, loop)
    for route in ("decoder", "step", "forward", "own")
    for loop in (sample, search, chain, tree, serve, llm, gradient)
    if (loop is not tree or route == "decoder") and (route, loop) != ("own", chain)
]


@pytest.mark.parametrize(("route", "loop"), CASES)
def test_every_loop(route, loop):
    found, expected = (jax.device_get(loop(model(route, each))) for each in (True, False))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_tokens_that_meet_are_still_refused():
    with pytest.raises(ValueError, match="tokens meet in `cumsum`"):
        sample(jd.from_decoder(lambda w, tokens, *_: forward(w, tokens), WEIGHTS))
