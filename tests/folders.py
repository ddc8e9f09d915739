"""A model folder as a user might have one, with a tiny model and a tokenizer of whole words."""

import json

import numpy as np

from tests import references
from tests.references import text

WORDS = ["<s>", "</s>", "<unk>", "user", "assistant", "é", *(f"w{i}" for i in range(34))]
TEMPLATE = (
    "{{ bos_token }}\n{% for m in messages %}\n{{ m.role }} {{ m.content }}\n{% endfor %}\n"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def write(folder, **tokenizer_config):
    tiny = references.load("tiny")["llama"]
    references.write_model(folder, tiny["configs"][0], references.make_tensors(tiny["shapes"]))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": i, "content": WORDS[i], "special": True} | flags for i in (0, 1)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(WORDS)},
            "unk_token": "<unk>",
        },
    }
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | tokenizer_config))
    return folder


def write_speaker(folder, pieces, **tokenizer_config):
    """A Llama with a byte-fallback tokenizer, which after each of these pieces says the next."""
    text.write_llama2(folder, **tokenizer_config)
    vocab = text.llama2_tokenizer()["model"]["vocab"]
    size, ids = len(vocab), [vocab[piece] for piece in pieces]
    follows = np.zeros((size, size), "f4")
    follows[ids[1:], ids[:-1]] = 2
    layer = {f"self_attn.{name}_proj": (2, size) for name in "qkv"}
    layer |= {"self_attn.o_proj": (size, 2), "mlp.down_proj": (size, 2)}
    layer |= {"mlp.gate_proj": (2, size), "mlp.up_proj": (2, size)}
    layer |= {"input_layernorm": (size,), "post_attention_layernorm": (size,)}
    tensors = {f"layers.0.{name}.weight": np.zeros(shape, "f4") for name, shape in layer.items()}
    tensors |= {"embed_tokens.weight": np.eye(size, dtype="f4"), "lm_head.weight": follows}
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": size, "head_dim": 2}
    config |= {"intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    return references.write_model(folder, config, tensors | {"norm.weight": np.ones(size, "f4")})
