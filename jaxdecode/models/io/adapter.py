"""Merging a LoRA adapter (Hu et al., 2021), as PEFT saves one, into a checkpoint as it is read."""

import functools
import re
from typing import Any

import numpy as np

from jaxdecode.models.io.checkpoint import PREFIXES, Checkpoint
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.hub import Repository
from jaxdecode.models.io.tensor_files import Stored, open_safetensors, open_torch

# The settings that are read here, that the tensors show, or that matter only in training. Any other
# that is turned on could change the model in a way that merging would miss.
_KNOWN = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights", "r"}
_KNOWN |= {"rank_pattern", "use_dora", "bias", "modules_to_save", "fan_in_fan_out", "task_type"}
_KNOWN |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "revision"}
_KNOWN |= {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version"}
_KNOWN |= {"lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"}
_KNOWN |= {"ensure_weight_tying"}
_PART = re.compile(r"(.*)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
# Embeddings and GPT-2's layers are stored with their inputs first.
_TRANSPOSED = re.compile(r"(embed_tokens\w*|shared|wte|wpe|\.c_attn|\.c_proj|\.c_fc)\.weight$")
_EMBEDDINGS, _HEAD = ("embed_tokens.weight", "wte.weight"), "lm_head.weight"


class Adapted(Checkpoint):
    """A checkpoint with an adapter's changes."""

    def __init__(self, repository: Repository, adapter: Repository) -> None:
        super().__init__(repository)
        self._adapter = adapter
        self._config = config = Config(adapter.settings("adapter_config.json", required=True))
        config.choice("peft_type", "LORA")
        # The other ways to start an adapter, such as PiSSA, change the base model's weights too.
        config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        for name in sorted(config.values.keys() - _KNOWN):
            if config.values[name]:
                raise ValueError(
                    f"The adapter {adapter} sets {name}, which is not supported. Merge it with "
                    "PEFT's `merge_and_unload`, and load the saved model."
                )

    def _open(self) -> dict[str, Stored]:
        tensors, whole, factors = super()._open(), dict[str, Stored](), dict[str, Any]()
        for name, tensor in self._own_tensors().items():
            name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if found := _PART.fullmatch(name):
                factors.setdefault(found[1], {})[found[2]] = tensor
            else:
                whole[PREFIXES.sub("", name)] = tensor
        if not whole and not factors:
            raise ValueError(f"The adapter {self._adapter} holds no tensors.")
        weights = {module: f"{PREFIXES.sub('', module)}.weight" for module in factors}
        # An adapter changes a tied embedding and head apart, so the head gets a matrix of its own.
        if {*whole, *weights.values()} & {*_EMBEDDINGS, _HEAD}:
            for embedding in tensors.keys() & _EMBEDDINGS:
                tensors.setdefault(_HEAD, tensors[embedding])
        for name in sorted({*whole, *weights.values()} - tensors.keys()):
            raise ValueError(f"The adapter {self._adapter} changes {name}, which the model lacks.")
        tensors |= whole
        for module, name in weights.items():
            read = functools.partial(self._merged, module, tensors[name], factors[module])
            tensors[name] = Stored(tensors[name].shape, read)
        return tensors

    def _own_tensors(self) -> dict[str, Stored]:
        if path := self._adapter.find("adapter_model.safetensors"):
            return open_safetensors(path)[0]
        if path := self._adapter.find("adapter_model.bin"):
            return open_torch(path)
        raise FileNotFoundError(f"The adapter {self._adapter} has no adapter_model.safetensors.")

    def _merged(self, module: str, base: Stored, factors: dict[str, Stored]) -> np.ndarray:
        parts = {name: x.read_weights(module).astype(np.float32) for name, x in factors.items()}
        is_transposed = _TRANSPOSED.search(f"{module}.weight")
        weight = base.read_weights(module).astype(np.float32)
        weight, shapes = (
            weight.T if is_transposed else weight,
            {n: x.shape for n, x in parts.items()},
        )
        rank = len(parts.get("A", ()))
        wanted = {"A": (rank, weight.shape[-1]), "B": (len(weight), rank)}
        wanted |= {"magnitude_vector": weight.shape[:1]} if self._config.get("use_dora") else {}
        if shapes != wanted:
            raise ValueError(
                f"The adapter {self._adapter} is damaged, or is for another model: for {module} "
                f"it needs {wanted}, and has {shapes}."
            )
        weight = weight + self._scale(module, rank) * parts["B"] @ parts["A"]
        if "magnitude_vector" in parts:  # DoRA (Liu et al., 2024) learns each row's length apart.
            weight *= (parts["magnitude_vector"] / np.linalg.norm(weight, axis=1))[:, None]
        return weight.T if is_transposed else weight

    def _scale(self, module: str, rank: int) -> float:
        with self._adapter.expecting("lora_alpha or alpha_pattern"):
            patterns = self._config.get("alpha_pattern", {}).items()
            own = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", module))
            alpha = float(next(own, self._config.get("lora_alpha", 8)))
        return alpha / (rank**0.5 if self._config.get("use_rslora") else rank)
