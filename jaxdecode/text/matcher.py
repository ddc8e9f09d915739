"""Following a batch of generations through their grammars."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import ArrayLike, Int32

from jaxdecode.text.grammar import Grammar
from jaxdecode.text.grammar_vocabulary import GrammarVocabulary
from jaxdecode.text.tokenizer import Tokenizer

Rows: TypeAlias = ArrayLike | Sequence[int] | None
# llguidance's matcher, or `None` for a row with no grammar.
Matcher: TypeAlias = Any


class GrammarMatcher:
    """Where each row stands in its grammar. It makes the `bitmask=` of every loop's step form.

    A row can end with EOS only once its text is complete. If its grammar fails, nothing is allowed:
    the row ends as `FinishReason.INVALID`, `errors` says why, and the other rows go on.

    Args:
      tokenizer: the model's.
      grammars: one for each prompt or slot, whose beams or samples all follow it. `None` allows
        any text.
      eos: the ids that the loop ends on, if they are not the tokenizer's.
      continues_prompt: whether the answers will be decoded with `after=`. If not, a SentencePiece
        answer starts with the space that decoding drops.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        grammars: Sequence[Grammar | None],
        *,
        eos: int | Sequence[int] | None = None,
        continues_prompt: bool = False,
    ) -> None:
        ids = tuple(np.atleast_1d(np.asarray(tokenizer.eos if eos is None else eos)).tolist())
        if not ids or min(ids) < 0:
            raise ValueError(f"A grammar needs EOS ids to end its answers, got {ids}. Pass eos=.")
        if not isinstance(grammars, Sequence) or not grammars:
            raise TypeError("grammars must be a list, with a Grammar or None for each row.")
        self._vocabulary = GrammarVocabulary.of(tokenizer, ids)
        self._continues_prompt, self._has_copies = continues_prompt, False
        size = len(self._vocabulary.tokens)
        is_token = np.arange(-(-size // 32) * 32) < size
        self._any_token = np.packbits(is_token, bitorder="little").view(np.int32)
        starts = {grammar: self._start(grammar) for grammar in set(map(_checked, grammars))}
        # One for each of a row's beams or samples. None is changed in place, so they can be shared.
        self._rows: list[list[Matcher]] = [[starts[grammar]] for grammar in grammars]

    @property
    def errors(self) -> list[str | None]:
        """For each row, why its grammar failed, or `None`. With beams, why any beam's did."""
        return [next(filter(None, map(_error, matchers)), None) for matchers in self._rows]

    def reset(self, row: int, grammar: Grammar | None) -> None:
        """Starts a row afresh, for the request that is about to be admitted to that slot."""
        self._rows[self._select(row).item()] = [self._start(_checked(grammar))]

    def bitmask(self, proposal: Any = None, *, rows: Rows = None) -> Int32[np.ndarray, "... words"]:
        """The tokens that may come next.

        Args:
          proposal: when speculating, from `speculative_propose` or `slots_propose`.
          rows: in slots, the `slot` of `slots_admit` or the `order` of `slots_step`.
        """
        chosen = self._select(rows)
        places = [self._rows[row] if row >= 0 else [None] for row in chosen.ravel()]
        if proposal is not None:
            drafts = np.asarray(proposal.tokens).tolist(), np.asarray(proposal.parents).tolist()
            samples = range(len(drafts[0]) // len(places))  # A proposal has a row for each.
            roots = [matchers[i % len(matchers)] for matchers in places for i in samples]
            places = [_along_drafts(*each) for each in zip(roots, *drafts, strict=True)]
        masks = np.zeros((len(places), max(map(len, places)), len(self._any_token)), np.int32)
        for mask, matchers in zip(masks, places, strict=True):
            mask[:] = [self._allowed(matcher) for matcher in matchers]
        has_places = proposal is not None or (self._has_copies and chosen.ndim)
        return masks if has_places else masks[:, 0]

    def advance(self, info: Any, *, rows: Rows = None) -> None:
        """Takes in the tokens of a step's info. `rows` is as in `bitmask`."""
        chosen, tokens = self._select(rows), np.asarray(info.tokens)
        if tokens.shape[: chosen.ndim] != chosen.shape:
            raise ValueError(
                f"info has tokens of shape {tokens.shape}, and there are {chosen.size} rows. "
                "Give a grammar for each row, and in slots pass rows=."
            )
        if hasattr(info, "parents"):
            parents = np.asarray(info.parents).reshape(chosen.size, -1)
        else:  # Each sample goes on from itself.
            samples = max(np.size(getattr(info, "done", ())) // chosen.size, 1)
            parents = np.tile(np.arange(samples), (chosen.size, 1))
        self._has_copies = hasattr(info, "parents") or parents.shape[1] > 1
        for row, *news in zip(
            chosen.ravel(), parents, tokens.reshape(*parents.shape, -1), strict=True
        ):
            if row >= 0:  # Before the first step, a row's beams or samples share one matcher.
                old, pairs = self._rows[row], zip(*news, strict=True)
                self._rows[row] = [_after(old[p % len(old)], new.tolist()) for p, new in pairs]

    def _start(self, grammar: Grammar | None) -> Matcher:
        return grammar and self._vocabulary.start(grammar, self._continues_prompt)

    def _select(self, rows: Rows) -> np.ndarray:
        count = len(self._rows)
        if isinstance(rows, list | tuple):  # As `slots_step` pads it.
            rows = [*rows, *[-1] * (count - len(rows))]
        chosen = np.arange(count) if rows is None else np.asarray(rows)
        if (chosen >= count).any() or (chosen < (-1 if chosen.ndim else 0)).any():
            raise ValueError(f"rows must be from 0 to {count - 1}, got {chosen.tolist()}.")
        return chosen

    def _allowed(self, matcher: Matcher) -> Int32[np.ndarray, " words"]:
        if matcher is None:
            return self._any_token
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(self._any_token)]
        # A matcher that has failed allows EOS, with which a broken answer would look finished.
        return np.zeros_like(mask) if matcher.is_error() else mask


def _checked(grammar: Grammar | None) -> Grammar | None:
    if not isinstance(grammar, Grammar | None):
        raise TypeError(f"A grammar must be a jd.text.Grammar or None, got {grammar!r}.")
    return grammar


def _after(matcher: Matcher, tokens: list[int]) -> Matcher:
    if matcher is None or not (tokens := [token for token in tokens if token >= 0]):
        return matcher
    moved = matcher.deep_copy()
    for token in tokens:
        # A complete text can only be followed by EOS, which llguidance would count as an error.
        if not moved.is_stopped():
            moved.consume_token(token)
    return moved


def _along_drafts(root: Matcher, tokens: list[int], parents: list[int]) -> list[Matcher]:
    """A matcher for each position of a proposal. The first is the newest token, already read."""
    matchers = [root]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        matchers.append(_after(matchers[parent], [token]))
    return matchers


def _error(matcher: Matcher) -> str | None:
    if matcher is None:
        return None
    matcher.compute_bitmask()  # Most failures show only here.
    if not matcher.is_error():
        return None
    message = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    if "NoExtension" in message:
        return f"no token of this vocabulary can go on with the text ({message})"
    return message
