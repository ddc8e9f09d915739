"""The calls to time."""

import dataclasses
import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

import jaxdecode as jd
from benchmarks import inputs, recipes
from benchmarks.inputs import BEAMS, Rows
from jaxdecode.reductions.xla.top_k import UNSTABLE

K, TOP_P, MIN_P = 50, 0.9, 0.05


@dataclasses.dataclass(frozen=True)
class Operation:
    """A row of the table.

    Attributes:
      name: its label.
      call: `(key, input, params) -> result`.
      params: traced, so that the compiler cannot fold them in. A function makes them for a batch.
      prepare: makes an input from bfloat16 logits, outside the timing.
      peer: what FlashInfer does in its place, if anything.
      batches: the only batch sizes to time it at, if not all.
      is_main: whether to time it on other back ends too.
    """

    name: str
    call: Callable[[PRNGKeyArray, Any, Any], Any]
    params: Any = None
    prepare: Callable[[Rows], Any] = lambda logits: logits
    peer: str = ""
    batches: Container[int] | None = None
    is_main: bool = False

    def runs_at(self, size: int) -> bool:
        """Whether to time it at this batch size."""
        return self.batches is None or size in self.batches

    def params_at(self, size: int) -> Any:
        """Its parameters for this batch size."""
        return self.params(size) if callable(self.params) else self.params


@functools.cache
def operations(backend: Any = None) -> list[Operation]:
    """jaxdecode's calls, its hard cases, and then the recipes. `backend` is for the draws."""
    top_p, min_p = jd.SamplingParams(top_p=TOP_P), jd.SamplingParams(min_p=MIN_P)
    top_k, both = jd.SamplingParams(top_k=K), jd.SamplingParams(top_k=K, top_p=TOP_P)
    joint = jd.SamplingParams(top_k=K, top_p=TOP_P, joint=True)
    penalties, bans = (
        jd.Penalties(repetition=1.1, presence=0.2, frequency=0.05),
        jd.BannedWords([[1], [2, 3]]),
    )
    biases = jd.LogitBias({1000 * i: 1.0 for i in range(16)})
    sample, in_beams = functools.partial(jd.sample, implementation=backend), range(0, 2**31, BEAMS)

    def draw(label: str, *given: Any, peer: str = "sample", **more: Any) -> Operation:
        return dataclasses.replace(Operation(f"`sample`{label}", sample, *given, **more), peer=peer)

    def hard(label: str, *given: Any) -> Operation:
        return dataclasses.replace(draw("", *given), name=f"Hard: {label}", batches=(16, 256))

    def limited(label: str, *params: Any) -> Operation:
        return Operation(f"`sample`{label}", _limited_draw, params, inputs.limited)

    def medusa(name: str, *given: Any) -> Operation:
        return dataclasses.replace(Operation(name, *given), batches=(1, 16))

    return [
        Operation("`jnp.argmax` (one read)", lambda _, x, __: x.argmax(1)),
        draw("", is_main=True),
        draw(
            ", with top-k, top-p and min-p compiled in and off",
            jd.SamplingParams(temperature=1, top_k=0, top_p=1, min_p=0),
            peer="",
        ),
        draw(", top-p", top_p, is_main=True),
        draw(
            ", top-p, with top-k compiled in and off",
            jd.SamplingParams(top_k=0, top_p=TOP_P),
            peer="",
        ),
        draw(", min-p", min_p),
        draw(", typical", jd.SamplingParams(typical_p=TOP_P), peer=""),
        draw(", top-n-sigma", jd.SamplingParams(top_n_sigma=1.0), peer=""),
        draw(", top-k then top-p", both, is_main=True),
        draw(", joint", joint),
        draw(", k = 1,000 then top-p", jd.SamplingParams(top_k=1000, top_p=TOP_P)),
        draw(", float32", None, inputs.wide),
        draw(", top-p, float32", top_p, inputs.wide),
        draw(", top-k then top-p, float32", both, inputs.wide),
        limited(", penalties, bitmask", None, penalties),
        limited(", top-p, penalties, bitmask", top_p, penalties),
        limited(", top-k then top-p, penalties, bitmask", both, penalties),
        limited(", the same with banned words", both, penalties, bans),
        limited(", the same with 16 biases too", both, penalties, bans, biases),
        Operation(
            "`sample_from_probs`, top-p, float32",
            jd.sample_from_probs,
            top_p,
            inputs.probs,
            "from_probs",
        ),
        Operation("`sample_with_logprobs`, top-p", jd.sample_with_logprobs, top_p),
        Operation("`sample_with_logprobs`, top-p, `logprob` alone", _with_logprob, top_p),
        Operation(
            "`sample_with_logprobs`, top-p, `max_kept=128`",
            functools.partial(jd.sample_with_logprobs, max_kept=128),
            top_p,
        ),
        Operation("`top_k`", lambda _, x, __: jd.top_k(x, K), peer="top_k"),
        Operation("`softmax`", _keyless(jd.softmax), peer="softmax"),
        Operation("`filter_logits`, top-k", _keyless(jd.filter_logits), top_k, peer="filter"),
        Operation(
            "`renormalize`, top-p, float32",
            _keyless(jd.renormalize),
            top_p,
            inputs.probs,
            "renormalize",
        ),
        Operation("`logprobs`", lambda _, x, __: jd.logprobs(x, jnp.zeros(len(x), int)).value),
        Operation("`logprobs`, `top_n=5`", _with_five_best),
        Operation("`top_k` of 5", lambda _, x, __: jd.top_k(x, 5)),
        Operation("`entropy`", _keyless(jd.entropy)),
        Operation("`beam_step`", _beam_step, jd.BeamParams(eos=2), inputs.beams, batches=in_beams),
        Operation("`verify_chain`, token", _verify("token"), None, inputs.chains, "verify"),
        Operation("`verify_chain`, block", _verify("block"), None, inputs.chains),
        Operation("`verify_chain`, block, top-k then top-p", _verify("block"), both, inputs.chains),
        medusa("Medusa step", _medusa_step, inputs.medusa_tree(), inputs.trees),
        medusa(
            "`jnp.argmax` of its logits", lambda _, x, __: x.argmax(2), None, _all_of_a_medusa_step
        ),
        hard("flat rows, top-p", top_p, inputs.flat),
        hard("flat rows, top-k then top-p", both, inputs.flat),
        hard("ties, top-p", top_p, inputs.tied),
        hard("ties, top-k then top-p", both, inputs.tied),
        *(hard(f"top-p = {p}", jd.SamplingParams(top_p=p)) for p in (0.01, 0.999)),
        hard("temperature 2, top-p", jd.SamplingParams(temperature=2, top_p=TOP_P)),
        hard("mixed settings", _mixed),
        *(
            hard(f"{v:,} tokens, top-p", top_p, inputs.of_width(v))
            for v in (32000, 50257, 151936, 262144)
        ),
        Operation(
            "JAX: `categorical`", lambda key, x, _: jax.random.categorical(key, inputs.wide(x))
        ),
        Operation("JAX: top-p by sorting", recipes.top_p_by_sorting, top_p.top_p),
        Operation("JAX: top-p by bisection", recipes.top_p_by_bisection, top_p.top_p),
        Operation(
            "JAX: `lax.top_k` then top-p",
            lambda key, x, p: recipes.top_k_then_top_p(key, x, K, p, **UNSTABLE),
            top_p.top_p,
        ),
        Operation(
            "JAX: log-softmax then `lax.top_k`, for beams",
            lambda _, x, __: recipes.beam_candidates(x, BEAMS, **UNSTABLE),
            batches=in_beams,
        ),
    ]


def _mixed(size: int) -> jd.SamplingParams:
    rng = np.random.default_rng(0)
    choices: Any = {
        "temperature": [0.3, 0.7, 1.0],
        "top_k": [1, 50, 200, 131072],
        "top_p": [0.8, 0.95, 1],
    }
    return jd.SamplingParams(
        **{name: rng.choice(each, size) for name, each in choices.items()}, joint=False
    )


def _with_logprob(key: PRNGKeyArray, x: Rows, params: jd.SamplingParams) -> tuple[Array, Array]:
    drawn = jd.sample_with_logprobs(key, x, params)
    return drawn.token, drawn.logprob


def _with_five_best(_: PRNGKeyArray, x: Rows, __: None) -> jd.Logprobs:
    return jd.logprobs(x, jnp.zeros(len(x), int), top_n=5)


def _beam_step(_: PRNGKeyArray, x: tuple[jd.BeamState, Array], params: jd.BeamParams) -> Any:
    return jd.beam_step(x[0], x[1], params)


def _all_of_a_medusa_step(logits: Rows) -> Array:
    return jnp.concatenate(inputs.trees(logits)[1:], 1)


def _verify(method: Any) -> Callable[..., Any]:
    return lambda key, x, params: jd.verify_chain(key, x[0], x[1], x[2], params, method=method)


def _limited_draw(key: PRNGKeyArray, x: tuple[Rows, jd.History, Array], params: Any) -> Array:
    return jd.sample(key, x[0], params[0], processors=params[1:], history=x[1], bitmask=x[2])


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
