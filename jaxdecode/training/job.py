"""What the trainers share before and after fitting: the passages, the vocabulary and the result."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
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
from jaxdecode.training import passages
from jaxdecode.training.checkpoints import Checkpoints
from jaxdecode.training.passages import Passages
from jaxdecode.training.scale import scale
from jaxdecode.training.texts import Texts, cut, write

_HELD_OUT, _MOST_HELD_OUT = 0.04, 128  # A share of the texts, and a number of them.
_EPOCHS, _SHARD_BYTES = 3, 2**31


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
        """Writes a file for its loader in `jd.models`. It appears whole or not at all."""
        self._save(Path(path).expanduser())


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of training.

    Attributes:
      seed: for all that the host draws.
      epochs: passes over the shards.
      shards: the texts to learn from, in parts whose hidden states fit in memory.
      read: gives the passages of a shard, by its number. It keeps the last that it gave.
      held_out: whole passages, since neighbouring tokens give each other away.
      ranking: the target's tokens, from the commonest label to the rarest.
      draft_tokens: the first of those, which the drafter guesses among.
      checkpoints: for work on these passages.
      progress: whether to show bars.
    """

    seed: list[int]
    epochs: int
    shards: list[Texts]
    read: Callable[[int], Passages]
    held_out: Passages
    ranking: Int32[np.ndarray, " vocab"]
    draft_tokens: Int32[np.ndarray, " draft_vocab"]
    checkpoints: Checkpoints
    progress: bool

    def each_held_out(self) -> Iterator[Passages]:
        """One passage at a time, since logits for every place of it are large."""
        rows = np.arange(len(self.held_out.tokens), dtype=np.int32)
        return (self.held_out.take(jax.device_put(row)) for row in rows[:, None])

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
        tokens: int | None,
        epochs: int | None,
        draft_vocab: int | None,
        checkpoints: str | os.PathLike[str] | None,
        progress: bool,
        labels_are_text: bool = False,
    ) -> "Job":
        """Has the model answer the prompts, or cuts up the texts. See `labelled_by_text`."""
        key, usual = as_keys(key, ()), scale()
        tokens = check_count("tokens", usual.tokens if tokens is None else tokens, 1)
        epochs = check_count("epochs", _EPOCHS if epochs is None else epochs, 1)
        draft_vocab = usual.draft_vocab if draft_vocab is None else draft_vocab
        check_count("draft_vocab", draft_vocab, 1)
        plain = as_runner(model, *TREE_METHODS)
        runner = plain.with_taps(taps, then_last=True)
        seed = jax.device_get(jax.random.key_data(key)).tolist()
        eos = own_eos(model, eos)
        eos = np.ravel([] if eos is None else jax.device_get(eos)).tolist()
        if (prompts is None) == (texts is None):
            raise ValueError(
                "Pass prompts= for the model to answer, or else texts= for it to read."
            )
        if texts is None:
            given: Any = [_check_ids("prompts", jax.device_get(as_prompts(prompts)), target)]  # type: ignore[arg-type]
        else:
            given = _as_texts(texts, runner, target, tokens)
        folder = None if checkpoints is None else Path(checkpoints).expanduser()
        # The answers do not depend on the trainer, so those that share a folder write them once.
        saved = Checkpoints(folder).for_model(plain, target).given(seed, given, eos, tokens, usual)
        if texts is None:
            with bar("Writing", tokens, "token", progress) as shown:

                def report(more: int) -> None:
                    shown.update(min(more, shown.total - shown.n))  # The last batch runs past it.

                whole = write(key, model, given[0], eos, tokens, saved, report)
        else:
            whole = cut(model, given)
        if len(usable := np.flatnonzero(whole.answers[:, 1:2] >= 0)) < 2:
            raise ValueError(
                f"{whole.size} tokens are too few to train on. Give at least a few thousand."
            )
        order = np.random.default_rng(seed).permutation(usable)
        held_out, rest = np.split(order, [min(int(_HELD_OUT * len(order)) or 1, _MOST_HELD_OUT)])
        count = min(-(-len(rest) * passages.bytes_of_one(runner, whole) // _SHARD_BYTES), len(rest))
        shards, last = [*map(whole.take, np.array_split(rest, count))], dict[int, Passages]()

        def passages_of(some: Texts, is_shown: bool) -> Passages:
            with bar("Reading", some.size, "token", is_shown) as shown:
                found = passages.read(runner, some, target.vocab_size, shown.update)
            return found.labelled_by_text() if labels_are_text else found

        def read(number: int) -> Passages:
            if number not in last:
                last.clear()  # Before the next takes its memory.
                last[number] = passages_of(shards[number], progress and count == 1)
            return last[number]

        ranking = _ranking(read(0), shards[1:], target.vocab_size)
        held = passages_of(whole.take(held_out), is_shown=False)
        saved = saved.for_model(runner, target)
        return cls(
            seed, epochs, shards, read, held, ranking, ranking[:draft_vocab], saved, progress
        )


def _ranking(first: Passages, others: list[Texts], vocab: int) -> Int32[np.ndarray, " vocab"]:
    """By the labels of the first shard, and the tokens of the others."""
    labels, weights = jax.device_get((first.labels, first.weights))
    counts = np.bincount(np.maximum(labels, 0).ravel(), weights.ravel(), vocab)
    counts += sum(np.bincount(each.answers[each.answers >= 0], minlength=vocab) for each in others)
    # Ties go to the lower id, which in most tokenizers is the commoner token.
    return np.argsort(-counts, kind="stable").astype(np.int32)


def bar(label: str, total: int, unit: str, is_shown: bool, initial: int = 0) -> tqdm:
    """A progress bar. A log file gets a line now and then, and not one for each step."""
    options = {"mininterval": 0.2 if os.isatty(2) else 30, "disable": not is_shown}
    return tqdm(desc=label, total=total, unit=unit, initial=initial, **options)  # type: ignore[call-overload]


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
