"""`from_decoder`: a model from an architecture alone."""

from collections.abc import Callable
from typing import Any, ClassVar

from jaxtyping import Array, Float, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.mesh import MeshAxes, program
from jaxdecode._core.pytrees import hide_constants, pytree
from jaxdecode.contract.decoder import Decoder, TokensMeet
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Pass, Prefill


class DecoderModel:
    """Meets all the public contracts, for a caller's own loop. Ours use its `Decoder` directly.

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
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        # A caller may drop any number of tokens, so sliding layers keep them all.
        request = Prefill(prompts, max_new_tokens, inputs, undo=prompts.shape[1] + max_new_tokens)
        return _call(self.decoder, "prefill", request)[::2]

    def decode(self, tokens: Int32[Array, " batch"], cache: Cache) -> tuple[Array, Cache]:
        return _call(self.decoder, "decode", tokens, cache)[::2]

    def extend(self, tokens: Int32[Array, "batch new"], cache: Cache) -> tuple[Array, Cache]:
        return _call(self.decoder, "extend", tokens, cache)[::2]

    def drop(self, cache: Cache, counts: Int32[Array, " batch"]) -> Cache:
        return _call(self.decoder, "drop", cache, counts)

    def extend_tree(self, tokens: Array, depths: Array, mask: Array, cache: Cache) -> Pass:
        return _call(self.decoder, "extend_tree", tokens, depths, mask, cache)

    def keep_path(self, cache: Cache, path: Int32[Array, "batch length"]) -> Cache:
        return _call(self.decoder, "keep_path", cache, path)


@program("method")
def _call(decoder: Decoder, method: str, *arguments: Any) -> Any:
    return getattr(decoder, method)(*arguments)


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

        attention(query, key, value, *, scale, window, softcap, bias, sinks)
        attention.share(key, value, *, window)(query, *, scale, softcap, bias, sinks)
        attention.previous(x, n)
        attention.scan(step, initial, inputs)
        attention.delta_rule(query, key, value, log_decay, beta)

    Each may be called under `lax.scan`, `jax.jit` or `jax.checkpoint`, with any sizes in any layer.

    `attention` takes and returns `[batch, new, heads, size]`, and `key` and `value` may have fewer
    heads. `scale` is `size ** -0.5` by default, and the other options are off. With `window`, a
    token sees that many positions, its own included. `softcap` turns a score into
    `softcap * tanh(score / softcap)`. `bias[heads, 2 * reach + 1]` is added to it, by the key's
    position less the query's, clipped to `-reach` to `reach`. `sinks[heads]` are scores that join
    the softmax's sum and have no value. `share` caches keys and values once, and gives a function
    that any number of layers can attend with.

    `previous` maps `[batch, new, ...]` to `[batch, new, n, ...]`: the `n` values before each token,
    oldest first, with zeros before the text. `scan` gives each token's `y`, where
    `step(state, x) -> (state, y)` takes one token of one row, and may close over weights. `initial`
    is one row's state, and `inputs` and the result are pytrees of `[batch, new, ...]`.

    `delta_rule` is such a scan, for many tokens at once. Each head has a float32 `S[key, value]`,
    which starts at 0, and a number in `log_decay[batch, new, heads]` and in `beta`. For each token,
    `S *= exp(log_decay)`, `S += outer(key, beta * (value - key @ S))`, and it gives `query @ S`.
    `query` and `key` may have fewer heads, and are neither normalised nor scaled.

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
