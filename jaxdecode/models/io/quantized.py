"""The tensors of FP8, compressed-tensors and AWQ checkpoints, as `Narrow` matrices."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int8, Int32

from jaxdecode.models.io.config import Config
from jaxdecode.models.io.tensor_files import Stored
from jaxdecode.models.narrow import Narrow

Block: TypeAlias = tuple[int, int]  # The rows and the inputs that share a scale.
Parts: TypeAlias = dict[str, Stored]

# For narrow activations and caches. Ours stay wide.
_UNUSED = (".input_scale", ".input_zero_point", ".activation_scale", ".output_scale")
_UNUSED += (".q_scale", ".k_scale", ".v_scale", ".kv_scale")  # type: ignore[assignment]
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of its 8 outputs.
_FORMATS = "pack-quantized", "float-quantized", "int-quantized", "naive-quantized"


class _Scheme(NamedTuple):
    """The blocks that a scale may serve besides a row and a matrix, and if all have zero points."""

    blocks: list[Block]
    has_zeros: bool


def with_narrow_weights(tensors: Parts, settings: Any) -> Parts:
    """A checkpoint's tensors under the names of a wide one, given its `quantization_config`."""
    if settings is None:
        return tensors
    scheme = read_scheme(settings)
    rest = {name: each for name, each in tensors.items() if not name.endswith(_UNUSED)}
    found: Parts = {}

    def take(name: str, *endings: str) -> Parts:
        return {end: rest.pop(name + end) for end in endings if name + end in rest}

    def add(name: str, shape: tuple[int, ...], read: Callable[..., Any], parts: Parts) -> None:
        found[name] = Stored(shape, functools.partial(_checked, name, read, parts, shape, scheme))

    for name, tensor in tensors.items():
        if name.endswith(".qweight"):
            module, shape = name.removesuffix("qweight"), (8 * tensor.shape[-1], tensor.shape[0])
            add(f"{module}weight", shape, _awq, take(module, "qweight", "qzeros", "scales"))
        elif name.endswith(".weight_packed"):
            name = name.removesuffix("_packed")
            parts = take(name, "_packed", "_scale", "_zero_point", "_shape")
            shape = tuple(parts["_shape"].read().tolist()) if "_shape" in parts else ()  # type: ignore[assignment,union-attr]
            add(name, shape, _packed, parts)
        elif f"{name}_scale" in rest or f"{name}_scale_inv" in rest:
            add(
                name, tensor.shape, _unpacked, take(name, "", "_scale", "_scale_inv", "_zero_point")
            )
    return rest | found


def read_scheme(settings: Any) -> _Scheme:
    """From a `quantization_config`. It refuses any that is not supported."""
    try:
        config = Config(dict(settings))
        method = config.choice("quant_method", None, "fp8", "compressed-tensors", "awq")
        if method is None:
            raise ValueError("it has no quant_method.")
        if method == "fp8":
            config.choice("fmt", "e4m3")
            blocks = [config.get("weight_block_size")]
        elif method == "awq":
            Config({"version": config.get("version", "gemm").lower()}).choice("version", "gemm")
            config.choice("bits", 4)
            config.choice("zero_point", True)
            blocks = [(1, config.get("group_size", 128))]
        else:
            blocks = _compressed_blocks(config)
        blocks = [(rows, size) for rows, size in filter(None, blocks) if size and size > 0]
        groups = [
            Config(each).get("weights", {}) for each in config.get("config_groups", {}).values()
        ]
        return _Scheme(blocks, has_zeros={x.get("symmetric") for x in groups} == {False})
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"The model's quantization_config cannot be loaded: {error}") from error


def _compressed_blocks(config: Config) -> list[Any]:
    config.choice("format", *_FORMATS, "mixed-precision")
    config.choice("transform_config", {})
    Config(config.get("sparsity_config", {})).choice("format", "dense")
    blocks = []
    for group in map(Config, config.get("config_groups", {}).values()):
        group.choice("format", *_FORMATS)
        weights = Config(group.get("weights", {}))
        weights.choice("num_bits", 8, *[4] * (weights.choice("type", "int", "float") == "int"))
        weights.choice("strategy", "tensor", "channel", "group", "block")
        weights.choice("actorder", False, "weight", "static")  # The others permute the inputs.
        blocks += [weights.get("block_structure"), (1, weights.get("group_size"))]
    return blocks


def _checked(
    name: str, read: Callable[..., Any], parts: Parts, shape: tuple[int, ...], scheme: _Scheme
) -> Narrow:
    try:
        values, scales, zeros = read({end: part.read() for end, part in parts.items()}, shape)
        block = _block(shape, scales.shape, scheme.blocks)
        if zeros is None and scheme.has_zeros:
            raise ValueError("it has no zero points")
        if values.shape != shape or values.itemsize > 1 or scales.itemsize < 2:
            raise ValueError(
                f"it is {values.dtype}{list(values.shape)}, with {scales.dtype} scales"
            )
        # The GPU's kernel would read a NaN as a number.
        if values.dtype == jnp.float8_e4m3fn and (values.view(np.uint8) & 0x7F).max() == 0x7F:
            raise ValueError("it holds a NaN")
        # Some symmetric checkpoints store zero points too.
        zeros = _by_group(zeros.reshape(scales.shape), shape, block) if np.any(zeros) else None
        return Narrow(values, _by_group(scales, shape, block), zeros)
    except (LookupError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"The quantised tensor {name} is damaged, or does not fit quantization_config: {cause}."
        ) from error


def _block(shape: tuple[int, ...], scales: tuple[int, ...], blocks: list[Block]) -> Block:
    *stack, rows, inputs = shape
    for block in [(rows, inputs), (1, inputs), *blocks]:
        wanted = *stack, -(-rows // block[0]), -(-inputs // block[1])
        if [size for size in scales if size != 1] == [size for size in wanted if size != 1]:
            return block
    raise ValueError(f"its scales have shape {scales}")


def _by_group(each: Any, shape: tuple[int, ...], block: Block) -> Any:
    """From one for each block. If the last block is short, groups are the size that divides all."""
    *stack, rows, inputs = shape
    each = each.reshape(*stack, -(-rows // block[0]), -1)
    groups = np.arange(0, inputs, math.gcd(inputs, block[1])) // block[1]
    return each[..., np.arange(rows)[:, None] // block[0], groups]


def _unpacked(parts: Mapping[str, Any], shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    # Despite its name, DeepSeek's "inverse" scale multiplies the values too.
    scales = parts["_scale_inv"] if "_scale_inv" in parts else parts["_scale"]
    return parts[""], scales, parts.get("_zero_point")


def _packed(parts: Mapping[str, Any], shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    (rows, inputs), words, zeros = parts["_shape"], parts["_packed"], parts.get("_zero_point")
    bits = 4 if words.shape[1] == -(-inputs // 8) else 8
    if zeros is not None and zeros.dtype == np.int32:
        zeros = _fields(zeros.T, bits).T[:rows]
    values = _fields(words, bits)[:, :inputs]
    return values.astype(jnp.int4 if bits == 4 else np.int8), parts["_scale"], zeros


def _awq(parts: Mapping[str, Any], shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    values, zeros = (
        _fields(words, 4).reshape(len(words), -1, 8)[..., _AWQ_ORDER].reshape(len(words), -1).T
        for words in (parts["qweight"], parts["qzeros"])
    )
    return values.astype(jnp.int4), parts["scales"].T, zeros


def _fields(words: Int32[np.ndarray, "rows words"], bits: int) -> Int8[np.ndarray, "rows fields"]:
    """Each word's numbers from its lowest bits up, less half their range."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        octets = np.stack([octets & 15, octets >> 4], axis=2).reshape(len(words), -1)
    return (octets - np.uint8(1 << (bits - 1))).view(np.int8)
