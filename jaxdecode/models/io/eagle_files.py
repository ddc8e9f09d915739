"""EAGLE-3 layers on disk: published checkpoints, and the files that training writes."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, ArrayLike, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode.drafters.eagle import EagleDrafter
from jaxdecode.drafters.interface import AnyTree
from jaxdecode.models.architectures.eagle import Eagle
from jaxdecode.models.architectures.layers import Dense, Norm
from jaxdecode.models.architectures.rotary import Rope
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.drafter_files import Format, Target, open_tensors
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.tensor_files import Stored
from jaxdecode.models.io.writing import write_whole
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
    tensors, metadata = open_tensors(repository, ("model.safetensors", "pytorch_model.bin"))
    if "fc.weight" not in tensors:
        raise ValueError(f"{name} holds no EAGLE-3 layer: it has no tensor fc.weight.")
    if metadata.get("format") == FORMAT.name:
        FORMAT.check(name, metadata, target)
        with repository.expecting("config in its metadata"):
            settings = dict(json.loads(metadata["config"]))
    else:
        path = Path(name).expanduser()
        beside = Repository(path.parent) if path.is_file() else repository
        settings = beside.settings("config.json", required=True)
    return EagleDrafter(_build(repository, settings, tensors, target), tree)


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
    tensors = {f"{name}.weight": np.ascontiguousarray(each) for name, each in weights.items()}
    ids = np.asarray(layer.token_ids, np.int64)
    tensors["d2t"] = ids - np.arange(len(ids))
    tensors["t2d"] = np.isin(np.arange(target.vocab_size), ids)
    metadata = FORMAT.metadata(target) | {"config": json.dumps(config)}
    metadata["accuracies"] = json.dumps(accuracies.round(5).tolist())
    write_whole(path, safetensors.numpy.save(tensors, metadata))


def _build(
    repository: Repository, settings: dict[str, Any], stored: dict[str, Stored], target: Target
) -> Eagle:
    with repository.expecting("config"):
        # The speculators library nests the layer's settings, and the authors' code nests the taps.
        nested = (settings.get(key) or {} for key in ("transformer_layer_config", "eagle_config"))
        config = Config({k: v for each in (settings, *nested) for k, v in each.items()})
        taps = _taps(settings)
    for setting, value in _FIXED.items():
        config.choice(setting, value)
    unused = {n.removeprefix("midlayer.").removeprefix("layers.0."): t for n, t in stored.items()}

    def take(name: str, *shape: int) -> Stored:
        if name not in unused:
            raise ValueError(f"{repository} lacks the tensor {name}, which EAGLE-3 needs.")
        if (found := unused[name].shape) != shape:
            raise ValueError(
                f"The tensor {name} of {repository} has shape {found}, not {shape}. "
                "It must be an EAGLE-3 layer, trained for this model."
            )
        return unused.pop(name)

    def weight(name: str, *shape: int) -> Array:
        return jnp.asarray(
            take(f"{name}.weight", *shape).read_weights(name).astype(target.embedding.dtype)
        )

    def dense(outputs: int, inputs: int, *names: str) -> Dense:
        return Dense(jnp.concatenate([weight(name, outputs, inputs) for name in names]))

    def norm(name: str, size: int | None = None) -> Norm:
        return Norm(config.number("rms_norm_eps", 1e-6), weight(name, size or width))

    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    rope, heads = Rope.of(config), config.size("num_attention_heads")
    groups, size = config.size("num_key_value_heads", heads), 2 * len(rope.frequencies)
    if heads % groups:
        raise ValueError(f"num_key_value_heads={groups} must divide {heads} heads.")
    vocab = config.size("vocab_size", target.vocab_size)
    draft_vocab, embedding = config.size("draft_vocab_size", vocab), target.embedding
    if "embed_tokens.weight" in unused:
        embedding = weight("embed_tokens", vocab, width)
    if embedding.shape != (len(target.embedding), width) or vocab != target.vocab_size:
        raise ValueError(
            f"The layer in {repository} does not fit this model, which has width "
            f"{target.embedding.shape[1]} and {target.vocab_size:,} tokens: it is for {width} and "
            f"{vocab:,}."
        )
    has_offsets = "d2t" in unused or draft_vocab != vocab
    offsets = take("d2t", draft_vocab).read() if has_offsets else np.zeros(vocab, np.int64)
    token_ids = _token_ids(repository, offsets, vocab)
    if "lm_head.weight" in unused:
        head = dense(draft_vocab, width, "lm_head")
    else:
        borrowed = embedding if config.get("tie_word_embeddings") else target.output_matrix
        if borrowed.shape[1] != width:
            raise ValueError(f"{repository} has no lm_head, and the model's is not {width} wide.")
        head = Dense(borrowed[token_ids] if has_offsets else borrowed)
    joined, count = (0, *stored["fc.weight"].shape)[-1], len(taps or range(3))
    tap_norms: tuple[Norm, ...] = ()
    if config.choice("norm_before_fc", False, True):
        config.choice("fc_norm", False)
        tap_norms = (norm("input_norm", joined),)
    elif config.choice("fc_norm", False, True):
        tap_norms = tuple(norm(f"fc_norm.{i}", joined // count) for i in range(count))
    layer = Eagle(
        embedding=Dense(embedding),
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
        token_ids=token_ids,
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
    # `t2d` is the inverse of `d2t`, which only training needs.
    if extra := unused.keys() - {"t2d", "self_attn.rotary_emb.inv_freq"}:
        raise ValueError(f"{repository} has the tensor {min(extra)}, which EAGLE-3 does not use.")
    return layer


def _token_ids(repository: Repository, offsets: np.ndarray, vocab: int) -> Int32[Array, " draft"]:
    ids = np.arange(len(offsets)) + offsets
    if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= vocab:
        raise ValueError(
            f"The tensor d2t of {repository} must hold whole offsets, which lead from each draft "
            f"token to one of the model's {vocab:,}."
        )
    return jnp.asarray(ids.astype(np.int32))


def _taps(settings: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The layers whose inputs are read. Under `eagle_config`, SpecForge names layers' outputs."""
    for section, shift in [(settings, 0), (settings.get("eagle_config") or {}, 1)]:
        if (layers := section.get(_TAPS)) is None:
            continue
        if not (
            layers and isinstance(layers, list) and all(type(i) is int and i >= 0 for i in layers)
        ):
            raise ValueError(f"{_TAPS} must be a list of layers' numbers, got {layers!r}")
        return tuple(layer + shift for layer in layers)
    return None


def _window(config: Config) -> int | None:
    """Configs that are copied from Qwen's have a window, and a flag that turns it off."""
    settings = {"sliding_window": None, **config.values, "num_hidden_layers": 1}
    return Config(settings).windows(lambda _: config.get("use_sliding_window", True))[0]
