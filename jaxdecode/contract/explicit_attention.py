"""`attention` for an architecture that shards explicitly. See `jaxdecode._core.explicit`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial
from jaxtyping import Array

from jaxdecode._core.explicit import automatic, retyped, specs_of, with_rows
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.marks import Attention


@pytree
class ExplicitAttention(Attention):
    """Runs each call with every axis automatic, and splits its result as its input was split.

    Attributes:
      attention: the one that is called.
      mesh: the architecture's.
      rows: those of the batch. Any others only pad it, so that the mesh can split it.
    """

    attention: Attention = static(kw_only=True)
    mesh: AbstractMesh = static(kw_only=True)
    rows: int = static(kw_only=True)

    def share(self, key: Array, value: Array, *, window: Any = None) -> Any:
        cache = self._inside(self.attention.share, (key, value), window=window)
        return Partial(ExplicitAttention._attend, self, cache)

    def previous(self, x: Array, n: int) -> Array:
        spec = tuple(specs_of(x)[0])
        found = self._inside(self.attention.previous, (x,), n=n)
        return self._outside(found, len(x), (P(*spec[:2], None, *spec[2:]),))

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, inputs: Any) -> Any:
        leaves, found = jax.tree.leaves(inputs), list[P]()
        types = specs_of(initial) + tuple(P(*tuple(spec)[2:]) for spec in specs_of(inputs))

        def typed_step(*given: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh):
                state, y = step(*retyped(given, self.mesh, types))
            found.extend(specs_of(y))
            return retyped((state, y), automatic(self.mesh))

        def scan(inputs: Any, initial: Any) -> Any:
            return self.attention.scan(typed_step, initial, inputs)

        outputs, tokens = self._inside(scan, (inputs,), initial=initial), specs_of(inputs)[0]
        specs = tuple(P(*(*tokens, None, None)[:2], *spec) for spec in found)
        return self._outside(outputs, len(leaves[0]), specs)

    def delta_rule(self, query: Array, key: Array, value: Array, log_decay: Any, beta: Any) -> Any:
        found = self._inside(self.attention.delta_rule, (query, key, value, log_decay, beta))
        return self._outside(found, len(value), specs_of(value))

    def tap(self, hidden: Array) -> Array:
        self._inside(self.attention.tap, (hidden,))
        return hidden

    def _attend(self, cache: Any, query: Array, **how: Any) -> Array:
        return self._outside(self._inside(cache, (query,), **how), len(query), specs_of(query))

    def _inside(self, function: Callable[..., Any], by_row: tuple[Any, ...], **others: Any) -> Any:
        by_row, others = retyped((by_row, others), mesh := automatic(self.mesh))
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*with_rows(by_row, self.rows), **others)

    def _outside(self, results: Any, rows: int, specs: tuple[P, ...]) -> Any:
        with jax.sharding.use_abstract_mesh(automatic(self.mesh)):
            results = with_rows(results, rows)
        return retyped(results, self.mesh, specs)


def suited(attention: Attention, rows: int) -> Attention:
    """The one for the mesh that an architecture is being called under."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return attention
    return ExplicitAttention(attention.most_tokens, attention=attention, mesh=mesh, rows=rows)
