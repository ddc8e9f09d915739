"""Text to tokens and back."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdecode.text import chat
from jaxdecode.text.stream import TextStream, Tokens
from jaxdecode.text.token_bytes import TokenBytes
from jaxdecode.text.tools import Tool


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer. Get one from `jd.models.load_tokenizer`.

    Attributes:
      eos: the ids that end a generation: those in the model's settings, and the tokenizer's own
        if the chat template ends turns with it.
      chat_template: the Jinja source of the chat template, if the model has one.
    """

    eos: tuple[int, ...]
    chat_template: str | None = dataclasses.field(repr=False)
    _special_tokens: Mapping[str, str] = dataclasses.field(repr=False)
    _backend: Any = dataclasses.field(repr=False)
    _find_tool_template: Callable[[], str | None] = dataclasses.field(repr=False)
    _cleans_up_spaces: bool = dataclasses.field(repr=False)

    @property
    def vocab_size(self) -> int:
        """How many ids the tokenizer has. A model's logits may be padded to more."""
        return self._backend.get_vocab_size()

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The tokens of plain text. `special` adds those that the model expects, such as BOS."""
        if not isinstance(text, str):
            raise TypeError(f"text must be one string, got {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The text is not valid UTF-8 at character {error.start}.") from error
        return list(self._backend.encode(text, add_special_tokens=special).ids)

    def encode_chat(
        self,
        messages: str | Sequence[Any],
        *,
        tools: Sequence[Tool] | None = None,
        continue_last: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The tokens of a conversation, up to where the assistant starts to answer.

        Args:
          messages: a user's message, or a list of `{"role": ..., "content": ...}`.
          tools: JSON schemas of functions, or Python functions with type hints and docstrings.
            A template that would not show them to the model raises an error.
          continue_last: leaves the last message open, for the model to go on with.
          **variables: more for the template, such as `documents` or `enable_thinking`.
        """
        text = self._render_chat(messages, tools, continue_last, variables)
        return self.encode(text, special=False)

    def _render_chat(
        self, messages: Any, tools: Any, continue_last: bool, variables: Mapping[str, Any]
    ) -> str:
        template = (tools is not None and self._tool_template) or self.chat_template
        if template is None:
            raise ValueError("This model has no chat template. Use `encode` for plain text.")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        variables = {**self._special_tokens, **variables}
        return chat.render(template, messages, tools, continue_last, variables)

    def decode(
        self,
        tokens: Tokens,
        *,
        after: Tokens | None = None,
        stop: str | Sequence[str] = (),
        clean_up: bool = True,
        special: bool = False,
    ) -> str:
        """The text of one row of tokens, without its padding.

        Args:
          tokens: the ids.
          after: the prompt's tokens, if the text goes on from it. A leading space is then kept,
            so that the two texts join correctly.
          stop: the text ends before the first of these strings. They may hold special tokens.
          clean_up: takes out spaces before punctuation, if the tokenizer's settings ask for that,
            as T5's do. Turn it off for text that a grammar has shaped.
          special: keeps special tokens, such as EOS and the marks around a tool call.
        """
        stream = self.stream(after=after, stop=stop, clean_up=clean_up, special=special)
        return stream.add(tokens) + stream.finish()

    def stream(
        self,
        *,
        after: Tokens | None = None,
        stop: str | Sequence[str] = (),
        clean_up: bool = True,
        special: bool = False,
    ) -> TextStream:
        """Starts what `decode` would do, for tokens that have yet to come."""
        return self._stream(after, stop, clean_up, special)

    def _stream(
        self, after: Tokens | None, stop: Any, clean_up: bool, special: bool | frozenset[int]
    ) -> TextStream:
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(each, str) and each for each in stops):
            raise ValueError(f"stop must be a string or a list of them, none empty. Got {stop!r}.")
        source = self._bytes_with(special or False)
        in_stops = {token for each in stops for token in self.encode(each, special=False)}
        hidden = {t: self._backend.id_to_token(t) for t in in_stops if not source.has_text(t)}
        prompt = [] if after is None else after
        return TextStream(source, prompt, stops, hidden, clean_up and self._cleans_up_spaces)

    def spellings(self, words: str | Sequence[str]) -> list[list[int]]:
        """The tokens of each word, with a leading space and without.

        They are what `jd.BannedWords` and `jd.StopSequences` take. The model can still reach the
        same letters through other tokens, such as those of a longer word.
        """
        found = []
        for word in [words] if isinstance(words, str) else words:
            forms = [word, word[1:] if word.startswith(" ") else f" {word}"] if word else []
            token = self._backend.token_to_id(word)
            if token is not None and not self._bytes.has_text(token):  # A special token.
                found.append([token])
            elif spelled := list(filter(None, map(self._spell, forms))):
                found += spelled
            else:
                raise ValueError(f"words holds {word!r}, which this tokenizer cannot spell.")
        return found

    def _spell(self, text: str) -> list[int] | None:
        """The usual tokens for exactly this text in the middle of another, if there are any."""
        # SentencePiece adds a space at the start of a text. So this also tries the text after
        # another character, which gets that space.
        for mark in ("", "\n", "("):
            skipped = len(self.encode(mark, special=False))
            ids = self.encode(mark + text, special=False)[skipped:]
            is_text = all(map(self._bytes.has_text, ids))
            if is_text and self._bytes.of(ids, self._bytes.plain_token) == text.encode():
                return ids
        return None

    @property
    def _bytes(self) -> TokenBytes:
        return self._bytes_with(special=False)

    def _bytes_with(self, special: bool | frozenset[int]) -> TokenBytes:
        if special not in self._decoders:
            self._decoders[special] = TokenBytes(self._backend, special)
        return self._decoders[special]

    @functools.cached_property
    def _decoders(self) -> dict[bool | frozenset[int], TokenBytes]:
        """Each remembers what it has found out about tokens."""
        return {}

    @functools.cached_property
    def _tool_template(self) -> str | None:
        return self._find_tool_template()

    @functools.cached_property
    def _grammar_vocabularies(self) -> dict[tuple[int, ...], Any]:
        """llguidance's index of the tokens, for each set of EOS ids. It is slow to build."""
        return {}
