"""What sampling, beam search and speculation have in common, and so all that a driver knows."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.axes import LARGE, Axes
from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import pytree
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.loops.options import LoopRequest
from jaxdecode.processors.history import History
from jaxdecode.reductions import vary_like

Info: TypeAlias = Any
Run: TypeAlias = Callable[["Method", Any, Int32[Array, ""]], Any]


@pytree
class State(abc.ABC):
    """A method under way. The model's cache lacks each row's newest token."""

    cache: Cache
    _request: LoopRequest
    _history: History | None

    def _stated_axes(self) -> dict[str, Axes]:
        return {"cache": LARGE, "_history": LARGE}

    @property
    @abc.abstractmethod
    def output(self) -> Any:
        """The result so far."""

    @property
    @abc.abstractmethod
    def done(self) -> Bool[Array, "batch *samples"]:
        """Whether each row has stopped."""

    @abc.abstractmethod
    def _stop(self, requests: Bool[Array, " batch"]) -> "State":
        """Ends these requests, as if their budget were spent."""

    @abc.abstractmethod
    def _news(self, before: Any, steps: int) -> dict[str, Array]:
        """The fields of a `StreamInfo`, for at most so many steps since a state, or the start."""


@pytree
class Method(abc.ABC):
    """A way to decode. It holds the weights, so that a state holds none and can be donated."""

    runner: Runner

    @abc.abstractmethod
    def init(self, request: LoopRequest, prefill: Prefill, bitmask: Any = None) -> tuple[Any, Info]:
        """Reads the prompts, and chooses each row's first token."""

    @abc.abstractmethod
    def step(self, state: Any, bitmask: Any = None, proposal: Any = None) -> tuple[Any, Info]:
        """Runs the model once."""

    @abc.abstractmethod
    def steps(self, state: Any, count: int) -> tuple[Any, Info]:
        """Exactly so many steps, and one info for them all."""

    def run(self, state: Any, most_steps: Int32[Array, ""] | None = None) -> Any:
        """Steps until every row has stopped, or so many times."""
        return until_done(lambda state: self.step(state)[0], state, most_steps)

    def propose(self, state: Any) -> Any:
        """What the next step will read besides each row's newest token, if anything."""
        return None

    def with_costs(self, state: Any, run: Run | None = None, rows: int | None = None) -> Any:
        """Times steps, if the state's choices depend on what they cost.

        `run` takes the steps, perhaps for only so many of the `rows`.
        """
        return state


def until_done(
    step: Callable[[Any], Any], state: Any, most_steps: Int32[Array, ""] | None = None
) -> Any:
    """Steps a state until every row is `done`, or until it has taken so many steps."""
    state = vary_like(state, state)
    if most_steps is None:
        return lax.while_loop(lambda state: ~state.done.all(), step, state)
    return lax.while_loop(
        lambda carry: (carry[0] < most_steps) & ~carry[1].done.all(),
        lambda carry: (carry[0] + 1, step(carry[1])),
        (jnp.int32(0), state),
    )[1]


@program(donate="state")
def take_steps(method: Method, state: Any, steps: Int32[Array, ""]) -> Any:
    """`method.run`, in place."""
    return method.run(state, steps)


def unshared(tree: Any) -> Any:
    """A copy that can be donated. `jit` may hand back the caller's own arrays, or one twice."""
    return jax.tree.map(jnp.copy, tree)
