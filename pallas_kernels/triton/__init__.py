"""The reductions in Triton, through jax-triton, for Turing, Ampere and Ada.

They have the two launches of the Mosaic kernels. Triton cannot call JAX's functions, so `rule` and
`noise` restate what those kernels are handed. It has no shared memory to address either, so a row's
lists live in a scratch array, which stays in cache.
"""

from pallas_kernels.triton.cut import cut
from pallas_kernels.triton.draw import draw, draw_and_cut
from pallas_kernels.triton.launch import is_interpreted, size_obstacle
from pallas_kernels.triton.radius import radius
from pallas_kernels.triton.residual import residual
from pallas_kernels.triton.top_k import best, top_k

__all__ = [
    "best",
    "cut",
    "draw",
    "draw_and_cut",
    "is_interpreted",
    "radius",
    "residual",
    "size_obstacle",
    "top_k",
]
