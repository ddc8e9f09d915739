"""Pretrained models in Flax NNX, and their tokenizers. These need the `models` extra."""

try:
    from jaxdecode.models.architectures.medusa import MedusaHeads
    from jaxdecode.models.audio import audio_features
    from jaxdecode.models.generation_config import GenerationConfig, load_generation_config
    from jaxdecode.models.io.dflash_files import load_dflash
    from jaxdecode.models.io.eagle_files import load_eagle
    from jaxdecode.models.io.medusa_files import load_medusa
    from jaxdecode.models.io.mtp_files import load_mtp
    from jaxdecode.models.io.tokenizer_files import load_tokenizer
    from jaxdecode.models.loading import load_model, random_model
    from jaxdecode.models.saving import save_model
    from jaxdecode.text.tokenizer import Tokenizer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"jaxdecode's models need the package {error.name}: install jaxdecode with its `models` "
        'extra, as in `pip install --upgrade ".[models]"`.',
        name=error.name,
    ) from error

__all__ = [
    "GenerationConfig",
    "MedusaHeads",
    "Tokenizer",
    "audio_features",
    "load_dflash",
    "load_eagle",
    "load_generation_config",
    "load_medusa",
    "load_model",
    "load_mtp",
    "load_tokenizer",
    "random_model",
    "save_model",
]
