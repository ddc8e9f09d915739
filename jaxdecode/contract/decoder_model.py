"""`from_decoder`: a model from an architecture alone."""

from collections.abc import Callable
from typing import Any, ClassVar

from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.mesh import MeshAxes, program
from jaxdecode._core.pytrees import hide_constants, pytree
from jaxdecode.contract.decoder import Decoder, TokensMeet
from jaxdecode.contract.kv_cache import KVCache
from jaxdecode.contract.runner import Pass, Prefill


class DecoderModel:
    """Meets all the public contracts with a `Decoder`, which the loops use directly.

    Attributes:
      route: `"decoder"`: it reads a prompt, a chain or a tree in one pass.
    """

    route: ClassVar[str] = "decoder"

    @property
    def eos(self) -> tuple[int, ...]:
        """The ids that end its text, unless a loop is given others."""
        return ()

    @property
    def decoder(self) -> Decoder:
        """The architecture and its weights."""
        raise NotImplementedError

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int, inputs: Any = None
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """See `jd.Model`."""
        result = _call(
            self.decoder, "prefill", Prefill(prompts, room=max_new_tokens, inputs=inputs)
        )
        return result.logits, result.cache

    def decode(
        self, tokens: Int32[Array, " batch"], cache: KVCache
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """See `jd.Model`."""
        result = _call(self.decoder, "decode", tokens, cache)
        return result.logits, result.cache

    def extend(
        self, tokens: Int32[Array, "batch new"], cache: KVCache
    ) -> tuple[Float[Array, "batch new vocab"], KVCache]:
        """See `jd.SpeculativeModel`."""
        result = _call(self.decoder, "extend", tokens, cache)
        return result.logits, result.cache

    def drop(self, cache: KVCache, counts: Int32[Array, " batch"]) -> KVCache:
        """See `jd.SpeculativeModel`."""
        return _call(self.decoder, "drop", cache, counts).cache

    def extend_tree(
        self,
        tokens: Int32[Array, "batch nodes"],
        depths: Int32[Array, "batch nodes"],
        mask: Bool[Array, "batch nodes nodes"],
        cache: KVCache,
    ) -> tuple[
        Float[Array, "batch nodes vocab"], Float[Array, "batch nodes width"] | None, KVCache
    ]:
        """See `jd.TreeModel`."""
        result = _call(self.decoder, "extend_tree", tokens, depths, mask, cache)
        return result.logits, result.hidden, result.cache

    def keep_path(self, cache: KVCache, path: Int32[Array, "batch length"]) -> KVCache:
        """See `jd.TreeModel`."""
        return _call(self.decoder, "keep_path", cache, path).cache


@program("method")
def _call(decoder: Decoder, method: str, *arguments: Any) -> Any:
    """A `Pass`, whose names say how each part is split over a mesh."""
    result = getattr(decoder, method)(*arguments)
    return result if isinstance(result, Pass) else Pass(None, None, result)  # type: ignore[arg-type]


@pytree
class FromDecoder(DecoderModel):
    """A user's architecture, or a Flax module that runs as one."""

    _decoder: Decoder

    @property
    def decoder(self) -> Decoder:
        return self._decoder


def from_decoder(
    apply: Callable[..., Array],
    weights: Any,
    *,
    head: Callable[[Any, Array], Array] | None = None,
    encode: Callable[[Any, Array, Any], tuple[Array, Any]] | None = None,
    max_length: int | None = None,
    mesh_axes: tuple[str, str] = ("data", "model"),
) -> DecoderModel:
    """A model for every loop, from an architecture that leaves its cache and its masks to us.

    `apply` must treat each token apart from the others, except through `attention`:

        attention(query, key, value, *, scale=None, window=None, softcap=None, bias=None)

    It takes and returns `[batch, new, heads, size]`, and `key` and `value` may have fewer heads.
    Each layer calls it once, perhaps under `lax.scan`, `jax.jit` or `jax.checkpoint`. `scale` is
    `size ** -0.5` by default. With `window`, a token sees that many positions, its own included.
    `softcap` turns a score into `softcap * tanh(score / softcap)`. `bias[heads, 2 * reach + 1]` is
    added to it, by the key's position less the query's, clipped to `-reach` to `reach`.

    An EAGLE drafter reads hidden states from inside the model. For it, call `attention.tap(x)` on
    each layer's input, `[batch, new, width]`. Without that it reads only the last hidden state.

    An `apply` whose tokens meet anywhere else, or that counts its own positions, is refused. The
    same functions with new weights are neither checked nor compiled again.

    Args:
      apply: `(weights, tokens, positions, attention) -> hidden[batch, new, width]`, for `tokens`
        and `positions` of shape `[batch, new]`. A loop's `inputs=`, or else the context from
        `encode`, is a fifth argument.
      weights: any pytree, such as an NNX or Equinox module. Leaves that are not arrays are static.
      head: `(weights, hidden) -> logits[batch, new, vocab]`. Without it `apply` returns the logits,
        and so computes them at every position of a prompt.
      encode: `(weights, prompts, inputs) -> (the decoder's prompts, context)`, which runs once for
        each request. Prompts are padded on the right with -1. The context is a pytree of arrays
        that lead with the batch, such as the keys and values for cross-attention.
      max_length: the most tokens that the model can read. A longer request is refused.
      mesh_axes: on a mesh, the names of its axes for the batch, and for heads and the vocabulary.

    Example:
      >>> def apply(table, tokens, positions, attention):
      ...     x = table[tokens][:, :, None]  # One head.
      ...     return 100 * attention(x, x, x, window=1)[:, :, 0]
      >>> model = jd.from_decoder(apply, jnp.roll(jnp.eye(4), 1, axis=1))
      >>> jd.generate(jax.random.key(0), model, [[0, 1]], max_new_tokens=3).tokens
      Array([[2, 3, 0]], dtype=int32)
    """
    for name, function in {"apply": apply, "head": head, "encode": encode}.items():
        if not callable(function) and (name == "apply" or function is not None):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
    if max_length is not None:
        max_length = check_count("max_length", max_length, 1)
    axes = MeshAxes.of(mesh_axes)
    decoder = Decoder(hide_constants(weights), apply, head, encode, max_length, mesh_axes=axes)
    if encode is None:
        try:
            decoder.check_tokens_apart(context=None)
        except TokensMeet:
            raise
        except Exception:  # It may need a loop's inputs or mesh. The loop checks it again.
            pass
    return FromDecoder(decoder)
