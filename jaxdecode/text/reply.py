"""An answer's text as it comes, split into its reasoning, its words and its tool calls."""

import dataclasses
from collections.abc import Collection, Sequence

from jaxdecode.text.reasoning import Reasoning
from jaxdecode.text.tokenizer import Tokenizer
from jaxdecode.text.tool_calls import MARKS, ToolCall, Tools


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a request's answers.

    Attributes:
      after: as in `Tokenizer.decode`, and so are `stop` and `clean_up`.
      hidden: tokens that are left out, although they are not special.
    """

    tokenizer: Tokenizer
    after: Sequence[int] | None
    stop: Sequence[str]
    clean_up: bool
    hidden: Collection[int]
    reasoning: Reasoning | None
    tools: Tools | None


class Reply:
    """One answer.

    Attributes:
      reasoning: what is settled of it, and so are `text` and `tool_calls`.
    """

    def __init__(self, reading: Reading) -> None:
        self.reasoning: str | None = None
        self.text, self.tool_calls = "", list[ToolCall]()
        self._reading, self._raw, tokenizer = reading, "", reading.tokenizer
        # Marks may be special tokens, which would otherwise leave no text to split at.
        marks = [*(MARKS if reading.tools else ()), *(reading.reasoning or ())[:2]]
        ids = set(map(tokenizer._backend.token_to_id, marks)) - {None}
        shown = frozenset(token for token in ids if not tokenizer._bytes.has_text(token))
        self._stream = tokenizer._stream(reading.after, reading.stop, reading.clean_up, shown)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come."""
        return self._stream.stopped

    def add(self, tokens: Sequence[int]) -> int:
        """Takes in tokens, and says how many came up to the end of any stop string."""
        places = [i for i, token in enumerate(tokens) if token not in self._reading.hidden]
        before = len(self._stream.tokens)
        self._raw += self._stream.add([tokens[i] for i in places])
        return places[len(self._stream.tokens) - before - 1] + 1 if self.stopped else len(tokens)

    def settle(self, is_whole: bool) -> tuple[str, str]:
        """The reasoning and the text that have been settled since the last call."""
        self._raw += self._stream.finish() if is_whole else ""
        text, old = self._raw, (self.reasoning or "", self.text)
        if self._reading.reasoning:
            self.reasoning, text = self._reading.reasoning.split(text, is_whole)
        if self._reading.tools:
            text, self.tool_calls = self._reading.tools.split(text, is_whole)
        self.text = text
        return (self.reasoning or "")[len(old[0]) :], text[len(old[1]) :]
