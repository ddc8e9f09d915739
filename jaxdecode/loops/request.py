"""What a caller asks of a sampling loop."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, Int32, PRNGKeyArray, UInt32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.pytrees import pytree, static
from jaxdecode._core.stopping import as_budget, as_eos, budget_per_request, eos_per_request
from jaxdecode.processors.processor import Processors, in_order
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten_keys, key_per_row
from jaxdecode.sampling.params import SamplingParams, params_or_default


@pytree
class Request:
    """The arguments of `generate` that every step needs.

    From `per_row` on, `key` is plain words. JAX's key-reuse checker would lose track of typed keys
    as a state is gathered, scattered and carried round loops.
    """

    key: PRNGKeyArray | UInt32[Array, "batch 2"]
    params: SamplingParams
    eos: Int32[Array, "#batch ids"]
    budget: Int32[Array, "..."]
    processors: tuple[Any, ...]
    max_new_tokens: int = static()
    filtered_logprobs: bool = static()
    vocab_size: int | None = static()
    implementation: Implementation | None = static()

    @classmethod
    def of(
        cls,
        key: PRNGKeyArray,
        params: SamplingParams | None,
        eos: Any,
        budget: Any,
        processors: Processors,
        max_new_tokens: int,
        *options: Any,
    ) -> "Request":
        """Checks and casts what is on the host, before `jit` hides it."""
        max_new_tokens = check_count("max_new_tokens", max_new_tokens, 1)
        settings = params_or_default(params), as_eos(eos), as_budget(budget), in_order(processors)
        return cls(key, *settings, max_new_tokens, *options)

    def per_row(self, batch: int, vocab_size: int) -> "Request":
        """The same, with a key, EOS ids and a budget for each row, and a known vocabulary."""
        return dataclasses.replace(
            self,
            key=flatten_keys(key_per_row(self.key, batch), (batch,)).words,
            vocab_size=vocab_size,
            eos=eos_per_request(self.eos, batch),
            budget=budget_per_request(self.budget, batch, self.max_new_tokens),
        )

    @property
    def vocab_options(self) -> VocabOptions:
        """How to read the logits."""
        return VocabOptions(self.vocab_size, self.implementation, None)

    @property
    def keys(self) -> PRNGKeyArray:
        """Each row's key."""
        return jax.random.wrap_key_data(self.key, impl="threefry2x32")

    def keys_at(self, lengths: Int32[Array, " batch"]) -> PRNGKeyArray:
        """Each row's key for the step that follows so many tokens. No two steps share one."""
        return jax.vmap(jax.random.fold_in)(self.keys, lengths)
