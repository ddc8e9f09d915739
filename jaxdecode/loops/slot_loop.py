"""The three loops behind one pair of calls, so that slots are written once."""

import dataclasses
from typing import Any

from jaxtyping import Array, Int32, PRNGKeyArray

from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode.loops import beam_search, generate, speculate
from jaxdecode.loops.batch_axes import Separately, batch_axes
from jaxdecode.loops.model_drafter import ModelDrafter
from jaxdecode.loops.request import Request
from jaxdecode.loops.slot_settings import Settings
from jaxdecode.loops.verifying import Options
from jaxdecode.reductions import Implementation


@pytree
class Loop:
    """A beam search if there are beams, speculation if it has options, and else sampling."""

    speculation: Options | None
    num_beams: int | None = static()
    max_prompt_length: int = static()
    max_new_tokens: int = static()
    filtered_logprobs: bool = static()
    vocab_size: int | None = static()
    implementation: Implementation | None = static()
    # Whether the model, and a draft model, have caches whose rows would not come apart.
    entangled: tuple[bool, bool] = static(default=(False, False))

    def inspect(self, model: Any, drafter: Any, prompts: Int32[Array, "1 length"]) -> "Loop":
        """The same, knowing which models must run each row as a batch of its own."""

        def is_entangled(model: Any) -> bool:
            return any(
                axis != 0 for axis in batch_axes(model, prompts, self.max_new_tokens).values()
            )

        is_model = isinstance(drafter, ModelDrafter)
        return dataclasses.replace(
            self, entangled=(is_entangled(model), is_model and is_entangled(drafter.model))
        )

    def start(
        self,
        model: Any,
        drafter: Any,
        keys: PRNGKeyArray,
        prompts: Int32[Array, "batch length"],
        settings: Settings,
        bitmask: Any,
    ) -> tuple[Any, Any]:
        """The state of some requests after their first token, and the info."""
        model, drafter = self._wrap(model, drafter)
        params, eos, budget, processors, tree = settings
        reading = self.vocab_size, self.implementation
        if self.num_beams is not None:
            sizes = self.num_beams, self.max_new_tokens, None, True
            search = beam_search.Search(
                replace(params, eos=eos, budget=budget), processors, None, *sizes, *reading
            )
            return beam_search.start(model, prompts, search, bitmask)
        fixed = self.max_new_tokens, self.filtered_logprobs, *reading
        request = Request(keys, params, eos, budget, processors, *fixed)
        if self.speculation is None:
            return generate.start(model, prompts, request, self.max_new_tokens, bitmask)
        return speculate.start(model, drafter, prompts, request, self.speculation, tree, bitmask)

    def propose(self, drafter: Any, state: Any) -> Any:
        """The drafts of a batch's next step."""
        return speculate.speculative_propose(self._wrap(None, drafter)[1], state)

    def step(
        self, model: Any, drafter: Any, state: Any, proposal: Any, bitmask: Any
    ) -> tuple[Any, Any]:
        """One step of a batch."""
        model, drafter = self._wrap(model, drafter)
        if self.num_beams is not None:
            return beam_search.beam_search_step(model, state, bitmask=bitmask)
        if self.speculation is None:
            return generate.generate_step(model, state, bitmask=bitmask)
        return speculate.speculative_step(model, drafter, state, proposal=proposal, bitmask=bitmask)

    def _wrap(self, model: Any, drafter: Any) -> tuple[Any, Any]:
        if (drafter is None) != (self.speculation is None):
            raise ValueError(
                "Pass drafter= to every call on slots that speculate, and to no other."
            )
        if self.entangled[1]:
            drafter = dataclasses.replace(drafter, model=Separately(drafter.model))
        return Separately(model) if self.entangled[0] else model, drafter
