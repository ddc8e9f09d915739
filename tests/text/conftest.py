import functools
from pathlib import Path

import huggingface_hub
import pytest

import jaxdecode as jd
from tests import references
from tests.references import text


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """The tokenizer of a Hub model, or of one of the folders in `references.text`."""

    @functools.cache
    def load(name):
        if name in text.LLAMA2_FOLDERS:
            name = text.write_llama2(tmp_path_factory.mktemp("llama2"), name)
        elif name == "qwen2":
            byte_level = Path(huggingface_hub.hf_hub_download(references.GPT2, "tokenizer.json"))
            name = text.write_qwen2(tmp_path_factory.mktemp("qwen2"), byte_level)
        return jd.models.load_tokenizer(name)

    return load
