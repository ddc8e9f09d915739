"""Running processors and a bitmask over logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32

from jaxdecode._core.arguments import check_leading, to_device
from jaxdecode._core.pytrees import pytree, replace
from jaxdecode._core.sharding import over_devices
from jaxdecode._core.stopping import is_eos
from jaxdecode.processors.bias import LogitBias
from jaxdecode.processors.catalogue import Catalogue
from jaxdecode.processors.guidance import Guidance, guide
from jaxdecode.processors.history import History, has_every_token
from jaxdecode.processors.matching import completions
from jaxdecode.processors.penalties import Penalties
from jaxdecode.processors.processor import (
    BUILT_IN,
    Processors,
    changing,
    in_order,
    is_ban,
    needs_history,
)
from jaxdecode.processors.settings import Logits, or_invalid
from jaxdecode.reductions import AxisName, Biases, Columns, Edits, Strengths, mask


@pytree
class Pipeline:
    """Checked processors in order, with all that they read.

    Attributes:
      negative_logits: taken out of the `Guidance`. They must be the first field, because
        `over_devices` shards only a pytree's first leaf along the vocabulary.
    """

    negative_logits: Float[Array, "*batch width"] | None
    processors: tuple[Any, ...]
    history: History | None
    bitmask: Int32[Array, "*batch words"] | None

    @classmethod
    def of(cls, processors: Processors, history: History | None, bitmask: Any) -> "Pipeline":
        """Checks a caller's arguments."""
        ordered, negative = in_order(processors), None
        if history is not None and not isinstance(history, History):
            raise TypeError(
                f"history must come from jd.history_init, got {type(history).__name__}."
            )
        if history is None and (need_it := [p for p in ordered if needs_history(p)]):
            raise ValueError(f"{type(need_it[0]).__name__} needs history=jd.history_init(...).")
        if ordered and isinstance(first := ordered[0], Guidance):
            if (negative := first.negative_logits) is None:
                raise ValueError("Outside a loop, Guidance needs negative_logits.")
            ordered = (replace(first, negative_logits=None), *ordered[1:])
        return cls(negative, ordered, history if ordered else None, as_bitmask(bitmask))

    @property
    def is_empty(self) -> bool:
        """Whether it leaves the logits alone."""
        return not changing(self.processors) and self.bitmask is None

    def apply(
        self, logits: Float[Array, "*batch width"], columns: Columns
    ) -> Float32[Array, "*batch width"]:
        """The logits after every processor and the bitmask, as a new array."""
        self._check(logits.shape[:-1], columns)
        logits, processors = logits.astype(jnp.float32), changing(self.processors)
        if self.negative_logits is not None:
            negative = self.negative_logits.astype(jnp.float32)
            logits, processors = (
                guide(logits, negative, processors[0].scale, columns),
                processors[1:],
            )

        def run(logits: Logits, history: History) -> Logits:
            for processor in processors:
                result = processor(logits, dataclasses.replace(history, _columns=columns))
                if jnp.shape(result) != logits.shape:
                    raise ValueError(
                        f"{type(processor).__name__} must return logits of shape {logits.shape}, "
                        f"got {jnp.shape(result)}."
                    )
                logits = result.astype(jnp.float32)
            return or_invalid(logits, has_every_token(history))

        if processors:
            logits = _map_rows(run, logits, self.history or _no_history(len(logits)))
        return (
            logits if self.bitmask is None else mask(logits, self._spread_bitmask(logits), columns)
        )

    def defer(
        self, logits: Float[Array, "*batch width"], columns: Columns
    ) -> tuple[Float[Array, "*batch width"], Edits | None]:
        """As `apply`, but returns what it can as `Edits`, which need no copy of the logits."""
        self._check(logits.shape[:-1], columns)
        history: Any = self.history
        bans = tuple(filter(is_ban, self.processors))
        edits = self._as_edits(
            [p for p in changing(self.processors) if not is_ban(p)], logits, columns
        )
        if edits is None:
            edits, bans = Edits(), ()
            logits = dataclasses.replace(self, bitmask=None).apply(logits, columns)
        bitmask = None if self.bitmask is None else self._spread_bitmask(logits)
        if bans:
            everything = jnp.full((*logits.shape[:-1], -(-columns.vocab // 32)), -1, jnp.int32)
            bitmask = _map_rows(
                functools.partial(_clear_banned, bans, columns.vocab),
                everything if bitmask is None else bitmask,
                history or _no_history(len(logits)),
            )
        if bitmask is not None:
            edits = edits._replace(bitmask=_flat(bitmask))
        return logits, edits if jax.tree.leaves(edits) else None

    def _as_edits(
        self, processors: list[Any], logits: Float[Array, "*batch width"], columns: Columns
    ) -> Edits | None:
        """These processors as edits, if they are at most a short `LogitBias` and `Penalties`."""
        edits, history = Edits(), self.history
        for each in processors:
            if type(each) is LogitBias and edits.biases is None:
                if 32 * each.values.shape[1] > columns.vocab:  # A copy would be smaller.
                    return None
                find = functools.partial(_find_biases, each, columns.vocab)
                biases = _map_rows(find, logits, history or _no_history(len(logits)))
                edits = edits._replace(biases=jax.tree.map(_flat, biases))
            elif type(each) is Penalties and edits.strengths is None and history is not None:
                if history._counts is None or history.lengths.shape != logits.shape[:-1]:
                    return None
                counts, touched = jax.tree.map(_flat, (history._counts, history._touched))
                edits = edits._replace(
                    strengths=Strengths(**vars(each)), counts=counts, touched=touched
                )
            else:
                return None
        return edits

    def _spread_bitmask(self, logits: Float[Array, "*batch width"]) -> Int32[Array, "*batch words"]:
        assert self.bitmask is not None
        shape, rank = (*logits.shape[:-1], self.bitmask.shape[-1]), self.bitmask.ndim
        return jax.lax.broadcast_in_dim(self.bitmask, shape, (*range(rank - 1), len(shape) - 1))

    def _check(self, batch: tuple[int, ...], columns: Columns) -> None:
        if self.bitmask is not None:
            check_leading("bitmask, less its last axis,", self.bitmask.shape[:-1], batch)
        if self.processors and not batch:
            raise ValueError("Processors need logits with a batch axis. Pass logits[None].")
        if self.history is not None:
            check_leading("history", self.history.lengths.shape, batch)
            if self.history._counts is not None and self.history._counts.shape[-1] < columns.vocab:
                raise ValueError(f"history_init needs vocab_size={columns.vocab} for these logits.")
        negative = self.negative_logits
        if negative is not None and negative.shape != (*batch, columns.width):
            raise ValueError(
                f"negative_logits must be shaped like the logits, got {negative.shape}."
            )
        if self.processors:
            check_batch(self.processors, batch[0])


def check_batch(processors: tuple[Any, ...], batch: int) -> None:
    """Requires each setting to be shared, or to have a value for each request."""
    for processor in (each for each in processors if type(each) in BUILT_IN):
        for name, value in vars(processor).items():
            if value is not None and not name.startswith("_") and len(value) not in (1, batch):
                raise ValueError(
                    f"{type(processor).__name__} has {len(value)} values of {name}, but the "
                    f"batch has {batch} requests."
                )


def process(
    logits: Float[Array, "*batch vocab"],
    processors: Processors = (),
    history: History | None = None,
    *,
    bitmask: ArrayLike | None = None,
    vocab_size: int | None = None,
    axis_name: AxisName = None,
) -> Float32[Array, "*batch vocab"]:
    """The logits after the processors and the bitmask, in float32, for any step to take.

    Whatever order they are given in, processors run in Transformers': guidance, bias, penalties,
    DRY, bans, a catalogue, forced tokens, and then your own. The bitmask comes last.

    Args:
      logits: `[batch, vocab]`, or with further axes for beams or draft positions.
      processors: a list of processors, whose settings are shared or per request.
      history: aligned with the leading axes of the logits.
      bitmask: the packed int32 mask of llguidance and XGrammar, `[..., ceil(vocab / 32)]`. Bit
        `i % 32` of word `i // 32` allows token `i`. Tokens past its end are forbidden.
      vocab_size: columns from here on are padding. Static.
      axis_name: the mesh axis that the vocabulary is split over, if JAX cannot tell. Static.

    Example:
      >>> jd.process(jnp.zeros(3), bitmask=[0b101])
      Array([  0., -inf,   0.], dtype=float32)
    """
    return run_pipeline(logits, Pipeline.of(processors, history, bitmask), vocab_size, axis_name)


def as_bitmask(bitmask: Any) -> Int32[Array, "*batch words"] | None:
    """Checks a bitmask. An unsigned one keeps its bits."""
    if bitmask is None:
        return None
    words = bitmask if isinstance(bitmask, jax.Array) else np.asarray(bitmask)
    is_list = isinstance(bitmask, list | tuple) and words.dtype.kind == "i"
    is_words = is_list or words.dtype in (np.int32, np.uint32)
    if not (is_words and words.ndim and words.shape[-1]):
        raise TypeError(
            f"bitmask must be int32 words of 32 tokens, got {words.dtype} of shape {words.shape}."
        )
    # A copy, since grammar libraries fill one buffer again and again.
    return to_device(words.astype(np.int32))


def stop_tokens(
    processors: tuple[Any, ...], history: History | None
) -> Int32[Array, "*batch ids"] | None:
    """The tokens that would end each row if they came next, or `None` if no processor stops."""
    stoppers = [each for each in processors if hasattr(each, "stops")]
    if not stoppers or history is None:
        return None

    def run(_: Array, history: History) -> Int32[Array, "batch ids"]:
        return jnp.concatenate([each.stops(history) for each in stoppers], axis=1)

    return _map_rows(run, history.tokens, history)


def stopping(
    processors: tuple[Any, ...], history: History | None, tokens: Int32[Array, "*batch some"]
) -> Bool[Array, "*batch some"]:
    """Whether each of these tokens would end its row, by a stop sequence or a catalogue's item."""
    stop_ids = stop_tokens(processors, history)
    stops = jnp.zeros(tokens.shape, bool) if stop_ids is None else is_eos(tokens, stop_ids)
    for catalogue in (each for each in processors if isinstance(each, Catalogue)):
        assert history is not None
        stops |= _map_rows(lambda some, own, x=catalogue: x._completes(own, some), tokens, history)  # type: ignore[misc]
    return stops


@over_devices("logits", "vocab_size", wide=("logits", "pipeline"), wide_result=True)
def run_pipeline(
    logits: Float[Array, "*batch vocab"],
    pipeline: Pipeline,
    vocab_size: int | None,
    axis_name: AxisName,
) -> Float32[Array, "*batch vocab"]:
    """`process`, on checked arguments."""
    return pipeline.apply(logits, Columns.of("logits", logits, vocab_size, axis_name))


def _map_rows(run: Callable[[Array, History], Any], rows: Array, history: History) -> Any:
    """Maps `run` over every batch axis but the first."""
    history = dataclasses.replace(history, _counts=None, _touched=None)
    if rows.ndim == 2:
        return run(rows, history)
    axes = 1, 1 if history.lengths.ndim > 1 else None
    return jax.vmap(functools.partial(_map_rows, run), axes, 1)(rows, history)


def _clear_banned(
    bans: tuple[Any, ...], vocab: int, bitmask: Int32[Array, "batch words"], history: History
) -> Int32[Array, "batch words"]:
    for each in bans:
        bitmask = each._banned(history).in_bitmask(bitmask, vocab)
    return jnp.where(has_every_token(history)[:, None], bitmask, 0)


def _find_biases(bias: LogitBias, vocab: int, _: Array, history: History) -> Biases:
    tokens = completions(history, bias.sequences)
    values = jnp.broadcast_to(bias.values, tokens.shape)
    if needs_history(bias):  # A NaN for token 0 makes a row invalid.
        is_known = has_every_token(history)[:, None]
        tokens, values = jnp.where(is_known, tokens, 0), jnp.where(is_known, values, jnp.nan)
    return jax.vmap(functools.partial(Biases.of, vocab=vocab))(tokens, values)


def _flat(rows: Array) -> Array:
    return rows.reshape(-1, rows.shape[-1])


def _no_history(batch: int) -> History:
    zeros = jnp.zeros(batch, jnp.int32)
    return History(zeros[:, None] - 1, zeros, zeros)
