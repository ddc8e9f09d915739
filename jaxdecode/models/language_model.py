"""A bundled architecture as a model for the loops."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxdecode._core.mesh import MeshAxes
from jaxdecode._core.pytrees import reveal_constants
from jaxdecode.contract.decoder import Decoder
from jaxdecode.contract.decoder_model import DecoderModel, from_decoder
from jaxdecode.contract.tracing import Attention
from jaxdecode.models.architectures.layers import Dense, Hidden
from jaxdecode.models.io.hub import Repository
from jaxdecode.models.io.layout import Tensor


class Architecture(Protocol):
    """A pytree of weights whose `__call__` is `from_decoder`'s `apply`.

    One with an encoder also has its `encode`. With no `head`, the embedding gives the logits.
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


class Origin:
    """What saving needs to know: the config, the `Tensor` of each weight, and the model's files.

    All origins are equal. So models of one architecture, such as a policy and its reference, have
    one pytree structure wherever each came from, and share compiled programs.
    """

    def __init__(
        self, config: Mapping[str, Any], tensors: list[Tensor], repository: Repository | None
    ) -> None:
        self.config, self.tensors = copy.deepcopy(dict(config)), tensors
        self.repository = repository and repository.absolute()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0


class LanguageModel(nnx.Module, DecoderModel):
    """A pretrained model, which meets every contract of the loops.

    Attributes:
      weights: the architecture's tensors. A flat list costs Flax the least to walk at each call.
      vocabulary: a digest of the tokenizer, to check a drafter against.
      origin: where it came from.
    """

    def __init__(
        self, architecture: Any, origin: Origin, axes: MeshAxes, vocabulary: str | None = None
    ) -> None:
        model = from_decoder(
            type(architecture).__call__,
            architecture,
            head=_logits,
            encode=getattr(type(architecture), "encode", None),
            max_length=architecture.max_length,
        )
        decoder = dataclasses.replace(
            model.decoder, vocabulary=vocabulary, mesh_axes=axes, output_matrix=_output_matrix
        )
        tensors, layout = jax.tree.flatten(decoder)
        self.weights = nnx.data([nnx.Param(tensor) for tensor in tensors])
        self.vocabulary = vocabulary
        self.origin = nnx.static(origin)
        self._layout = nnx.static(layout)

    @property
    def decoder(self) -> Decoder:
        """See `DecoderModel`."""
        return jax.tree.unflatten(self._layout, [each.get_raw_value() for each in self.weights])

    @property
    def max_length(self) -> int:
        """The most tokens that the model can read, prompt and output together."""
        return self._architecture.max_length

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
    def _architecture(self) -> Architecture:
        return reveal_constants(self.decoder.weights)


def _output(architecture: Architecture) -> Dense:
    return architecture.head or architecture.embedding


def _output_matrix(architecture: Architecture) -> Float[Array, "vocab width"] | None:
    output = _output(architecture)
    return output.weight if output.bias is None else None


def _logits(architecture: Architecture, hidden: Hidden) -> Float[Array, "batch new vocab"]:
    return _output(architecture)(hidden)
