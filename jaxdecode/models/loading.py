"""Building a model from its config and its weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jaxdecode._core.mesh import MeshAxes
from jaxdecode._core.unread import Unread
from jaxdecode.models.architectures import mistral, qwen, qwen3_5
from jaxdecode.models.architectures.bart import Bart
from jaxdecode.models.architectures.gemma3 import Gemma3
from jaxdecode.models.architectures.gemma4 import Gemma4
from jaxdecode.models.architectures.gpt2 import GPT2
from jaxdecode.models.architectures.llama import Llama
from jaxdecode.models.architectures.t5 import T5
from jaxdecode.models.architectures.whisper import Whisper
from jaxdecode.models.io.adapter import Adapted
from jaxdecode.models.io.checkpoint import Checkpoint, quantization
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.layout import Tensor, Weights
from jaxdecode.models.io.origin import Origin, read_companions
from jaxdecode.models.io.quantized import read_scheme
from jaxdecode.models.io.tokenizer_files import eos_and_vocabulary
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.models.narrow import Narrow, Scheme, check_scheme, quantized

_KINDS: dict[str, Callable[[Config, Weights], Any]] = {
    "bart": Bart.load,
    "gemma3_text": Gemma3.load,
    "gemma4_text": Gemma4.load,
    "gpt2": GPT2.load,
    "llama": Llama.load,
    "mistral": mistral.load,
    "qwen2": qwen.load_qwen2,
    "qwen3": qwen.load_qwen3,
    "qwen3_5_moe_text": qwen3_5.load,
    "qwen3_5_text": qwen3_5.load,
    "qwen3_moe": qwen.load_qwen3_moe,
    "t5": T5.load,
    "whisper": Whisper.load,
}
# What older exports saved, and the models compute for themselves or never read.
_DERIVED = (
    ".attn.bias",
    ".attn.masked_bias",
    ".rotary_emb.inv_freq",
    ".EncDecAttention.relative_attention_bias.weight",
)
# Models that also read images or audio, and Transformers' class for their text model alone.
_TEXT_CLASSES = {
    "gemma3": "Gemma3ForCausalLM",
    "gemma4": "Gemma4ForCausalLM",
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
}
# Their other parts, and Qwen3.5's layer for drafting.
_NOT_FOR_TEXT = ("vision_tower.", "multi_modal_projector.", "embed_vision.", "visual.")
_NOT_FOR_TEXT += ("audio_tower.", "embed_audio.", "mtp.")  # type: ignore[assignment]


def load_model(
    name: Name,
    *,
    dtype: DTypeLike = jnp.float32,
    quantize: Scheme | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    adapter: Name | None = None,
    mesh: Mesh | None = None,
    mesh_axes: tuple[str, str] = ("data", "model"),
) -> LanguageModel:
    """Loads a pretrained model, which is a `jd.Model` and a Flax NNX module.

    Every loop stops it at its own EOS ids, `model.eos`, unless it is given others.

    Args:
      name: a name on the Hugging Face Hub, or a folder with `config.json` and safetensors.
      dtype: float32 or bfloat16, for the weights, the cache and the logits.
      quantize: `"int8"`, `"fp8"` or `"int4"` rounds the layers' matrices as they are read, which
        changes the model's distribution, most at 4 bits. A quantised checkpoint's stay as they are.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the repository or folder the files lie.
      adapter: a PEFT LoRA adapter, as a folder or a name on the Hub, to merge into the weights.
      mesh: splits the weights over its model axis, one array at a time as it is read.
      mesh_axes: the names of the mesh's axes for the batch and for the weights.

    Raises:
      FileNotFoundError: if the model or one of its files cannot be found.
      PermissionError: if the Hub denies access.
      ConnectionError: if the Hub fails or cannot be reached, and a file is not in the cache.
      ValueError: for an architecture, a setting or a tensor that is not supported.
    """
    devices, repository = _Devices.of(mesh, mesh_axes), Repository(name, revision, subfolder)
    return _load(repository, adapter, devices, dtype, quantize, is_lazy=False)


def load_unread(repository: Repository, dtype: DTypeLike, quantize: Scheme | None) -> LanguageModel:
    """As `load_model`, for an `LLM` alone, which reads the weights while it compiles."""
    return _load(repository, None, _Devices(None, MeshAxes()), dtype, quantize, is_lazy=True)


def _load(
    repository: Repository,
    adapter: Name | None,
    devices: "_Devices",
    dtype: DTypeLike,
    quantize: Scheme | None,
    is_lazy: bool,
) -> LanguageModel:
    dtype = _check_dtype(dtype)
    check_scheme(quantize)
    checkpoint = (
        Checkpoint(repository) if adapter is None else Adapted(repository, Repository(adapter))
    )
    config = _text_model(repository.settings("config.json", required=True))
    layout, names = _layout(config, devices.shards, checkpoint)
    fill = functools.partial(_filled, devices=devices, dtype=dtype, scheme=quantize)
    # The form of a quantised checkpoint's matrix is known only once it has been read.
    is_lazy &= not quantization(config)
    architecture = _unread(layout, checkpoint, fill) if is_lazy else fill(layout, checkpoint.read)
    checkpoint.check_all_used(
        names, lambda name: _is_derived(name) or name.startswith(_NOT_FOR_TEXT)
    )
    eos, vocabulary = eos_and_vocabulary(repository)
    origin = Origin(config, jax.tree.leaves(layout), read_companions(repository), eos)
    return LanguageModel(architecture, origin, devices.axes, vocabulary)


def check_loads_whole(repository: Repository) -> None:
    """Raises unless `load_model` would read all of this model, so that saving could restore it."""
    config, checkpoint = repository.settings("config.json", required=True), Checkpoint(repository)
    if _text_model(config) is not config:
        raise ValueError("Its model also reads images, and jaxdecode keeps only the part for text.")
    if quantization(config):
        raise ValueError("Its weights are quantised, and jaxdecode saves only wide ones.")
    checkpoint.check_all_used(_layout(config, 1, checkpoint)[1], _is_derived)


def random_model(
    key: PRNGKeyArray,
    config: Mapping[str, Any],
    *,
    dtype: DTypeLike = jnp.float32,
    quantize: Scheme | None = None,
    mesh: Mesh | None = None,
    mesh_axes: tuple[str, str] = ("data", "model"),
) -> LanguageModel:
    """A model with random weights, for tests and benchmarks. `config` is as in `config.json`.

    A key gives the same model on any mesh. The other arguments are as in `load_model`.
    """
    devices, dtype, config = _Devices.of(mesh, mesh_axes), _check_dtype(dtype), _text_model(config)
    check_scheme(quantize)
    layout, names = _layout(config, devices.shards, stored=None)

    def draw(name: str, shape: tuple[int, ...]) -> Array:
        """Matrices scaled by their fan-in, and vectors near 1 for gains and near 0 for biases."""
        noise = jax.random.normal(jax.random.fold_in(key, names.index(name)), shape, dtype)
        if len(shape) > 1:
            return noise * math.prod(shape[2 if ".experts." in name else 1 :]) ** -0.5
        return 0.1 * noise + (0 if name.endswith("bias") else 1)

    origin = Origin(config, jax.tree.leaves(layout), companions={}, eos=())
    return LanguageModel(_filled(layout, draw, devices, dtype, quantize), origin, devices.axes)


class _Devices(NamedTuple):
    """Where the weights go."""

    mesh: Mesh | None
    axes: MeshAxes

    @classmethod
    def of(cls, mesh: Any, mesh_axes: Any) -> "_Devices":
        axes = MeshAxes.of(mesh_axes)
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must come from jax.make_mesh, got {type(mesh).__name__}.")
        names = set() if mesh is None else set(mesh.axis_names)
        # A mesh may have more axes than our two. But if it lacks one of ours and has an unknown
        # one, the caller has probably named it differently, and would get no sharding.
        if names - {axes.data, axes.model} and not {axes.data, axes.model} <= names:
            raise ValueError(
                f"mesh has the axes {sorted(names)}, and mesh_axes is {tuple(mesh_axes)}. "
                "Pass mesh_axes=(the batch's axis, the weights' axis)."
            )
        return cls(mesh, axes)

    @property
    def shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape.get(self.axes.model, 1)

    def place(self, array: Any, split: int | None) -> Array:
        if self.mesh is None:
            return jnp.asarray(array)
        # A row's scales may be too few to split as its values are.
        is_whole = split is None or self.shards == 1 or array.shape[split] % self.shards
        spec = P() if is_whole else P(*[None] * (split or 0), self.axes.model)
        sharding, on_host = NamedSharding(self.mesh, spec), np.asarray(array)
        return jax.make_array_from_callback(array.shape, sharding, on_host.__getitem__)


def _text_model(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that also reads images keeps its text model's config inside its own."""
    kind = str(config.get("model_type"))
    if kind not in _TEXT_CLASSES or not isinstance(config.get("text_config"), dict):
        return config
    names = "eos_token_id", "quantization_config", "tie_word_embeddings"
    shared = {name: config[name] for name in names if name in config}
    kinds = {"model_type": f"{kind}_text", "architectures": [_TEXT_CLASSES[kind]]}
    return config["text_config"] | shared | kinds


def _layout(
    values: Mapping[str, Any], shards: int, stored: Checkpoint | None
) -> tuple[Any, list[str]]:
    """The architecture with a `Tensor` for each array, and the names of all that they read."""
    config, weights = Config(values), Weights(shards, stored)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(
            f"model_type={kind!r} is not supported. jaxdecode handles: {list(_KINDS)}."
        )
    if (settings := quantization(values)) is not None:
        read_scheme(settings)  # Refuses an unknown scheme before any weights are fetched.
    # Transformers' masks and caches heed these on any model, whatever its own code says.
    config.choice("is_causal", True)
    config.choice("attention_chunk_size", None)
    return _KINDS[kind](config, weights), weights.names + weights.unused


def _filled(
    layout: Any,
    read: Callable[[str, tuple[int, ...]], Any],
    devices: _Devices,
    dtype: DTypeLike,
    scheme: Scheme | None,
) -> Any:
    def fill(tensor: Tensor) -> Any:
        array = tensor.assemble([read(name, shape) for name, shape in tensor.shapes.items()], dtype)
        if scheme and tensor.may_be_narrow and not isinstance(array, Narrow):
            # Waiting keeps the wide matrices from queueing up on the device.
            array = jax.block_until_ready(quantized(array, scheme))
        return jax.tree.map(lambda part: devices.place(part, tensor.split), array)

    return jax.tree.map(fill, layout)


def _unread(layout: Any, checkpoint: Checkpoint, fill: Callable[..., Any]) -> Any:
    forms: dict[Any, Any] = {}

    def later(tensor: Tensor) -> Any:
        for name, shape in tensor.shapes.items():
            checkpoint.check(name, shape)
        # All layers have the same few forms, and each takes a while to trace.
        if (form := (*tensor.shapes.values(), *dataclasses.astuple(tensor)[1:])) not in forms:
            forms[form] = jax.eval_shape(lambda: fill(tensor, lambda _, shape: jnp.zeros(shape)))
        shapes, structure = jax.tree.flatten(forms[form])
        parts = functools.cache(lambda: jax.tree.leaves(fill(tensor, checkpoint.read)))
        return jax.tree.unflatten(structure, [Unread(x, parts, i) for i, x in enumerate(shapes)])

    return jax.tree.map(later, layout)


def _is_derived(name: str) -> bool:
    return name.endswith(_DERIVED)


def _check_dtype(dtype: DTypeLike) -> jnp.dtype:
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"dtype must be float32 or bfloat16, got {jnp.dtype(dtype)}.")
    return jnp.dtype(dtype)
