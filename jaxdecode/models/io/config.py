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
