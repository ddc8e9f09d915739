"""Medusa's notation for a tree: for each node, the ranks of the guesses that lead to it."""

from typing import Any, TypeAlias

import numpy as np

Choice: TypeAlias = tuple[int, ...]

MAX_NODES = 1024


def check_choices(choices: Any) -> list[Choice]:
    """Requires distinct paths, each with all of its prefixes."""
    if not isinstance(choices, list | tuple):
        raise TypeError(
            f"choices must be a list of paths such as [[0], [0, 1]], got {type(choices).__name__}."
        )
    if len(choices) >= MAX_NODES:
        raise ValueError(
            f"choices make {len(choices) + 1:,} nodes with the root, but a tree has at most "
            f"{MAX_NODES:,} nodes."
        )
    seen: set[Choice] = set()
    for choice in choices:
        if not isinstance(choice, list | tuple) or not all(map(_is_integer, choice)):
            raise TypeError(f"Each of choices must be a list of integer ranks, got {choice!r}.")
        if not choice:
            raise ValueError("choices holds an empty path. Leave it out: every tree has a root.")
        if min(choice) < 0:
            raise ValueError(f"choices holds a negative rank, in {list(choice)}. The best is 0.")
        if max(choice) >= MAX_NODES:
            raise ValueError(f"choices holds a rank past {MAX_NODES - 1:,}, in {list(choice)}.")
        if tuple(choice) in seen:
            raise ValueError(f"choices holds a duplicate: {list(choice)}.")
        seen.add(tuple(map(int, choice)))
    for choice in sorted(seen):
        if len(choice) > 1 and choice[:-1] not in seen:
            raise ValueError(
                f"choices is missing {list(choice[:-1])}, the prefix of {list(choice)}."
            )
    return list(seen)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
