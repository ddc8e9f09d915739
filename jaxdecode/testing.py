"""Assertions for your own tests. Each raises an `AssertionError`, as chex's do."""

import contextlib
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32, PRNGKeyArray
from scipy import special, stats

from jaxdecode._core.arguments import check_count
from jaxdecode._core.mesh import program
from jaxdecode.contract.door import CHAIN_METHODS, TREE_METHODS, as_runner
from jaxdecode.contract.protocols import Model
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.contract.stepwise import CannotDrop
from jaxdecode.contract.trials import tolerance

__all__ = ["assert_decodes_like", "assert_samples_from"]

_LONGEST, _STEPS = 256, 8
_LEAST_EXPECTED = 10  # Below this a count is too far from normal for the chi-square test.


def assert_decodes_like(
    model: Model,
    forward: Callable[[Int32[Array, "batch length"]], Float[Array, "batch length vocab"]],
    *,
    length: int | None = None,
    inputs: Any = None,
    atol: float | None = None,
    seed: int = 0,
) -> None:
    """Asserts that a model gives the log-probabilities of running `forward` on the whole text.

    The model reads a short prompt beside a long one, and then further random tokens: one at a time,
    and if it can, as a chain and as a tree, after others that it has dropped.

    Args:
      model: any model of the loops.
      forward: `tokens[batch, length] -> logits[batch, length, vocab]`, with no cache.
      length: of the texts, which must be longer than any window. By default it is 256, or what the
        model and `forward` can read.
      inputs: the model's `inputs=` for two rows, which `forward` must use too.
      atol: the largest difference allowed. By default it follows the model's precision and the
        spread of its logits.
      seed: for the tokens.

    Example:
      >>> table = jnp.log(jnp.array([[0.25, 0.75], [0.5, 0.5]]))
      >>> model = jd.from_step(lambda table, token, position, cache: (table[token], cache), table)
      >>> jd.testing.assert_decodes_like(model, lambda tokens: table[tokens])
    """
    runner = as_runner(model)
    if length is None:
        length = _readable(forward, min(runner.max_length or _LONGEST, _LONGEST))
    steps = min(_STEPS, check_count("length", length, 2) - 1)
    can = [all(hasattr(model, name) for name in each) for each in (CHAIN_METHODS, TREE_METHODS)]
    with jax.default_matmul_precision("highest"), jax.transfer_guard("allow"):
        vocab = forward(jnp.zeros((2, length), jnp.int32)).shape[-1]
        tokens = np.random.default_rng(seed).integers(0, vocab, (2, length), np.int32)
        logits = np.asarray(forward(jnp.asarray(tokens)), np.float32)
        lengths = np.array([[length - steps], [1]])
        prompts = jnp.where(np.arange(length - steps) < lengths, tokens[:, :-steps], -1)
        prefill = Prefill(prompts, room=steps + 1, inputs=inputs, undo=steps)
        places = lengths + np.arange(-1, steps)
        following = np.take_along_axis(tokens, places[:, 1:], axis=1)
        try:
            traced = _read.trace(runner, prefill, following, *can)  # type: ignore[attr-defined]
        except CannotDrop:
            traced = _read.trace(runner, prefill, following, False, False)  # type: ignore[attr-defined]
        found = jax.device_get(traced.lower().compile()(runner, prefill, following))
    expected = np.take_along_axis(logits, places[..., None], axis=1)
    if not np.isfinite(expected).any(-1).all() or np.isnan(expected).any():
        raise AssertionError(
            f"forward gives NaN, or no token, on texts of {length}. Lower length=."
        )
    if atol is None:
        # The largest of many errors is a few times the typical one.
        atol = 4 * tolerance(traced.jaxpr) * float(expected[np.isfinite(expected)].std()) + 1e-5
    for how, each in found.items():
        chex.assert_trees_all_close(
            *(special.log_softmax(np.asarray(x, np.float64), axis=-1) for x in (each, expected)),
            atol=atol,
            rtol=0,
            custom_message=f"The model differs from forward when it reads {how}.",
            include_default_message=True,
        )


def assert_samples_from(
    draw: Callable[[PRNGKeyArray], ArrayLike],
    probs: ArrayLike,
    *,
    draws: int = 100_000,
    significance: float = 1e-5,
    seed: int = 0,
) -> None:
    """Asserts that a sampler has this distribution, by a chi-square test.

    The default number of draws finds a shift of about one percentage point between a few tokens.

    Args:
      draw: `key -> token`. It runs under `jit` and `vmap`, or if it cannot, once for each key.
      probs: `[vocab]`. A token of probability 0 must never be drawn.
      draws: how many.
      significance: the chance that a right sampler fails, for a seed picked at random.
      seed: for the keys.

    Example:
      >>> probs = jnp.array([0.25, 0.75])
      >>> jd.testing.assert_samples_from(lambda key: jd.sample_from_probs(key, probs), probs)
    """
    with jax.transfer_guard("allow"):
        expected = np.asarray(probs, np.float64)
        if expected.ndim != 1 or not (expected >= 0).all() or abs(expected.sum() - 1) > 0.01:
            raise ValueError("probs must be one row of probabilities, which sum to 1.")
        keys = jax.random.split(jax.random.key(seed), check_count("draws", draws, 1))
        try:
            at_once = min(max(2**22 // len(expected), 1), draws)
            tokens = np.asarray(jax.jit(lambda keys: lax.map(draw, keys, batch_size=at_once))(keys))
        except jax.errors.JAXTypeError:  # It reads values on the host.
            tokens = np.array([draw(key) for key in keys])
    if tokens.size != draws or tokens.dtype.kind not in "iu":
        raise ValueError(
            f"draw must give one token, got {tokens.dtype} of shape {tokens.shape[1:]}."
        )
    if (never := ~np.isin(tokens, np.flatnonzero(expected))).any():
        raise AssertionError(f"Token {tokens[never][0]} was drawn, and has no probability.")
    counts = np.bincount(tokens.ravel(), minlength=len(expected))
    expected = expected * draws / expected.sum()
    if (chance := _chi_square(counts, expected)) < significance:
        worst = np.argmax(np.abs(counts - expected) / np.sqrt(expected + 1))
        raise AssertionError(
            f"The draws do not follow probs: counts this far off have a chance of {chance:.2g}. "
            f"Token {worst} came {counts[worst]} times, where {expected[worst]:.1f} are expected."
        )


def _chi_square(counts: np.ndarray, expected: np.ndarray) -> float:
    """The p-value, with rare tokens pooled from the rarest up."""
    bins, mass = np.zeros(len(counts), int), [0.0]
    for token in np.argsort(expected):
        if mass[-1] >= _LEAST_EXPECTED:
            mass.append(0.0)
        bins[token], mass[-1] = len(mass) - 1, mass[-1] + expected[token]
    if mass[-1] < _LEAST_EXPECTED:
        bins = np.minimum(bins, max(len(mass) - 2, 0))
    if not bins.any():
        if np.count_nonzero(expected) > 1 and expected.sum() < 2 * _LEAST_EXPECTED:
            raise ValueError("There are too few draws to test anything. Raise draws=.")
        return 1.0
    return float(stats.chisquare(np.bincount(bins, counts), np.bincount(bins, expected)).pvalue)


def _readable(forward: Callable[[Array], Array], length: int) -> int:
    """Halves a length until `forward` can read it. Past its last position, Flax gives NaN."""
    while length > 2:
        with contextlib.suppress(Exception), jax.transfer_guard("allow"):
            if not np.isnan(
                np.asarray(forward(jnp.ones((2, length), jnp.int32)), np.float32)
            ).any():
                break
        length //= 2
    return length


@program("has_chains", "has_trees")
def _read(
    runner: Runner,
    prefill: Prefill,
    tokens: Int32[Array, "batch steps"],
    has_chains: bool,
    has_trees: bool,
) -> dict[str, Float[Array, "batch steps+1 vocab"]]:
    """The logits after the prompts and after each of the tokens, by how they were read."""
    first, _, cache = runner.prefill(prefill)

    def step(cache: Any, column: Int32[Array, " batch"]) -> tuple[Any, Array]:
        logits, _, cache = runner.decode(column, cache)
        return cache, logits

    found = {"a token at a time": lax.scan(step, cache, tokens.T)[1].swapaxes(0, 1)}
    if has_chains:
        wrong = runner.extend(tokens[:, ::-1], cache).cache
        dropped = runner.drop(wrong, jnp.full(len(tokens), tokens.shape[1], jnp.int32))
        found["a chain, after dropping another"] = runner.extend(tokens, dropped).logits
    if has_trees and tokens.shape[1] > 2:
        # The root has two children. The second is the text's, and is kept.
        nodes = jnp.stack([tokens[:, 0], tokens[:, 2], tokens[:, 1]], axis=1)
        depths, mask, path = (
            jnp.broadcast_to(jnp.array(each), (len(tokens), *np.shape(each)))
            for each in ([0, 1, 1], np.eye(3, dtype=bool) | (np.arange(3) == 0), [0, 2])
        )
        logits, _, after = runner.extend_tree(nodes, depths.astype(jnp.int32), mask, cache)
        later = lax.scan(step, runner.keep_path(after, path.astype(jnp.int32)), tokens[:, 2:].T)[1]
        found["a tree"] = jnp.concatenate([logits[:, ::2], later.swapaxes(0, 1)], axis=1)
    return {how: jnp.concatenate([first[:, None], later], axis=1) for how, later in found.items()}
