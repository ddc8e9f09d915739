"""Drafters with random weights. They cost what trained ones do, and are next to never right."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from jaxdecode.models.architectures.eagle import Eagle
from jaxdecode.models.architectures.layers import Dense, Norm


def medusa(model: Any, tree: Any, draft_vocab: int) -> jd.MedusaDrafter:
    """Four heads on the last rows of the model's own output matrix."""
    width, ids = model.output_matrix.shape[1], _rare_tokens(model, draft_vocab)
    weights = _random(model, 4, 1, width, width)
    heads = jd.models.MedusaHeads(
        weights, weights[:, :, 0], model.output_matrix[ids], weights[:, 0]
    )
    return jd.MedusaDrafter(heads, tree, ids)


def eagle(model: Any, config: Mapping[str, Any], nodes: int, draft_vocab: int) -> jd.EagleDrafter:
    """A layer of the target's own sizes, as published ones have."""

    def dense(outputs: int, inputs: int) -> Dense:
        return Dense(_random(model, outputs, inputs))

    width, inner = config["hidden_size"], config["intermediate_size"]
    size = width // config["num_attention_heads"]
    norm = Norm(1e-6, jnp.ones(width, model.output_matrix.dtype))
    layer = Eagle(
        embedding=Dense(model.embedding_matrix),
        fc=dense(width, 3 * width),
        embedding_norm=norm,
        feature_norm=norm,
        query=dense(width, 2 * width),
        key_and_value=dense(2 * config["num_key_value_heads"] * size, 2 * width),
        output=dense(width, width),
        mlp_norm=norm,
        gate_and_up=dense(2 * inner, width),
        down=dense(width, inner),
        norm=norm,
        head=dense(draft_vocab, width),
        token_ids=_rare_tokens(model, draft_vocab),
        frequencies=tuple(10_000 ** -np.linspace(0, 1, size // 2, endpoint=False)),
    )
    return jd.EagleDrafter(layer, jd.DynamicTree(nodes))


def _rare_tokens(model: Any, count: int) -> jax.Array:
    return jnp.arange(model.vocab_size - count, model.vocab_size)


def _random(model: Any, *shape: int) -> jax.Array:
    noise = jax.random.normal(jax.random.key(sum(shape)), shape, model.output_matrix.dtype)
    return noise * shape[-1] ** -0.5
