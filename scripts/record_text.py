"""Records the ids and texts that Transformers' tokenizers give, for the tests to compare with.

Run `python -m scripts.record_text` with `torch` and `transformers` installed.
"""

import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from scripts.record_references import save
from tests import references
from tests.references import text


def record_strings(name: str | Path) -> dict[str, Any]:
    """For each string: its ids with and without special tokens, and the texts of the former."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = [tokenizer.encode(each) for each in text.STRINGS]
    return {
        "eos": tokenizer.eos_token_id,
        "ids": ids,
        "bare": [tokenizer.encode(each, add_special_tokens=False) for each in text.STRINGS],
        "texts": [tokenizer.decode(row, skip_special_tokens=True) for row in ids],
        "whole": [tokenizer.decode(row) for row in ids],
    }


def record_chat(folder: Path, template: Any, messages: Any, options: dict[str, Any]) -> list[int]:
    """The ids of one conversation."""
    text.write_llama2(folder, chat_template=template)
    options = dict(options)
    continues = options.pop("continue_last", False)
    options = {
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
    } | options
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:

        def fresh() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        names = (references.GPT2, references.SMOLLM, references.T5, references.FLAN)
        sources: dict[str, Any] = {name: name for name in names}
        sources |= {name: text.write_llama2(fresh(), name) for name in text.LLAMA2_FOLDERS}
        byte_level = Path(huggingface_hub.hf_hub_download(references.GPT2, "tokenizer.json"))
        sources["qwen2"] = text.write_qwen2(fresh(), byte_level)
        save("text", {name: record_strings(source) for name, source in sources.items()})
        save("chats", {name: record_chat(fresh(), *case) for name, case in text.CHATS.items()})
