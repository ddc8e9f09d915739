"""Top-n-sigma, typical, epsilon, eta and XTC, which run in that order after the basic filters.

Each acts on the tokens that those before it kept. Top-n-sigma, epsilon and eta only raise the
lowest score that a row keeps, so the passes apply them. Typical sampling and XTC can drop the best
token, so they make a new array of scores.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode.reductions import Implementation, Rows, row_sum, vary_like
from jaxdecode.sampling.filtered import Filtered

Column = Float32[Array, "rows 1"]
Wide = Float32[Array, "rows width"]


def apply(
    batch: Rows,
    settings: dict[str, Float32[Array, " _entries"]],
    implementation: Implementation | None,
) -> Rows:
    """A batch whose scores and floor already have the effect of these `settings`."""
    if batch.source is not None:
        return _apply_to_sources(batch, settings, implementation)
    if batch.from_probs:
        probs = batch.scores.astype(jnp.float32)
        logits = jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1.0, probs)))
        batch = dataclasses.replace(batch, scores=logits, from_probs=False)
    index = jnp.arange(batch.count, dtype=jnp.int32)[:, None]
    given = {name: batch.entry(values, index) for name, values in settings.items()}

    def so_far() -> Filtered:
        return Filtered.of(batch, implementation)

    if "top_n_sigma" in given:
        batch = _raise_floor(batch, _sigma_floor(batch, given["top_n_sigma"]))
    if "typical_p" in given:
        batch = _rewrite(so_far(), _typical, given["typical_p"])
    if "epsilon" in given:
        batch = _raise_floor(batch, _probability_floor(so_far(), _or_nan(given["epsilon"])))
    if "eta" in given:
        filtered, eta = so_far(), _or_nan(given["eta"])
        least = jnp.minimum(eta, jnp.sqrt(eta) * jnp.exp(-filtered.entropy()))
        batch = _raise_floor(batch, _probability_floor(filtered, least))
    if "xtc_probability" in given:
        batch = _rewrite(so_far(), _xtc, given["xtc_probability"], given["xtc_threshold"])
    return batch


def _apply_to_sources(
    batch: Rows, settings: dict[str, Array], implementation: Implementation | None
) -> Rows:
    """For rows that index shared scores. The scores are copied only if settings differ by row."""
    assert batch.source is not None
    if any(len(values) > 1 for values in (*settings.values(), *batch.settings.values())):
        copies = batch.scores.at[batch.source].get(mode="fill", wrap_negative_indices=False)
        return apply(
            dataclasses.replace(batch, scores=copies, source=None), settings, implementation
        )
    stored = dataclasses.replace(batch, source=None, count=len(batch.scores))
    stored = apply(stored, settings, implementation)
    own = {n: v[batch.source] if len(v) > 1 else v for n, v in stored.settings.items()}
    return dataclasses.replace(stored, source=batch.source, count=batch.count, settings=own)


def _or_nan(share: Column) -> Column:
    return jnp.where((share >= 0) & (share <= 1), share, jnp.nan)


def _raise_floor(batch: Rows, floor: Column) -> Rows:
    floor = jnp.maximum(lax.stop_gradient(floor[:, 0]), batch.settings.get("floor", -jnp.inf))
    return dataclasses.replace(batch, settings=batch.settings | {"floor": floor})


def _sigma_floor(batch: Rows, sigmas: Column) -> Column:
    columns, scores = batch.columns, lax.stop_gradient(batch.scores).astype(jnp.float32)
    used = jnp.isfinite(scores) & (columns.tokens(scores.shape) < batch.vocab)
    peak = columns.largest(jnp.where(used, scores, -jnp.inf).max(1, keepdims=True))
    gaps, count = jnp.where(used, scores - peak, 0.0), columns.sum(used).astype(jnp.float32)
    mean = columns.add(row_sum(gaps)) / count
    variance = columns.add(row_sum(jnp.where(used, jnp.square(gaps - mean), 0.0))) / count
    floor = jnp.where((sigmas > 0) & (count > 0), peak - sigmas * jnp.sqrt(variance), -jnp.inf)
    return jnp.where(sigmas >= 0, floor, jnp.nan)


def _probability_floor(filtered: Filtered, least: Column) -> Column:
    """The score at which a kept token has probability `least`."""
    gap = jnp.log(least * filtered.cut.mass) / filtered.rule.apply_temperature(jnp.ones_like(least))
    return jnp.where(least == 0, -jnp.inf, filtered.cut.peak + gap)


def _rewrite(filtered: Filtered, change: Callable[..., Wide], *shares: Column) -> Rows:
    """The filtered log-probabilities after `change`, as a batch with no settings left to apply."""
    scores = filtered.batch.scores
    logprobs = filtered.logprobs(scores, filtered.keeps(scores, filtered.tokens))
    is_valid = filtered.is_valid & ~jnp.isnan(sum(map(_or_nan, shares)))
    changed = jnp.where(is_valid, change(filtered, logprobs, *shares), jnp.nan)
    return dataclasses.replace(filtered.batch, scores=changed, settings={})


def _typical(filtered: Filtered, logprobs: Wide, mass: Column) -> Wide:
    """Keeps a token if those whose surprise is nearer the entropy hold less than `mass`."""
    fixed, entropy = lax.stop_gradient((logprobs, filtered.entropy()))
    # Floats that are not negative have the order of their bits.
    distances, probs = lax.bitcast_convert_type(jnp.abs(fixed + entropy), jnp.int32), jnp.exp(fixed)

    def set_bit(step: Int32[Array, ""], found: Int32[Array, "rows 1"]) -> Int32[Array, "rows 1"]:
        trial = found | (jnp.int32(1) << (30 - step))
        nearer = filtered.batch.columns.add(row_sum(jnp.where(distances < trial, probs, 0.0)))
        return jnp.where((nearer < mass) | (nearer == 0), trial, found)

    start = vary_like(jnp.zeros(mass.shape, jnp.int32), (entropy, mass))
    farthest = lax.fori_loop(jnp.int32(0), jnp.int32(31), set_bit, start)
    return jnp.where((distances <= farthest) | (mass == 1), logprobs, -jnp.inf)


def _xtc(filtered: Filtered, logprobs: Wide, chance: Column, threshold: Column) -> Wide:
    """Averages over XTC's coin flip, which drops all tokens above `threshold` but the lowest."""
    columns, probs = filtered.batch.columns, jnp.exp(logprobs)
    is_top: Bool[Array, "rows width"] = (probs >= threshold) & (logprobs > -jnp.inf)
    least = -columns.largest(jnp.where(is_top, -logprobs, -jnp.inf).max(1, keepdims=True))
    dropped = logprobs > least
    rest = columns.add(row_sum(jnp.where(dropped, 0.0, probs)))
    factors = jnp.where(dropped, 1 - chance, 1 - chance + chance / jnp.maximum(rest, 1e-37))
    return jnp.where(
        factors > 0, logprobs + jnp.log(jnp.where(factors > 0, factors, 1.0)), -jnp.inf
    )
