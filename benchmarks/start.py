"""Times `jaxdecode generate` from its start to its exit: `python -m benchmarks start`."""

import argparse
import os
import subprocess
import tempfile
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks import report
from benchmarks.timing import best


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="download it first")


def run(options: argparse.Namespace) -> None:
    """Once with an empty compilation cache, and then with the cache that this left."""
    command = ["jaxdecode", "generate", "Why is the sky blue?", "--model", options.model]
    command += ["--max-new-tokens", "16"]
    with tempfile.TemporaryDirectory() as folder:
        # The command would keep only its slowest programs in a cache that JAX's variable names.
        settings = {x: v for x, v in os.environ.items() if x != "JAX_COMPILATION_CACHE_DIR"}
        settings |= {"XDG_CACHE_HOME": folder, "HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}

        def answer() -> None:
            subprocess.run(command, env=settings, stdout=subprocess.DEVNULL, check=True)

        times = {"Empty": best(answer, repeat=1), "Filled": best(answer, repeat=3)}
    rows = [[name, f"{seconds:.1f}"] for name, seconds in times.items()]
    print(report.table(f"{options.model}. {report.hardware()}.", ["Cache", "Seconds"], rows))
