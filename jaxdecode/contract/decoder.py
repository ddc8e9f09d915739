"""Running an architecture that calls our attention, on our own cache."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core import explicit
from jaxdecode._core.arguments import check_scores
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.mesh import MeshAxes, by_rows
from jaxdecode._core.prompts import pad_on_the_right
from jaxdecode._core.pytrees import pytree, reveal_constants, static
from jaxdecode.contract import token_check, tracing
from jaxdecode.contract.decoder_cache import DecoderCache, Layers
from jaxdecode.contract.explicit_attention import suited
from jaxdecode.contract.layer_caches import Places
from jaxdecode.contract.marks import Attention
from jaxdecode.contract.meetings import Kind, Meeting
from jaxdecode.contract.runner import Pass, Prefill, Runner, check_fits
from jaxdecode.contract.trials import once_per_shapes


class TokensMeet(ValueError):
    """An architecture's tokens meet outside attention."""


class _Taps(NamedTuple):
    """The arguments of `with_taps`."""

    layers: tuple[int, ...] | None
    then_last: bool


@pytree
class Decoder(Runner, explicit.HoldsFunctions):
    """The arguments of `from_decoder`, as a `Runner`.

    Attributes:
      output_matrix: gives the matrix that is all that `head` applies, or `None` if it does more.
      is_proven: whether its tokens are known to meet only in attention. If not, that is checked.
    """

    weights: Any
    apply: Callable[..., Array] = static()
    head: Callable[[Any, Array], Array] | None = static(default=None)
    encode: Callable[[Any, Array, Any], tuple[Array, Any]] | None = static(default=None)
    max_length: int | None = static(default=None)
    vocabulary: str | None = static(default=None)
    taps: _Taps | None = static(default=None)
    output_matrix: Callable[[Any], Array | None] | None = static(default=None)
    is_proven: bool = static(default=False)
    shardings: explicit.Shardings | None = static(default=None)
    mesh_axes: MeshAxes = dataclasses.field(default_factory=MeshAxes)

    def prefill(self, request: Prefill) -> Pass:
        logits, hidden, cache = request.read or self._read_prompts(request)
        if request.copies is not None:
            cache = cache.branch(request.copies, request.room)
        each_row = functools.partial(jnp.repeat, repeats=request.copies or 1, axis=0)
        return Pass(each_row(logits), jax.tree.map(each_row, hidden), cache)

    def read_pieces(
        self,
        tokens: Int32[Array, "rows new"],
        cache: DecoderCache,
        follows: Int32[Array, " rows"],
        ends: Int32[Array, " some"],
    ) -> Pass:
        """Reads rows that are padded with -1, and gives what follows the last token of some.

        Taps are given for every token of every row.
        """
        counts = (tokens >= 0).sum(1, dtype=jnp.int32)
        result = self._read(tokens, cache, counts=counts, follows=follows)
        last = jnp.maximum(counts[ends] - 1, 0)
        output, hidden = result.output[ends, last], self._hidden(result)
        if hidden is not None and not self.taps:
            hidden = hidden[ends, last]
        output, hidden, layers = lax.optimization_barrier((output, hidden, result.layers))
        return Pass(self.logits(output[:, None])[:, 0], hidden, cache.append(layers, counts))

    def _read_prompts(self, request: Prefill) -> Pass:
        if self.taps and request.resume is not None:  # The cache has no earlier turn's taps.
            request = dataclasses.replace(request, resume=None, width=None)
        tokens, context = self._start(request, f"max_new_tokens={request.room}")
        room = tokens.shape[1] + (request.room if request.copies is None else 0)
        if request.resume is None or self.encode is not None:
            tokens = tokens if self.encode is not None else tokens[:, : request.width]
            counts = (tokens >= 0).sum(1, dtype=jnp.int32)
            result = self._read_afresh(tokens, context)
            cache = DecoderCache.of(
                result.layers, counts, context, self.mesh_axes, room, request.undo
            )
            cache = cache.keeping_states(request.undo) if request.undoes_steps else cache
        else:
            old, kept = request.resume
            offsets = jnp.arange(request.width or tokens.shape[1], dtype=jnp.int32)[None]
            tokens = jnp.take_along_axis(tokens, kept[:, None] + offsets, axis=1, fill_value=-1)
            counts = (tokens >= 0).sum(1, dtype=jnp.int32)
            old = dataclasses.replace(old, lengths=kept, context=context)
            result = self._read(tokens, old, counts=counts)
            cache = old.append(result.layers, counts)

        def at_last(array: Array) -> Array:
            return get_in_rows(array, jnp.maximum(counts - 1, 0)[:, None], 0)

        logits = self.logits(jax.tree.map(at_last, result.output))[:, 0]
        hidden = self._hidden(result)
        if hidden is not None and not self.taps:
            hidden = at_last(hidden)[:, 0]
        return Pass(logits, hidden, cache)

    def decoder_prompts(self, request: Prefill) -> Int32[Array, "batch length"]:
        return self._encode(request)[0]

    def decode(
        self,
        tokens: Int32[Array, " rows"],
        cache: DecoderCache,
        done: Bool[Array, " rows"] | None = None,
    ) -> Pass:
        counts = jnp.ones_like(cache.lengths) if done is None else (~done).astype(jnp.int32)
        logits, hidden, new = self._read_chain(tokens[:, None], cache)
        hidden = None if hidden is None else hidden[:, 0]
        return Pass(logits[:, 0], hidden, cache.append(new, counts))

    def extend(self, tokens: Int32[Array, "rows new"], cache: DecoderCache) -> Pass:
        logits, hidden, new = self._read_chain(tokens, cache)
        return Pass(
            logits, hidden, cache.extend(new, jnp.full_like(cache.lengths, tokens.shape[1]))
        )

    def drop(self, cache: DecoderCache, counts: Int32[Array, " rows"]) -> DecoderCache:
        return cache.drop(counts)

    def extend_tree(self, tokens: Array, depths: Array, mask: Array, cache: DecoderCache) -> Pass:
        result = self._read(tokens, cache, depths, mask=mask)
        cache = dataclasses.replace(cache, tree=result.layers)
        return Pass(self.logits(result.output), self._hidden(result), cache)

    def keep_path(self, cache: DecoderCache, path: Int32[Array, "rows length"]) -> DecoderCache:
        return cache.keep_path(path)

    def reorder(self, cache: DecoderCache, parents: Int32[Array, "batch copies"]) -> DecoderCache:
        return cache.reorder(parents)

    def with_taps(self, layers: tuple[int, ...] | None, then_last: bool = False) -> Runner:
        return dataclasses.replace(self, taps=_Taps(layers, then_last))

    def teacher_forced(
        self, request: Prefill, tokens: Int32[Array, "rows length"]
    ) -> Float[Array, "rows length width"]:
        """What `head` would get before each of the tokens that follow the prompts."""
        prompts, context = self._start(request, f"continuations of {request.room}")
        counts = (prompts >= 0).sum(1, dtype=jnp.int32)
        last = jnp.maximum(counts - 1, 0)[:, None]
        if (copies := request.copies or 1) == 1:
            text = pad_on_the_right(jnp.concatenate([prompts, tokens[:, :-1]], axis=1))
            places = last + jnp.indices(tokens.shape, jnp.int32)[1]
            return get_in_rows(self._read_afresh(text, context).output, places, 0)
        # A prompt is read once, and all its samples attend to its keys and values.
        result = self._read_afresh(prompts, context)
        first = jnp.repeat(get_in_rows(result.output, last, 0), copies, axis=0)
        if tokens.shape[1] == 1:
            return first
        cache = DecoderCache.of(result.layers, counts, context, self.mesh_axes, prompts.shape[1])
        counts = jnp.full(len(tokens), tokens.shape[1] - 1, jnp.int32)
        later = self._read(tokens[:, :-1], cache.branch(copies, room=1), counts=counts).output
        return jnp.concatenate([first, later], axis=1)

    def _start(self, request: Prefill, more: str) -> tuple[Int32[Array, "batch length"], Any]:
        """The decoder's prompts and the context, if the request fits. `more` names its room."""
        if self.encode is not None:  # An encoder has the same limit.
            check_fits(request.prompts.shape[1], 1, self.max_length, more)
        tokens, context = self._encode(request)
        check_fits(tokens.shape[1], request.room, self.max_length, more)
        _check_arity(self.apply, has_context=context is not None)
        self.check_tokens_apart(context)
        return tokens, context

    def check_tokens_apart(self, context: Any) -> None:
        """Refuses an architecture that a cache would get wrong."""
        if not self.is_proven and (
            meeting := _first_meeting(self, token_check.with_rows(context, 1))
        ):
            fix = (
                "Use the `positions` that it is given"
                if meeting.kind is Kind.COUNTS
                else "Tokens may meet only in the `attention` that it is given: for a convolution "
                "use attention.previous, and for a recurrence attention.scan"
            )
            raise TokensMeet(
                f"from_decoder cannot cache this model: {meeting}. {fix}. Or use jd.from_step, "
                "with a state of your own, or jd.from_forward, which takes any causal function."
            )

    def _encode(self, request: Prefill) -> tuple[Int32[Array, "batch length"], Any]:
        prompts, inputs = jax.tree.map(by_rows, (request.prompts, request.inputs))
        if self.encode is None:
            return prompts, inputs

        def encode(decoder: Any, *given: Any) -> Any:
            return decoder.encode(reveal_constants(decoder.weights), *given)

        return explicit.on_rows(encode, self, prompts, inputs)

    def _read_afresh(self, tokens: Int32[Array, "batch length"], context: Any) -> tracing.Result:
        counts = (tokens >= 0).sum(1, dtype=jnp.int32)
        places = Places(jnp.indices(tokens.shape, jnp.int32)[1], counts=counts)
        return self._run(tokens, context, {}, places, most_tokens=tokens.shape[1])

    def _read_chain(self, tokens: Int32[Array, "rows new"], cache: DecoderCache) -> Pass:
        """In the place of a cache, it gives the new tokens that are to be appended."""
        result = self._read(tokens, cache)
        # The write must wait for the last layer's read, or XLA would copy the cache to allow both.
        output, layers = lax.optimization_barrier((result.output, result.layers))
        return Pass(self.logits(output), self._hidden(result), layers)

    def _read(
        self,
        tokens: Int32[Array, "rows new"],
        cache: DecoderCache,
        depths: Int32[Array, "rows new"] | None = None,
        **places: Array,
    ) -> tracing.Result:
        """Runs the architecture after the cache, which it leaves as it is. See `Places`."""
        depths = jnp.indices(tokens.shape, jnp.int32)[1] if depths is None else depths
        result = self._run(
            # A prompt's rows go side by side, so that they share its context.
            tokens.reshape(cache.batch, -1),
            cache.context,
            cache.layers,
            cache.places(depths)._replace(**places),
            most_tokens=cache.most_tokens + tokens.shape[1],
        )
        by_row = jax.tree.map(lambda x: x.reshape(*tokens.shape, -1), result._replace(layers={}))
        return by_row._replace(layers=result.layers)

    def _run(
        self,
        tokens: Int32[Array, "batch new"],
        context: Any,
        layers: Layers,
        places: Places,
        most_tokens: int,
    ) -> tracing.Result:
        def apply(arguments: Any) -> Array:
            decoder, tokens, positions, context = arguments
            output = decoder._apply(tokens, positions, Attention(most_tokens), context)
            return by_rows(output) if self.head else output

        # Padding may lie past the end of a table of positions, and a NaN from there would spread.
        positions = jnp.where(tokens < 0, 0, places.positions.reshape(tokens.shape))
        arguments = self, by_rows(jnp.maximum(tokens, 0)), by_rows(positions), context
        return tracing.run(apply, arguments, layers, places)

    def _apply(
        self, tokens: Array, positions: Array, attention: Attention, context: Any
    ) -> Float[Array, "batch new width"]:
        def apply(decoder: Decoder, given: Array, positions: Array, *more: Any) -> Array:
            weights, suitable = reveal_constants(decoder.weights), suited(attention, len(tokens))
            output = self.apply(weights, given, positions, suitable, *more)
            if getattr(output, "shape", ())[:-1] != given.shape:
                raise ValueError(
                    "apply must return one array of shape [batch, new, width]. For tokens of "
                    f"shape {given.shape} it gave {jax.tree.map(jnp.shape, output)}."
                )
            return output

        more = () if context is None else (context,)
        return explicit.on_rows(apply, self, tokens, positions, *more)

    def logits(self, output: Float[Array, "rows new width"]) -> Float[Array, "rows new vocab"]:
        """From what `apply` returned."""
        if self.head is None:
            check_scores("The logits from apply", output, None)
            return output
        logits = explicit.on_rows(lambda d, x: d.head(reveal_constants(d.weights), x), self, output)
        check_scores("The logits from head", logits, None)
        if logits.shape[:-1] != output.shape[:-1]:
            raise ValueError(
                f"head must map [batch, new, width] to [batch, new, vocab], got {logits.shape} "
                f"from {output.shape}."
            )
        return logits

    def _hidden(self, result: tracing.Result) -> Float[Array, "rows new width"] | None:
        """The taps, or the last hidden state.

        An `apply` with no `head` returns logits, so there it is the input of the last matrix
        product. Only drafters read it, and so a wrong guess could change no token.
        """
        last = result.last_operand if self.head is None else result.output
        if not self.taps or last is None:
            return last
        depth, layers = len(result.taps), self.taps.layers
        if layers is None:
            layers = (min(2, depth), depth // 2, max(depth - 3, 0)) if depth else (0,)
        if unknown := [layer for layer in layers if not -depth - 1 <= layer <= depth]:
            raise ValueError(
                f"The drafter reads the input of layer {unknown[0]}, and the model marks only "
                f"{depth} layers with attention.tap. Use a drafter that was trained for this model."
            )
        states = [[*result.taps, last][layer].astype(last.dtype) for layer in layers]
        return jnp.concatenate([*states, last] if self.taps.then_last else states, axis=2)


@once_per_shapes
def _first_meeting(decoder: Decoder, context: Any) -> Meeting | None:
    def logits(decoder: Decoder, *given: Any) -> Float[Array, "batch new vocab"]:
        return decoder.logits(decoder._apply(*given))

    sizes = token_check.Sizes.of(logits, decoder, context)
    return next(iter(token_check.meetings_outside_attention(logits, decoder, context, sizes)), None)


def _check_arity(apply: Callable[..., Array], has_context: bool) -> None:
    try:
        inspect.signature(apply).bind(*[None] * (4 + has_context))
    except TypeError as error:
        raise TypeError(
            "The model's `apply` must take (weights, tokens, positions, attention), and a fifth "
            "argument exactly when there are inputs= or an encoder's context. Here there are "
            f"{'some' if has_context else 'none'}: {error}."
        ) from None
