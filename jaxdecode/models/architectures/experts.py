"""A mixture of experts (Shazeer et al., 2017), which reads only the experts that are chosen."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.models.architectures.layers import Hidden
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights, narrowable
from jaxdecode.models.narrow import widened

_LARGEST_BLOCK = 256
_BYTES_AT_ONCE = 2**29  # Of the experts that are gathered for one product.


def _free_tokens() -> int:
    """How many tokens a device multiplies by a matrix in the time that it takes to read it."""
    return 1 if jax.default_backend() == "cpu" else 256


def chosen_count(config: Config, name: str) -> int:
    """How many experts each token takes, by this setting."""
    if (count := config.size(name)) > config.size("num_experts"):
        raise ValueError(f"{name} asks for {count} experts for each token, and there are fewer.")
    return count


def route(
    logits: Float[Array, "batch new experts"], count: int, is_renormalized: bool = True
) -> tuple[Float32[Array, "batch new count"], Int32[Array, "batch new count"]]:
    """The shares of each token's best experts, and which they are."""
    shares, chosen = lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), count)
    return shares / shares.sum(2, keepdims=True) if is_renormalized else shares, chosen


@pytree
class Experts:
    """Gated feed-forward layers. Devices share each one, as they share a dense one."""

    gate_and_up: Float[Array, "experts 2 inner width"]
    down: Float[Array, "experts width inner"]
    activation: str = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, prefix: str, activation: str) -> "Experts":
        """From two tensors for all the experts, or from three for each."""
        count, width = config.size("num_experts"), config.size("hidden_size")
        inner = config.size("moe_intermediate_size")
        first = {f"{prefix}.gate_up_proj": (count, 2 * inner, width)}
        second = {f"{prefix}.down_proj": (count, width, inner)}
        if f"{prefix}.gate_up_proj" not in weights:
            each = [f"{prefix}.{expert}.{{}}_proj.weight" for expert in range(count)]
            first = {x.format(name): (inner, width) for x in each for name in ("gate", "up")}  # type: ignore[misc]
            second = {x.format("down"): (width, inner) for x in each}  # type: ignore[misc]
        return cls(
            narrowable(weights.stacked(first, (count, 2, inner, width), split=2)),
            narrowable(weights.stacked(second, (count, width, inner), split=2)),
            activation,
        )

    def __call__(
        self,
        x: Hidden,
        shares: Float32[Array, "batch new count"],
        chosen: Int32[Array, "batch new count"],
    ) -> Hidden:
        """The weighted sum of what each token's experts give."""
        tokens, is_few = lax.collapse(x, 0, 2), chosen.size <= len(self.down)
        if not is_few and len(tokens) <= _free_tokens():
            outputs = self._all(tokens, lax.collapse(chosen, 0, 2))
        else:
            inputs = jnp.repeat(tokens, chosen.shape[2], axis=0)
            outputs = (self._one_by_one if is_few else self._in_blocks)(inputs, chosen.ravel())
        outputs = outputs.reshape(*chosen.shape, -1)
        return (outputs.astype(jnp.float32) * shares[..., None]).sum(2).astype(x.dtype)

    def _one_by_one(
        self, inputs: Float[Array, "pairs width"], experts: Int32[Array, " pairs"]
    ) -> Float[Array, "pairs width"]:
        def fused(matrices: Array, experts: Array, vectors: Array) -> Array:
            # A GPU fuses the gather into a sum of products. For a `dot` it would copy the experts.
            gathered = jax.tree.map(lambda x: x.at[experts].get(mode="promise_in_bounds"), matrices)
            chosen = gathered.astype(jnp.float32)
            return (chosen * jnp.expand_dims(vectors, range(1, chosen.ndim - 1))).sum(-1)

        def in_turn(matrices: Array, *pairs: Array) -> Array:
            # A CPU's `dot` is the faster, and one expert's copy stays in its cache.
            return lax.map(lambda x: jnp.dot(matrices[x[0]].astype(jnp.float32), x[1]), pairs)

        def times(matrices: Array, vectors: Array) -> Array:
            given = matrices, experts, vectors.astype(jnp.float32)
            return lax.platform_dependent(*given, cpu=in_turn, default=fused).astype(inputs.dtype)

        return times(self.down, self._gated(times(self.gate_and_up, inputs)))

    def _all(
        self, tokens: Float[Array, "tokens width"], chosen: Int32[Array, "tokens count"]
    ) -> Float[Array, "tokens count width"]:
        """Most experts are chosen by some token, and to gather those would take longer."""
        each = jax.vmap(self._one, in_axes=(None, 0, 0))(tokens, self.gate_and_up, self.down)
        return each[chosen, jnp.indices(chosen.shape, jnp.int32)[0]]

    def _in_blocks(
        self, inputs: Float[Array, "pairs width"], experts: Int32[Array, " pairs"]
    ) -> Float[Array, "pairs width"]:
        """Sorts the tokens by expert, and pads each expert's to whole blocks, as MegaBlocks does.

        Where `lax.ragged_dot` has no kernel, it would multiply every token by every expert.
        """
        pairs, count = len(experts), len(self.down)
        size = min(1 << (pairs // count).bit_length(), _LARGEST_BLOCK)
        blocks = (pairs + count * (size - 1)) // size
        is_own = jax.nn.one_hot(experts, count, dtype=jnp.int32)
        needed = -(-is_own.sum(0, dtype=jnp.int32) // size)
        ends = needed.cumsum()
        places = (ends - needed)[experts] * size + (is_own.cumsum(0) * is_own).max(1) - 1
        sources = (
            jnp.zeros(blocks * size, jnp.int32).at[places].set(jnp.arange(pairs, dtype=jnp.int32))
        )
        owners = jnp.searchsorted(
            ends[:-1], jnp.arange(blocks, dtype=jnp.int32), "right", method="compare_all"
        )

        def one_block(block: tuple[Float[Array, "size width"], Int32[Array, ""]]) -> Array:
            tokens, expert = block
            return self._one(tokens, self.gate_and_up[expert], self.down[expert])

        at_once = max(_BYTES_AT_ONCE // (3 * math.prod(self.down.shape[1:]) * inputs.itemsize), 1)
        given = inputs[sources].reshape(blocks, size, -1), owners
        outputs = lax.map(jax.checkpoint(one_block), given, batch_size=min(at_once, blocks))
        return lax.collapse(outputs, 0, 2)[places]

    def _one(self, tokens: Float[Array, "tokens width"], first: Array, down: Array) -> Array:
        first, down = widened(first, like=tokens), widened(down, like=tokens)
        both = jnp.einsum("tw,piw->tpi", tokens, first, precision=lax.Precision.HIGHEST)
        return jnp.einsum("ti,wi->tw", self._gated(both), down, precision=lax.Precision.HIGHEST)

    def _gated(self, both: Float[Array, "tokens 2 inner"]) -> Float[Array, "tokens inner"]:
        return ACTIVATIONS[self.activation](both[:, 0]) * both[:, 1]
