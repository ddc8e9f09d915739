"""Sizes and bounds that the Mosaic and Triton kernels share."""

# Blocks that one program of stage 1 reads.
TILE_BLOCKS = 32
# Larger than every token and level, so that a minimum ignores it.
NO_TOKEN = 2**31 - 1
# A bisection halves the range of scores for this many steps. Then it halves the range of levels,
# which bounds the steps that are left.
STEPS_BY_VALUE = 12
# Bisection on the summary stops after this many steps, or with at most this many blocks too many.
SUMMARY_STEPS, SPARE_BLOCKS = 12, 12
# Listing 1,024 kept tokens takes one more, to see whether they are all.
_MAX_K = 1025


def too_large(vocab: int, k: int, *, max_vocab: int) -> str | None:
    """Why a row's summary or its k best would not fit on one multiprocessor, if they would not."""
    if vocab > max_vocab:
        return f"the kernels take at most {max_vocab:,} tokens, and the vocabulary has {vocab:,}"
    return f"the top-k kernel returns at most {_MAX_K:,} values, not {k:,}" if k > _MAX_K else None
