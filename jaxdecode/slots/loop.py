"""The three loops behind one pair of calls, so that slots are written once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32, PRNGKeyArray

from jaxdecode._core.arguments import to_device
from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode.contract.door import as_runner
from jaxdecode.contract.runner import Prefill, Resume, Runner
from jaxdecode.drafters.draft_model import ModelDrafter, draft_prefill
from jaxdecode.loops import beam_search, generate, speculative_generate
from jaxdecode.loops import output as outputs
from jaxdecode.loops.request import Request
from jaxdecode.loops.target_pass import Options
from jaxdecode.reductions import Implementation
from jaxdecode.slots.settings import Settings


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

    def check(self, model: Any, drafter: Any) -> tuple[Runner, Any]:
        """The user's model and drafter, as the loops take them."""
        if (drafter is None) != (self.speculation is None):
            raise ValueError(
                "Pass drafter= to every call on slots that speculate, and to no other."
            )
        if drafter is None:
            return as_runner(model), None
        return speculative_generate.as_models(model, drafter)

    def prefill(self, prompts: Int32[Array, "batch length"], inputs: Any) -> Prefill:
        """What the model is to read for some requests."""
        return Prefill(prompts, room=self.max_new_tokens, inputs=inputs, copies=self.num_beams)

    def with_rows_apart(self, runner: Runner | None, drafter: Any, inputs: Any) -> tuple[Any, Any]:
        """The same models, with caches that a slot's rows can be taken out of."""
        prefill = self.prefill(to_device(np.zeros((1, self.max_prompt_length), np.int32)), inputs)
        if isinstance(drafter, ModelDrafter):
            model = as_runner(drafter.model).with_rows_apart(draft_prefill(drafter, prefill))
            drafter = replace(drafter, model=model)
        return None if runner is None else runner.with_rows_apart(prefill), drafter

    def resume(self, state: Any, lengths: Int32[Array, " batch"]) -> Resume | None:
        """The cache to go on from. A search has none, as its best hypothesis has left the beams."""
        if self.num_beams is not None:
            return None
        return Resume((state if self.speculation is None else state._target).cache, lengths)

    def answers(self, state: Any) -> Int32[Array, "batch max_new_tokens"]:
        """Each request's output, or its best hypothesis."""
        return state.output.tokens if self.num_beams is None else state.output.tokens[:, 0]

    def start(
        self,
        runner: Runner,
        drafter: Any,
        keys: PRNGKeyArray,
        prefill: Prefill,
        settings: Settings,
        bitmask: Any,
    ) -> tuple[Any, Any]:
        """The state of some requests after their first token, and the info."""
        if self.num_beams is not None:
            search = beam_search.Search(
                params=replace(settings.params, eos=settings.eos, budget=settings.budget),
                processors=settings.processors,
                bias=None,
                num_beams=self.num_beams,
                max_new_tokens=self.max_new_tokens,
                top_n=None,
                pool=True,
                vocab_size=self.vocab_size,
                implementation=self.implementation,
            )
            return beam_search.start(runner, prefill, search, bitmask)
        request = Request(
            key=keys,
            params=settings.params,
            eos=settings.eos,
            budget=settings.budget,
            processors=settings.processors,
            max_new_tokens=self.max_new_tokens,
            filtered_logprobs=self.filtered_logprobs,
            vocab_size=self.vocab_size,
            implementation=self.implementation,
        )
        if self.speculation is None:
            return generate.start(runner, prefill, request, bitmask)
        return speculative_generate.start(
            runner, drafter, prefill, request, self.speculation, settings.tree, bitmask
        )

    def step(
        self, runner: Runner, drafter: Any, state: Any, proposal: Any = None, bitmask: Any = None
    ) -> tuple[Any, Any]:
        """One step of a batch."""
        if self.num_beams is not None:
            return beam_search.step(runner, state, bitmask)
        if self.speculation is None:
            return generate.step(runner, state, bitmask)
        return speculative_generate.step(runner, drafter, state, proposal, bitmask)

    def steps(self, runner: Runner, drafter: Any, state: Any, count: int) -> tuple[Any, Any]:
        """Several steps, and one info for them all."""
        after, infos = lax.scan(lambda old, _: self.step(runner, drafter, old), state, length=count)
        if self.num_beams is not None:
            infos = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), infos)
            return after, dataclasses.replace(infos, done=after.done)
        width = infos.tokens.size // len(after.done)
        tokens, logprobs = outputs.since(after.output, state.output.lengths, width)
        return after, generate.GenerateInfo(tokens, logprobs, after.done)
