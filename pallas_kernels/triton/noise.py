"""The noise of `jaxdecode.reductions.noise`, bit for bit."""

import triton
import triton.language as tl


@triton.jit
def key_of(
    words: tl.tensor, row: tl.tensor, rows_per_key: tl.constexpr, folds: tl.constexpr
) -> tl.tuple:
    """The key of this row."""
    first = words + 2 * (row // rows_per_key)
    key = tl.load(first), tl.load(first + 1)
    if folds:
        key = _threefry(key, tl.zeros((), tl.uint32), (row % rows_per_key).to(tl.uint32))
    return key


@triton.jit
def gumbel(key: tl.tuple, stream: tl.tensor, index: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Stream `2 * attempt` picks a block, the next a token, and `2 * rounds` a kept token."""
    counter = (tl.zeros_like(index) + stream + spec.first_stream).to(tl.uint32)
    high, low = _threefry(key, counter, index.to(tl.uint32))
    u = _uniform(high, low)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _uniform(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    scaled = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
    return tl.minimum(scaled, 1 - 2.0**-24)


@triton.jit
def _threefry(key: tl.tuple, left: tl.tensor, right: tl.tensor) -> tl.tuple:
    first, second, third = key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA
    left, right = left + first, right + second
    for group in tl.static_range(1, 6):
        for turn in tl.static_range(4):
            # The rotations 13, 15, 26, 6 and 17, 29, 16, 24, a byte each.
            left, right = _mix(
                left, right, (0x18101D11061A0F0D >> 8 * (turn + 4 * ((group - 1) % 2))) & 31
            )
        first, second, third = second, third, first
        left, right = left + first, right + (second + group)
    return left, right


@triton.jit
def _mix(left: tl.tensor, right: tl.tensor, bits: tl.constexpr) -> tl.tuple:
    left += right
    return left, ((right << bits) | (right >> (32 - bits))) ^ left
