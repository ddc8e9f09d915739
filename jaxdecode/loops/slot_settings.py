"""A request's settings, brought to the shapes that the slots were compiled for."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxdecode._core.arguments import jitted, pad_to, to_device
from jaxdecode._core.pytrees import replace
from jaxdecode._core.stopping import as_budget, as_eos
from jaxdecode.beam.params import BeamParams
from jaxdecode.processors.processor import Processors, in_order
from jaxdecode.sampling.params import BASIC, SamplingParams, params_or_default
from jaxdecode.trees.tree import Tree, check_tree, with_batch_axis


class Settings(NamedTuple):
    """What can differ between requests. Every leaf leads with an axis for the batch."""

    params: Any
    eos: Int32[Array, "batch ids"]
    budget: Int32[Array, " batch"]
    processors: tuple[Any, ...]
    tree: Tree | None

    @classmethod
    def defaults(
        cls, params: Any, eos: Any, processors: Processors, tree: Tree | None, has_beams: bool
    ) -> "Settings":
        """The slots' own. The basic filters are always compiled in."""
        if has_beams:
            params = _check_beam_params(BeamParams() if params is None else params)
            eos, budget = params.eos if eos is None else eos, params.budget
        else:
            params, budget = (
                _over(params_or_default(params), SamplingParams(**dict[str, Any](BASIC))),
                None,
            )
        tree = None if tree is None else with_batch_axis(tree)
        given = cls(params, as_eos(eos), as_budget(budget), in_order(processors), tree)
        return jax.tree.map_with_path(lambda path, leaf: _fit(path, leaf, None), given)

    def for_request(
        self, params: Any, eos: Any, budget: Any, processors: Processors, tree: Tree | None
    ) -> "Settings":
        """These, with all that a request gives in their place."""
        if params is None:
            params = self.params
        elif isinstance(self.params, BeamParams):
            params = _check_beam_params(params)
            if eos is None:  # Parameters with no EOS id take the slots'.
                own = _fit((jax.tree_util.GetAttrKey("eos"),), params.eos, self.eos)
                eos = _own_or_else(own, self.eos)
            budget = params.budget if budget is None else budget
            params = replace(params, eos=self.params.eos)
        else:
            params = self._sampling(params_or_default(params))
        given = Settings(
            params,
            self.eos if eos is None else as_eos(eos),
            self.budget if budget is None else as_budget(budget),
            self._processors(in_order(processors)),
            self.tree if tree is None else self._tree(tree),
        )
        return jax.tree.map_with_path(_fit, given, self)

    def _sampling(self, params: SamplingParams) -> SamplingParams:
        for name, value in vars(params).items():
            own = getattr(self.params, name)
            if (value and not own) if name == "joint" else (value is not None and own is None):
                raise ValueError(f"These slots were compiled without {name}. Set it in slots_init.")
        return replace(_over(params, self.params), joint=self.params.joint)

    def _processors(self, processors: tuple[Any, ...]) -> tuple[Any, ...]:
        chosen, free = list(self.processors), list(range(len(self.processors)))
        for each in processors:
            place = next((i for i in free if _alike(chosen[i], each)), None)
            if place is None:
                raise ValueError(
                    f"These slots were compiled without this {type(each).__name__}. Give "
                    "slots_init one, with the values that other requests should have."
                )
            chosen[place] = each
            free.remove(place)
        return tuple(chosen)

    def _tree(self, tree: Tree) -> Tree:
        check_tree(tree)
        if self.tree is None:
            raise ValueError("tree needs slots whose drafter has a tree.")
        both = Tree.stack([jax.tree.map(lambda leaf: leaf.squeeze(0), self.tree), tree])
        if not _alike(both, self.tree):
            raise ValueError(
                "tree has more nodes to some depth, or a higher rank, than the drafter's."
            )
        return jax.tree.map(lambda leaf: lax.slice_in_dim(leaf, 1, 2), both)


def _check_beam_params(params: Any) -> BeamParams:
    if not isinstance(params, BeamParams):
        raise TypeError(
            f"With num_beams, params must be a jd.BeamParams, got {type(params).__name__}."
        )
    return params


@jitted()
def _own_or_else(own: Int32[Array, "1 ids"], default: Int32[Array, "1 ids"]) -> Array:
    return jnp.where((own < 0).all(), default, own)


def _alike(*trees: Any) -> bool:
    return len({jax.tree.structure(tree) for tree in trees}) == 1


def _over(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    return replace(defaults, **{name: v for name, v in vars(params).items() if v is not None})


def _fit(path: Any, leaf: Any, like: Array | None) -> Array:
    """One request's array, padded to the shape of the slots' own."""
    name, leaf = jax.tree_util.keystr(path).lstrip("."), jnp.atleast_1d(to_device(leaf))
    if len(leaf) != 1:
        raise ValueError(
            f"{name} is for one request, so its first axis must be 1. Got {leaf.shape}."
        )
    like = leaf if like is None else like
    if leaf.ndim != like.ndim or any(a > b for a, b in zip(leaf.shape, like.shape, strict=True)):
        raise ValueError(
            f"{name} has shape {leaf.shape[1:]}, and these slots have room for {like.shape[1:]}. "
            "Give slots_init a larger one, padded with -1."
        )
    leaf = jnp.asarray(leaf, like.dtype)
    return leaf if leaf.shape == like.shape else pad_to(leaf, like.shape)
