"""What a caller asks of a sampling loop."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PRNGKeyArray, UInt32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.prompts import Prompts, as_inputs, as_prompts, pad_on_the_right
from jaxdecode._core.pytrees import pytree, static
from jaxdecode._core.stopping import as_budget, as_eos, budget_per_request, eos_per_request
from jaxdecode.contract.runner import Prefill
from jaxdecode.loops.details import Details
from jaxdecode.processors.processor import Processors, in_order
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten_keys, key_per_row
from jaxdecode.sampling.params import SamplingParams, params_or_default


def as_prefill(prompts: Prompts, inputs: Any, room: int, copies: int | None) -> Prefill:
    """Checks a loop's prompts and inputs. The prompts may still be padded on the left."""
    padded = as_prompts(prompts)
    inputs = as_inputs(inputs, len(padded))
    return Prefill(padded, room=room, inputs=inputs, copies=copies)


def aligned(prefill: Prefill) -> Prefill:
    """The same, with each prompt's padding behind it, as models take it."""
    return dataclasses.replace(prefill, prompts=pad_on_the_right(prefill.prompts))


def for_each_sample(tree: Any, batch: int, samples: int) -> Any:
    """Repeats the rows of each array that has one for each prompt."""

    def repeated(leaf: Array) -> Array:
        return jnp.repeat(leaf, samples, axis=0) if jnp.shape(leaf)[:1] == (batch,) else leaf

    return jax.tree.map(repeated, tree)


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
    details: Details = static(default=Details())

    @classmethod
    def of(
        cls,
        key: PRNGKeyArray,
        params: SamplingParams | None,
        *,
        eos: Any,
        budget: Any,
        processors: Processors,
        max_new_tokens: int,
        filtered_logprobs: bool,
        vocab_size: int | None,
        implementation: Implementation | None,
        details: Details | None = None,
    ) -> "Request":
        """Checks and casts what is on the host, before `jit` hides it."""
        return cls(
            key=key,
            params=params_or_default(params),
            eos=as_eos(eos),
            budget=as_budget(budget),
            processors=in_order(processors),
            max_new_tokens=check_count("max_new_tokens", max_new_tokens, 1),
            filtered_logprobs=filtered_logprobs,
            vocab_size=vocab_size,
            implementation=implementation,
            details=details or Details(),
        )

    def prefill(self, prompts: Prompts, inputs: Any, num_samples: int | None = None) -> Prefill:
        """What the model is to read first."""
        copies = None if num_samples is None else check_count("num_samples", num_samples, 1)
        return as_prefill(prompts, inputs, self.max_new_tokens, copies)

    def for_samples(self, batch: int, samples: int) -> "Request":
        """The same for each prompt's samples, which share its settings and have their own keys."""
        # These check the settings against the prompts, so that errors give the user's shapes.
        settings = dataclasses.replace(self.per_row(batch, self.vocab_size), key=None)  # type: ignore[arg-type]
        keys = key_per_row(self.key, batch, samples).ravel()
        return dataclasses.replace(for_each_sample(settings, batch, samples), key=keys)

    def per_row(self, batch: int, vocab_size: int | None) -> "Request":
        """The same, with a key, EOS ids and a budget for each row, and a known vocabulary."""
        return dataclasses.replace(
            self,
            key=flatten_keys(key_per_row(self.key, batch), (batch,)).words,
            vocab_size=vocab_size,
            eos=eos_per_request(self.eos, batch),
            budget=budget_per_request(self.budget, batch, self.max_new_tokens),
        )

    def details_of(
        self, raw: Float[Array, "batch new vocab"], processed: Float[Array, "batch new vocab"]
    ) -> dict[str, Array]:
        """What was asked to be recorded about a pass, from its logits around the processors."""
        options = self.vocab_options
        return self.details.of_pass(raw, processed, self.params, self.filtered_logprobs, options)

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
