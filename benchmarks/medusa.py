"""Times Medusa beside plain decoding: `python -m benchmarks.medusa HEADS`.

`jaxdecode train-medusa --out HEADS` makes the heads.
"""

import argparse
from pathlib import Path

import jaxdecode as jd
from benchmarks import report
from benchmarks.speculation import decode, pad

_MODEL, _NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
# None follows a template of the prompts that training uses.
_PROMPTS = [
    "Who was Marie Curie?",
    "My laptop will not turn on after I spilled water on it. What now?",
    "Translate into French: the shop closes at six, so please come early.",
    "If a train covers 180 km in 2.5 hours, what is its average speed?",
    "Suggest a name and a slogan for a shop that sells umbrellas.",
    "In SQL, how can I find the rows of one table that have no match in another?",
    "Summarize the plot of Hamlet.",
    "I feel nervous before speaking in public.",
    "Is a tomato a fruit or a vegetable?",
    "Pretend that you are a pirate and greet your new crew.",
    "Convert a temperature from Celsius to Fahrenheit in C.",
    "Where should I go for a weekend in Italy?",
    "Correct the grammar: me and him goes to the market every days.",
    "Which is heavier, a litre of oil or a litre of water?",
    "Draft a polite note asking my landlord to fix the heating.",
    "Tell me a joke, and then say why it is funny.",
]


def main() -> None:
    """Runs each prompt alone."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.medusa", description=__doc__)
    parser.add_argument("heads", type=Path)
    parser.add_argument("--write", type=Path, help="a Markdown page to put the table in")
    options = parser.parse_args()
    model, tokenizer = jd.models.load_model(_MODEL), jd.models.load_tokenizer(_MODEL)
    batches = list(pad([tokenizer.encode_chat(text) for text in _PROMPTS])[:, None])
    job = batches, _NEW_TOKENS, tokenizer.eos
    expected, plain_calls, plain_seconds = decode(*job, jd.generate, model)
    rows = []
    for nodes in (4, 16):
        drafter = jd.models.load_medusa(options.heads, model, tree=nodes)
        tokens, calls, seconds = decode(*job, jd.speculative_generate, model, drafter)
        count = (tokens >= 0).sum() - len(tokens)  # Each first token comes from the prompt's pass.
        speed_up = (count / seconds) / (plain_calls / plain_seconds)
        same = f"{(tokens == expected).all(1).sum()} of {len(tokens)}"
        rows.append([str(nodes), f"{count / calls:.2f}", f"{speed_up:.2f}x", same])
    caption = f"{_MODEL.partition('/')[2]} in float32, greedy, batch 1. {report.hardware()}."
    table = report.table(caption, ["Nodes", "Tokens per pass", "Speed-up", "Same answer"], rows)
    report.publish(table, "medusa", options.write)


if __name__ == "__main__":
    main()
