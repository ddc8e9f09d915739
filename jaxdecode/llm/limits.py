"""How long a request may be, for a model and a cache."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxdecode._core.arguments import round_up
from jaxdecode._core.memory import free_memory, size_in_bytes
from jaxdecode._core.mesh import agreed
from jaxdecode._core.pytrees import replace
from jaxdecode.contract.decoder import Decoder
from jaxdecode.contract.door import as_runner
from jaxdecode.contract.paged_cache import pageable
from jaxdecode.drafters.interface import DRAFTS, spec_of
from jaxdecode.llm import programs
from jaxdecode.loops.method import Method
from jaxdecode.loops.options import LoopRequest
from jaxdecode.speculative.policies import is_auto

# The limit on an answer that has none. Each row's arrays have room for a whole answer, and without
# pages so has its cache.
_PAGED_NEW_TOKENS, _UNPAGED_NEW_TOKENS = 32_768, 1024
_POOLS_SHARE = 0.7  # Of the free memory.
_FEWEST_STATES = 8


class ModelShape(NamedTuple):
    """What tracing a model shows.

    Attributes:
      has_encoder: whether the answer is a text of its own.
      start: how many tokens the decoder starts from, if the prompt goes to an encoder.
      token_bytes: what its cache takes for each token, if it can be paged.
      state_bytes: what its recurrent layers take for each row.
    """

    vocab_size: int
    has_encoder: bool
    start: int | None
    token_bytes: int
    state_bytes: int


class Limits:
    """Those of one call.

    Attributes:
      method: for a search or not, with no limit on a `Decoder`. The loops count padding against
        a limit, and here each row's budget keeps it within.
      most_read: the most tokens that every model can read.
      most_padded: the same for models with caches of their own, where padding does count.
      drafter_has_cache: whether the drafter reads whole prompts, into a cache that is not paged.
    """

    def __init__(self, method: Method, max_length: int | None, cache_tokens: int | None) -> None:
        drafter = getattr(method, "drafter", None)
        spec = spec_of(drafter)  # type: ignore[arg-type]
        self.most_read = _most_read(method)
        self.method = jax.tree.map(_unlimited, method, is_leaf=lambda x: isinstance(x, Decoder))
        self.most_padded = _most_read(self.method)
        self.has_pages = isinstance(method.runner, Decoder) and method.runner.encode is None
        self.drafter_has_cache = spec.taps is not None or spec.model is not None
        self.max_length, self.cache_tokens = max_length or math.inf, cache_tokens
        self._shapes: dict[Any, ModelShape] = {}

    def of_model(self, inputs: Any) -> ModelShape:
        """For a request with inputs of these shapes."""
        leaves, structure = jax.tree.flatten(inputs)
        if (key := (structure, *(leaf.shape for leaf in leaves))) not in self._shapes:
            runner = self.method.runner
            start, (logits, hidden, cache) = programs.probe.eval_shape(runner, inputs)  # type: ignore[attr-defined]
            is_decoder = isinstance(runner, Decoder)
            paged = jax.tree.leaves(pageable(cache)) if is_decoder else []
            has_taps = hidden is not None and hidden.ndim == 3
            tap_bytes = hidden.shape[2] * hidden.dtype.itemsize if has_taps else 0
            self._shapes[key] = ModelShape(
                vocab_size=logits.shape[-1],
                has_encoder=getattr(runner, "encode", None) is not None,
                start=None if start.shape[1] == 2 else start.shape[1],
                token_bytes=tap_bytes + sum(x.size // x.shape[3] * x.dtype.itemsize for x in paged),
                state_bytes=size_in_bytes(cache.states) if is_decoder else 0,
            )
        return self._shapes[key]

    @functools.cached_property
    def pool_tokens(self) -> int:
        """The most tokens that the pool of pages may hold."""
        if self.cache_tokens is not None:
            return self.cache_tokens
        model = self.of_model(None)
        share = _POOLS_SHARE / (2 if model.state_bytes else 1)  # The rest is for states.
        return int(
            agreed(self.method, share * free_memory(self.method) / max(model.token_bytes, 1))
        )

    @property
    def saved_states(self) -> int:
        """The most recurrent states to save. They take a third as much memory as the pool may."""
        model = self.of_model(None)
        memory = self.pool_tokens * max(model.token_bytes, 1) // 3
        return model.state_bytes and max(memory // model.state_bytes, _FEWEST_STATES)

    def places_for_drafts(self, request: LoopRequest) -> int:
        """What a pass over drafts takes beyond the answer, in a cache where that counts."""
        if request.drafts is None:
            return 0
        if request.tree is not None:
            return max(request.tree.num_nodes, 2)
        return 1 + (DRAFTS if is_auto(request.drafts) else max(request.drafts.max_length, 1))

    def budget(
        self,
        tokens: Sequence[int],
        *,
        wanted: int | None,
        usual: Callable[[], int | None],
        longest: int,
        model: ModelShape,
        spare: int,
        is_paged: bool,
        holds_cache: bool,
    ) -> int:
        """The most new tokens, or a `ValueError` for a request that could never fit.

        Args:
          tokens: the prompt.
          wanted: the request's own limit, which must fit.
          usual: gives the model's own limit, which need not.
          longest: the length of the prompt, or of its negative prompt if that is longer.
          model: its shape.
          spare: from `places_for_drafts`.
          is_paged: whether the request's cache is in the pool.
          holds_cache: see `Task`.
        """
        if not tokens:
            raise ValueError("The prompt is empty. Give it a token, such as BOS.")
        start = longest if model.start is None else model.start
        # The last new token is never read, so it takes no place in a model or in its cache.
        rooms = {"the model's limit": min(self.most_read, self.most_padded - spare) + 1}
        rooms[f"max_length={self.max_length}"] = self.max_length
        if (cached := self.pool_tokens if is_paged else self.cache_tokens) is not None:
            rooms[f"cache_tokens={cached}"] = cached + 1
        limit, total = min(rooms.items(), key=lambda item: item[1])
        if longest >= total:
            raise ValueError(
                f"The prompt is too long: it has {longest} tokens, and within {limit} there is "
                f"room for {total - 1}."
            )
        if wanted is not None and start + wanted > total:
            raise ValueError(
                f"A prompt of {start} tokens is too long for max_new_tokens={wanted}: within "
                f"{limit} there is room for {total - start} new tokens."
            )
        if wanted is not None:
            return wanted
        if self.most_padded < math.inf and 2 * round_up(start) <= total:
            start = round_up(start)  # So that prompts of like lengths fit in one batch.
        return min(
            total - start, usual() or (_UNPAGED_NEW_TOKENS if holds_cache else _PAGED_NEW_TOKENS)
        )


def _unlimited(node: Any) -> Any:
    return replace(node, max_length=None) if isinstance(node, Decoder) else node


def _most_read(method: Method) -> Any:
    small = spec_of(getattr(method, "drafter", None)).model  # type: ignore[arg-type]
    runners = [method.runner] if small is None else [method.runner, as_runner(small)]
    return min(runner.max_length or math.inf for runner in runners)
