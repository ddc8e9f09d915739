"""Pretrained models in Flax NNX, and their tokenizers. These need the `models` extra."""

try:
    from jaxdecode.models.loading import load_model, random_model
    from jaxdecode.models.medusa import MedusaHeads
    from jaxdecode.models.medusa_files import load_medusa
    from jaxdecode.models.tokenizer import Tokenizer, load_tokenizer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"jaxdecode's models need the package {error.name}: install jaxdecode with its `models` "
        'extra, as in `pip install ".[models]"`.',
        name=error.name,
    ) from error

__all__ = [
    "MedusaHeads",
    "Tokenizer",
    "load_medusa",
    "load_model",
    "load_tokenizer",
    "random_model",
]
