"""Times whole generations on a GPU: `python -m benchmarks.whole_loop`.

The model is a random Llama of 1.2 billion parameters. It needs `torch` and `transformers`.
"""

import argparse
import functools
import os
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jax import lax

import jaxdecode as jd
from benchmarks import recipes, report
from jaxdecode.loops.branching import BeamCache

_CONFIG: Any = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
_CONFIG |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
_CONFIG |= {"max_position_embeddings": 2048, "tie_word_embeddings": True}
_PROMPT, _NEW_TOKENS, _BEAMS = 32, 64, 4
# A random model's rows are flat. This temperature makes them about as peaked as real ones.
_TEMPERATURE, _TOP_P = 0.2, 0.9


@jax.jit
def _sample_by_sorting(model: Any, prompts: jax.Array) -> jax.Array:
    def draw(key: jax.Array, logits: jax.Array) -> jax.Array:
        return recipes.top_p_by_sorting(key, logits / _TEMPERATURE, jnp.float32(_TOP_P))

    def step(carry: Any, key: jax.Array) -> Any:
        logits, cache = model.decode(*carry)
        return (token := draw(key, logits), cache), token

    keys, (logits, cache) = (
        jax.random.split(jax.random.key(0), _NEW_TOKENS),
        model.prefill(prompts, _NEW_TOKENS),
    )
    return lax.scan(step, (draw(keys[0], logits), cache), keys[1:])[1]


@jax.jit
def _search_by_sorting(model: Any, prompts: jax.Array) -> Any:
    """The same cache as `beam_search`, and none of its bookkeeping."""

    def select(scores: jax.Array, logits: jax.Array) -> Any:
        totals = scores[..., None] + jax.nn.log_softmax(logits.astype(jnp.float32))
        scores, places = lax.top_k(totals.reshape(len(totals), -1), _BEAMS)
        return scores, places % logits.shape[-1], places // logits.shape[-1]

    def step(carry: Any, _: None) -> Any:
        (scores, tokens, parents), cache = carry
        logits, cache = cache.advance(model, tokens, parents)
        return (select(scores, logits), cache), (tokens, parents)

    logits, cache = model.prefill(prompts, _NEW_TOKENS)
    first = select(jnp.zeros((len(prompts), 1)), logits[:, None])
    start = first, BeamCache.of(model, prompts, cache, _BEAMS, _NEW_TOKENS)
    (last, _), links = lax.scan(step, start, length=_NEW_TOKENS - 1)
    return last, links


def main() -> None:
    """Times the prompt's pass and a fixed number of new tokens."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_loop", description=__doc__)
    parser.add_argument("--write", type=Path, help="a Markdown page to put the table in")
    options = parser.parse_args()
    key = jax.random.key(0)
    ours = jd.models.random_model(key, _CONFIG | {"model_type": "llama"}, dtype=jnp.bfloat16)
    with torch.device("cuda"):
        theirs: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_CONFIG)).bfloat16()
    theirs.generation_config.eos_token_id = None
    params, sizes = (
        jd.SamplingParams(temperature=_TEMPERATURE, top_p=_TOP_P),
        {"max_new_tokens": _NEW_TOKENS},
    )
    loops: dict[str, Any] = {
        "Top-p": (
            lambda prompts: jd.generate(key, ours, prompts, params, max_new_tokens=_NEW_TOKENS),
            functools.partial(_sample_by_sorting, ours),
            {"do_sample": True, "temperature": _TEMPERATURE, "top_p": _TOP_P, "top_k": 0},
        ),
        f"{_BEAMS} beams": (
            functools.partial(jd.beam_search, ours, num_beams=_BEAMS, max_new_tokens=_NEW_TOKENS),
            functools.partial(_search_by_sorting, ours),
            {"num_beams": _BEAMS},
        ),
    }

    def calls(name: str, batch: int) -> list[Callable[[], Any]]:
        *in_jax, settings = loops[name]
        prompts = np.random.default_rng(0).integers(10**5, size=(batch, _PROMPT), dtype=np.int32)
        ids = torch.tensor(prompts, dtype=torch.long, device="cuda")
        given = settings | sizes | {"attention_mask": torch.ones_like(ids)}
        ready = [
            functools.partial(lambda run: jax.block_until_ready(run(prompts)), run)
            for run in in_jax
        ]
        return [*ready, lambda: theirs.generate(ids, **given).cpu()]

    table = {(name, batch): calls(name, batch) for name in loops for batch in (1, 64)}
    with ThreadPoolExecutor(8) as pool:  # Compiles.
        list(pool.map(lambda run: run(), [run for row in table.values() for run in row[:2]]))
    rows = [
        [
            name,
            str(batch),
            *(
                f"{batch * _NEW_TOKENS / min(timeit.repeat(run, number=1, repeat=3)):,.0f}"
                for run in row
            ),
        ]
        for (name, batch), row in table.items()
    ]
    caption = (
        f"New tokens per second, in bfloat16. {report.hardware()}, "
        f"Transformers {transformers.__version__}, PyTorch {torch.__version__}."
    )
    header = ["Loop", "Batch", "jaxdecode", "The same loop, sorting", "Transformers"]
    report.publish(report.table(caption, header, rows), "loops on gpu", options.write)


if __name__ == "__main__":
    main()
