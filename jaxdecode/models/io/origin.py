"""What a model was loaded with besides its weights, which saving writes back."""

import copy
import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxdecode.models.io.hub import Repository
from jaxdecode.models.io.layout import Tensor

COMPANIONS = (
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    # We read none of these, but Transformers builds a tokenizer from them.
    *("tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "normalizer.json"),
)
DTYPE_KEYS = ("dtype", "torch_dtype")


def read_companions(repository: Repository) -> dict[str, bytes]:
    """The tokenizer's files and the generation settings, by name."""
    with ThreadPoolExecutor(len(COMPANIONS)) as workers:  # Each may be a request to the Hub.
        paths = dict(zip(COMPANIONS, workers.map(repository.find, COMPANIONS), strict=True))
    return {name: path.read_bytes() for name, path in paths.items() if path}


class Origin:
    """A static part of a model's pytree.

    `jit` hands back the static parts of the first equal model that it saw. So origins are equal
    only if they would save the same files, as those of a policy and its reference do.

    Attributes:
      config: the contents of `config.json`.
      tensors: how each of the model's arrays is stored.
      companions: held in memory, since the folder that they came from may change.
      eos: the ids that end the model's text.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: list[Tensor],
        companions: Mapping[str, bytes],
        eos: tuple[int, ...],
    ) -> None:
        of_storage = *DTYPE_KEYS, "quantization_config"  # Saving chooses these anew.
        self.config = copy.deepcopy({k: v for k, v in config.items() if k not in of_storage})
        self.tensors, self.companions, self.eos = tensors, companions, eos
        files = {name: hashlib.sha256(data).hexdigest() for name, data in companions.items()}
        facts = json.dumps([self.config, files, eos], sort_keys=True, default=repr)
        self._digest = hashlib.sha256(facts.encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:  # JAX shows it when the structures of two models differ.
        return (
            f"<config and tokenizer {self._digest[:8]}: to mix models, map over nnx.state(model)>"
        )
