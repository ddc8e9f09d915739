"""Handing llguidance a tokenizer's tokens, and starting a grammar on them."""

import json
from typing import Any

import numpy as np

from jaxdecode.text.grammar import Grammar, load_llguidance
from jaxdecode.text.preamble import PreambleMatcher
from jaxdecode.text.tokenizer import Tokenizer


class GrammarVocabulary:
    """A tokenizer as llguidance sees it: the bytes of each token, and a function that encodes.

    The attributes without an underscore have the names that llguidance looks for.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos: tuple[int, ...]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos[0]
        table = tokenizer._bytes.table
        self.tokens = table + [b""] * (max(eos) + 1 - len(table))
        for token in eos:  # An EOS ends the answer, so it must never be taken as text.
            self.tokens[token] = b""
        self.special_token_ids = [token for token, text in enumerate(self.tokens) if not text]
        self._is_not_eos = np.arange(-(-len(self.tokens) // 32) * 32) < len(self.tokens)
        self._is_not_eos[list(eos)] = False
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        llguidance = load_llguidance()
        self._index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=list(eos))

    @classmethod
    def of(cls, tokenizer: Tokenizer, eos: tuple[int, ...]) -> "GrammarVocabulary":
        """Built once for each tokenizer and EOS."""
        if eos not in (built := tokenizer._grammar_vocabularies):
            built[eos] = cls(tokenizer, eos)
        return built[eos]

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for text that the grammar leaves no choice about. The model must take these."""
        usual = self._tokenizer._spell(text.decode())
        if usual is not None and all(self.tokens[token] for token in usual):
            return usual
        # Such as `</s>`, whose usual token is a special one and stands for no text.
        return [self._ids[byte] for each in text if (byte := bytes([each])) in self._ids]

    def start(self, grammar: Grammar, continues_prompt: bool) -> Any:
        """An llguidance matcher at the start of an answer."""
        token_bytes = self._tokenizer._bytes
        # SentencePiece starts each text with a space, which decoding drops again.
        first = [next((t for t, text in enumerate(self.tokens) if text.startswith(b" ")), 0)]
        drops_space = token_bytes.of(first, None) != token_bytes.of(first, token_bytes.plain_token)
        plain = self._matcher(grammar, '" "' if drops_space and not continues_prompt else "")
        if grammar._preamble is None:
            return plain
        spaced = self._matcher(grammar, r"/\n{1,2}/?")
        return PreambleMatcher(grammar._preamble, plain, spaced, self._is_not_eos)

    def _matcher(self, grammar: Grammar, space: str) -> Any:
        llguidance = load_llguidance()
        # Only a vocabulary with a token for each letter can spell whatever a grammar dictates.
        can_spell = all(bytes([letter]) in self._ids for letter in range(32, 127))
        options = json.dumps({"no_forcing": not can_spell})
        outer = {"lark_grammar": f"%llguidance {options}\nstart: {space} @answer"}
        [inner] = json.loads(grammar._definition)["grammars"]
        definition = json.dumps({"grammars": [outer, inner | {"name": "answer"}]})
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._index, definition, log_level=0, limits=limits)
