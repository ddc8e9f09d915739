"""The layers of models in which a decoder attends to an encoder's output."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads, Weighting, attend_to_all
from jaxdecode.contract.layer_caches import KeysAndValues
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm, merge_heads, split_heads
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights

Bias = Float[Array, "heads 2*reach+1"]
# One matrix goes by three names, and each export keeps its own choice of them.
EMBEDDINGS = ("shared", "decoder.embed_tokens", "encoder.embed_tokens")


class Context(NamedTuple):
    """The encoder's output, as the keys and values that each layer of the decoder attends to."""

    layers: tuple[KeysAndValues, ...]
    lengths: Int32[Array, " batch"]


@pytree
class Projections:
    """The matrices of one attention, and the norm that goes with it."""

    norm: Norm
    query: Dense
    key: Dense
    value: Dense
    output: Dense
    head_size: int = static()
    scale: float = static()

    def keys_and_values(self, x: Hidden) -> KeysAndValues:
        """Laid out as one layer of a cache."""
        heads = self._heads(x, self.key, self.value)
        return KeysAndValues.of_layer(*heads)

    def over(
        self, encoded: KeysAndValues, x: Hidden, lengths: Array, bias: Bias | None = None
    ) -> Hidden:
        """Attention to each row's first `lengths` of `encoded`."""
        [query], weighting = self._heads(x, self.query), Weighting(self.scale, bias=bias)
        seen = attend_to_all(query, encoded.keys[:, 0], encoded.values[:, 0], lengths, weighting)
        return self.output(merge_heads(seen))

    def causal(self, x: Hidden, attention: Attention, bias: Bias | None = None) -> Hidden:
        """The decoder's attention to itself."""
        query, key, value = self._heads(x, self.query, self.key, self.value)
        return self.output(merge_heads(attention(query, key, value, scale=self.scale, bias=bias)))

    def _heads(self, x: Hidden, *maps: Dense) -> list[Heads]:
        return [split_heads(dense(x), self.head_size) for dense in maps]


@pytree
class Block:
    """A layer of the original Transformer (Vaswani et al., 2017), as BART and Whisper name it.

    Attributes:
      cross: only the decoder's layers have it.
      norms_first: whether each part norms its input, or else its sum with the residual stream.
    """

    own: Projections
    cross: Projections | None
    mlp_norm: Norm
    up: Dense
    down: Dense
    activation: str = static()
    norms_first: bool = static()

    @classmethod
    def load_all(
        cls, config: Config, weights: Weights, side: str, *, norms_first: bool, has_key_bias: bool
    ) -> tuple["Block", ...]:
        """The layers of the `"encoder"` or of the `"decoder"`."""
        width, inner = config.size("d_model"), config.size(f"{side}_ffn_dim")
        heads = config.size(f"{side}_attention_heads")
        if width % heads:
            raise ValueError(f"{side}_attention_heads={heads} must divide d_model={width}.")

        def projections(prefix: str) -> Projections:
            biases = {"q": True, "k": has_key_bias, "v": True}
            query, key, value = (
                Dense.load(weights, f"{prefix}.{n}_proj", width, width, has_bias=b, split="outputs")
                for n, b in biases.items()
            )
            output = Dense.load(
                weights, f"{prefix}.out_proj", width, width, has_bias=True, split="inputs"
            )
            norm, size = layer_norm(config, weights, f"{prefix}_layer_norm"), width // heads
            return Projections(norm, query, key, value, output, head_size=size, scale=size**-0.5)

        def block(prefix: str) -> Block:
            return cls(
                own=projections(f"{prefix}.self_attn"),
                cross=projections(f"{prefix}.encoder_attn") if side == "decoder" else None,
                mlp_norm=layer_norm(config, weights, f"{prefix}.final_layer_norm"),
                up=Dense.load(
                    weights, f"{prefix}.fc1", inner, width, has_bias=True, split="outputs"
                ),
                down=Dense.load(
                    weights, f"{prefix}.fc2", width, inner, has_bias=True, split="inputs"
                ),
                activation=config.choice("activation_function", "gelu", *ACTIVATIONS),
                norms_first=norms_first,
            )

        return tuple(block(f"{side}.layers.{i}") for i in range(config.size(f"{side}_layers")))

    @jitted()  # So that it is traced once for all layers.
    def encode(self, x: Hidden, lengths: Int32[Array, " batch"]) -> Hidden:
        """As a layer of the encoder."""
        own = self.own
        x = self._add(x, own.norm, lambda x: own.over(own.keys_and_values(x), x, lengths))
        return self._add(x, self.mlp_norm, self._mlp)

    @jitted()
    def decode(
        self, x: Hidden, attention: Attention, encoded: KeysAndValues, lengths: Array
    ) -> Hidden:
        """As a layer of the decoder."""
        own, cross = self.own, self.cross
        assert cross is not None
        x = self._add(x, own.norm, lambda x: own.causal(x, attention))
        x = self._add(x, cross.norm, lambda x: cross.over(encoded, x, lengths))
        return self._add(x, self.mlp_norm, self._mlp)

    def _mlp(self, x: Hidden) -> Hidden:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))

    def _add(self, x: Hidden, norm: Norm, part: Callable[[Hidden], Hidden]) -> Hidden:
        return x + part(norm(x)) if self.norms_first else norm(x + part(x))


def layer_norm(config: Config, weights: Weights, name: str) -> Norm:
    """With PyTorch's default epsilon, which these models' configs do not set."""
    gain, bias = (weights(f"{name}.{part}", config.size("d_model")) for part in ("weight", "bias"))
    return Norm(1e-5, gain, bias)


def context_for(decoder: Sequence[Any], x: Hidden, lengths: Int32[Array, " batch"]) -> Context:
    """What these layers of a decoder need of the encoder's output."""
    return Context(tuple(block.cross.keys_and_values(x) for block in decoder), lengths)


def decode(decoder: Sequence[Block], x: Hidden, attention: Attention, context: Context) -> Hidden:
    """Runs a decoder's layers."""
    for block, encoded in zip(decoder, context.layers, strict=True):
        x = block.decode(attention.tap(x), attention, encoded, context.lengths)
    return x
