"""Rotary position embedding (Su et al., 2021), and the ways of stretching it to longer texts."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Float64, Int32

from jaxdecode.attention import Heads
from jaxdecode.models.io.config import Config


class Rotation(NamedTuple):
    """The rotation at the new tokens' positions. A head's last numbers may be left as they are."""

    cos: Float32[Array, "batch new 1 half"]
    sin: Float32[Array, "batch new 1 half"]

    def __call__(self, x: Heads) -> Heads:
        half = self.cos.shape[3]
        a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin, rest]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Rope(NamedTuple):
    """A model's rotary settings.

    Attributes:
      frequencies: one for each pair of a head's numbers.
      attention_factor: multiplies queries and keys.
      length: how many positions YaRN was set up for, or 0.
    """

    frequencies: tuple[float, ...]
    attention_factor: float = 1.0
    length: int = 0

    @classmethod
    def of(cls, config: Config, may_be_partial: bool = False) -> "Rope":
        """From Transformers' config."""
        # Transformers 5 gathers under one name what earlier versions spread over three.
        given = config.get("rope_scaling") or config.get("rope_parameters", {})
        rope = Config({**config.values, "rope_type": given.get("type"), **given})
        kind = rope.choice("rope_type", "default", "linear", "llama3", "yarn", "proportional")
        if not may_be_partial and kind != "proportional":
            rope.choice("partial_rotary_factor", 1.0)
        rope.choice("rope_interleaved", False)
        turning = int(head_size(config) * rope.number("partial_rotary_factor", 1.0))
        size = head_size(config) if kind == "proportional" else turning
        frequencies = rope.number("rope_theta", 10000.0) ** (-np.arange(0, size, 2) / size)
        match kind:
            case "proportional":  # The frequencies are a whole head's, and the slow ones are 0.
                frequencies[turning // 2 :] = 0
                frequencies /= rope.number("factor", 1.0)
            case "linear":
                frequencies /= rope.number("factor")
            case "llama3":
                # Waves that turn often within the original context stay, and slow ones stretch.
                turns = rope.number("original_max_position_embeddings") * frequencies / (2 * np.pi)
                bounds = rope.number("low_freq_factor"), rope.number("high_freq_factor")
                frequencies *= np.interp(turns, bounds, (1 / rope.number("factor"), 1))
            case "yarn":
                return _yarn(rope, frequencies)
        return cls(tuple(frequencies.tolist()))

    def at(self, positions: Int32[Array, "batch new"]) -> Rotation:
        """Each pair of a head's numbers turns at its own frequency."""
        per_position = np.array(self.frequencies, np.float32).reshape(1, 1, 1, -1)
        angles = positions[:, :, None, None].astype(jnp.float32) * per_position
        factor = self.attention_factor
        return Rotation(jnp.cos(angles) * factor, jnp.sin(angles) * factor)


def head_size(config: Config) -> int:
    """The size of each head of attention."""
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def _yarn(rope: Config, frequencies: Float64[np.ndarray, " half"]) -> Rope:
    """YaRN (Peng et al., 2023): as Llama 3's, but it blends by the pair's index, and sharpens."""
    longest = rope.size("max_position_embeddings", 2048)
    original = rope.number("original_max_position_embeddings", longest)
    factor, pairs = rope.number("factor", longest / original), len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), rope.number("rope_theta", 1e4))

    low, high = (
        pair_that_turns(rope.number(*each)) for each in [("beta_fast", 32), ("beta_slow", 1)]
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    usual = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return Rope(
        frequencies=tuple((frequencies * (1 - stretched + stretched / factor)).tolist()),
        attention_factor=rope.number("attention_factor", usual),
        length=int(original * factor),
    )
