"""Training drafters on a frozen model. This needs the `models` extra."""

import importlib

importlib.import_module("jaxdecode.models")  # It says how to install what is missing.

from jaxdecode.training.dflash import train_dflash  # noqa: E402
from jaxdecode.training.eagle import train_eagle  # noqa: E402
from jaxdecode.training.job import Trained  # noqa: E402
from jaxdecode.training.medusa import train_medusa  # noqa: E402

__all__ = ["Trained", "train_dflash", "train_eagle", "train_medusa"]
