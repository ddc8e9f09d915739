"""Top-n-sigma, typical, epsilon, eta and XTC, which run in that order after the basic filters.

Each acts on the tokens that those before it kept. Top-n-sigma, epsilon and eta only raise the
lowest score that a row keeps, so the reductions apply them. Typical sampling keeps a band of
scores, which a draw applies as it reads them. XTC reweights tokens, so it makes new scores.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32

from jaxdecode import reductions
from jaxdecode.reductions import Band, Edits, Implementation, Rows, row_sum
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.moments import Moments

Column = Float32[Array, "rows 1"]
_TINY = 1e-37  # A share of 0 still keeps the nearest token.


def apply(
    batch: Rows,
    settings: dict[str, Float32[Array, " _entries"]],
    implementation: Implementation | None,
) -> Rows:
    """A batch whose scores, floor and edits already have the effect of these `settings`."""
    if batch.source is not None:
        return _apply_to_sources(batch, settings, implementation)
    if batch.from_probs:
        probs = batch.scores.astype(jnp.float32)
        logits = jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1.0, probs)))
        batch = dataclasses.replace(batch, scores=logits, from_probs=False)
    index = jnp.arange(batch.count, dtype=jnp.int32)[:, None]
    given = {name: batch.entry(values, index) for name, values in settings.items()}

    def so_far() -> Filtered:
        nonlocal batch
        batch = batch.edited()
        return Filtered.of(batch, implementation)

    if "top_n_sigma" in given:
        batch = _raise_floor(batch, _sigma_floor(batch.edited(), given["top_n_sigma"]))
    if "typical_p" in given:
        batch = _typical(so_far(), _or_nan(given["typical_p"]), implementation)
    if "epsilon" in given:
        floor = _probability_floor(so_far(), _or_nan(given["epsilon"]))
        batch = _raise_floor(batch, floor)
    if "eta" in given:
        filtered, eta = so_far(), _or_nan(given["eta"])
        least = jnp.minimum(eta, jnp.sqrt(eta) * jnp.exp(-filtered.entropy()))
        batch = _raise_floor(batch, _probability_floor(filtered, least))
    if "xtc_probability" in given:
        batch = _xtc(so_far(), _or_nan(given["xtc_probability"]), _or_nan(given["xtc_threshold"]))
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
    stored = apply(stored, settings, implementation).edited()
    own = {n: v[batch.source] if len(v) > 1 else v for n, v in stored.settings.items()}
    return dataclasses.replace(stored, source=batch.source, count=batch.count, settings=own)


def _or_nan(share: Column) -> Column:
    return jnp.where((share >= 0) & (share <= 1), share, jnp.nan)


def _raise_floor(batch: Rows, floor: Column) -> Rows:
    floor = jnp.maximum(lax.stop_gradient(floor[:, 0]), batch.settings.get("floor", -jnp.inf))
    return dataclasses.replace(batch, settings=batch.settings | {"floor": floor})


def _sigma_floor(batch: Rows, sigmas: Column) -> Column:
    spread = Moments.of(lax.stop_gradient(batch.scores).astype(jnp.float32), batch.columns)
    floor = spread.peak - sigmas * jnp.sqrt(spread.squares / spread.size)
    floor = jnp.where((sigmas > 0) & (spread.size > 0), floor, -jnp.inf)
    return jnp.where(sigmas >= 0, floor, jnp.nan)


def _probability_floor(filtered: Filtered, least: Column) -> Column:
    """The score at which a kept token has probability `least`."""
    gap = jnp.log(least * filtered.cut.mass) / filtered.rule.apply_temperature(jnp.ones_like(least))
    return jnp.where(least == 0, -jnp.inf, filtered.cut.peak + gap)


def _typical(filtered: Filtered, share: Column, implementation: Implementation | None) -> Rows:
    """Keeps a token if those whose surprise is nearer the entropy hold less than `share`."""
    batch, rule, cut = filtered.batch, filtered.rule, filtered.cut
    # The score whose surprise is the entropy.
    center = lax.stop_gradient(_probability_floor(filtered, jnp.exp(-filtered.entropy())))
    is_greedy = cut.greedy_token >= 0
    searches = (share < 1) & jnp.isfinite(center) & ~is_greedy
    mass = jnp.where(searches, jnp.maximum(share * cut.mass, _TINY), jnp.inf)[:, 0]

    # The floor now stands for the earlier filters. Tokens at +inf are all equally typical.
    floor = jnp.where((share < 1) & (cut.peak == jnp.inf), jnp.inf, cut.floor)
    # Tokens too light to make up the dropped mass are kept only if they are nearer than the best.
    # Most of a row is like that, and the search need not read it.
    light = _probability_floor(filtered, (1 - share) / (2 * batch.vocab))
    needed = lax.stop_gradient(jnp.minimum(light, center - 1.01 * (cut.peak - center)))
    floor = jnp.where(searches, jnp.maximum(floor, needed), floor)[:, 0]
    # The radius is some token's exact distance from the center. If XLA computed the center again
    # where the band is applied, and rounded it otherwise, that token would fall outside.
    center = lax.optimization_barrier(jnp.where(searches, center, 0.0)[:, 0])
    settings = {name: value for name, value in batch.settings.items() if name == "temperature"}
    floored = dataclasses.replace(batch, settings=settings | {"floor": floor})
    radius = reductions.radius(floored, center, mass, implementation)
    is_valid = (filtered.is_valid & ~jnp.isnan(share))[:, 0]
    band = Band(floor, center, jnp.where(is_valid, radius, -1.0))
    if rule.top_k is not None:  # At 1 it makes a row greedy, which no floor can stand for.
        temperature = 1.0 if rule.temperature is None else rule.temperature
        settings = {"temperature": jnp.where(is_greedy, 0.0, temperature)[:, 0]}
    return dataclasses.replace(batch, settings=settings, edits=Edits(band=band))


def _xtc(filtered: Filtered, chance: Column, threshold: Column) -> Rows:
    """Averages over XTC's coin flip, which drops all tokens above `threshold` but the lowest.

    The result has log-probabilities for scores, and no settings left to apply.
    """
    columns, scores = filtered.batch.columns, filtered.batch.scores
    logprobs = filtered.logprobs(scores, filtered.keeps(scores, filtered.tokens))
    probs = jnp.exp(logprobs)
    is_top: Bool[Array, "rows width"] = (probs >= threshold) & (logprobs > -jnp.inf)
    least = -columns.largest(jnp.where(is_top, -logprobs, -jnp.inf).max(1, keepdims=True))
    dropped = logprobs > least
    rest = columns.add(row_sum(jnp.where(dropped, 0.0, probs)))
    factors = jnp.where(dropped, 1 - chance, 1 - chance + chance / jnp.maximum(rest, 1e-37))
    changed = jnp.where(
        factors > 0, logprobs + jnp.log(jnp.where(factors > 0, factors, 1.0)), -jnp.inf
    )
    is_valid = filtered.is_valid & ~jnp.isnan(chance + threshold)
    return dataclasses.replace(
        filtered.batch, scores=jnp.where(is_valid, changed, jnp.nan), settings={}
    )
