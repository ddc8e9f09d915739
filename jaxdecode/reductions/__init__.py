"""The few reductions over the vocabulary that every step is built on."""

from jaxdecode.reductions.backends import Implementation
from jaxdecode.reductions.columns import AxisName, Columns
from jaxdecode.reductions.constants import BLOCK, RESIDUAL_FLOOR
from jaxdecode.reductions.edits import Band, Biases, Edits, Strengths, mask
from jaxdecode.reductions.noise import Keys
from jaxdecode.reductions.residuals import Residuals
from jaxdecode.reductions.rows import Cut, Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.wrappers import best, cut, draw, draw_and_cut, radius, residual, top_k
from jaxdecode.reductions.xla.entries import noise_of
from jaxdecode.reductions.xla.summary import row_sum

__all__ = [
    "BLOCK",
    "RESIDUAL_FLOOR",
    "AxisName",
    "Band",
    "Biases",
    "Columns",
    "Cut",
    "Edits",
    "Implementation",
    "Keys",
    "Residuals",
    "Rows",
    "Rule",
    "Strengths",
    "best",
    "cut",
    "draw",
    "draw_and_cut",
    "mask",
    "noise_of",
    "radius",
    "residual",
    "row_sum",
    "top_k",
    "vary_like",
]
