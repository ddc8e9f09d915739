"""A model folder as a user might have one, with a tiny model and a tokenizer of whole words."""

import json

from tests import references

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
