"""EAGLE-3 layers on disk: published checkpoints, and the files that training writes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxdecode._core.arguments import check_count
from jaxdecode.drafters.eagle import EagleDrafter
from jaxdecode.drafters.interface import AnyTree
from jaxdecode.models.architectures.eagle import Eagle
from jaxdecode.models.architectures.layers import Norm
from jaxdecode.models.architectures.rotary import Rope
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.drafter_files import Format, Target, Tensors, layer_numbers, open_drafter
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.trees.choices import MAX_NODES
from jaxdecode.trees.dynamic import DynamicTree

FORMAT = Format("eagle", version="1")
_DEFAULT_NODES = 16
_TAPS = "eagle_aux_hidden_state_layer_ids"
# Settings that would change the drafts, and the one value of each that is supported.
_FIXED: dict[str, Any] = {"num_hidden_layers": 1, "speculators_model_type": "eagle3"}
_FIXED |= dict.fromkeys(["use_aux_hidden_state", "is_causal"], True)
_FIXED |= dict.fromkeys(["quantization_config", "attention_chunk_size", "query_pre_attn_scalar"])
_FIXED |= dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"])


def load_eagle(
    name: Name,
    model: Any,
    *,
    tree: AnyTree | int | None = None,
    embedding: ArrayLike | None = None,
    output_matrix: ArrayLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> EagleDrafter:
    """Loads an EAGLE-3 layer for a model, as a drafter for `speculative_generate`.

    Args:
      name: a file from `jaxdecode train-eagle`, or a folder or Hub name with a published
        checkpoint: `config.json`, and `model.safetensors` or `pytorch_model.bin`. No code in a
        PyTorch file is ever run.
      model: the target. The layer takes its dtype.
      tree: a `DynamicTree`, a `Tree`, or a `DynamicTree`'s number of nodes. By default it is 16.
      embedding: the target's `[vocab, width]`, unless it comes from `load_model`.
      output_matrix: the same, for a layer with no head of its own, if it is not the embedding.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the repository or folder the files lie.

    Raises:
      FileNotFoundError: if there is no such checkpoint.
      ValueError: if a file is damaged, or the layer does not fit the model.
    """
    target, repository = (
        Target.of(model, embedding=embedding, output_matrix=output_matrix),
        Repository(name, revision, subfolder),
    )
    if not isinstance(tree, AnyTree):
        nodes = _DEFAULT_NODES if tree is None else check_count("tree", tree, 2, MAX_NODES)
        tree = DynamicTree(nodes)
    return EagleDrafter(_build(*open_drafter(repository, FORMAT, target, "EAGLE-3"), target), tree)


def save_eagle(
    path: Path, layer: Eagle, config: Mapping[str, Any], accuracies: np.ndarray, target: Target
) -> None:
    """Writes a layer under the published names. The file appears whole or not at all."""
    layer = jax.device_get(dataclasses.replace(layer, embedding=None))  # type: ignore[arg-type]
    key, value = np.split(np.asarray(layer.key_and_value.weight), 2)
    gate, up = np.split(np.asarray(layer.gate_and_up.weight), 2)
    weights = {
        "fc": layer.fc.weight,
        "midlayer.input_layernorm": layer.embedding_norm.gain,
        "midlayer.hidden_norm": layer.feature_norm.gain,
        "midlayer.self_attn.q_proj": layer.query.weight,
        "midlayer.self_attn.k_proj": key,
        "midlayer.self_attn.v_proj": value,
        "midlayer.self_attn.o_proj": layer.output.weight,
        "midlayer.post_attention_layernorm": layer.mlp_norm.gain,
        "midlayer.mlp.gate_proj": gate,
        "midlayer.mlp.up_proj": up,
        "midlayer.mlp.down_proj": layer.down.weight,
        "norm": layer.norm.gain,
        "lm_head": layer.head.weight,
    }
    FORMAT.save(path, weights, layer.token_ids, config, accuracies, target)


def _build(settings: dict[str, Any], tensors: Tensors, target: Target) -> Eagle:
    with tensors.repository.expecting("config"):
        # The speculators library nests the layer's settings, and the authors' code nests the taps.
        nested = (settings.get(key) or {} for key in ("transformer_layer_config", "eagle_config"))
        config = Config({k: v for each in (settings, *nested) for k, v in each.items()})
        taps = _taps(settings)
    for setting, value in _FIXED.items():
        config.choice(setting, value)
    stored, dense = tensors.unused.items(), tensors.dense
    tensors.unused = {n.removeprefix("midlayer.").removeprefix("layers.0."): t for n, t in stored}

    def norm(name: str, size: int | None = None) -> Norm:
        return Norm(config.number("rms_norm_eps", 1e-6), tensors.weight(name, size or width))

    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    rope, (heads, groups) = Rope.of(config), config.heads()
    size = 2 * len(rope.frequencies)
    embedding, head, token_ids = tensors.vocabulary(config, target)
    joined, count = tensors.inputs("fc"), len(taps or range(3))
    tap_norms: tuple[Norm, ...] = ()
    if config.choice("norm_before_fc", False, True):
        config.choice("fc_norm", False)
        tap_norms = (norm("input_norm", joined),)
    elif config.choice("fc_norm", False, True):
        tap_norms = tuple(norm(f"fc_norm.{i}", joined // count) for i in range(count))
    layer = Eagle(
        embedding=embedding,
        fc=dense(width, joined, "fc"),
        embedding_norm=norm("input_layernorm"),
        feature_norm=norm("hidden_norm"),
        query=dense(heads * size, 2 * width, "self_attn.q_proj"),
        key_and_value=dense(groups * size, 2 * width, "self_attn.k_proj", "self_attn.v_proj"),
        output=dense(width, heads * size, "self_attn.o_proj"),
        mlp_norm=norm("post_attention_layernorm"),
        gate_and_up=dense(inner, width, "mlp.gate_proj", "mlp.up_proj"),
        down=dense(width, inner, "mlp.down_proj"),
        norm=norm("norm"),
        head=head,
        token_ids=jnp.arange(len(head.weight), dtype=jnp.int32) if token_ids is None else token_ids,
        frequencies=rope.frequencies,
        taps=taps,
        activation=config.choice("hidden_act", "silu", *ACTIVATIONS),
        norm_before_residual=config.choice("norm_before_residual", False, True),
        tap_norms=tap_norms,
        norm_output=config.choice("norm_output", False, True),
        window=_window(config),
        attention_factor=rope.attention_factor,
        logit_scale=config.number("logit_scale", 1.0),
    )
    tensors.check_all_used("self_attn.rotary_emb.inv_freq")
    return layer


def _taps(settings: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The layers whose inputs are read. Under `eagle_config`, SpecForge names layers' outputs."""
    nested = settings.get("eagle_config") or {}
    return layer_numbers(settings, _TAPS, shift=0) or layer_numbers(nested, _TAPS, shift=1)


def _window(config: Config) -> int | None:
    """Configs that are copied from Qwen's have a window, and a flag that turns it off."""
    settings = {"sliding_window": None, **config.values, "num_hidden_layers": 1}
    return Config(settings).windows(lambda _: config.get("use_sliding_window", True))[0]
