"""How each loop's time and memory grow with its batch and length: `python -m benchmarks scaling`.

One model costs the same at every position, so ten times the tokens are ten times the work. It
writes to a cache, so a loop that copied that at each step would show. The other is a small Llama,
whose attention does more work at later positions, and so is also timed alone.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

import jaxdecode as jd
from benchmarks import report
from benchmarks.timing import best

_VOCAB, _WIDTH, _BATCH, _PROMPT, _NEW_TOKENS = 2048, 64, 8, 32, 64
_Cache = tuple[Float[Array, "batch slots width"], Int32[Array, " batch"]]
_Run = tuple[Callable[[], Any], int]  # A call to time, and the bytes that it needs.
_LLAMA = {
    "model_type": "llama",
    "vocab_size": _VOCAB,
    "hidden_size": _WIDTH,
    "intermediate_size": 4 * _WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class _Bigrams(NamedTuple):
    """Its logits depend on the last token alone. It is a model for every loop."""

    embedding: Float[Array, "vocab width"]

    def prefill(self, prompts: Array, max_new_tokens: int) -> tuple[Array, _Cache]:
        states = jnp.pad(self.embedding[prompts], ((0, 0), (0, max_new_tokens), (0, 0)))
        lengths = jnp.full(len(prompts), prompts.shape[1])
        return self._logits(self.embedding[prompts[:, -1]]), (states, lengths)

    def decode(self, tokens: Array, cache: _Cache) -> tuple[Array, _Cache]:
        logits, cache = self.extend(tokens[:, None], cache)
        return logits[:, 0], cache

    def extend(self, tokens: Array, cache: _Cache) -> tuple[Array, _Cache]:
        logits, _, (states, lengths) = self.extend_tree(tokens, None, None, cache)
        return logits, (states, lengths + tokens.shape[1])

    def drop(self, cache: _Cache, counts: Array) -> _Cache:
        return cache[0], cache[1] - counts

    def extend_tree(self, tokens: Array, _: Any, __: Any, cache: _Cache) -> tuple[Any, ...]:
        rows, places = jnp.indices(tokens.shape)
        slots = rows, cache[1][:, None] + places
        states = cache[0].at[slots].set(self.embedding[tokens])
        return self._logits(states[slots]), states[slots], (states, cache[1])

    def keep_path(self, cache: _Cache, path: Array) -> _Cache:
        return cache[0], cache[1] + (path >= 0).sum(1)

    def _logits(self, hidden: Array) -> Array:
        return jnp.roll(hidden, 1, -1) @ self.embedding.T


class _SteadyLookup(NamedTuple):
    """Drafts even with no match. More text has more matches, and so would have more to verify."""

    lookup: jd.PromptLookup

    def init(self, prompts: Array, max_new_tokens: int) -> Array:
        return self.lookup.init(prompts, max_new_tokens)

    def propose(self, state: Array, request: jd.DraftRequest) -> tuple[jd.Draft, Array]:
        draft, state = self.lookup.propose(state, request)
        return jd.Draft(jnp.maximum(draft.tokens, 0)), state


def _jitted(loop: Callable[..., Any], prompts: Array, new_tokens: int) -> _Run:
    jitted = jax.jit(functools.partial(loop, max_new_tokens=new_tokens))
    compiled: Any = jitted.lower(prompts).compile()
    sizes = compiled.memory_analysis()
    return lambda: compiled(prompts), sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def _served(model: Any, params: jd.SamplingParams, prompts: Array, new_tokens: int) -> _Run:
    """From the host, as a server calls it. A call that copied all the slots would show."""
    sizes: Any = {"num_slots": len(prompts), "max_prompt_length": prompts.shape[1]}
    free = functools.partial(jd.slots_init, model, params, max_new_tokens=new_tokens, **sizes)

    def serve() -> Any:
        slots = free()
        for slot, prompt in enumerate(jax.device_get(prompts)):
            slots, _ = jd.slots_admit(jax.random.key(slot), model, slots, slot, prompt)
        for _ in range(new_tokens - 1):
            slots, _ = jd.slots_step(model, slots)
        for slot in range(len(prompts)):
            slots, _ = jd.slots_release(slots, slot)
        return slots

    return serve, sum(leaf.nbytes for leaf in jax.tree.leaves(free()))


def _model_alone(model: Any, beams: int, prompts: Array, max_new_tokens: int) -> Array:
    def step(carry: Any, _: None) -> tuple[Any, Array]:
        tokens = carry[0].argmax(1)
        return model.decode(tokens, carry[1]), tokens

    first = model.prefill(jnp.repeat(prompts, beams, 0), max_new_tokens + 1)
    return jax.lax.scan(step, first, length=max_new_tokens)[1]


def _loops() -> dict[str, Callable[[Array, int], _Run]]:
    key, params = jax.random.key(0), jd.SamplingParams(top_k=50, top_p=0.9)
    model: Any = _Bigrams(0.5 * jax.random.normal(jax.random.key(1), (_VOCAB, _WIDTH)))
    llama = jd.models.random_model(jax.random.key(3), _LLAMA)
    blocks = jnp.zeros((2, 1, _WIDTH, _WIDTH)), jnp.zeros((2, 1, _WIDTH))
    heads = jd.models.MedusaHeads(*blocks, model.embedding)
    drafters: dict[str, Any] = {
        "a draft model": jd.ModelDrafter(model),
        "prompt lookup": _SteadyLookup(jd.PromptLookup()),
        "Medusa": jd.MedusaDrafter(heads, jd.Tree.from_choices([[0], [1], [0, 0]])),
    }
    # Beams would reorder this model's cache, which is a read of all of it, as attention is.
    stateless = jd.from_step(
        lambda model, token, _, cache: (model._logits(model.embedding[token]), cache), model
    )
    generate = functools.partial(jd.generate, key, model, params=params)
    loops: dict[str, Callable[..., Any]] = {
        "`generate`": generate,
        "`generate`, penalties": functools.partial(generate, processors=[jd.Penalties(presence=1)]),
        "`beam_search`, no cache": functools.partial(jd.beam_search, stateless, num_beams=4),
        **{
            f"`speculative_generate`, {name}": functools.partial(
                jd.speculative_generate, key, model, drafter, params=params
            )
            for name, drafter in drafters.items()
        },
        "Llama alone, in a `scan`": functools.partial(_model_alone, llama, 1),
        "Llama, `generate`": functools.partial(jd.generate, key, llama, params=params),
        "Llama alone, 4 rows a prompt": functools.partial(_model_alone, llama, 4),
        "Llama, `beam_search`": functools.partial(jd.beam_search, llama, num_beams=4),
    }
    return {
        "Request slots": functools.partial(_served, model, params),
        **{name: functools.partial(_jitted, loop) for name, loop in loops.items()},
    }


def _measure(loop: Callable[[Array, int], _Run], batch: int, longer: int) -> tuple[float, int]:
    """Seconds and bytes."""
    prompts = jax.random.randint(jax.random.key(2), (batch, _PROMPT * longer), 0, _VOCAB)
    call, size = loop(prompts, _NEW_TOKENS * longer)
    return best(call), size


def run(options: argparse.Namespace) -> None:
    """Runs each loop at its usual size, at ten times the batch, and at ten times the length."""
    rows = []
    for name, loop in _loops().items():
        usual = _measure(loop, _BATCH, 1)
        larger = _measure(loop, 10 * _BATCH, 1), _measure(loop, _BATCH, 10)
        ratios = (f"{time / usual[0]:.1f}x / {size / usual[1]:.1f}x" for time, size in larger)
        rows.append([name, f"{usual[0] * 1e3:,.0f} ms / {usual[1] / 1e6:.1f} MB", *ratios])
    caption = (
        f"Time / memory, from {_BATCH} prompts of {_PROMPT} tokens, {_NEW_TOKENS} new tokens and a "
        f"vocabulary of {_VOCAB:,}. {report.hardware()}."
    )
    header = ["Loop", "Usual", "10x the batch", "10x both lengths"]
    print(report.table(caption, header, rows))
