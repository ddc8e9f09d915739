"""Times speculation beside plain decoding on real models: `python -m benchmarks.speculation`.

It also checks that greedy output is the same, prompt by prompt and as one batch.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxdecode as jd
from benchmarks import report

_TARGET, _DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 64
_PROMPTS = {
    "chat": [
        "Explain how a rainbow forms.",
        "Give me three tips for a job interview.",
        "Write a Python function that checks whether a number is prime.",
        "What were the main causes of the French Revolution?",
    ],
    "edit": [
        "Fix the spelling in this text and repeat it in full: The comittee met on Tuesday to "
        "discuss the new libary. Most members agreed that the old bilding is too small, and that "
        "the town should start to raise money for a larger one before the end of next year.",
        "Rename the variable n to count in this code:\n\ndef total(items):\n    n = 0\n"
        "    for item in items:\n        if item.is_valid():\n            n += item.price\n"
        "    print('The total is', n)\n    return n",
        "Rewrite this text, changing Anna to Maria: Anna walks to the harbour every morning. She "
        "buys fresh fish from the first boat that comes in, and carries it up the hill to her "
        "restaurant, where Anna and her brother cook lunch for forty people.",
        "Repeat this list, but replace apples with pears: two kilos of apples, a loaf of brown "
        "bread, six eggs, a litre of milk, a bag of rice, three tins of tomatoes, a jar of honey, "
        "and a small piece of hard cheese.",
    ],
}


def pad(prompts: list[list[int]]) -> np.ndarray:
    """Prompts at one width, so that they share a program."""
    width = max(map(len, prompts))
    return np.array([ids + [-1] * (width - len(ids)) for ids in prompts])


def decode(
    batches: list[np.ndarray], new_tokens: int, eos: Any, loop: Any, *models: Any
) -> tuple[np.ndarray, int, float]:
    """The greedy tokens, the target's passes and the seconds, less the prompts' own."""

    def timed(prompts: np.ndarray, budget: int) -> tuple[Any, float]:
        given = jax.random.key(0), *models, prompts, jd.SamplingParams(temperature=0)
        started = time.perf_counter()
        output = loop(*given, max_new_tokens=new_tokens, eos=eos, budget=budget)
        return jax.block_until_ready(output), time.perf_counter() - started

    timed(batches[0], 1)  # Compiles.
    outputs, seconds = zip(*(timed(batch, new_tokens) for batch in batches), strict=True)
    return (
        np.concatenate([output.tokens for output in outputs]),
        sum(int(output.target_calls.sum()) for output in outputs),
        sum(seconds) - len(batches) * timed(batches[0], 1)[1],
    )


def main() -> None:
    """Runs each prompt alone, and then the four of a kind as one batch."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--write", type=Path, help="a Markdown page to put the table in")
    options = parser.parse_args()
    model, tokenizer = jd.models.load_model(_TARGET), jd.models.load_tokenizer(_TARGET)
    drafters = {
        "135M model": jd.ModelDrafter(jd.models.load_model(_DRAFT)),
        "Prompt lookup": jd.PromptLookup(),
    }

    rows = []
    for kind, texts in _PROMPTS.items():
        prompts = pad([tokenizer.encode_chat(text) for text in texts])
        for batches in (list(prompts[:, None]), [prompts]):
            job = batches, _NEW_TOKENS, tokenizer.eos
            expected, plain_calls, plain_seconds = decode(*job, jd.generate, model)
            for name, drafter in drafters.items():
                tokens, calls, seconds = decode(*job, jd.speculative_generate, model, drafter)
                np.testing.assert_array_equal(tokens, expected)
                gains = f"{plain_calls / calls:.2f}", f"{plain_seconds / seconds:.2f}x"
                rows.append([f"{name}, {kind}", str(len(batches[0])), *gains])
    caption = f"{_TARGET.partition('/')[2]} in float32, greedy, 4 drafts. {report.hardware()}."
    table = report.table(
        caption, ["Drafter, prompts", "Batch", "Tokens per pass", "Speed-up"], rows
    )
    report.publish(table, f"speculation on {jax.default_backend()}", options.write)


if __name__ == "__main__":
    main()
