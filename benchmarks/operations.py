"""The calls to time."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

import jaxdecode as jd
from benchmarks import recipes

K, TOP_P, MIN_P, BEAMS, DRAFTS = 50, 0.9, 0.05, 4, 4
NODES, HEADS = 64, 4
# Newer JAX has a much faster top-k on GPUs for callers that do not mind how ties are ordered.
_FASTEST_TOP_K = (
    {"is_stable": False} if "is_stable" in inspect.signature(lax.top_k).parameters else {}
)
Rows = Float[Array, "batch vocab"]


@dataclasses.dataclass(frozen=True)
class Operation:
    """A row of the table.

    Attributes:
      name: its label.
      call: `(key, input, params) -> result`.
      params: traced, so that the compiler cannot fold them in.
      prepare: makes an input from bfloat16 logits, outside the timing.
      rows_per_request: a batch must be a multiple of this.
      most_rows: the largest batch to time.
    """

    name: str
    call: Callable[[PRNGKeyArray, Any, Any], Any]
    params: Any = None
    prepare: Callable[[Rows], Any] = lambda logits: logits
    rows_per_request: int = 1
    most_rows: float = math.inf


def _wide(logits: Rows) -> Rows:
    return logits.astype(jnp.float32)


def _probs(logits: Rows) -> Rows:
    return jax.nn.softmax(_wide(logits))


def _beams(logits: Rows) -> tuple[jd.BeamState, Float[Array, "batch beams vocab"]]:
    """A search of 128 steps that is under way, so that every beam is live."""
    logits = logits.reshape(-1, BEAMS, logits.shape[-1])
    return jd.beam_step(jd.beam_init(len(logits), BEAMS, 128), logits[:, ::-1])[0], logits


def _chains(logits: Rows) -> tuple[Array, Array, Array]:
    """A request for each row: drafts, their logits, which are the target's with noise, and its."""
    keys = jax.random.split(jax.random.key(0))
    target = jnp.stack([jnp.roll(logits, shift, 0) for shift in range(DRAFTS + 1)], 1)
    draft = target[:, :-1] + 0.7 * jax.random.normal(keys[0], target[:, :-1].shape, logits.dtype)
    return jax.random.categorical(keys[1], _wide(draft)), draft, target


def _verify(method: Any) -> Callable[..., Any]:
    return lambda key, x, params: jd.verify_chain(key, x[0], x[1], x[2], params, method=method)


def _limited(logits: Rows) -> tuple[Rows, jd.History, Array]:
    """1,024 tokens of history, half of them output, and a bitmask that allows half of the ids."""
    (batch, vocab), rng = logits.shape, np.random.default_rng(0)
    prompts, output = jnp.split(
        jnp.asarray(rng.zipf(1.2, (batch, 1024)) % vocab, jnp.int32), 2, axis=1
    )
    history = jd.history_init(prompts, 1024, vocab_size=vocab).append(output)
    return (
        logits,
        history,
        jnp.asarray(rng.integers(-(2**31), 2**31, (batch, vocab // 32), np.int32)),
    )


def _limited_draw(key: PRNGKeyArray, x: tuple[Rows, jd.History, Array], params: Any) -> Array:
    return jd.sample(key, x[0], params[0], processors=params[1:], history=x[1], bitmask=x[2])


def _tree() -> jd.Tree:
    accuracies = np.outer(0.6 * 0.7 ** np.arange(HEADS), np.arange(1, 11) ** -1.5)
    return jd.Tree.from_accuracies(accuracies, NODES)


def _trees(logits: Rows) -> tuple[Array, Array, Array]:
    """A request for each row: drafts, the logits after each node, and the heads' logits."""
    rows = (np.arange(len(logits))[:, None] + np.arange(NODES + HEADS)) % len(logits)
    target, heads = jnp.split(logits[rows], [NODES], axis=1)
    return target.argmax(2)[:, _tree().parents], target, heads


def _medusa_step(key: PRNGKeyArray, x: tuple[Array, Array, Array], tree: jd.Tree) -> Any:
    verdict = jd.verify_tree(key, x[0], None, x[1], tree, eos=2)
    # Heads run on the accepted node, so their logits cannot be read before the verdict.
    heads, verdict = lax.optimization_barrier((x[2], verdict))
    return (
        verdict,
        jd.scatter_drafts(jd.head_top_k(heads, tree.width), tree),
        jd.pack_paths(verdict),
    )


def _keyless(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments: function(*arguments)


def operations() -> list[Operation]:
    """jaxdecode's calls, and then the recipes."""
    top_p, min_p = jd.SamplingParams(top_p=TOP_P), jd.SamplingParams(min_p=MIN_P)
    top_k, both = jd.SamplingParams(top_k=K), jd.SamplingParams(top_k=K, top_p=TOP_P)
    joint = jd.SamplingParams(top_k=K, top_p=TOP_P, joint=True)
    penalties = jd.Penalties(repetition=1.1, presence=0.2, frequency=0.05)
    return [
        Operation("`jnp.argmax` (one read)", lambda _, x, __: x.argmax(1)),
        Operation("`sample`", jd.sample),
        Operation("`sample`, top-p", jd.sample, top_p),
        Operation("`sample`, min-p", jd.sample, min_p),
        Operation("`sample`, top-k then top-p", jd.sample, both),
        Operation("`sample`, joint", jd.sample, joint),
        Operation("`sample`, float32", jd.sample, None, _wide),
        Operation("`sample`, top-p, float32", jd.sample, top_p, _wide),
        Operation("`sample`, top-k then top-p, float32", jd.sample, both, _wide),
        Operation("`sample`, top-p, 50,257 tokens", jd.sample, top_p, lambda x: x[:, :50257]),
        Operation("`sample`, penalties, bitmask", _limited_draw, (None, penalties), _limited),
        Operation(
            "`sample`, top-p, penalties, bitmask", _limited_draw, (top_p, penalties), _limited
        ),
        Operation(
            "`sample`, top-k then top-p, penalties, bitmask",
            _limited_draw,
            (both, penalties),
            _limited,
        ),
        Operation(
            "`sample`, the same with banned words",
            _limited_draw,
            (both, penalties, jd.BannedWords([[1], [2, 3]])),
            _limited,
        ),
        Operation("`sample_from_probs`, top-p, float32", jd.sample_from_probs, top_p, _probs),
        Operation("`sample_with_logprobs`, top-p", jd.sample_with_logprobs, top_p),
        Operation("`top_k`", lambda _, x, __: jd.top_k(x, K)),
        Operation("`softmax`", _keyless(jd.softmax)),
        Operation("`filter_logits`, top-k", _keyless(jd.filter_logits), top_k),
        Operation("`renormalize`, top-p, float32", _keyless(jd.renormalize), top_p, _probs),
        Operation("`logprobs`", lambda _, x, __: jd.logprobs(x, jnp.zeros(len(x), int)).value),
        Operation("`entropy`", _keyless(jd.entropy)),
        Operation(
            "`beam_step`",
            lambda _, x, p: jd.beam_step(x[0], x[1], p),
            jd.BeamParams(eos=2),
            _beams,
            BEAMS,
        ),
        Operation("`verify_chain`, token", _verify("token"), None, _chains),
        Operation("`verify_chain`, block", _verify("block"), None, _chains),
        Operation("`verify_chain`, block, top-k then top-p", _verify("block"), both, _chains),
        Operation("Medusa step", _medusa_step, _tree(), _trees, most_rows=16),
        Operation(
            "`jnp.argmax` of the Medusa step's logits",
            lambda _, x, __: x.argmax(2),
            prepare=lambda x: jnp.concatenate(_trees(x)[1:], 1),
            most_rows=16,
        ),
        Operation("JAX: `categorical`", lambda key, x, _: jax.random.categorical(key, _wide(x))),
        Operation("JAX: top-p by sorting", recipes.top_p_by_sorting, top_p.top_p),
        Operation("JAX: top-p by bisection", recipes.top_p_by_bisection, top_p.top_p),
        Operation(
            "JAX: `lax.top_k` then top-p",
            lambda key, x, p: recipes.top_k_then_top_p(key, x, K, p, **_FASTEST_TOP_K),
            top_p.top_p,
        ),
        Operation(
            "JAX: log-softmax then `lax.top_k`, for beams",
            lambda _, x, __: recipes.beam_candidates(x, BEAMS, **_FASTEST_TOP_K),
            rows_per_request=BEAMS,
        ),
    ]
