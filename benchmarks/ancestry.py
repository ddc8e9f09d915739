"""Times the two ways to keep a beam search's KV cache: `python -m benchmarks.ancestry`."""

import argparse
import concurrent.futures
import itertools
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jaxdecode as jd
from benchmarks import report
from jaxdecode.models import language_model

_PROMPT, _NEW_TOKENS = 128, 64
# Four layers of Llama 3.2 1B. The cost of either way grows with the layers alike.
_CONFIG = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_CPU_CONFIG = _CONFIG | {"hidden_size": 576, "intermediate_size": 1536}  # As in SmolLM2-135M.
_CPU_CONFIG |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def main() -> None:
    """Times whole searches on a random model."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ancestry", description=__doc__)
    parser.add_argument("--write", type=Path, help="a Markdown page to put the table in")
    options = parser.parse_args()
    on_cpu = jax.default_backend() == "cpu"
    config, dtype = (_CPU_CONFIG, jnp.float32) if on_cpu else (_CONFIG, jnp.bfloat16)
    model = jd.models.random_model(jax.random.key(0), config, dtype=dtype)
    cases = [(1, 4), (16, 4), (1, 32), (1, 128)]

    def lower(batch: int, beams: int, widest: int) -> Any:
        prompts = jax.random.randint(jax.random.key(1), (batch, _PROMPT), 0, model.vocab_size)
        jax.clear_caches()
        with mock.patch.object(language_model, "_MAX_ANCESTRY_BEAMS", widest):
            return jax.jit(
                lambda model: jd.beam_search(
                    model, prompts, num_beams=beams, max_new_tokens=_NEW_TOKENS
                )
            ).lower(model)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = {
            (case, widest): pool.submit(lower(*case, widest).compile)
            for case, widest in itertools.product(cases, (0, 128))
        }

    def milliseconds(program: Any) -> str:
        runs = timeit.repeat(lambda: jax.block_until_ready(program(model)), number=1, repeat=3)
        return f"{min(runs) * 1e3:,.0f}"

    rows = [
        [*map(str, case), *(milliseconds(programs[case, widest].result()) for widest in (0, 128))]
        for case in cases
    ]
    caption = (
        f"Milliseconds for {_NEW_TOKENS} steps after {_PROMPT} tokens, on four random Llama layers "
        f"of width {config['hidden_size']} in {jnp.dtype(dtype)}. {report.hardware()}."
    )
    table = report.table(caption, ["Requests", "Beams", "Reordering", "Ancestry"], rows)
    report.publish(table, f"ancestry on {jax.default_backend()}", options.write)


if __name__ == "__main__":
    main()
