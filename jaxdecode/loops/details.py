"""What a loop can record beside each token: its best alternatives, and the kept set."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode.sampling.batch import VocabOptions
from jaxdecode.sampling.kept import kept_sets
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.sampling.ranking import logprobs


class Details(NamedTuple):
    """The arguments of `generate` that ask for them. The methods give fields of `Generation`."""

    top_n: int = 0
    max_kept: int | None = None
    kept_bitmask: bool = False

    @classmethod
    def of(cls, top_n: Any, max_kept: Any, kept_bitmask: Any) -> "Details":
        """Checks a caller's arguments."""
        if not isinstance(kept_bitmask, bool):
            raise TypeError(
                f"kept_bitmask must be True or False, got {type(kept_bitmask).__name__}."
            )
        cap = None if max_kept is None else check_count("max_kept", max_kept, 1)
        return cls(check_count("top_n", top_n, 0), cap, kept_bitmask)

    def blank(self, shape: tuple[int, int], vocab: int) -> dict[str, Array]:
        """What padding holds."""
        fields: dict[str, Array] = {}
        if check_count("top_n", self.top_n, 0, vocab):
            fields["top_tokens"] = jnp.full((*shape, self.top_n), -1, jnp.int32)
            fields["top_values"] = jnp.full((*shape, self.top_n), -jnp.inf, jnp.float32)
        if self.max_kept is not None:
            fields["kept"] = jnp.full((*shape, self.max_kept), -1, jnp.int32)
            fields["overflow"] = jnp.zeros(shape, bool)
        if self.kept_bitmask:
            fields["kept_bitmask"] = jnp.zeros((*shape, -(-vocab // 32)), jnp.int32)
        return fields

    def of_pass(
        self,
        raw: Float[Array, "batch new vocab"],
        processed: Float[Array, "batch new vocab"],
        params: SamplingParams,
        is_filtered: bool,
        vocab_options: VocabOptions,
    ) -> dict[str, Array]:
        """Those at each position of a pass, from its logits before and after the processors."""
        fields: dict[str, Any] = {}
        if self.top_n:
            logits, settings = (processed, params) if is_filtered else (raw, None)
            no_token: Int32[Array, "batch new"] = jnp.full(raw.shape[:2], -1, jnp.int32)
            best = logprobs(logits, no_token, settings, top_n=self.top_n, **vocab_options._asdict())
            fields |= {"top_tokens": best.top_tokens, "top_values": best.top_values}
        if self.max_kept is not None or self.kept_bitmask:
            sets = kept_sets(processed, params, self.max_kept, self.kept_bitmask, *vocab_options)
            fields |= {name: each for name, each in sets._asdict().items() if each is not None}
        return fields
