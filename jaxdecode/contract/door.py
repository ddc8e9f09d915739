"""Checking a user's model, and wrapping it as a `Runner`, once for each call."""

from typing import Any

import jax

from jaxdecode._core.pytrees import hide_functions
from jaxdecode.contract.decoder_model import DecoderModel
from jaxdecode.contract.forward import Forward
from jaxdecode.contract.own_cache import OwnCache
from jaxdecode.contract.runner import Runner
from jaxdecode.contract.stepwise import Stepwise

CHAIN_METHODS = ("extend", "drop")
TREE_METHODS = ("extend_tree", "keep_path")


def as_runner(model: Any, *methods: str, name: str = "model") -> Runner:
    """Requires a pytree with the methods of `Model`, and with any further ones."""
    if isinstance(model, Runner):
        return model
    if isinstance(model, DecoderModel):
        return model.decoder
    for method in ("prefill", "decode", *methods):
        if not callable(getattr(model, method, None)):
            advice = (
                "jd.Model, or use jd.from_decoder, jd.from_linen, jd.from_nnx or jd.from_forward"
            )
            if "extend_tree" in methods:
                advice = f"jd.TreeModel, or use jd.from_decoder{_why_not_a_decoder(model)}"
            raise TypeError(
                f"{name} needs a `{method}` method, which {type(model).__name__} lacks. "
                f"See {advice}."
            )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(
            f"{name} must be a pytree, and {type(model).__name__} is not. Make it an nnx.Module "
            "or a NamedTuple, or use jax.tree_util.register_dataclass."
        )
    max_length = getattr(model, "max_length", None)
    return OwnCache(hide_functions(model), max_length if isinstance(max_length, int) else None)


def own_eos(model: Any, eos: Any) -> Any:
    """The caller's EOS ids, or if there are none those that the model was loaded with."""
    return model.eos if eos is None and isinstance(model, DecoderModel) else eos


def _why_not_a_decoder(model: Any) -> str:
    if not isinstance(model, Stepwise | Forward):
        return ""
    return f". This one takes the {model.route} route because {model.reason}"
