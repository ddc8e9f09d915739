"""Logits split over the eight CPU devices."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh_of(batch, vocab, kind=AxisType.Explicit):
    devices = np.array(jax.devices("cpu")).reshape(batch, vocab)
    return Mesh(devices, ("batch", "vocab"), axis_types=(kind, kind))


def place(logits, mesh):
    names = [name if size > 1 else None for name, size in mesh.shape.items()]
    return jax.device_put(
        logits, NamedSharding(mesh, P(names[0], *[None] * (logits.ndim - 2), names[1]))
    )
