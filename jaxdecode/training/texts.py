"""The tokens that a drafter learns from: the model's own answers, or a user's texts."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32, PRNGKeyArray

from jaxdecode._core.prompts import pad_lists
from jaxdecode._core.stopping import FinishReason
from jaxdecode.contract.door import as_runner
from jaxdecode.llm import LLM
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.training.checkpoints import Checkpoints
from jaxdecode.training.scale import scale

# Between greedy decoding and ordinary sampling, since a drafter serves both.
_TEMPERATURE = 0.5


class Texts(NamedTuple):
    """Prompts and their answers, each padded on the right with -1."""

    prompts: Int32[np.ndarray, "texts width"]
    answers: Int32[np.ndarray, "texts length"]

    @property
    def size(self) -> int:
        """How many tokens the answers have."""
        return int((self.answers >= 0).sum())

    def take(self, rows: Any) -> "Texts":
        """Some of them."""
        return Texts(self.prompts[rows], self.answers[rows])


def cut(model: Any, texts: Sequence[np.ndarray]) -> Texts:
    """Long texts as short ones, whose prompt is just their first token."""
    length = min(scale().length, (as_runner(model).max_length or 2**31) - 1)
    pieces = [text[i : i + length + 1] for text in texts for i in range(0, len(text) - 1, length)]
    return Texts(*np.split(pad_lists(pieces, len(pieces), length + 1), [1], axis=1))


def writer(model: Any, tokenizer: Any = None) -> LLM:
    """An `LLM` whose kernels are not tuned, since that would take longer than it saves here."""
    llm = LLM(model, tokenizer)
    llm._is_one_job = True
    return llm


def write(
    key: PRNGKeyArray,
    model: Any,
    prompts: Int32[np.ndarray, "prompts width"],
    eos: Sequence[int],
    wanted: int,
    saved: Checkpoints,
    report: Callable[[int], Any],
) -> Texts:
    """The model's answers to the prompts, over and over, unless the checkpoints hold them."""
    most = as_runner(model).max_length or 2**31
    if (length := min(scale().length, most - prompts.shape[1])) < 2:
        raise ValueError(
            f"The model reads only {most} tokens, which leaves no room to answer a prompt of "
            f"{prompts.shape[1]}. Train on shorter prompts."
        )
    llm, found = writer(model), list[Texts]()
    writers = min(-(-wanted // length) + 1, scale().writers)  # A small job takes small batches.

    def answer(number: int, batch: np.ndarray) -> np.ndarray:
        llm.model = model  # With nothing cached, a resumed run rounds as an unbroken one does.
        options: Any = {"max_new_tokens": length, "eos": list(eos)}
        params, rows = SamplingParams(temperature=_TEMPERATURE), [list[int]()] * len(batch)
        for event in llm.stream(jax.random.fold_in(key, number), list(batch), params, **options):
            if done := event.answer:
                has_eos = done.finish_reason == FinishReason.EOS
                rows[event.index] = done.tokens[:-1] if has_eos else done.tokens
                report(len(rows[event.index]))
        return pad_lists(rows, len(rows), length)

    for number in itertools.count():
        batch = prompts.take(number * writers + np.arange(writers), 0, mode="wrap")
        if arrays := saved.load(f"answers-{number}"):
            found.append(Texts(batch, *arrays))
            report(found[-1].size)
        else:
            found.append(Texts(batch, answer(number, batch)))
            saved.save(f"answers-{number}", found[-1].answers)
        # A model that only ever ends its text would go on for ever.
        if (wanted := wanted - found[-1].size) <= 0 or not found[-1].size:
            break
    return Texts(*map(np.concatenate, zip(*found, strict=True)))
