"""A hybrid as a user would write it, and the same with no cache and nothing of jaxdecode's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

VOCAB, WIDTH, WINDOW = 11, 16, 5


def weights(seed=0):
    rng = np.random.default_rng(seed)

    def normal(*shape, scale):
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    layers = {"taps": normal(2, 3, WIDTH, scale=0.5), "mix": normal(2, WIDTH, WIDTH, scale=0.3)}
    layers |= {"start": normal(2, WIDTH, scale=1), "heads": normal(2, WIDTH, 2, 14, scale=0.3)}
    return {
        "tokens": normal(VOCAB, WIDTH, scale=1),
        "layers": layers,
        "qkv": normal(WIDTH, 6, 8, scale=0.4),
        "sinks": normal(2, scale=1),
        "head": normal(WIDTH, VOCAB, scale=0.3),
    }


def recurrent_layer(x, w, attention):
    def step(state, token):  # It forgets slowly, so that a wrong state shows long after.
        state = 0.9 * state + 0.3 * jnp.tanh(token + state @ w["mix"])
        return state, state

    x += jnp.einsum("bnkw,kw->bnw", attention.previous(jnp.tanh(x), 3), w["taps"])
    x += attention.scan(step, w["start"], x)
    query, key, value, gates = jnp.split(jnp.einsum("bnw,whd->bnhd", x, w["heads"]), [4, 8, 12], 3)
    key /= jnp.linalg.norm(key, axis=3, keepdims=True)
    log_decay, beta = jnp.unstack(jax.nn.sigmoid(gates), axis=3)
    read = attention.delta_rule(query[:, :, :1], key[:, :, :1], value, -0.1 * log_decay, beta)
    return x + jnp.tile(jnp.tanh(read).reshape(*x.shape[:2], -1), 2)


def apply(w, tokens, positions, attention):
    layer = jax.checkpoint(lambda x, each: (recurrent_layer(x, each, attention), None))
    x = jax.lax.scan(layer, w["tokens"][tokens], w["layers"])[0]
    query, key, value = jnp.split(jnp.einsum("bnw,whd->bnhd", jnp.tanh(x), w["qkv"]), 3, axis=2)
    near = attention.share(key, value, window=WINDOW)
    seen = near(near(query, sinks=w["sinks"])) + attention(query, value, key)
    return jnp.tanh(x + seen.reshape(x.shape))


def head(w, hidden):
    return 2 * hidden @ w["head"]


class Plain:
    """What each of `attention`'s calls means, for a whole text."""

    def __call__(self, query, key, value, window=10**6, sinks=None):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5
        back = np.subtract.outer(*[np.arange(query.shape[1], dtype=np.int32)] * 2)[None, None]
        weights = jnp.where((back >= 0) & (back < window), jnp.exp(scores), 0)
        total = weights.sum(3, keepdims=True)
        total += 0 if sinks is None else jnp.exp(sinks)[None, :, None, None]
        return jnp.einsum("bhqk,bkhd->bqhd", weights / total, value)

    def share(self, key, value, **how):
        return functools.partial(self, key=key, value=value, **how)

    def previous(self, x, n):
        padded = jnp.pad(x, ((0, 0), (n, 0), (0, 0)))
        return jnp.stack([padded[:, i : i + x.shape[1]] for i in range(n)], axis=2)

    def scan(self, step, initial, inputs):
        return jax.vmap(lambda row: jax.lax.scan(step, initial, row)[1])(inputs)

    def delta_rule(self, query, key, value, log_decay, beta):
        def one_head(state, query, key, value, log_decay, beta):
            state *= jnp.exp(log_decay)
            state += jnp.outer(key, beta * (value - key @ state))
            return state, query @ state

        query, key = (jnp.repeat(x, value.shape[2] // x.shape[2], 2) for x in (query, key))
        initial = jnp.zeros((*key.shape[2:], value.shape[3]))
        tokens = query, key, value, log_decay, beta
        return self.scan(lambda state, x: jax.vmap(one_head)(state, *x), initial, tokens)


def forward(w, tokens):
    return head(w, apply(w, tokens, None, Plain()))
