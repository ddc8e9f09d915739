"""The `jaxdecode` command."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from jax.errors import JaxRuntimeError

from jaxdecode.cli.options import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. An error is one line on standard error, and exit status 2."""
    try:
        options = parse(arguments)
        # These load Flax, which `--help` can do without. The first says how to install it.
        importlib.import_module("jaxdecode.models")
        # It logs each retry of a download, and an error is to be one line.
        logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
        importlib.import_module(f"jaxdecode.cli.{options.command.partition('-')[0]}").run(options)
    except BrokenPipeError:
        # Python would fail again as it flushed standard output on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, MemoryError, JaxRuntimeError) as error:
        print("jaxdecode: error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    return 0
