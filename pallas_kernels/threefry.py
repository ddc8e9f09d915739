"""JAX's random number generator, in operations that kernels have."""

import numpy as np

from pallas_kernels.contract import Pair

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key: Pair, counter: Pair) -> Pair:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    left, right = counter[0] + schedule[0], counter[1] + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << np.uint32(bits)) | (right >> np.uint32(32 - bits))) ^ left
        left = left + schedule[group % 3]
        right = right + (schedule[(group + 1) % 3] + np.uint32(group))
    return left, right
