"""The few passes over the vocabulary that every step is built on."""

from jaxdecode.reductions.backends import Implementation
from jaxdecode.reductions.noise import Keys
from jaxdecode.reductions.passes import best, cut, draw, residual, top_k
from jaxdecode.reductions.residuals import TRACE, Residuals
from jaxdecode.reductions.rows import Cut, Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla.entries import noise_of

__all__ = [
    "TRACE",
    "Cut",
    "Implementation",
    "Keys",
    "Residuals",
    "Rows",
    "Rule",
    "best",
    "cut",
    "draw",
    "noise_of",
    "residual",
    "top_k",
    "vary_like",
]
