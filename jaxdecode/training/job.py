"""What the trainers share before and after fitting: the passages, the vocabulary and the result."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int32, PRNGKeyArray
from tqdm import tqdm

from jaxdecode._core.arguments import check_count
from jaxdecode._core.keys import as_keys
from jaxdecode._core.prompts import Prompts, as_prompts
from jaxdecode.contract.door import TREE_METHODS, as_runner, own_eos
from jaxdecode.contract.runner import Runner
from jaxdecode.models.io.drafter_files import Target
from jaxdecode.training import passages as sources
from jaxdecode.training.checkpoints import Checkpoints
from jaxdecode.training.passages import Passages

DRAFT_VOCAB, TOKENS = 8192, 150_000
_HELD_OUT = 0.04


@dataclasses.dataclass(frozen=True)
class Trained:
    """A drafter fresh from training.

    Attributes:
      drafter: for `speculative_generate`.
      accuracies: `[depths, ranks]`: how often its guess of each rank was right on held-out text,
        one token past the target's own, two tokens past it, and so on.
      held_out: how many tokens that text had.
    """

    drafter: Any
    accuracies: Float[np.ndarray, "depths ranks"]
    held_out: int
    _save: Callable[[Path], None] = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `load_eagle` or `load_medusa`. It appears whole or not at all."""
        self._save(Path(path).expanduser())


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of training.

    Attributes:
      seed: for all that the host draws.
      training: the passages to learn from.
      held_out: whole passages, since neighbouring tokens give each other away.
      ranking: the target's tokens, from the commonest label to the rarest.
      checkpoints: for work on these passages.
      progress: whether to show bars.
    """

    seed: list[int]
    training: Passages
    held_out: Passages
    ranking: Int32[np.ndarray, " vocab"]
    checkpoints: Checkpoints
    progress: bool

    @classmethod
    def start(
        cls,
        key: PRNGKeyArray,
        model: Any,
        target: Target,
        *,
        taps: tuple[int, ...] | None,
        prompts: Prompts | None,
        texts: Sequence[Sequence[int]] | None,
        eos: Any,
        tokens: int,
        checkpoints: str | os.PathLike[str] | None,
        progress: bool,
    ) -> "Job":
        """Has the model answer the prompts or read the texts, unless the checkpoints hold that."""
        key, tokens = as_keys(key, ()), check_count("tokens", tokens, 1)
        runner = as_runner(model, *TREE_METHODS).with_taps(taps, then_last=True)
        seed = jax.device_get(jax.random.key_data(key)).tolist()
        eos = own_eos(model, eos)
        eos = np.ravel([] if eos is None else jax.device_get(eos)).tolist()
        if (prompts is None) == (texts is None):
            raise ValueError(
                "Pass prompts= for the model to answer, or else texts= for it to read."
            )
        if texts is None:
            given: Any = [_check_ids("prompts", jax.device_get(as_prompts(prompts)), target)]  # type: ignore[arg-type]
            source = sources.from_prompts(key, runner, given[0], eos, tokens)
        else:
            given = _as_texts(texts, runner, target, tokens)
            source, tokens = sources.from_texts(runner, given), sum(len(t) - 1 for t in given)
        folder = None if checkpoints is None else Path(checkpoints).expanduser()
        saved = Checkpoints(folder).for_model(runner, target).given(seed, taps, given, eos, tokens)
        with bar("Writing" if texts is None else "Reading", tokens, "token", progress) as shown:
            passages = sources.gather(_resumed(source, saved, shown), source.batches, tokens)
        usable = np.flatnonzero(passages.labels[:, 1, 0] >= 0)
        if len(usable) < 2:
            raise ValueError(
                f"{passages.size} tokens are too few to train on. Give at least a few thousand."
            )
        order = np.random.default_rng(seed).permutation(usable)
        held_out, training = map(passages.take, np.split(order, [int(_HELD_OUT * len(order)) or 1]))
        labels, weights = np.maximum(training.labels, 0).ravel(), training.weights.ravel()
        # Ties go to the lower id, which in most tokenizers is the commoner token.
        ranking = np.argsort(-np.bincount(labels, weights, target.vocab_size), kind="stable")
        return cls(seed, training, held_out, ranking.astype(np.int32), saved, progress)


def bar(label: str, total: int, unit: str, is_shown: bool, initial: int = 0) -> tqdm:
    """A progress bar. A log file gets a line now and then, and not one for each step."""
    options = {"mininterval": 0.2 if os.isatty(2) else 30, "disable": not is_shown}
    return tqdm(desc=label, total=total, unit=unit, initial=initial, **options)  # type: ignore[call-overload]


def _resumed(source: sources.Source, saved: Checkpoints, shown: tqdm) -> Callable[[int], Passages]:
    def report(tokens: int) -> None:
        shown.update(min(tokens, shown.total - shown.n))  # The last batch runs past the total.

    def make(number: int) -> Passages:
        if arrays := saved.load(f"passages-{number}"):
            report((passages := Passages(*arrays)).size)
        else:
            saved.save(f"passages-{number}", passages := source.make(number, report))
        return passages

    return make


def _as_texts(texts: Any, runner: Runner, target: Target, tokens: int) -> list[np.ndarray]:
    """The first so many tokens of the texts, without padding."""
    if getattr(runner, "encode", None) is not None:
        raise ValueError("A model with an encoder cannot train on plain text. Give it prompts.")
    kept = []
    for text in map(np.asarray, jax.device_get(texts)):
        if text.ndim != 1 or (text.size and text.dtype.kind not in "iu"):
            raise TypeError(
                "texts must be a list of token lists, such as [tokenizer.encode(text)]."
            )
        if len(text := _check_ids("texts", text[text != -1], target)[: tokens + 1]) > 1:
            kept.append(text)
            tokens -= len(text) - 1
    if not kept:
        raise ValueError("texts is too short to train on.")
    return kept


def _check_ids(name: str, ids: np.ndarray, target: Target) -> np.ndarray:
    if (bad := ids[(ids < -1) | (ids >= len(target.embedding))]).size:
        raise ValueError(
            f"{name} holds {bad[0]}, and the model has {len(target.embedding):,} tokens."
        )
    return ids
