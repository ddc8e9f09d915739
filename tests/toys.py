"""Tiny models whose every probability is known."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from tests import oracle

TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
TINY_T5 = {"model_type": "t5", "vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 48}
TINY_T5 |= {"num_layers": 2, "num_heads": 4, "tie_word_embeddings": False}


def _trigram_step(table, token, position, history):
    return table[history[position], token], history.at[position + 1].set(token)


def _trigram_cache(table, max_length):
    return jnp.zeros(max_length + 1, jnp.int32)


def _indexed_by_position(cache, count):
    return cache


def trigram(table):
    """A model whose logits are `table[the token before, the token]`, so that it needs its cache."""
    table = jnp.asarray(table, jnp.float32)
    return jd.from_step(
        _trigram_step, table, init_cache=_trigram_cache, rewind=_indexed_by_position
    )


def random_table(vocab, seed=0, spread=1.5):
    return np.random.default_rng(seed).normal(0, spread, (vocab,) * 3).astype(np.float32)


def sequence_probabilities(table, prompt, length, **setting):
    """The probability of every continuation, in the order of `sequence_numbers`."""
    probs = np.apply_along_axis(oracle.probabilities, 2, oracle.float64(table), **setting)
    sequences = itertools.product(range(len(table)), repeat=length)
    history = np.array([[0, *prompt][-2:] + list(tokens) for tokens in sequences])
    return probs[history[:, :-2], history[:, 1:-1], history[:, 2:]].prod(1)


def sequence_numbers(tokens, vocab):
    return np.ravel_multi_index(tuple(np.asarray(tokens).T), (vocab,) * tokens.shape[1])


def random_choices(nodes, seed=0, depth=3, ranks=3):
    rng, choices = np.random.default_rng(seed), [()]
    while len(choices) < nodes:
        child = (*choices[rng.integers(len(choices))], int(rng.integers(ranks)))
        choices += [child] if child not in choices and len(child) <= depth else []
    return choices[1:]


class TreeTrigram(NamedTuple):
    """`trigram`, for trees. Its hidden state is the last two tokens, one-hot."""

    table: jax.Array

    def prefill(self, prompts, max_new_tokens):
        lengths = (prompts >= 0).sum(1, dtype=jnp.int32)
        text = jnp.pad(prompts, ((0, 0), (1, max_new_tokens)))
        return self._logits(text, lengths), (text, lengths)

    def decode(self, tokens, cache):
        text, lengths = cache[0].at[jnp.arange(len(tokens)), cache[1] + 1].set(tokens), cache[1] + 1
        return self._logits(text, lengths), (text, lengths)

    def drop(self, cache, counts):
        return cache[0], cache[1] - counts

    def extend_tree(self, tokens, depths, mask, cache):
        (text, lengths), (rows, nodes) = cache, jnp.indices(tokens.shape, jnp.int32)
        is_parent = mask & (depths[:, None] == depths[..., None] - 1)
        before = jnp.where(is_parent, tokens[:, None], 0).sum(2, dtype=jnp.int32)
        before = jnp.where(depths > 0, before, text[rows, lengths[:, None]])
        hidden = jax.nn.one_hot(before * len(self.table) + tokens, len(self.table) ** 2)
        text = text.at[rows, lengths[:, None] + 1 + nodes].set(tokens)
        return self.table[before, tokens], hidden, (text, lengths)

    def keep_path(self, cache, path):
        (text, lengths), (rows, places) = cache, jnp.indices(path.shape, jnp.int32)
        first = lengths[:, None] + 1
        text = text.at[rows, first + places].set(text[rows, first + jnp.maximum(path, 0)])
        return text, lengths + (path >= 0).sum(1, dtype=jnp.int32)

    def _logits(self, text, lengths):
        rows = jnp.arange(len(text))
        return self.table[text[rows, lengths - 1], text[rows, lengths]]


def random_heads(width, vocab, heads=3, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (heads, 1, width, width), (heads, 1, width), (heads, vocab, width)
    return jd.models.MedusaHeads(*(jnp.asarray(rng.normal(0, 0.3, s), jnp.float32) for s in shapes))
