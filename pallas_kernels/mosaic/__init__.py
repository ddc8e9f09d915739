"""The reductions in Pallas Mosaic GPU, for Hopper and later.

Each is two launches. `summary` streams the scores once over the whole GPU. Then a few
warpgroups per row select from that summary, and reread only the blocks that they must.
"""

from pallas_kernels.mosaic.cut import cut
from pallas_kernels.mosaic.draw import draw, draw_and_cut
from pallas_kernels.mosaic.primitives import is_interpreted
from pallas_kernels.mosaic.radius import radius
from pallas_kernels.mosaic.residual import residual
from pallas_kernels.mosaic.row import size_obstacle
from pallas_kernels.mosaic.top_k import best, top_k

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
