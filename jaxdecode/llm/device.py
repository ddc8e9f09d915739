"""A queue of calls to the device, and the arrays that pass from one to the next."""

import inspect
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jaxdecode._core.arguments import to_device
from jaxdecode._core.memory import if_it_fits
from jaxdecode._core.mesh import mesh_of
from jaxdecode.loops.method import Method


class Device:
    """Runs programs in order on a thread, so that the host prepares one while the last is running.

    JAX's own asynchronous dispatch is not enough: on a GPU, a call with a loop in it blocks.

    Attributes:
      arrays: what the programs have left, by name. Read them only after `wait`.
      is_first: whether no earlier job had these sizes. If one had, JAX still has the programs, and
        they are known to fit. Checking that takes longer than a short job does.
    """

    def __init__(self, method: Method, is_first: bool) -> None:
        self.is_first = is_first
        self.arrays: dict[str, Any] = {"pool": {}, "saved": {}}
        self.arrays |= {"prompts_read": None, "proposal": None, "taps": None}
        self.method, self._is_sharded = method, mesh_of(method) is not None
        self._compiled: dict[Any, tuple[Any, list[str]]] = {}
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="jaxdecode")
        self._last: Future[Any] = self._worker.submit(lambda: None)

    def call(self, program: Any, static: dict[str, Any], **given: Any) -> Future[Any]:
        """Queues one of `programs`. Its other arguments are the method and `arrays`."""
        given = to_device(given)
        if (signature := _signature(program, static, given)) not in self._compiled:
            self.compile(program, [(static, given)])
        self._last = self._worker.submit(self._run, self._last, *self._compiled[signature], given)
        return self._last

    def compile(self, program: Any, calls: Sequence[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        """Compiles side by side for these pairs of `call`'s static and other arguments."""
        self.wait()
        names = [name for name in inspect.signature(program).parameters if name in self.arrays]
        compiling = {}
        with ThreadPoolExecutor() as compilers:
            for static, given in calls:
                # Tracing is done on the caller's thread, where the caller's JAX settings hold.
                lowered = program.lower(**self._arguments(names, to_device(given)), **static)
                compiling[_signature(program, static, given)] = compilers.submit(lowered.compile)
        for signature, each in compiling.items():
            compiled = if_it_fits(each.result()) if self.is_first else each.result()
            self._compiled[signature] = compiled, names

    def wait(self) -> None:
        """Returns once every call has been made, or raises the first one's error."""
        self._last.result()

    def close(self) -> None:
        """Ends the thread, once it has made the calls that are queued."""
        self._worker.shutdown()

    def _arguments(self, names: list[str], given: dict[str, Any]) -> dict[str, Any]:
        return {"method": self.method} | {name: self.arrays[name] for name in names} | given

    def _run(self, before: Future[Any], compiled: Any, names: list[str], given: Any) -> Any:
        before.result()
        arguments = self._arguments(names, given)
        # One program may leave an array in another layout than the next takes.
        if self._is_sharded:
            layouts = compiled.input_shardings[1]
            arguments |= {name: jax.device_put(arguments[name], layouts[name]) for name in names}
        kept, result = compiled(**arguments)
        self.arrays |= kept
        return result


def _signature(program: Any, static: dict[str, Any], given: dict[str, Any]) -> tuple[Any, ...]:
    return program, *static.values(), *(leaf.shape for leaf in jax.tree.leaves(given))
