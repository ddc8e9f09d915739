"""A rollout engine for tunix: `ClusterConfig(rollout_engine=Rollout, ...)`."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int32
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutOutput

from jaxdecode._core.pytrees import pytree
from jaxdecode.llm import LLM
from jaxdecode.sampling.params import SamplingParams


@pytree
class _Actor:
    """A model of tunix as a `Model`, on the cache that its own sampler would give it.

    It applies the temperature itself, since tunix wants log-probabilities after that and before
    any filter.
    """

    graph: Any
    state: Any
    temperature: Float32[Array, ""]

    def prefill(self, prompts: Int32[Array, "batch length"], max_new_tokens: int) -> Any:
        (batch, length), model = prompts.shape, nnx.merge(self.graph, self.state)
        size, config = length + max_new_tokens, model.config
        dtype = getattr(config, "dtype", None) or jax.tree.leaves(self.state)[0].dtype
        if hasattr(model, "init_cache"):
            layers = model.init_cache(batch, size, dtype)
        else:
            zeros = jnp.zeros((batch, size, config.num_kv_heads, config.head_dim), dtype)
            layer = {"k": zeros, "v": zeros, "end_index": jnp.zeros(batch, jnp.int32)}
            layers = {f"layer_{i}": dict(layer) for i in range(config.num_layers)}
        # Its models write every row at one index, so prompts are padded on the left.
        tokens = jax.vmap(jnp.roll)(prompts, (prompts < 0).sum(1))
        is_real = jnp.pad(tokens >= 0, ((0, 0), (0, max_new_tokens)))
        return self._read(tokens.clip(0), layers, is_real, index=jnp.int32(0))

    def decode(self, tokens: Int32[Array, " batch"], cache: Any) -> Any:
        layers, is_real, index = cache
        return self._read(tokens[:, None], layers, is_real.at[:, index].set(True), index)

    def _read(self, tokens: Array, layers: Any, is_real: Bool[Array, "..."], index: Array) -> Any:
        entries = index + jnp.arange(tokens.shape[1], dtype=jnp.int32)
        is_earlier = jnp.arange(is_real.shape[1], dtype=jnp.int32)[None] <= entries[:, None]
        positions = (is_real.cumsum(1, dtype=jnp.int32) - 1).clip(0)[:, entries]
        model = nnx.merge(self.graph, self.state)
        logits, layers = model(tokens, positions, layers, is_real[:, None] & is_earlier[None])
        cache = layers, is_real, index + tokens.shape[1]
        return logits[:, -1].astype(jnp.float32) / self.temperature, cache


class Rollout(BaseRollout):
    """Continuous batching for any model of tunix. Its cluster passes these arguments."""

    def __init__(self, rollout_actor: nnx.Module, tokenizer: Any, **_: Any) -> None:
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        self._actor, self._calls = rollout_actor, itertools.count()
        self._llm = LLM(self._as_model(temperature=1))

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: Any,
        *,
        prompt_token_ids: Sequence[Any] | None = None,
        **_: Any,
    ) -> RolloutOutput:
        """Answers keep their EOS, as in tunix's vLLM engine. With no `seed`, each call differs."""
        config, seed = rollout_config, rollout_config.seed
        if getattr(config, "beam_size", None):
            raise ValueError("This engine samples. Leave beam_size out of the RolloutConfig.")
        rows = list(
            map(self._encode, prompts or ()) if prompt_token_ids is None else prompt_token_ids
        )
        seed = next(self._calls) if seed is None else seed
        is_greedy = config.top_p is None or config.temperature == 0
        params = SamplingParams(
            temperature=float(not is_greedy), top_k=config.top_k, top_p=config.top_p
        )
        self._llm.model = self._as_model(1 if is_greedy else config.temperature)
        answers = self._llm.generate(
            jax.random.key(seed) if isinstance(seed, int) else seed,
            rows,
            params,
            max_new_tokens=config.max_tokens_to_generate,
            eos=config.eos_tokens or self.eos_id(),
            progress=False,
        )
        for number, answer in enumerate(answers):
            if answer.error:
                raise ValueError(f"The rollout of prompt {number} failed. {answer.error}")
        width, pad = max(config.max_prompt_length or 0, *map(len, rows)), self.pad_id()
        logprobs = [np.array(answer.logprobs, np.float32) for answer in answers]
        return RolloutOutput(
            text=[self._tokenizer.decode(answer.tokens) for answer in answers],
            logits=None,
            tokens=[np.array(answer.tokens, np.int32) for answer in answers],
            left_padded_prompt_tokens=np.array(
                [[pad] * (width - len(x)) + [*x] for x in rows], "i4"
            ),
            logprobs=logprobs if config.return_logprobs else None,
            prompt_lengths=np.array(list(map(len, rows)), np.int32),
        )

    def get_per_token_logps(self, prompt_tokens: Array, completion_tokens: Array) -> Array:
        """From tunix's own pass, so that they match its trainer's."""
        ids = {"pad_id": self.pad_id(), "eos_id": self.eos_id()}
        graph, state = nnx.split(self._actor)
        return common.compute_per_token_logps(graph, state, prompt_tokens, completion_tokens, **ids)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """The next call runs with these, and compiles nothing."""
        nnx.update(self._actor, params)

    def pad_id(self) -> int:
        """The tokenizer's."""
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        """The tokenizer's."""
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        """The actor."""
        return self._actor

    def _as_model(self, temperature: float) -> _Actor:
        return _Actor(*nnx.split(self._actor), jnp.float32(temperature))

    def _encode(self, text: str) -> list[int]:
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(start + self._tokenizer.encode(text))
