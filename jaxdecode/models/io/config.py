"""Reading a Transformers `config.json`, refusing whatever would change the logits unseen."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a model. One that is `null` counts as absent."""

    values: Mapping[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        """A setting, or its default."""
        return default if self.values.get(name) is None else self.values[name]

    def number(self, name: str, default: float | None = None) -> float:
        """A positive number, which must be given unless it has a default."""
        value = self.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"The model's config needs a positive {name}, got {value!r}.")
        return value

    def size(self, name: str, default: int | None = None) -> int:
        """A positive integer, which must be given unless it has a default."""
        if not isinstance(value := self.number(name, default), int):
            raise ValueError(f"The model's config needs a whole number for {name}, got {value!r}.")
        return value

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """A setting of which only the default and some other values are supported."""
        if (value := self.get(name, default)) not in (default, *others):
            supported = ", ".join(dict.fromkeys(map(repr, (default, *others))))
            raise ValueError(f"{name}={value!r} is not supported. jaxdecode handles: {supported}.")
        return value

    def with_defaults(self, **defaults: Any) -> "Config":
        """The same, with these values for the settings that are absent."""
        return Config({**self.values, **{n: self.get(n, value) for n, value in defaults.items()}})

    def heads(self) -> tuple[int, int]:
        """The number of heads of queries, and that of keys and values."""
        heads = self.size("num_attention_heads")
        if heads % (groups := self.size("num_key_value_heads", heads)):
            raise ValueError(f"num_key_value_heads={groups} must divide {heads} heads.")
        return heads, groups

    def windows(self, slides: Callable[[int], bool]) -> list[int | None]:
        """Each layer's sliding window. `slides` picks the layers, unless `layer_types` does."""
        # Only an explicit null turns the window off.
        if self.values.get("sliding_window", 4096) is None:
            return [None] * len(self.layer_types("full_attention", slides))
        window, kinds = (
            self.size("sliding_window", 4096),
            self.layer_types("sliding_attention", slides),
        )
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def layer_types(self, other: str, is_other: Callable[[int], bool]) -> list[str]:
        """Each is `"full_attention"` or the other type, by `is_other` if the config has no list."""
        depth = self.size("num_hidden_layers")
        usual = [other if is_other(layer) else "full_attention" for layer in range(depth)]
        if not isinstance(kinds := self.get("layer_types", usual), list) or len(kinds) != depth:
            raise ValueError(f"layer_types must list the types of {depth} layers, got {kinds!r}.")
        return [
            Config({"layer_types": x}).choice("layer_types", "full_attention", other) for x in kinds
        ]

    def refuse_windows(self) -> None:
        """For a model that has none. Transformers' cache would heed one, and its layers not."""
        self.choice("sliding_window", None)
        for kind in self.get("layer_types", []):
            Config({"layer_types": kind}).choice("layer_types", "full_attention")
