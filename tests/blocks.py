"""Tiny block drafters in each published layout, and their forward pass in NumPy."""

import numpy as np

from tests.decoders import VOCAB, WIDTH

HEADS, SIZE, RANK, BLOCK, MASK, TAPS = 4, 6, 3, 4, 10, (1, 2)
TOKEN_IDS = np.array([0, 1, 3, 4, 5, 7, 8, 9])
_BODY = {"hidden_size": WIDTH, "intermediate_size": 20, "num_hidden_layers": 2, "vocab_size": VOCAB}
_BODY |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": SIZE}
_BODY |= {"rope_parameters": {"rope_theta": 50.0}, "rms_norm_eps": 1e-3, "model_type": "qwen3"}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
_Z_LAB = {"target_layer_ids": [0, 1], "mask_token_id": MASK}
_DEEPSPEC = _BODY | _Z_LAB | {"block_size": BLOCK, "markov_rank": RANK}
_SPECULATORS = {"block_size": BLOCK, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [1, 2]}
_SPECULATORS |= {"transformer_layer_config": _BODY | _SLIDING, "draft_vocab_size": len(TOKEN_IDS)}
CONFIGS = {
    "z-lab": _BODY | {"block_size": BLOCK, "dflash_config": _Z_LAB},
    "z-lab, sliding": _BODY
    | _SLIDING
    | {"dflash_config": _Z_LAB | {"block_size": BLOCK}, "attention_bias": True}
    | {"final_logit_softcapping": 2.0, "logit_scale": 1.5},
    "DeepSpec": _DEEPSPEC | {"markov_head_type": "vanilla", "enable_confidence_head": True},
    "DeepSpec, gated": _DEEPSPEC | {"markov_head_type": "gated"},
    "speculators' DFlash": _SPECULATORS | {"speculators_model_type": "dflash"},
    "speculators' DSpark": _SPECULATORS
    | {"speculators_model_type": "dspark", "markov_rank": RANK, "markov_head_type": "rnn"}
    | {"sliding_window_non_causal": True},
    "DeepSpec, with our shortcut": _DEEPSPEC
    | {"markov_head_type": "vanilla", "has_shortcut": True},
}


def tensors(name):
    config, short = CONFIGS[name], len(TOKEN_IDS) if "speculators" in name else VOCAB
    layer = {"q_proj": (HEADS * SIZE, WIDTH), "o_proj": (WIDTH, HEADS * SIZE)}
    layer |= {"k_proj": (2 * SIZE, WIDTH), "v_proj": (2 * SIZE, WIDTH)}
    biases = {f"self_attn.{part}.bias": shape[:1] for part, shape in layer.items()}
    layer = {f"self_attn.{part}": shape for part, shape in layer.items()}
    layer |= {
        "self_attn.q_norm": (SIZE,),
        "self_attn.k_norm": (SIZE,),
        "mlp.down_proj": (WIDTH, 20),
    }
    layer |= {"mlp.gate_proj": (20, WIDTH), "mlp.up_proj": (20, WIDTH)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.{i}.{part}": shape for i in range(2) for part, shape in layer.items()}
    shapes |= {"fc": (WIDTH, 2 * WIDTH), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    more = {
        f"layers.{i}.{x}": s
        for i in range(2)
        for x, s in biases.items()
        if "attention_bias" in config
    }
    if "z-lab" not in name:
        shapes |= {"lm_head": (short, WIDTH), "embed_tokens": (VOCAB, WIDTH)}
    if "has_shortcut" in config:
        shapes["shortcut"] = BLOCK * WIDTH, WIDTH
    if "markov_rank" in config:
        shapes |= {"markov_head.markov_w1": (VOCAB, RANK), "markov_head.markov_w2": (short, RANK)}
        shapes |= {"confidence_head.proj": (1, WIDTH + RANK)}
    for kind, part, parts in [("gated", "gate_proj", 1), ("rnn", "joint_proj", 3)]:
        if config.get("markov_head_type") == kind:
            shapes[f"markov_head.{part}"] = parts * RANK, WIDTH + RANK * min(parts, 2)
            more[f"markov_head.{part}.bias"] = (parts * RANK,)
    rng, shapes = np.random.default_rng(0), {f"{x}.weight": s for x, s in shapes.items()} | more
    found = {
        x: rng.normal(len(s) == 1, 0.8 if "markov" in x else 0.3, s).astype("f4")
        for x, s in shapes.items()
    }
    return found | ({"d2t": TOKEN_IDS - np.arange(short)} if short < VOCAB else {})


def logits(name, w, embedding, output_matrix, hidden, anchor, drafts):
    """What follows the anchor and some drafts, where `hidden` is the target's before the anchor."""
    config, w = CONFIGS[name], {x.removesuffix(".weight"): np.float64(a) for x, a in w.items()}
    body, count = config.get("transformer_layer_config", config), len(hidden)

    def norm(x, part):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-3) * w[part]

    def dense(x, part):
        return x @ w[part].T + w.get(f"{part}.bias", 0)

    def heads(x, part, start):
        x = dense(x, f"{part}_proj").reshape(len(x), -1, SIZE)
        if not part.endswith("v"):
            x, places = norm(x, f"{part}_norm"), start + np.arange(len(x))
            angles = np.outer(places, 50.0 ** (-np.arange(0, SIZE, 2) / SIZE))[:, None]
            turned = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * np.exp(1j * angles)
            x = np.concatenate([turned.real, turned.imag], 2)
        return x.repeat(HEADS // x.shape[1], 1)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    features = norm(dense(np.float64(hidden), "fc"), "hidden_norm")
    x = w.get("embed_tokens", np.float64(embedding))[[anchor] + [MASK] * (BLOCK - 1)]
    if "shortcut" in w:
        x = x + dense(features[-1], "shortcut").reshape(BLOCK, WIDTH)
    own, seen = count + np.arange(BLOCK)[:, None], np.arange(count + BLOCK)[None]
    for i, kind in enumerate(body.get("layer_types", [None, None])):
        at, normed = f"layers.{i}.", norm(x, f"layers.{i}.input_layernorm")
        keys, values = (heads(np.vstack([features, normed]), f"{at}self_attn.{p}", 0) for p in "kv")
        scores = np.einsum("qhd,khd->hqk", heads(normed, f"{at}self_attn.q", count), keys)
        weights = np.exp(scores / SIZE**0.5)
        if kind == "sliding_attention":
            weights *= seen >= count - 3 if "speculators" in name else own - seen < 3
            weights *= (seen <= own) | config.get("sliding_window_non_causal", False)
        read = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), values)
        x = x + dense(read.reshape(BLOCK, -1), f"{at}self_attn.o_proj")
        normed = norm(x, f"{at}post_attention_layernorm")
        gate, up = (dense(normed, f"{at}mlp.{part}_proj") for part in ("gate", "up"))
        x = x + dense(gate * sigmoid(gate) * up, f"{at}mlp.down_proj")
    outputs = norm(x, "norm")[0 if "markov_rank" in config else 1 :]
    found = w.get("lm_head", np.float64(output_matrix)) @ outputs[len(drafts)]
    if cap := config.get("final_logit_softcapping"):
        found = cap * np.tanh(found * config["logit_scale"] / cap)
    state = np.zeros(RANK)
    for output, before in zip(outputs, [anchor, *drafts] * ("markov_rank" in config), strict=False):
        latent = w["markov_head.markov_w1"][before]
        if config["markov_head_type"] == "gated":
            latent = latent * sigmoid(dense(np.r_[output, latent], "markov_head.gate_proj"))
        if config["markov_head_type"] == "rnn":
            a, b, c = np.split(dense(np.r_[state, latent, output], "markov_head.joint_proj"), 3)
            state, latent = sigmoid(a) * state + (1 - sigmoid(a)) * np.tanh(b), np.tanh(c)
    found = found + (dense(latent, "markov_head.markov_w2") if "markov_rank" in config else 0)
    whole = np.full(VOCAB, -np.inf)
    whole[TOKEN_IDS if "d2t" in w else slice(None)] = found
    return whole
