"""`from_linen` and `from_nnx`: the fastest route that is proven to give a module's own logits."""

import dataclasses
import warnings
from typing import Any, TypeAlias

import jax
from jaxtyping import Array

from jaxdecode._core.pytrees import hide_constants
from jaxdecode.contract.decoder import Decoder
from jaxdecode.contract.decoder_model import DecoderModel, FromDecoder
from jaxdecode.contract.flax.lengths import FIRST_LENGTH, Windows, find_windows, position_limit
from jaxdecode.contract.flax.module import Bound, Keywords, Logits, Module
from jaxdecode.contract.flax.step_route import stepwise
from jaxdecode.contract.flax.survey import survey
from jaxdecode.contract.forward import Forward, checked_to_be_causal
from jaxdecode.contract.marks import Attention
from jaxdecode.contract.stepwise import Stepwise
from jaxdecode.contract.token_check import with_rows

FlaxModel: TypeAlias = DecoderModel | Stepwise | Forward


def from_linen(
    module: Any,
    variables: Any,
    *,
    positions: str | None = None,
    example_inputs: Keywords | None = None,
    **arguments: Any,
) -> FlaxModel:
    """A model that gives what a causal `flax.linen` module gives on the whole text.

    It takes the fastest `route` that can be shown to do so: `"decoder"`, `"step"` or `"forward"`,
    as from `from_decoder`, `from_step` or `from_forward`. For either of the last two, a warning and
    the model's `reason` name the edit that would make it fast. The same module with new weights is
    neither checked nor compiled again.

    Args:
      module: maps `tokens[batch, length]` to `logits[batch, length, vocab]`. Self-attention with no
        mask is causal, as under `decode=True`.
      variables: its variables, such as `{"params": ...}`. A cache among them is ignored.
      positions: the name of its argument for `positions[batch, length]`, if it has one.
      example_inputs: if loops will be given `inputs=`, a dictionary like theirs. Its entries are
        passed to the module by name.
      **arguments: further constant arguments for each call, such as `deterministic=True`.

    Raises:
      ValueError: if the module is not causal.
    """
    from jaxdecode.contract.flax.linen import LinenModule

    weights = {name: tree for name, tree in variables.items() if name != "cache"}, None
    wrapped = LinenModule.of(module, arguments, positions)
    return _by_fastest_route(type(module).__name__, wrapped, weights, example_inputs)


def from_nnx(
    module: Any,
    *,
    positions: str | None = None,
    example_inputs: Keywords | None = None,
    **arguments: Any,
) -> FlaxModel:
    """A model that gives what a causal Flax NNX module gives on the whole text.

    It takes a copy of the module, in evaluation mode. The arguments and the result are as in
    `from_linen`.
    """
    from jaxdecode.contract.flax import nnx

    graph, weights = nnx.split(module)
    wrapped = nnx.NNXModule.of(graph, arguments, positions)
    return _by_fastest_route(type(module).__name__, wrapped, weights, example_inputs)


def _by_fastest_route(name: str, module: Module, weights: Any, inputs: Any) -> FlaxModel:
    shapes, structure = jax.tree.flatten(with_rows(inputs, 1))
    bound = Bound(hide_constants(weights), module, (structure, tuple(shapes)))
    try:
        found = survey(bound)
    except Exception as error:
        error.add_note(
            f"{name} was called on tokens [batch, length]. Name its argument for positions with "
            "positions=, give per-request ones in example_inputs=, and any others by keyword."
        )
        raise
    module = dataclasses.replace(module, as_trained=found.as_trained)
    bound = dataclasses.replace(bound, module=module, layers=found.layers)
    windows, limit = Windows((), 0, None, None), None
    if found.reads_texts:
        windows = find_windows(bound, FIRST_LENGTH)
        limits = position_limit(bound, windows.length), windows.max_length
        limit = min(filter(None, limits), default=None)
    if (reason := found.obstacle or windows.obstacle) is None:
        apply = _OnOurAttention(windows)
        return FromDecoder(Decoder(bound, apply, max_length=limit, is_proven=True))
    model: Stepwise | Forward
    if found.can_step and not windows.obstacle and not windows.by_layer:
        model, how = stepwise(bound, reason, limit), "a token at a time, even in a prompt"
    else:
        model = checked_to_be_causal(Forward(bound, Bound.forward, limit, reason), inputs)
        how = "the whole text at each step"
    warnings.warn(f"{name} is exact but slow: it reads {how}, because {reason}.", stacklevel=3)
    return model


@dataclasses.dataclass(frozen=True)
class _OnOurAttention:
    """A module's `apply`. Equal ones share their compiled programs."""

    windows: Windows

    def __call__(
        self,
        bound: Bound,
        tokens: Array,
        positions: Array,
        attention: Attention,
        inputs: Any = None,
    ) -> Logits:
        windows = self.windows
        if attention.most_tokens > windows.length and windows.max_length is None:
            windows = find_windows(bound, 1 << (attention.most_tokens - 1).bit_length())
        if windows.obstacle:
            raise ValueError(
                f"In a text of over {self.windows.length} tokens, {windows.obstacle}, or use "
                "jd.from_forward."
            )
        return bound.on_our_attention(tokens, positions, attention, inputs, dict(windows.by_layer))
