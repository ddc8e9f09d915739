"""The marks that a model puts around its reasoning."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxdecode.text.tokenizer import Tokenizer

# Those of Qwen3 and DeepSeek-R1, of Mistral's models, and of Gemma 4.
_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))
_LABELS = {"<|channel>": "thought\n"}  # What follows a first mark, and is no part of the reasoning.
_PROMPTS_END = 8  # Tokens, which is enough for a mark and the space after it.


class Reasoning(NamedTuple):
    """How an answer may start with reasoning.

    Attributes:
      start: the text of the first mark.
      end: that of the second.
      tokens: their ids, if each is one token.
      is_open: whether the prompt ends in the first mark, so that the answer must reason.
    """

    start: str
    end: str
    tokens: tuple[int, int] | None
    is_open: bool

    @classmethod
    def after(cls, tokenizer: Tokenizer, prompt: Sequence[int]) -> "Reasoning | None":
        """`None` if the prompt has closed the reasoning, as `enable_thinking=False` does."""
        ids = {marks: tuple(map(tokenizer._backend.token_to_id, marks)) for marks in _MARKS}
        known = [marks for marks in _MARKS if None not in ids[marks]]
        start, end = marks = (*known, _MARKS[0])[0]
        ending = tokenizer.decode(prompt[-_PROMPTS_END:], special=True, clean_up=False).rstrip()
        if ending.endswith(end):
            return None
        is_open = ending.removesuffix(_LABELS.get(start, "").strip()).endswith(start)
        return cls(start, end, ids[marks] if known else None, is_open)

    def split(self, text: str, is_whole: bool) -> tuple[str | None, str]:
        """The reasoning and the rest. More text can only add to each."""
        if not self.is_open:
            if not text.lstrip().startswith(self.start):
                could_start = self.start.startswith(text.lstrip())
                return None, "" if could_start and not is_whole else text
            text = text.lstrip().removeprefix(self.start)
        reasoning, end, rest = text.partition(self.end)
        if not end and not is_whole:
            reasoning = reasoning[: -len(self.end)]  # Those letters could be part of the mark.
        label = _LABELS.get(self.start, "")
        reasoning = "" if label.startswith(reasoning) else reasoning.removeprefix(label)
        return reasoning.strip(), rest.lstrip("\n")
