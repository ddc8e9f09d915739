"""Qwen2 and Qwen2.5, which add biases to Llama, and Qwen3, which norms queries and keys."""

import jax

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.models.architectures.experts import Experts, chosen_count, route
from jaxdecode.models.architectures.layers import Dense, Hidden
from jaxdecode.models.architectures.llama import GatedMLP, Llama, Variant
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.layout import Weights


@pytree
class SparseMLP:
    """A router and its experts, and perhaps a gated expert that every token takes."""

    router: Dense
    experts: Experts
    shared: GatedMLP | None
    shared_gate: Dense | None
    count: int = static()
    is_renormalized: bool = static()

    @classmethod
    def load(
        cls,
        config: Config,
        weights: Weights,
        layer: int,
        activation: str,
        is_renormalized: bool,
        has_shared_expert: bool = False,
    ) -> "SparseMLP":
        """From Transformers' config and tensors."""
        prefix, width, shared, gate = f"layers.{layer}.mlp", config.size("hidden_size"), None, None
        if has_shared_expert:
            inner = config.size("shared_expert_intermediate_size")
            shared = GatedMLP.named(config, weights, f"{prefix}.shared_expert", inner, activation)
            gate = Dense(weights(f"{prefix}.shared_expert_gate.weight", 1, width))
        router = Dense(weights(f"{prefix}.gate.weight", config.size("num_experts"), width))
        experts = Experts.load(config, weights, f"{prefix}.experts", activation)
        return cls(
            router,
            experts,
            shared,
            gate,
            chosen_count(config, "num_experts_per_tok"),
            is_renormalized,
        )

    def __call__(self, x: Hidden) -> Hidden:
        y = self.experts(x, *route(self.router(x), self.count, self.is_renormalized))
        if self.shared and self.shared_gate:
            y += jax.nn.sigmoid(self.shared_gate(x)) * self.shared(x)
        return y


def load_qwen2(config: Config, weights: Weights) -> Llama:
    """From Transformers' config and tensors."""
    return Llama.load(config, weights, Variant(_windows(config), has_qkv_bias=True))


def load_qwen3(config: Config, weights: Weights) -> Llama:
    """From Transformers' config and tensors."""
    config = config.with_defaults(head_dim=128, max_position_embeddings=32768)
    return Llama.load(config, weights, Variant(_windows(config), has_qk_norm=True))


def load_qwen3_moe(config: Config, weights: Weights) -> Llama:
    """From Transformers' config and tensors. If it has a window, every layer has."""
    experts = config.get("num_local_experts")
    config = config.with_defaults(max_position_embeddings=32768, num_experts=experts)
    is_renormalized = bool(config.get("norm_topk_prob"))

    def mlp(config: Config, weights: Weights, layer: int, activation: str) -> object:
        is_skipped = (layer + 1) % config.size("decoder_sparse_step", 1)
        if is_skipped or layer in config.get("mlp_only_layers", []):
            return GatedMLP.load(config, weights, layer, activation)
        return SparseMLP.load(config, weights, layer, activation, is_renormalized)

    windows = _windows(Config({**config.values, "max_window_layers": 0}))
    return Llama.load(config, weights, Variant(windows, has_qk_norm=True, load_mlp=mlp))


def _windows(config: Config) -> list[int | None]:
    if not config.get("use_sliding_window", False):
        config = Config({**config.values, "sliding_window": None})
    return config.windows(lambda layer: layer >= config.get("max_window_layers", 28))
