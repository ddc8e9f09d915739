"""Reading the prediction layer out of a Qwen3.5 checkpoint."""

import dataclasses
from typing import Any

import jax

from jaxdecode._core.arguments import check_count
from jaxdecode.drafters.eagle import EagleDrafter
from jaxdecode.drafters.interface import AnyTree
from jaxdecode.models.architectures.layers import Dense
from jaxdecode.models.architectures.mtp import Mtp
from jaxdecode.models.io.checkpoint import Checkpoint
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.layout import Tensor, Weights
from jaxdecode.models.io.tensor_files import Stored
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.trees.choices import MAX_NODES
from jaxdecode.trees.dynamic import DynamicTree


class _PredictionLayer(Checkpoint):
    def _open(self) -> dict[str, Stored]:
        found = {n[len("mtp.") :]: x for n, x in super()._open().items() if n.startswith("mtp.")}
        if not found:
            raise ValueError(
                f"The checkpoint of {self._repository} has no prediction layer, which saving a "
                "model leaves out. Name the checkpoint that Qwen published."
            )
        return found


def load_mtp(
    name: Name,
    model: LanguageModel,
    *,
    tree: AnyTree | int = 16,
    revision: str | None = None,
    subfolder: str | None = None,
) -> EagleDrafter:
    """Loads the prediction layer of a Qwen3.5 checkpoint, as a drafter for `speculative_generate`.

    Args:
      name: the folder or Hub name of the checkpoint, which is usually the model's own.
      model: the target, from `load_model`. The layer takes its dtype, its embedding and its head.
      tree: as in `load_eagle`, and so are `revision` and `subfolder`.
    """
    config = Config(model.origin.config if isinstance(model, LanguageModel) else {})
    if not config.get("model_type", "").startswith("qwen3_5"):
        raise ValueError(
            "model must be a Qwen3.5 from load_model. No other has a prediction layer."
        )
    if not isinstance(tree, AnyTree):
        tree = DynamicTree(check_count("tree", tree, 2, MAX_NODES))
    checkpoint = _PredictionLayer(Repository(name, revision, subfolder))
    layout = Mtp.load(config, weights := Weights(shards=1, stored=checkpoint))

    def fill(tensor: Tensor) -> Any:
        stored = [checkpoint.read(*each) for each in tensor.shapes.items()]
        return jax.device_put(tensor.assemble(stored, model.output_matrix.dtype))

    layer = jax.tree.map(fill, layout)
    checkpoint.check_all_used(weights.names, is_derived=lambda _: False)
    borrowed = {"embedding": Dense(model.embedding_matrix), "head": Dense(model.output_matrix)}
    return EagleDrafter(dataclasses.replace(layer, **borrowed), tree)
