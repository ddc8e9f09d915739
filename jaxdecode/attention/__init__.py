"""Attention over a KV cache, at the cost of the entries that are filled."""

from jaxdecode.attention.operands import Heads, PageTable, Past, Segment, Weighting
from jaxdecode.attention.routes import attend, attend_to_all

__all__ = ["Heads", "PageTable", "Past", "Segment", "Weighting", "attend", "attend_to_all"]
