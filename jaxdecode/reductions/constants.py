"""The numbers on which all back ends must agree. Kernels get them as `Rows.constants`."""

# Scores in a block. The Mosaic kernels need 128: one for each thread of a warpgroup.
BLOCK = 128
# Attempts at rejection sampling, before a row finds its exact threshold instead.
ROUNDS = 8
# From this top-p up, rejections are rare, so every attempt is offered the same blocks. XLA can then
# make all the attempts at once.
INDEPENDENT_TOP_P = 0.75
# The attempt whose noise draws from a residual. No other draw reaches it, so a caller may draft
# and verify with one key.
RESIDUAL_ATTEMPT = ROUNDS + 1
# Our first Threefry counter. `jax.random` counts from zero, so a key that was also split shares no
# bits with our noise.
FIRST_STREAM = 0x6A640000
# Two float32 sums of one row's weights agree to well within this ratio, in any order.
ROUNDING = 2e-5
# A residual is at least this times the target's probability, so that there is a token to draw
# even if rounding makes the whole of `max(p - q, 0)` zero.
RESIDUAL_FLOOR = 1e-18
# The k of a top-k filter that is off.
NO_LIMIT = 2**31 - 1
