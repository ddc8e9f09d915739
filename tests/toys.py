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


def _trigram_step(table, token, position, previous):
    return table[previous, token], token


def _trigram_cache(table, max_length):
    return jnp.int32(0)


def trigram(table):
    """A model whose logits are `table[the token before, the token]`, so that it needs its cache."""
    return jd.from_step(_trigram_step, jnp.asarray(table, jnp.float32), init_cache=_trigram_cache)


def random_table(vocab, seed=0, spread=1.5):
    return np.random.default_rng(seed).normal(0, spread, (vocab,) * 3).astype(np.float32)


def sequence_probabilities(table, prompt, length, **setting):
    """The probability of every continuation, in the order of `sequence_numbers`."""
    found = []
    for tokens in itertools.product(range(len(table)), repeat=length):
        history = [0, *prompt, *tokens][-length - 2 :]
        steps = zip(history, history[1:], history[2:], strict=False)
        found.append(
            np.prod(
                [
                    oracle.probabilities(oracle.float64(table[a, b]), **setting)[c]
                    for a, b, c in steps
                ]
            )
        )
    return np.array(found)


def sequence_numbers(tokens, vocab):
    return np.ravel_multi_index(tuple(np.asarray(tokens).T), (vocab,) * tokens.shape[1])
