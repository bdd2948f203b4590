"""Probabilities over a tree of classes, as graph nodes. Classes are on the last axis."""

from collections import defaultdict

import numpy as np

from darkroast.graph import emit
from darkroast.graph.builder import Value
from darkroast.graph.core import Array
from darkroast.graph.heads import Tree


def _groups_by_size(tree: Tree) -> list[Array]:
    """Siblings as (groups, size) tables. YOLO9000 has 1,700 groups, but few distinct sizes."""
    tables = defaultdict(list)
    for group in tree.groups():
        tables[len(group)].append(list(group))
    return [np.array(table) for table in tables.values()]


def _within_groups(x: Value, tree: Tree, op: str) -> Value:
    tables, parts = _groups_by_size(tree), []
    for table in tables:
        siblings = emit.gather(x, table, axis=-1)
        if op == "Softmax":
            result = emit.softmax(siblings, -1)
        else:
            result = emit.cast(siblings >= emit.reduce("Max", siblings, [-1]))
        parts.append(emit.reshape(result, *x.shape[:-1], table.size))
    order = np.concatenate([table.ravel() for table in tables])
    return emit.gather(emit.concat(parts, -1), np.argsort(order), axis=-1)


def tree_softmax(x: Value, tree: Tree) -> Value:
    """Each class's probability, given its parent."""
    return _within_groups(x, tree, "Softmax")


def absolute(conditional: Value, tree: Tree) -> Value:
    """The product along each class's path to the root, by doubling the reach in each round."""
    root = len(tree.parents)
    ancestors = np.array([root if parent < 0 else parent for parent in (*tree.parents, -1)])
    p = emit.pad(conditional, [0], [1], 1.0)
    while (ancestors != root).any():
        p = p * emit.gather(p, ancestors, axis=-1)
        ancestors = ancestors[ancestors]
    return emit.narrow(p, p.rank - 1, 0, root)


def deepest(conditional: Value, tree: Tree, *, descend: bool) -> tuple[Value, Value]:
    """The absolute probabilities, and a one-hot choice of the last class that is over a half.

    With `descend`, the best class at the top stands in where none is.
    """
    p = absolute(conditional, tree)
    eligible = emit.cast(p > 0.5)
    if descend:
        at_top = np.array(tree.parents) < 0
        eligible = emit.maximum(eligible, _within_groups(conditional, tree, "Best") * at_top)
    ranks = eligible * np.arange(1, len(tree.parents) + 1)
    return p, emit.cast(ranks >= emit.reduce("Max", ranks, [-1])) * eligible
