"""Writes random matrices in each published format, with no code of the package."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Form(NamedTuple):
    method: str
    block: tuple  # The rows and the inputs that share a scale. `None` is all.
    bits: int = 8
    is_float: bool = False
    is_packed: bool = False
    has_zeros: bool = False

    @property
    def weights(self):
        """As compressed-tensors describes them."""
        rows, size = self.block
        strategy = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
        if rows != 1:
            strategy = {"strategy": "block", "block_structure": [rows, size]}
        kind = {"type": "float" if self.is_float else "int", "symmetric": not self.has_zeros}
        return {"num_bits": self.bits, **kind, **(strategy if rows else {"strategy": "tensor"})}

    @property
    def format(self):
        return f"{'pack' if self.is_packed else self.weights['type']}-quantized"

    @property
    def config(self):
        own = {
            "fp8": {"fmt": "e4m3", "weight_block_size": self.block[0] and list(self.block)},
            "awq": {"bits": 4, "group_size": self.block[1], "version": "GEMM", "zero_point": True},
            "compressed-tensors": {
                "format": self.format,
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": self.weights}},
                "ignore": ["lm_head"],
            },
        }
        return {"quant_method": self.method} | own[self.method]


COMPRESSED = "compressed-tensors"
FORMS = {
    "fp8 in blocks": Form("fp8", (24, 24), is_float=True),  # The last blocks are short.
    "fp8": Form("fp8", (None, None), is_float=True),
    "awq": Form("awq", (1, 16), bits=4, has_zeros=True),
    "W4A16": Form(COMPRESSED, (1, 16), bits=4, is_packed=True),
    "W4A16 with zeros": Form(COMPRESSED, (1, 8), bits=4, is_packed=True, has_zeros=True),
    "W8A16": Form(COMPRESSED, (1, None), is_packed=True),
    "W8A8": Form(COMPRESSED, (1, None)),
    "W8A8 with zeros": Form(COMPRESSED, (1, None), has_zeros=True),
    "FP8 by channel": Form(COMPRESSED, (1, None), is_float=True),
    "FP8 in blocks": Form(COMPRESSED, (8, 16), is_float=True),
}


def words(numbers, bits, order=None):
    """Each row's numbers in int32 words, in which field `i` holds number `order[i]`."""
    count = 32 // bits
    unsigned = np.pad(numbers + 2 ** (bits - 1), ((0, 0), (0, -numbers.shape[1] % count)))
    fields = unsigned.reshape(len(numbers), -1, count)[..., order or list(range(count))]
    return (fields << bits * np.arange(count)).sum(2).astype(np.uint32).view(np.int32).copy()


def matrix(rng, form, shape):
    """A module's tensors by the ends of their names, and the weights that they stand for."""
    block = [size or whole for size, whole in zip(form.block, shape, strict=True)]
    grid = [-(-whole // size) for size, whole in zip(block, shape, strict=True)]
    half = 2 ** (form.bits - 1)
    values = rng.integers(-half, half, shape)
    if form.is_float:
        values = values.astype(jnp.float8_e4m3fn)
    scales = (rng.uniform(0.1, 0.5, grid) / half).astype("f2" if form.method == "awq" else "f4")
    zeros = rng.integers(-half // 2, half // 2, grid) * form.has_zeros
    scale, zero = (np.kron(x, np.ones(block))[: shape[0], : shape[1]] for x in (scales, zeros))
    wide = np.float32((values.astype(float) - zero) * scale)
    if form.method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        packed = {"qweight": words(values.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        return packed | {"scales": scales.T.copy()}, wide
    if form.method == "fp8" and form.block[0]:
        return {"weight": values, "weight_scale_inv": scales}, wide
    tensors = {"weight_scale": scales if form.block[0] else scales.reshape(())}
    if form.is_packed:
        tensors |= {"weight_packed": words(values, form.bits), "weight_shape": np.array(shape)}
        zeros = words(zeros.T, form.bits).T.copy()
    else:
        tensors |= {"weight": values if form.is_float else np.int8(values)}
        tensors, zeros = tensors | {"input_scale": np.ones(1, "f4")}, np.int8(zeros)
    return tensors | ({"weight_zero_point": zeros} if form.has_zeros else {}), wide


def checkpoint(form, tensors):
    """These tensors with every projection replaced: as they are stored, and unpacked."""
    rng, stored, unpacked = np.random.default_rng(0), dict(tensors), dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        parts, unpacked[name] = matrix(rng, form, stored.pop(name).shape)
        stored |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
    return stored, unpacked
