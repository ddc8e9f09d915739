"""Tiny EAGLE-3 checkpoints in the published layout, and their forward pass in NumPy float64."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from tests import decoders

HEADS, GROUPS, SIZE, THETA = 4, 2, 6, 50.0


def checkpoint(width, features, vocab, token_ids, prefix="midlayer.", seed=0):
    """The config and the tensors."""
    rng, draft_vocab = np.random.default_rng(seed), len(token_ids)
    config = {"hidden_size": width, "intermediate_size": 20, "num_hidden_layers": 1}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "head_dim": SIZE}
    config |= {"vocab_size": vocab, "draft_vocab_size": draft_vocab, "rope_theta": THETA}
    layer = {f"self_attn.{name}_proj": (GROUPS * SIZE, 2 * width) for name in "kv"}
    layer |= {"self_attn.q_proj": (HEADS * SIZE, 2 * width)}
    layer |= {"self_attn.o_proj": (width, HEADS * SIZE), "mlp.down_proj": (width, 20)}
    layer |= {"mlp.gate_proj": (20, width), "mlp.up_proj": (20, width)}
    layer |= dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (width,))
    shapes = {prefix + name: shape for name, shape in layer.items()}
    shapes |= {"fc": (width, features), "norm": (width,), "lm_head": (draft_vocab, width)}
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype("f4")
        for name, shape in shapes.items()
    }
    tensors["fc.weight"] *= 0.2
    tensors["d2t"] = np.array(token_ids) - np.arange(draft_vocab)
    tensors["t2d"] = np.isin(np.arange(vocab), token_ids)
    return config | {"rms_norm_eps": 1e-5}, tensors


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def logits(config, tensors, embedding, output_matrix, hidden, tokens):
    """What follows `tokens`, where the target's `hidden` states are known for the first of them."""
    w = {
        name.removeprefix("midlayer.").removeprefix("layers.0.").removesuffix(".weight"): each
        for name, each in jax.tree.map(np.float64, tensors).items()
    }
    embedding = w.get("embed_tokens", np.asarray(embedding, np.float64))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def heads(inputs, name, rotate):
        x = (inputs @ w[f"self_attn.{name}_proj"].T).reshape(len(inputs), -1, SIZE)
        angles = np.outer(np.arange(len(x)), THETA ** (-np.arange(0, SIZE, 2) / SIZE)) * rotate
        turned = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], 2).repeat(HEADS // x.shape[1], 1)

    hidden = np.asarray(hidden, np.float64)
    if config.get("norm_before_fc"):
        hidden = norm(hidden, "input_norm")
    if config.get("fc_norm"):
        hidden = np.hstack([norm(x, f"fc_norm.{i}") for i, x in enumerate(np.split(hidden, 3, 1))])
    features = hidden @ w["fc"].T
    while len(features) < len(tokens):
        normed = norm(features, "hidden_norm")
        following = embedding[tokens[1 : len(features) + 1]]
        inputs = np.hstack([norm(following, "input_layernorm"), normed])
        scores = np.einsum("hd,khd->hk", heads(inputs, "q", 1)[-1], heads(inputs, "k", 1))
        weights = np.exp(scores / SIZE**0.5)
        if config.get("use_sliding_window", True) and config.get("sliding_window"):
            weights[:, : -config["sliding_window"]] = 0
        seen = np.einsum("hk,khd->hd", weights / weights.sum(1)[:, None], heads(inputs, "v", 0))
        x = (normed if config.get("norm_before_residual") else features)[-1]
        x = x + w["self_attn.o_proj"] @ seen.ravel()
        gate, up = (
            w[f"mlp.{n}_proj"] @ norm(x, "post_attention_layernorm") for n in ("gate", "up")
        )
        x = x + w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up)
        features = np.vstack([features, norm(x, "norm") if config.get("norm_output") else x])
    borrowed = np.asarray(output_matrix)[np.flatnonzero(w["t2d"])]
    return w.get("lm_head", borrowed) @ norm(x, "norm") * config.get("logit_scale", 1)


def tapped(w, tokens, positions, attention):
    """`decoders.scanned`, with each layer's input marked."""

    def step(x, each):
        return decoders.layer(attention.tap(x), each, attention), None

    return jax.lax.scan(step, w["tokens"][tokens] + w["places"][positions], w["layers"])[0]


@jax.jit
def _layer_inputs(w, tokens):
    x, inputs = w["tokens"][tokens] + w["places"][None], []
    for i in range(decoders.LAYERS):
        inputs.append(x[0])
        x = decoders.layer(
            x, {n: leaf[i] for n, leaf in w["layers"].items()}, decoders.plain_attention
        )
    return jnp.stack(inputs)


def hidden_states(w, tokens, layers):
    """The joined inputs of some layers of that decoder, with nothing of jaxdecode's."""
    padded = np.array([[*tokens, *[0] * (decoders.LONGEST - len(tokens))]], np.int32)
    return np.hstack(np.asarray(_layer_inputs(w, padded))[list(layers), : len(tokens)])
