"""A bundled architecture as a model for the loops."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxdecode._core.mesh import MeshAxes
from jaxdecode._core.pytrees import hide_constants, reveal_constants
from jaxdecode.contract.decoder import Decoder
from jaxdecode.contract.decoder_model import DecoderModel
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures.layers import Dense, Hidden
from jaxdecode.models.io.origin import Origin
from jaxdecode.models.weight_names import by_name


class Architecture(Protocol):
    """A pytree of weights whose `__call__` is `from_decoder`'s `apply`.

    One with an encoder also has its `encode`. With no `head`, the embedding gives the logits.
    One with a `logit_cap` turns them into `logit_cap * tanh(logits / logit_cap)`.
    One with an `embedding_scale` multiplies its embeddings by it, and so must a block drafter.
    """

    @property
    def max_length(self) -> int: ...

    @property
    def embedding(self) -> Dense: ...

    @property
    def head(self) -> Dense | None: ...

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
    ) -> Hidden: ...


class LanguageModel(nnx.Module, DecoderModel):
    """A pretrained model, which meets every contract of the loops.

    Attributes:
      weights: an `nnx.Param` for each array, by name, such as `weights.blocks[0].mlp.down`.
      vocabulary: a digest of the tokenizer, to check a drafter against.
      origin: its config and its tokenizer's files.
    """

    def __init__(
        self, architecture: Any, origin: Origin, axes: MeshAxes, vocabulary: str | None = None
    ) -> None:
        decoder = Decoder(
            hide_constants(architecture),
            apply=type(architecture).__call__,
            head=_logits,
            encode=getattr(type(architecture), "encode", None),
            max_length=architecture.max_length,
            vocabulary=vocabulary,
            output_matrix=_output_matrix,
            is_proven=True,  # By the tests, so that no user waits for it.
            mesh_axes=axes,
        )
        named = by_name(architecture)
        self.weights = nnx.data(jax.tree.map(nnx.Param, named))
        self.vocabulary = vocabulary
        self.origin = nnx.static(origin)
        self._layout: Any = nnx.static((jax.tree.structure(named), jax.tree.structure(decoder)))

    @property
    def decoder(self) -> Decoder:
        """See `DecoderModel`."""
        named, decoder = self._layout
        return decoder.unflatten(
            [each.get_raw_value() for each in named.flatten_up_to(self.weights)]
        )

    @property
    def max_length(self) -> int:
        """The most tokens that the model can read, prompt and output together."""
        return self._architecture.max_length

    @property
    def eos(self) -> tuple[int, ...]:
        """See `DecoderModel`. They are those of its tokenizer's `eos`."""
        return self.origin.eos

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""
        return len(self.output_matrix)

    @property
    def has_encoder(self) -> bool:
        """Whether an encoder reads the input, so that the output is a text of its own."""
        return hasattr(self._architecture, "encode")

    @property
    def feature_shape(self) -> tuple[int, int] | None:
        """For a model that reads audio, the mel bins and the frames of a clip's spectrogram."""
        return getattr(self._architecture, "feature_shape", None)

    @property
    def output_matrix(self) -> Float[Array, "vocab width"]:
        """The map from the last hidden state to the logits."""
        return _output(self._architecture).weight

    @property
    def embedding_matrix(self) -> Float[Array, "vocab width"]:
        """Each token's embedding."""
        return self._architecture.embedding.weight

    @property
    def embedding_scale(self) -> float:
        """See `Architecture`."""
        return getattr(self._architecture, "embedding_scale", 1.0)

    @property
    def _architecture(self) -> Architecture:
        return reveal_constants(self.decoder.weights)


def _output(architecture: Architecture) -> Dense:
    return architecture.head or architecture.embedding


def _output_matrix(architecture: Architecture) -> Float[Array, "vocab width"] | None:
    output = _output(architecture)
    is_linear = output.bias is None and not getattr(architecture, "logit_cap", None)
    return output.weight if is_linear else None


def _logits(architecture: Architecture, hidden: Hidden) -> Float[Array, "batch new vocab"]:
    logits, cap = _output(architecture)(hidden), getattr(architecture, "logit_cap", None)
    return logits if cap is None else cap * jnp.tanh(logits / cap)
