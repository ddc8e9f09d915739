"""Block drafters on disk, in the layouts of z-lab, DeepSpec and speculators."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxdecode._core.arguments import check_count
from jaxdecode.drafters.block import BlockDrafter
from jaxdecode.drafters.interface import AnyTree
from jaxdecode.models.architectures.dflash import DFlash, Layer, Markov, Masking
from jaxdecode.models.architectures.layers import Dense, Norm
from jaxdecode.models.architectures.rotary import Rope, head_size
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.drafter_files import Format, Target, Tensors, layer_numbers, open_drafter
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.trees.choices import MAX_NODES
from jaxdecode.trees.dynamic import DynamicTree

FORMAT = Format("dflash", version="1")
_DEEPEST_TREE = 8
# Settings that would change the drafts, and the one value of each that is supported.
_FIXED: dict[str, Any] = {"use_aux_hidden_state": True, "add_swa_attention_sink_bias": False}
_FIXED |= dict.fromkeys(["quantization_config", "attention_chunk_size", "query_pre_attn_scalar"])
_FIXED |= {"attn_logit_softcapping": None, "mlp_bias": False}
_IN_DFLASH_CONFIG = {"target_layer_ids", "num_target_layers", "mask_token_id", "block_size"}
_IN_DFLASH_CONFIG |= {"causal", "use_swa", "swa_window_size", "final_logit_softcapping", *_FIXED}
# The confidence head only says how many drafts to verify, which here the loop's policy decides.
_UNREAD = ("confidence_head.", "verifier_norm.", "verifier_lm_head.", "rotary_emb.")


def load_dflash(
    name: Name,
    model: Any,
    *,
    tree: AnyTree | int | None = None,
    embedding: ArrayLike | None = None,
    output_matrix: ArrayLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> BlockDrafter:
    """Loads a DFlash or DSpark checkpoint for a model, as a drafter for `speculative_generate`.

    Args:
      name: a file from `jaxdecode train-dflash`, or a folder or Hub name with a published
        checkpoint. The other arguments, and the errors, are as in `load_eagle`.
      tree: a `DynamicTree`, a `Tree`, or a `DynamicTree`'s number of nodes. By default it samples a
        chain, of the whole block unless the loop is given `drafts=`.
    """
    target = Target.of(model, embedding=embedding, output_matrix=output_matrix)
    if not isinstance(tree, AnyTree | None):
        check_count("tree", tree, 2, MAX_NODES)
    settings, tensors = open_drafter(
        Repository(name, revision, subfolder), FORMAT, target, "DFlash"
    )
    network = _build(settings, tensors, target)
    return BlockDrafter(
        network, tree if isinstance(tree, AnyTree | None) else usual_tree(network, tree)
    )


def usual_tree(network: DFlash, nodes: int) -> DynamicTree:
    """A block's later guesses cost no further pass, so its tree is deeper than EAGLE's."""
    return DynamicTree(nodes, depth=min(network.depth, max(nodes // 2, 1), _DEEPEST_TREE))


def save_dflash(
    path: Path, network: DFlash, config: Mapping[str, Any], accuracies: np.ndarray, target: Target
) -> None:
    """Writes a trained drafter under the published names. The file appears whole or not at all."""
    network = jax.device_get(dataclasses.replace(network, embedding=None))  # type: ignore[arg-type]
    assert network.markov is not None and network.shortcut is not None
    weights = {"fc": network.fc.weight, "hidden_norm": network.feature_norm.gain}
    weights |= {"norm": network.norm.gain, "lm_head": network.head.weight}
    weights["shortcut"] = network.shortcut.weight
    weights["markov_head.markov_w1"] = network.markov.embedding.weight
    weights["markov_head.markov_w2"] = network.markov.head.weight
    for number, layer in enumerate(network.layers):
        for field, names in _LAYERS_TENSORS.items():
            [array] = jax.tree.leaves(getattr(layer, field))
            parts = zip(names, np.split(array, len(names)), strict=True)
            weights |= {f"layers.{number}.{name}": part for name, part in parts}
    FORMAT.save(path, weights, network.token_ids, config, accuracies, target)


_LAYERS_TENSORS = {
    "attention_norm": ["input_layernorm"],
    "query": ["self_attn.q_proj"],
    "key_and_value": ["self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "output": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_and_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """That of each stored tensor of each of a `Layer`'s fields."""
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    size, (heads, groups) = head_size(config), config.heads()
    shapes: Any = {"query": (heads * size, width), "key_and_value": (groups * size, width)}
    shapes |= {
        "output": (width, heads * size),
        "gate_and_up": (inner, width),
        "down": (width, inner),
    }
    shapes |= {"attention_norm": (width,), "mlp_norm": (width,)}
    return shapes | {"query_norm": (size,), "key_norm": (size,)}


def _build(settings: dict[str, Any], tensors: Tensors, target: Target) -> DFlash:
    with tensors.repository.expecting("config"):
        own = dict(settings.get("dflash_config") or {})
        config = Config({**settings, **(settings.get("transformer_layer_config") or {}), **own})
    for setting in sorted(own.keys() - _IN_DFLASH_CONFIG):
        config.choice(setting, None)
    for setting, value in _FIXED.items():
        config.choice(setting, value)
    # Only speculators names the kind, and only z-lab has a section of its own.
    kind = config.choice("speculators_model_type", None, "dflash", "dspark")
    guesses_next = kind == "dspark" if kind else "dflash_config" not in settings
    guesses_next = config.choice("sample_from_anchor", guesses_next, not guesses_next)
    width, epsilon = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
    has_own_embedding = "embed_tokens.weight" in tensors
    embedding, head, token_ids = tensors.vocabulary(config, target)
    mask_token = config.get("mask_token_id")
    if type(mask_token) is not int or not 0 <= mask_token < len(embedding.weight):
        raise ValueError(f"mask_token_id must be one of the model's tokens, got {mask_token!r}.")

    def layer(number: int, masking: Masking) -> Layer:
        def part(field: str, shape: tuple[int, ...]) -> Any:
            names = [f"layers.{number}.{name}" for name in _LAYERS_TENSORS[field]]
            if len(shape) == 1:
                return Norm(epsilon, tensors.weight(names[0], *shape))
            has_bias = config.get("attention_bias", False) and "self_attn" in names[0]
            return tensors.dense(shape[0], shape[1], *names, has_bias=has_bias)

        return Layer(
            **{x: part(x, shape) for x, shape in layer_shapes(config).items()}, masking=masking
        )

    cap = config.get("final_logit_softcapping") and config.number("final_logit_softcapping")
    size = check_count("block_size", config.size("block_size"), 2 - guesses_next, 64)
    has_shortcut = config.choice("has_shortcut", False, True)
    network = DFlash(
        embedding=embedding,
        fc=tensors.dense(width, tensors.inputs("fc"), "fc"),
        feature_norm=Norm(epsilon, tensors.weight("hidden_norm", width)),
        layers=tuple(
            layer(*each) for each in enumerate(_maskings(config, is_speculators=bool(kind)))
        ),
        norm=Norm(epsilon, tensors.weight("norm", width)),
        head=head,
        markov=_markov(config, tensors, len(embedding.weight), len(head.weight)),
        token_ids=token_ids,
        rope=Rope.of(config),
        taps=_taps(config, is_speculators=bool(kind)),
        block_size=size,
        mask_token=mask_token,
        guesses_next=guesses_next,
        shortcut=tensors.dense(size * width, width, "shortcut") if has_shortcut else None,
        activation=config.choice("hidden_act", "silu", *ACTIVATIONS),
        embedding_scale=1.0 if has_own_embedding or kind else target.embedding_scale,
        logit_scale=config.number("logit_scale", 1.0),
        logit_cap=cap or None,
    )
    tensors.check_all_used(*_UNREAD)
    return network


def _markov(config: Config, tensors: Tensors, vocab: int, draft_vocab: int) -> Markov | None:
    is_dspark = config.get("speculators_model_type") == "dspark"
    if not config.get("markov_rank", 256 * is_dspark):
        return None
    rank, width = config.size("markov_rank", 256), config.size("hidden_size")
    kind = config.choice("markov_head_type", "vanilla", "gated", "rnn")

    def dense(outputs: int, inputs: int, name: str) -> Dense:
        return tensors.dense(outputs, inputs, f"markov_head.{name}", has_bias=name.endswith("proj"))

    return Markov(
        embedding=dense(vocab, rank, "markov_w1"),
        head=dense(draft_vocab, rank, "markov_w2"),
        gate=dense(rank, width + rank, "gate_proj") if kind == "gated" else None,
        recurrence=dense(3 * rank, width + 2 * rank, "joint_proj") if kind == "rnn" else None,
    )


def _taps(config: Config, is_speculators: bool) -> tuple[int, ...] | None:
    """The layers whose inputs are read. The others name outputs, where -1 is the embedding's."""
    if is_speculators:
        return layer_numbers(config.values, "aux_hidden_state_layer_ids", shift=0)
    if taps := layer_numbers(config.values, "target_layer_ids", shift=1, lowest=-1):
        return taps
    layers, count = config.size("num_target_layers"), config.size("num_hidden_layers")
    spread = [layers // 2] if count == 1 else np.linspace(1, layers - 3, count).tolist()
    return tuple(round(each) + 1 for each in spread)


def _maskings(config: Config, is_speculators: bool) -> list[Masking]:
    """Speculators' training, or for other layouts vLLM, says what a sliding layer sees."""
    kinds = config.layer_types("sliding_attention", lambda _: False)
    all_slide = config.get("use_swa") and "sliding_attention" not in kinds

    def masking(slides: bool) -> Masking:
        window = None
        if slides or all_slide:
            window = config.size("swa_window_size", config.get("sliding_window"))
        if not is_speculators:
            return Masking(window, is_causal=bool(config.get("causal", slides)))
        is_causal = slides and not config.get("sliding_window_non_causal")
        return Masking(window and window + 1, from_anchor=True, is_causal=is_causal)

    return [masking(kind == "sliding_attention") for kind in kinds]
