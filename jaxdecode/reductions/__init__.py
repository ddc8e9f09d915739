"""The few passes over the vocabulary that every step is built on."""

from jaxdecode.reductions.backends import Implementation
from jaxdecode.reductions.noise import Keys
from jaxdecode.reductions.passes import best, cut, draw, top_k
from jaxdecode.reductions.rows import Cut, Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.sharding import vary_like

__all__ = [
    "Cut",
    "Implementation",
    "Keys",
    "Rows",
    "Rule",
    "best",
    "cut",
    "draw",
    "top_k",
    "vary_like",
]
