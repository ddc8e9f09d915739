"""The reductions in plain JAX: the specification, and the fallback from kernels."""

from jaxdecode.reductions.xla.best import best
from jaxdecode.reductions.xla.cut import cut
from jaxdecode.reductions.xla.draw import draw, draw_and_cut
from jaxdecode.reductions.xla.radius import radius
from jaxdecode.reductions.xla.residual import residual
from jaxdecode.reductions.xla.top_k import top_k

__all__ = ["best", "cut", "draw", "draw_and_cut", "radius", "residual", "top_k"]
