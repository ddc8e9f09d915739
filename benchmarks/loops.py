"""Times whole generations beside Transformers' on a CPU: `python -m benchmarks loops`.

It needs `torch` and `transformers`, which jaxdecode does not install.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import torch
import transformers

import jaxdecode as jd
from benchmarks import report
from benchmarks.timing import best

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 64


def run(options: argparse.Namespace) -> None:
    """Times the prompt's pass and a fixed number of new tokens."""
    ours = jd.models.load_model(_MODEL)
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    theirs.generation_config.eos_token_id = None
    prompt = jd.models.load_tokenizer(_MODEL).encode_chat("Tell me a story about a dragon.")

    def compare(name: str, batch: int, loop: Callable[..., Any], **settings: Any) -> list[str]:
        ids = torch.tensor([prompt] * batch)
        settings |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": _NEW_TOKENS}
        calls = (
            lambda: loop([prompt] * batch),
            lambda: theirs.generate(ids, **settings),
        )
        rates = [batch * _NEW_TOKENS / best(call, repeat=4) for call in calls]
        return [name, str(batch), *(f"{r:.1f}" for r in rates), f"{rates[0] / rates[1]:.1f}x"]

    def sample(prompts: list[list[int]]) -> Any:
        params = jd.SamplingParams(top_k=50, top_p=0.9)
        return jd.generate(
            jax.random.key(0), ours, prompts, params, max_new_tokens=_NEW_TOKENS, eos=[]
        )

    def search(prompts: list[list[int]]) -> Any:
        return jd.beam_search(
            ours, prompts, jd.BeamParams(eos=[]), num_beams=4, max_new_tokens=_NEW_TOKENS
        )

    rows = [
        compare("`generate`", batch, sample, do_sample=True, top_k=50, top_p=0.9)
        for batch in (1, 8)
    ]
    rows += [compare("`beam_search`, 4 beams", batch, search, num_beams=4) for batch in (1, 8)]
    caption = (
        f"New tokens per second, {_MODEL.partition('/')[2]} in float32. {report.hardware()}, "
        f"Transformers {transformers.__version__}, PyTorch {torch.__version__}."
    )
    header = ["Loop", "Batch", "jaxdecode", "Transformers", "Ratio"]
    print(report.table(caption, header, rows))
