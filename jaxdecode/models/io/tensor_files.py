"""The tensors in a safetensors or PyTorch file, read only when they are asked for."""

import collections
import functools
import json
import pickle
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxdecode.models.narrow import Narrow

_STORAGES = {
    "FloatStorage": jnp.float32,
    "HalfStorage": jnp.float16,
    "BFloat16Storage": jnp.bfloat16,
    "DoubleStorage": jnp.float64,
    "LongStorage": jnp.int64,
    "IntStorage": jnp.int32,
    "BoolStorage": jnp.bool,
}
_DTYPES = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16, "F64": jnp.float64}
_DTYPES |= {"F8_E4M3": jnp.float8_e4m3fn, "I64": jnp.int64, "I32": jnp.int32, "I8": jnp.int8}
_DTYPES |= {"BOOL": jnp.bool}
# What a damaged archive or pickle can raise.
_DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, LookupError)


class Stored(NamedTuple):
    """A tensor whose shape can be checked before it takes any memory."""

    shape: tuple[int, ...]
    read: Callable[[], Any]  # It gives a NumPy array, or a `Narrow` of them.

    def read_weights(self, name: str) -> Any:
        """Refuses quantised weights that came without their scales."""
        if isinstance(tensor := self.read(), Narrow):
            return tensor
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.itemsize == 1:
            raise ValueError(
                f"The tensor {name} is stored as {tensor.dtype}, which is not supported without "
                "scales and a quantization_config."
            )
        return tensor


def open_safetensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors and its metadata."""
    try:
        file: Any = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or is not a safetensors file: {error}.") from error

    # That has checked the header. But the library cannot give float8 to NumPy, and the pages of a
    # file that it has mapped count as the process's memory.
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()

    def read(name: str) -> np.ndarray:
        entry = header[name]
        if (dtype := entry["dtype"]) not in _DTYPES:
            raise ValueError(f"The tensor {name} is stored as {dtype}, which is not supported.")
        first, end = entry["data_offsets"]
        data = np.fromfile(path, np.uint8, end - first, offset=start + first)
        return data.view(_DTYPES[dtype]).reshape(entry["shape"])

    shapes = {name: tuple(header[name]["shape"]) for name in file.keys()}  # noqa: SIM118
    tensors = {name: Stored(shape, functools.partial(read, name)) for name, shape in shapes.items()}
    return tensors, file.metadata() or {}


def open_torch(path: Path) -> dict[str, Stored]:
    """A state dictionary from `torch.save`. Nothing that the file names is imported or called."""
    try:
        with zipfile.ZipFile(path) as archive:
            [index] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            with archive.open(index) as file:
                found = _Unpickler(file, path, index.removesuffix("data.pkl")).load()
    except (*_DAMAGE, AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is cut off, or is not plain tensors saved by PyTorch 1.6 or later: {error}."
        ) from error
    if not isinstance(found, dict) or not all(isinstance(v, Stored) for v in found.values()):
        raise ValueError(f"{path} must hold a state dictionary: names, and their tensors.")
    return {str(name): tensor for name, tensor in found.items()}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, folder: str) -> None:
        super().__init__(file)
        self._path, self._folder = path, folder

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, since a pickle can set attributes on whatever it is handed.
        match module, name:
            case "collections", "OrderedDict":
                return lambda: collections.OrderedDict()
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *parts: Stored(tuple(parts[2]), lambda: self._read(*parts[:4]))
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return name
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never run")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        return pid[1], pid[2]

    def _read(self, storage: tuple[str, str], start: int, shape: Any, steps: Any) -> np.ndarray:
        try:
            dtype = np.dtype(_STORAGES[storage[0]])
            end = start + 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
            member = f"{self._folder}data/{storage[1]}"
            with zipfile.ZipFile(self._path) as archive, archive.open(member) as file:
                data = file.read(end * dtype.itemsize)
            strides = [step * dtype.itemsize for step in steps]
            # NumPy refuses a view that reaches outside its buffer.
            return np.ndarray(
                shape, f"V{dtype.itemsize}", data, start * dtype.itemsize, strides
            ).view(dtype)
        except (*_DAMAGE, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{self._path} is damaged: {error}.") from error
