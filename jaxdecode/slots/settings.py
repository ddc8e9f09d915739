"""A request's settings, brought to the shapes that the slots were compiled for."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxdecode._core.arguments import jitted, pad_to, to_device
from jaxdecode._core.axes import is_shared
from jaxdecode._core.prompts import as_inputs
from jaxdecode._core.pytrees import replace
from jaxdecode._core.stopping import as_budget, as_eos
from jaxdecode.drafters.interface import AnyTree
from jaxdecode.loops.options import LoopRequest, split_params
from jaxdecode.processors.processor import in_order
from jaxdecode.sampling.params import BASIC, SamplingParams
from jaxdecode.trees.tree import Tree, check_tree, with_batch_axis


class Settings(NamedTuple):
    """What can differ between requests. Every leaf leads with an axis for the batch."""

    params: Any
    eos: Any
    budget: Any
    processors: Any
    tree: AnyTree | None
    inputs: Any

    @classmethod
    def defaults(cls, request: LoopRequest) -> "Settings":
        """The slots' own, from the arguments of `slots_init`."""
        request.check_shared("slots")
        params, tree = request.params, request.tree
        if request.num_beams is None:  # The basic filters are always compiled in.
            params = _over(params, SamplingParams(**dict[str, Any](BASIC)))
        tree = with_batch_axis(tree) if isinstance(tree, Tree) else tree
        inputs = as_inputs(request.inputs, 1)
        given = cls(params, request.eos, request.budget, request.processors, tree, inputs)
        return jax.tree.map_with_path(
            functools.partial(_fit, like=None, count=1), given, is_leaf=is_shared
        )

    def for_requests(self, count: int, own: "Settings", has_beams: bool) -> "Settings":
        """These for so many requests, with all that they give in their place."""
        params, eos, budget, processors, tree, inputs = own
        if params is not None:
            params, eos, budget = split_params(params, own._asdict(), has_beams)
        check_tree(tree)
        if any(map(is_shared, jax.tree.leaves(processors, is_leaf=is_shared))):
            raise ValueError("All slots share one Catalogue. Give it to slots_init alone.")
        inputs = as_inputs(inputs, count)
        given, wanted = (
            jax.tree.map(lambda leaf: leaf.shape[1:], each) for each in (inputs, self.inputs)
        )
        if given != wanted:
            raise ValueError(
                f"inputs must be shaped like those that slots_init was given: {wanted} for each "
                f"request. Got {given}."
            )
        own = Settings(
            params=params,
            eos=None if eos is None else as_eos(eos),
            budget=None if budget is None else as_budget(budget),
            processors=in_order(processors),
            tree=tree,
            inputs=inputs,
        )
        is_default = count == 1 and params is None and not jax.tree.leaves(own)
        return self if is_default else _override(self, own, count)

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

    def _tree(self, tree: AnyTree) -> Tree:
        if not (isinstance(self.tree, Tree) and isinstance(tree, Tree)):
            raise ValueError(
                "tree needs slots whose drafter has a tree, and neither may be dynamic."
            )
        both = Tree.stack([jax.tree.map(lambda leaf: leaf.squeeze(0), self.tree), tree])
        if not _alike(both, self.tree):
            raise ValueError(
                "tree has more nodes to some depth, or a higher rank, than the drafter's."
            )
        return jax.tree.map(lambda leaf: lax.slice_in_dim(leaf, 1, 2), both)


@jitted("count")
def _override(defaults: Settings, own: Settings, count: int) -> Settings:
    """One small program, so that the large one that admits has one form whatever is given."""
    params = defaults.params if own.params is None else own.params
    if isinstance(own.params, SamplingParams):
        params = defaults._sampling(own.params)
    given = Settings(
        params=params,
        eos=defaults.eos if own.eos is None else own.eos,
        budget=defaults.budget if own.budget is None else own.budget,
        processors=defaults._processors(own.processors),
        tree=defaults.tree if own.tree is None else defaults._tree(own.tree),
        inputs=own.inputs,
    )
    return jax.tree.map_with_path(
        functools.partial(_fit, count=count), given, defaults, is_leaf=is_shared
    )


def _alike(*trees: Any) -> bool:
    return len({jax.tree.structure(tree) for tree in trees}) == 1


def _over(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    return replace(defaults, **{name: v for name, v in vars(params).items() if v is not None})


def _fit(path: Any, leaf: Any, like: Array | None, count: int) -> Array:
    """A row for each of so many requests, padded to the shape of the slots' own."""
    if is_shared(leaf):
        return leaf
    name, leaf = jax.tree_util.keystr(path).lstrip("."), jnp.atleast_1d(to_device(leaf))
    if len(leaf) not in (1, count):
        whom, sizes = ("one request", "1") if count == 1 else (f"{count} requests", f"1 or {count}")
        raise ValueError(
            f"{name} is for {whom}, so its first axis must be {sizes}. Got {leaf.shape}."
        )
    like = leaf if like is None else like
    if leaf.ndim != like.ndim or any(
        a > b for a, b in zip(leaf.shape[1:], like.shape[1:], strict=True)
    ):
        raise ValueError(
            f"{name} has shape {leaf.shape[1:]}, and these slots have room for {like.shape[1:]}. "
            "Give slots_init a larger one, padded with -1."
        )
    leaf = jnp.asarray(leaf, like.dtype)
    if leaf.shape[1:] != like.shape[1:]:
        leaf = pad_to(leaf, (len(leaf), *like.shape[1:]))
    return leaf if len(leaf) == count else jnp.repeat(leaf, count, axis=0)
