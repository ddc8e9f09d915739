"""Text on the host: streaming, stop strings and grammars. `jd.models` loads tokenizers."""

from jaxdecode.text.grammar import Grammar
from jaxdecode.text.matcher import GrammarMatcher
from jaxdecode.text.stream import TextStream

__all__ = ["Grammar", "GrammarMatcher", "TextStream"]
