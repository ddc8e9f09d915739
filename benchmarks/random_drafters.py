"""Drafters with random weights. They cost what trained ones do, and are next to never right."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from jaxdecode.drafters.block import BlockDrafter
from jaxdecode.models.architectures.dflash import DFlash, Layer, Markov, Masking
from jaxdecode.models.architectures.eagle import Eagle
from jaxdecode.models.architectures.layers import Dense, Norm
from jaxdecode.models.architectures.rotary import Rope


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
    dense = functools.partial(_dense, model)
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = width // config["num_attention_heads"]
    norm = _norm(model, width)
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
        frequencies=_rope(size).frequencies,
    )
    return jd.EagleDrafter(layer, jd.DynamicTree(nodes))


def block(
    model: Any,
    config: Mapping[str, Any],
    tree: Any,
    draft_vocab: int,
    *,
    layers: int,
    depth: int,
    markov_rank: int | None = None,
) -> BlockDrafter:
    """Layers of the target's own sizes. With a `markov_rank` it is as `train_dflash` makes it."""
    dense = functools.partial(_dense, model)
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = width // config["num_attention_heads"]

    def layer() -> Layer:
        return Layer(
            attention_norm=_norm(model, width),
            query=dense(width, width),
            key_and_value=dense(2 * config["num_key_value_heads"] * size, width),
            query_norm=_norm(model, size),
            key_norm=_norm(model, size),
            output=dense(width, width),
            mlp_norm=_norm(model, width),
            gate_and_up=dense(2 * inner, width),
            down=dense(width, inner),
            masking=Masking(),
        )

    markov = None
    if markov_rank:
        markov = Markov(dense(model.vocab_size, markov_rank), dense(draft_vocab, markov_rank))
    network = DFlash(
        embedding=Dense(model.embedding_matrix),
        fc=dense(width, 3 * width),
        feature_norm=_norm(model, width),
        layers=tuple(layer() for _ in range(layers)),
        norm=_norm(model, width),
        head=dense(draft_vocab, width),
        markov=markov,
        token_ids=_rare_tokens(model, draft_vocab),
        rope=_rope(size),
        taps=None,
        block_size=depth + (markov is None),
        mask_token=0,
        guesses_next=markov is not None,
        shortcut=dense(depth * width, width) if markov else None,
    )
    return BlockDrafter(network, tree)


def _dense(model: Any, outputs: int, inputs: int) -> Dense:
    return Dense(_random(model, outputs, inputs))


def _norm(model: Any, width: int) -> Norm:
    return Norm(1e-6, jnp.ones(width, model.output_matrix.dtype))


def _rope(size: int) -> Rope:
    return Rope(tuple(10_000 ** -np.linspace(0, 1, size // 2, endpoint=False)))


def _rare_tokens(model: Any, count: int) -> jax.Array:
    return jnp.arange(model.vocab_size - count, model.vocab_size)


def _random(model: Any, *shape: int) -> jax.Array:
    noise = jax.random.normal(jax.random.key(sum(shape)), shape, model.output_matrix.dtype)
    return noise * shape[-1] ** -0.5
