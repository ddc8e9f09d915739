"""A queue of calls to the device, and the arrays that pass from one to the next."""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxdecode._core.arguments import to_device
from jaxdecode._core.memory import if_it_fits
from jaxdecode._core.mesh import mesh_of
from jaxdecode._core.tuning import NO_TUNING
from jaxdecode._core.unread import read_all
from jaxdecode.loops.method import Method

Result: TypeAlias = Callable[[], Any]  # Waits for a call, and gives what the host is to read.


class _Program(NamedTuple):
    """Its executable, the names of the `arrays` that it takes, and the shapes that it leaves.

    `key` holds all that it was compiled for, except JAX's settings.
    """

    compiled: Future[Any]
    names: list[str]
    leaves: dict[str, Any]
    key: Any


@jax.tree_util.register_static
class _Earlier:
    """The programs of earlier jobs. Asking JAX for them again takes each job some 10 ms."""

    def __init__(self) -> None:
        self.programs: dict[Any, _Program] = {}


@jax.jit
def _earlier() -> _Earlier:
    """The programs that were compiled under JAX's present settings, such as its precision.

    `jit` traces this anew only when a setting changes, or after `jax.clear_caches`. Until then
    every call gets the very object that the first one made.
    """
    return _Earlier()


class Device:
    """Runs programs in order on a thread, so that the host prepares one while the last is running.

    JAX's own asynchronous dispatch is not enough: on a GPU, a call with a loop in it blocks.

    New programs compile side by side, while the caller goes on to trace the next from shapes. Calls
    are held back until a result is wanted, since XLA can crash if cuDNN runs while it compiles.
    Any weights that are `Unread` are loaded during that wait.

    Attributes:
      arrays: what the programs have left, by name. Read or change them only after `wait`.
      is_first: whether no earlier job had these sizes. If one had, its programs are known to fit.
    """

    def __init__(self, method: Method, is_first: bool, is_tuned: bool) -> None:
        self.is_first, self._options = is_first, None if is_tuned else NO_TUNING
        self.arrays: dict[str, Any] = {"pool": {}, "saved": {}}
        self.arrays |= {"prompts_read": None, "proposal": None, "taps": None}
        self.method, self._is_sharded = method, mesh_of(method) is not None
        self._programs: dict[Any, _Program] = {}
        self._earlier: dict[Any, _Program] = _earlier.eval_shape().programs
        places = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(method))
        self._method_key = _types(method), is_tuned, *places
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="jaxdecode")
        self._compilers = ThreadPoolExecutor(thread_name_prefix="jaxdecode-compiler")
        self._last: Future[Any] = self._worker.submit(lambda: None)
        self._hold: Future[None] | None = None
        self._shapes: dict[str, Any] = {}  # During a hold, what `arrays` will be after it.

    def call(self, program: Any, static: dict[str, Any], **given: Any) -> Result:
        """Queues one of `programs`. Its other arguments are the method and `arrays`."""
        found = self.prepare(program, static, **(given := to_device(given)))
        self._shapes |= found.leaves
        self._last = queued = self._worker.submit(self._run, self._last, found, given)
        # On a mesh, the layouts of a program's results are known only once it is compiled.
        if self._is_sharded or not self.is_first:
            self._release()

        def result() -> Any:
            self._release()
            return queued.result()

        return result

    def prepare(self, program: Any, static: dict[str, Any], **given: Any) -> _Program:
        """Starts to compile for a later `call`."""
        signature = program, *static.values(), *(leaf.shape for leaf in jax.tree.leaves(given))
        if signature not in self._programs:
            if self._hold is None:
                self.wait()
                self._shapes = dict(self.arrays)
                self._hold = self._last = Future()
            names = [name for name in inspect.signature(program).parameters if name in self._shapes]
            kept, given = {name: self._shapes[name] for name in names}, to_device(given)
            key = signature, self._method_key, _types((kept, given))
            if self.is_first or (found := self._earlier.get(key)) is None:
                kept = kept if self._is_sharded else jax.tree.map(_shape, kept)
                # Tracing is done on the caller's thread, where the caller's JAX settings hold.
                lowered = program.lower(method=self.method, **kept, **given, **static)
                compiled = self._compilers.submit(self._compile, lowered)
                found = _Program(compiled, names, lowered.out_info[0], key)
            self._programs[signature] = found
        return self._programs[signature]

    def wait(self) -> None:
        """Returns once every call has been made, or raises the first one's error."""
        self._release()
        self._last.result()

    def close(self) -> None:
        """Ends the threads, once they have made the calls that are queued and not held back."""
        if self._hold is not None:
            self._hold.cancel()
        self._compilers.shutdown(cancel_futures=True)
        self._worker.shutdown()

    @functools.cached_property
    def _loaded(self) -> Method:
        return read_all(self.method)

    def _compile(self, lowered: Any) -> Any:
        compiled = lowered.compile(self._options)
        return if_it_fits(compiled) if self.is_first else compiled

    def _release(self) -> None:
        if self._hold is not None:
            self.method = self._loaded
            for each in self._programs.values():
                each.compiled.result()
                self._earlier[each.key] = each
            self._hold.set_result(None)
            self._hold = None

    def _run(self, before: Future[Any], program: _Program, given: Any) -> Any:
        before.result()
        compiled, own = program.compiled.result(), {x: self.arrays[x] for x in program.names}
        # One program may leave an array in another layout than the next takes.
        if self._is_sharded:
            layouts = compiled.input_shardings[1]
            own = {name: jax.device_put(each, layouts[name]) for name, each in own.items()}
        kept, result = compiled(method=self.method, **own, **given)
        self.arrays |= kept
        return result


def _types(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(jax.typeof, leaves)


def _shape(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)
