"""Runs every public call of the suite under JAX's transfer guard.

The tests' own arithmetic, which moves arrays freely, stays outside it.
"""

import dataclasses
import functools
import inspect

import jax
import numpy as np

import jaxdecode as jd

# The kernels' interpreters run on the host, so they cannot be guarded.
is_interpreting = False


def guarded(function):
    @functools.wraps(function)
    def call(*args, **keywords):
        if is_interpreting:
            return function(*args, **keywords)
        # As with any jitted function, a caller who passes NumPy arrays asks for their transfer.
        asked = any(isinstance(leaf, np.ndarray) for leaf in _leaves([args, keywords]))
        with (
            jax.transfer_guard_device_to_host("disallow"),
            jax.transfer_guard_host_to_device("allow" if asked else "disallow"),
        ):
            return function(*args, **keywords)

    return call


def _leaves(tree):
    def is_unbuilt(node):  # The `self` of an `__init__`.
        return getattr(node, "__dict__", None) == {}

    return jax.tree.leaves(tree, is_leaf=is_unbuilt)


def install():
    for name in jd.__all__:
        public = getattr(jd, name)
        if not inspect.isclass(public):
            setattr(jd, name, guarded(public))
        elif dataclasses.is_dataclass(public):
            _guard_members(public)


def _guard_members(cls):
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__init__":
            continue
        if inspect.isfunction(member):
            setattr(cls, name, guarded(member))
        elif isinstance(member, property):
            setattr(cls, name, property(guarded(member.fget)))
        elif isinstance(member, classmethod):
            setattr(cls, name, classmethod(guarded(member.__func__)))
