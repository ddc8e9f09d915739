"""Tiny models whose every probability is known."""

import itertools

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
