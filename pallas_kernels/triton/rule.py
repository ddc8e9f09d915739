"""The arithmetic of `jaxdecode.reductions.rule`, for one row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_kernels.triton.launch import FLOOR, MIN_P, TEMPERATURE, TOP_K, TOP_P

INF = tl.constexpr(float("inf"))


class Rule(NamedTuple):
    """A row's settings. One that is left out has the value that turns it off."""

    divisor: Any
    inverse_temperature: Any
    count_limit: Any
    top_p: Any
    min_p: Any
    floor: Any
    is_greedy: Any
    is_valid: Any


@triton.jit
def entry(
    ref: tl.tensor,
    row: tl.tensor,
    rows_per_entry: tl.constexpr,
    absent: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """This row's entry of an array, or `absent` if there is no such array."""
    if rows_per_entry == 0:  # In a conditional expression, Triton would compile both sides.
        value = tl.full((), absent, dtype)
    else:
        value = tl.load(ref + row // rows_per_entry)
    return value


@triton.jit
def rule_of(batch: tl.tuple, row: tl.tensor, spec: tl.constexpr) -> Rule:
    """The rule of this row."""
    temperature = entry(batch[TEMPERATURE], row, spec.temperature, 1, tl.float32)
    top_k = entry(batch[TOP_K], row, spec.top_k, 0, tl.int32)
    top_p = entry(batch[TOP_P], row, spec.top_p, 1, tl.float32)
    min_p = entry(batch[MIN_P], row, spec.min_p, 0, tl.float32)
    floor = entry(batch[FLOOR], row, spec.floor, -INF, tl.float32)
    is_valid = (temperature >= 0) & (temperature < INF) & (floor <= INF)
    is_valid &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    divisor = tl.minimum(tl.maximum(tl.where(temperature > 0, temperature, 1.0), 1e-37), 1e37)
    count_limit = tl.where((top_k > 0) & (top_k < spec.vocab), top_k, spec.no_limit)
    is_greedy = (temperature == 0) | (top_k == 1)
    return Rule(divisor, 1 / divisor, count_limit, top_p, min_p, floor, is_greedy, is_valid)


@triton.jit
def masked(spec: tl.constexpr) -> tl.tensor:
    """The score of a token that can never be drawn."""
    return tl.full((), 0.0 if spec.from_probs else -INF, tl.float32)


@triton.jit
def lowest(spec: tl.constexpr) -> tl.tensor:
    """The lowest score of a token that can be drawn."""
    return from_bits(0x00800000 if spec.from_probs else -0x00800001)


@triton.jit
def from_bits(bits: tl.constexpr) -> tl.tensor:
    """The float32 with these bits."""
    return tl.full((), bits, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def nan() -> tl.tensor:
    """A function, because Triton checks that globals are unchanged and NaN != NaN."""
    return from_bits(0x7FC00000)


@triton.jit
def log_weight(rule: Rule, scores: tl.tensor, peak: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The log of a token's probability over that of a token at `peak`."""
    gap = tl.log(scores * (1 / peak)) if spec.from_probs else scores - peak
    return tl.where(scores == peak, 0.0, gap * rule.inverse_temperature)


@triton.jit
def weight(rule: Rule, scores: tl.tensor, peak: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A token's probability over that of a token at `peak`."""
    if spec.from_probs and spec.temperature == 0:
        weights = tl.where(scores == peak, 1.0, scores * (1 / peak))
    else:
        weights = tl.exp(log_weight(rule, scores, peak, spec))
    return weights


@triton.jit
def mass_limit(rule: Rule, mass: tl.tensor) -> tl.tensor:
    """Top-p drops a token once this much of `mass` lies above it."""
    return tl.where(rule.top_p < 1, rule.top_p * mass, INF)


@triton.jit
def least(rule: Rule, peak: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The lowest score that min-p and the floor keep, and never below `lowest`."""
    floor = lowest(spec)
    if spec.min_p != 0:
        log_share = tl.log(rule.min_p)
        drop = log_share * rule.divisor
        if spec.from_probs:
            floor = peak * tl.where(rule.divisor == 1, rule.min_p, tl.exp(drop))
        else:
            floor = peak + drop
        rounded_down = log_weight(rule, floor, peak, spec) < log_share - 1e-3
        floor = tl.where(rounded_down, floor + tl.abs(floor) * (0.6 * 2.0**-23), floor)
        usable = (rule.min_p > 0) & (floor >= lowest(spec))
        floor = tl.where(usable, tl.minimum(floor, peak), lowest(spec))
    return tl.maximum(floor, tl.minimum(rule.floor, peak))
