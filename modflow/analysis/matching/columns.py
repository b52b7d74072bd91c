"""Find out whether two paired maps read their input's elements in different orders.

A linear layer on flattened patches may take each patch as (height, width, channel), where a
convolution's weight is (channel, height, width). The tensor that both maps' inputs are moved from
is filled with labels, and the labels that each map reads for its first result are compared.
"""

from __future__ import annotations

import math

import numpy as np

from modflow.analysis.matching import moves
from modflow.analysis.matching.moves import Labels
from modflow.analysis.matching.operands import (
    is_padded_or_dilated,
    shape_of,
)
from modflow.analysis.matching.uses import ATTENTION_OPS
from modflow.analysis.matching.wiring import Node, Wiring
from modflow.record import Result, Shape


def column_order(a: tuple[Wiring, Node], b: tuple[Wiring, Node]) -> Labels | None:
    """Return the column of the first map for each of the second, or None if that is unknown."""
    paths = [_path(*each) for each in (a, b)]
    if not paths[0] or not paths[1] or not any(len(path) > 1 for path in paths):
        return None
    shapes = [shape_of(each[0].record, x[0]) for each, x in zip((a, b), paths, strict=True)]
    labels = np.arange(math.prod(shapes[0])).reshape(shapes[0])
    # The second model may hold the same tensor with its channels at the other end.
    layouts = [labels]
    if labels.ndim > 2:
        layouts += np.moveaxis(labels, 1, -1), np.moveaxis(labels, -1, 1)
    same = next((each for each in layouts if each.shape == shapes[1]), None)
    ours = _first_row(*a, paths[0], labels)
    theirs = None if same is None else _first_row(*b, paths[1], same)
    if ours is None or theirs is None:
        return None
    order = np.argsort(ours)
    if not np.array_equal(ours[order], np.unique(theirs)):
        return None
    return order[np.searchsorted(ours[order], theirs)]


def _path(wiring: Wiring, node: Node) -> list[Result]:
    """Return the value from which a map's input is moved, and each value from there to the map."""
    path = [node.data] if node.data and not node.projection else []
    while path:
        row = wiring.weights.rows[path[0][0]]
        is_pointwise = row.name in moves.POINTWISE and len(row.reads) == 1
        if not (moves.is_move(row) or is_pointwise):
            # The layout of a product's result says nothing of what its dimensions mean.
            return [] if row.name in ATTENTION_OPS else path
        path.insert(0, row.reads[0])
    return path


def _first_row(wiring: Wiring, node: Node, path: list[Result], labels: Labels) -> Labels | None:
    """Return the labels that a map multiplies with a row of its matrix, for its first result."""
    for at, slot in path[1:]:
        row = wiring.weights.rows[at]
        moved = moves.move(row, labels) if moves.is_move(row) else [labels]
        if moved is None:
            return None
        labels = moved[slot]
    if not labels.size:  # The map got no rows, as a detector's head does if nothing was found.
        return None
    assert node.matrix
    window: Shape = (node.matrix.inputs,)
    if kernel := node.matrix.kernel:
        given = wiring.weights.rows[node.first_row].arguments or {}
        if is_padded_or_dilated(given):
            return None
        window = (labels.shape[-len(kernel) - 1], *kernel)
    elif not node.matrix.reads_last_dimension:
        return None
    found = labels[(0,) * (labels.ndim - len(window)) + tuple(map(slice, window))].ravel()
    return found if len(found) == node.matrix.inputs else None
