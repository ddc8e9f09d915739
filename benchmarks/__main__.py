"""Runs one of the benchmarks, and prints its table: `python -m benchmarks NAME`."""

import argparse
import importlib
import os
import sys

NAMES = [
    *("steps", "logits", "loops", "start", "ratios", "scaling", "scoring", "quantization"),
    *("jobs", "passes", "whole_loop", "families", "search", "narrow_products"),
    *("speculation", "speculative_steps", "trained_drafters", "wrong_drafters"),
]


def main() -> None:
    """Each benchmark is a module with `run(options)`, and perhaps `add_arguments(add)`."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the GPU.
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=NAMES)
    # Only the chosen one is imported, since some need PyTorch.
    benchmark = importlib.import_module(f"benchmarks.{parser.parse_args(sys.argv[1:2]).name}")
    parser.description = benchmark.__doc__
    if hasattr(benchmark, "add_arguments"):
        benchmark.add_arguments(parser.add_argument)
    benchmark.run(parser.parse_args())


if __name__ == "__main__":
    main()
