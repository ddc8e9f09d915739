"""A Linen or NNX module behind one interface, with hooks on Flax's attention and embeddings."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.pytrees import pytree, reveal_constants, static
from jaxdecode.attention import Heads
from jaxdecode.contract.marks import Attention
from jaxdecode.contract.protocols import Cache

Keywords: TypeAlias = dict[str, Any]
Logits: TypeAlias = Float[Array, "batch length vocab"]
Mask: TypeAlias = Bool[Array, "#batch #heads length length"]


class AttentionCall(NamedTuple):
    """One call of a layer's `attention_fn`.

    Attributes:
      layer: the layer's path in the module.
      mask: the one that the module gave.
      is_causal: whether the module asked for a causal mask on top of that.
      obstacle: why our attention cannot take its place, if it cannot.
      run: runs the layer's own function with a mask.
    """

    layer: str
    query: Heads
    key: Heads
    value: Heads
    mask: Any
    is_causal: bool
    obstacle: str | None
    run: Callable[[Heads, Heads, Heads, Any], Heads]

    def whole_mask(self) -> Mask:
        """For self-attention. With no mask it is causal, as it is under Flax's `decode=True`."""
        length = self.query.shape[-3]
        mask = jnp.ones((), bool) if self.mask is None else jnp.asarray(self.mask, bool)
        mask = jnp.expand_dims(mask, range(self.query.ndim - mask.ndim))
        mask = jnp.broadcast_to(mask, (*mask.shape[:-2], length, length))
        return jnp.tril(mask) if self.is_causal or self.mask is None else mask

    def as_written(self) -> Heads:
        """What the layer would give with no hook."""
        return self.run(
            self.query, self.key, self.value, self.whole_mask() if self.is_causal else self.mask
        )


class Hooks(NamedTuple):
    """What stands in for each attention, and what is told of each embedding's size and ids."""

    attend: Callable[[AttentionCall], Heads]
    embed: Callable[[int, Int32[Array, "..."]], Any] = lambda size, ids: None


# Unlike a plain context variable, this is part of the key of `jit`'s cache. So a layer under its
# own `jit` is traced again for other hooks.
hooks_in_use = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Module(abc.ABC):
    """A module's structure and constant arguments, without its weights.

    Equal ones share their checks and their compiled programs. `weights` is always a pair: the
    parameters, and what the module's own state starts from.

    Attributes:
      identity: tells apart those whose structure or arguments cannot be compared.
      structure: a Linen module, or an NNX graph.
      arguments: the names and values of its constant arguments.
      positions: the name of its argument for positions.
      as_trained: whether `read` turns every `decode` flag off. Many modules build masks only then.
    """

    identity: object
    structure: Any = dataclasses.field(hash=False)
    arguments: tuple[tuple[str, Any], ...] = dataclasses.field(hash=False)
    positions: str | None
    as_trained: bool = True

    @classmethod
    def of(cls, structure: Any, arguments: Keywords, positions: str | None) -> "Module":
        """From the arguments of `from_linen` or `from_nnx`."""
        items, identity = tuple(sorted(arguments.items())), None
        try:
            hash((structure, items))
        except TypeError:
            identity = object()
        return cls(identity, structure, items, positions)

    def read(
        self, weights: Any, tokens: Array, positions: Array, inputs: Any, hooks: Hooks
    ) -> tuple[Logits, bool]:
        """The logits of a whole text, with no cache, and whether it changed a state of its own."""
        keywords = self.keywords(positions, inputs)
        if self.as_trained and "decode" in keywords:
            keywords["decode"] = False
        with hooks_in_use(hooks):
            return self._read(weights, tokens, keywords)

    def keywords(self, positions: Int32[Array, "batch length"], inputs: Any) -> Keywords:
        """All that the module is called with but the tokens."""
        if not isinstance(inputs, dict | None):
            raise TypeError(
                "For a Flax module, inputs must be a dictionary of its arguments, by name."
            )
        named = {} if self.positions is None else {self.positions: positions}
        return dict(self.arguments) | (inputs or {}) | named

    @abc.abstractmethod
    def init_cache(self, weights: Any, max_length: int, inputs: Any) -> Cache:
        """Flax's own cache, for a batch of one."""

    @abc.abstractmethod
    def step(
        self, weights: Any, token: Array, keywords: Keywords, cache: Cache
    ) -> tuple[Logits, Cache]:
        """Reads one token into that cache."""

    @abc.abstractmethod
    def _read(self, weights: Any, tokens: Array, keywords: Keywords) -> tuple[Logits, bool]: ...


@pytree
class Bound:
    """A module with its weights.

    Attributes:
      weights: see `Module` and `hide_constants`.
      input_shapes: the structure of a loop's `inputs=`, and the shapes of its arrays.
      layers: the paths of its layers of self-attention, once they are known.
    """

    weights: Any
    module: Module = static()
    input_shapes: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] = static()
    layers: tuple[str, ...] = static(default=())

    @property
    def example_inputs(self) -> Any:
        """The shapes of a loop's `inputs=`."""
        return jax.tree.unflatten(*self.input_shapes)

    def read(
        self, tokens: Array, positions: Array, inputs: Any, hooks: Hooks
    ) -> tuple[Logits, bool]:
        """See `Module`."""
        return self.module.read(reveal_constants(self.weights), tokens, positions, inputs, hooks)

    def forward(self, tokens: Int32[Array, "batch length"], inputs: Any = None) -> Logits:
        """The module's own logits for whole texts, which every route must give."""

        def attend(call: AttentionCall) -> Heads:
            if call.layer not in self.layers:
                return call.as_written()
            return call.run(call.query, call.key, call.value, call.whole_mask())

        return self.read(tokens, jnp.indices(tokens.shape, jnp.int32)[1], inputs, Hooks(attend))[0]

    def on_our_attention(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
        inputs: Any,
        windows: Mapping[str, int],
    ) -> Logits:
        """The module as an architecture for `from_decoder`."""

        def attend(call: AttentionCall) -> Heads:
            if call.layer not in self.layers:
                return call.as_written()
            return attention(call.query, call.key, call.value, window=windows.get(call.layer))

        return self.read(tokens, positions, inputs, Hooks(attend))[0]


def obstacle(is_stock: bool, options: Keywords) -> str | None:
    """`AttentionCall.obstacle`, from the keyword arguments of an `attention_fn`."""
    if not is_stock:
        return (
            "it has an attention function of its own. Write it for jd.from_decoder, and call the "
            "attention that you are given there"
        )
    return None if options["deterministic"] else "its attention has dropout on. Turn that off"
