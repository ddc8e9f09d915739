import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxdecode as jd
from tests import toys

CHOICES = [[0], [1], [0, 0], [0, 2], [1, 0], [0, 0, 1]]


def test_the_fields_of_a_tree_given_in_any_order():
    tree = jd.Tree.from_choices(tuple(map(tuple, CHOICES[::-1])))
    assert tree.parents.tolist() == [-1, 0, 0, 1, 1, 2, 3]
    assert tree.depths.tolist() == [0, 1, 1, 2, 2, 2, 3]
    assert tree.ranks.tolist() == [-1, 0, 1, 0, 2, 0, 1]
    assert tree.paths.tolist() == [[0, 1, 3, 6], [0, 1, 4, -1], [0, 2, 5, -1]]
    seen = [np.flatnonzero(row).tolist() for row in np.asarray(tree.mask)]
    assert seen == [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5], [0, 1, 3, 6]]
    assert (tree.num_nodes, tree.depth, tree.width, tree.choices) == (7, 3, 3, CHOICES)
    picture = ElementTree.fromstring(tree._repr_svg_())
    assert len({(c.get("cx"), c.get("cy")) for c in picture.iterfind(".//{*}circle")}) == 7


def test_the_smallest_and_the_largest_tree():
    assert jd.Tree.from_choices([]).paths.tolist() == [[0]]
    assert jd.Tree.from_choices([[0] * n for n in range(1, 1024)]).paths.shape == (1, 1024)


def test_a_stored_tree_file_opens():
    assert (
        jd.Tree.from_choices(Path(__file__).parents[1] / "references/tree.json").choices == CHOICES
    )


def test_a_file_with_a_byte_order_mark_and_windows_line_endings(tmp_path):
    path = tmp_path / "árbol.json"
    path.write_text("\n" + json.dumps(CHOICES, indent=1), "utf-8-sig", newline="\r\n")
    assert jd.Tree.from_choices(path).choices == jd.Tree.from_choices(str(path)).choices == CHOICES
    for text, cause in [("[[0], [", "not valid JSON"), ('"other.json"', "list of paths")]:
        path.write_text(text)
        with pytest.raises(ValueError, match=f"árbol.json.*{cause}"):
            jd.Tree.from_choices(path)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([[0], [1, 0]], r"missing \[1\], the prefix of \[1, 0\]"),
        ([[0], (0,)], r"duplicate: \[0\]"),
        ([[0], [0, -1]], "negative rank"),
        ([[i] for i in range(1024)], "at most 1,024 nodes"),
        ([[10**12]], "rank past"),
        ([[]], "empty path"),
        ([0, 1], "list of integer ranks"),
        ([[0.5]], "list of integer ranks"),
    ],
)
def test_bad_choices_are_named(choices, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.Tree.from_choices(choices)


@pytest.mark.parametrize("seed", range(3))
def test_no_tree_of_that_size_beats_the_fitted_one(seed):
    table = np.random.default_rng(seed).dirichlet(np.ones(3), 3)[:, :2]

    def expected(choices):
        return sum(table[np.arange(len(choice)), choice].prod() for choice in choices)

    nodes = [c for depth in (1, 2, 3) for c in itertools.product(range(2), repeat=depth)]
    subsets = itertools.combinations(nodes, 5)
    trees = [some for some in subsets if all(c[:-1] in (*some, ()) for c in some)]
    best = jd.Tree.from_accuracies(table, 6)
    assert expected(best.choices) == pytest.approx(max(map(expected, trees)))
    assert jd.Tree.from_accuracies(table, 100).num_nodes == 15


def test_a_stack_pads_its_smaller_trees():
    trees = [jd.Tree.from_choices(toys.random_choices(n, seed=n)) for n in (3, 9)]
    stack = jd.Tree.stack(trees)
    assert stack.parents[0].tolist() == trees[0].parents.tolist() + [-1] * 6
    assert stack.mask[0].sum().item() == trees[0].mask.sum().item()
    assert (stack.num_nodes, stack.depth) == (9, max(tree.depth for tree in trees))
