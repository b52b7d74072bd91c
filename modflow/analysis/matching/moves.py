"""Repeat the recorded ops that only move values, on NumPy arrays of labels.

To learn where the elements of a tensor end up, fill an array of its shape with labels and move it
as the model moved the tensor. With the labels 0 to 5, `view(2, 3)[:, 0]` leaves 0 and 3.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from modflow.analysis.matching.operands import (
    is_padded_or_dilated,
)
from modflow.record import Operation, Shape

Labels = np.ndarray[Any, Any]
_Move = Callable[[Labels, dict[str, Any], list[Shape]], Sequence[Labels]]

_RESHAPES = [
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "view_as",
    "reshape_as",
    "squeeze",
    "unsqueeze",
    "ravel",
    "clone",
    "contiguous",
    "detach",
    "data",
    "to",
    "type",
    "type_as",
    "float",
    "half",
    "double",
    "bfloat16",
    "cpu",
    "cuda",
]
# The ops whose results may hold only a part of their operand.
SELECTIONS = frozenset(["getitem", "select", "narrow", "chunk", "split", "tensor_split", "unbind"])
JOINS = frozenset({"cat", "stack"})
# Common ops that leave each element in its place, given one tensor.
POINTWISE = frozenset(
    [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "gelu",
        "silu",
        "mish",
        "hardswish",
        "hardtanh",
        "tanh",
        "sigmoid",
        "clamp",
        "clip",
        "dropout",
        "add",
        "sub",
        "mul",
        "div",
    ]
)


def is_move(row: Operation) -> bool:
    """Tell whether an op only moves the values of one tensor, in a way that `move` can repeat."""
    return row.name in _MOVES and len(row.reads) == 1 and len(row.operands) - len(row.patterns) == 1


def move(row: Operation, labels: Labels) -> Sequence[Labels] | None:
    """Return the labels of each result of a move, or None if the call is of an unknown form."""
    shapes = [each.shape or () for each in row.results]
    try:
        results = _MOVES[row.name](labels, row.arguments or {}, shapes)
    except (KeyError, IndexError, TypeError, ValueError):  # such as a view as another dtype
        return None
    return results if [each.shape for each in results] == shapes else None


def _index(key: Any) -> Any:
    if isinstance(key, dict):
        return slice(*key["slice"])
    return ... if key == "..." else key


def _subscript(x: Labels, given: dict[str, Any], shapes: list[Shape]) -> list[Labels]:
    key = given.get("key")
    return [np.asarray(x[tuple(map(_index, key if isinstance(key, list) else [key]))])]


def _split(x: Labels, given: dict[str, Any], shapes: list[Shape]) -> list[Labels]:
    dim = given.get("dim", 0)
    return np.split(x, np.cumsum([shape[dim] for shape in shapes])[:-1], dim)


def _narrow(x: Labels, given: dict[str, Any], shapes: list[Shape]) -> list[Labels]:
    return [x.take(given["start"] + np.arange(given["length"]), given["dim"])]


def _unfold(x: Labels, given: dict[str, Any], shapes: list[Shape]) -> list[Labels]:
    """Repeat `Tensor.unfold`, or `F.unfold` without padding and dilation."""
    if "dimension" in given:
        dim = given["dimension"] % x.ndim
        windows = sliding_window_view(x, given["size"], dim)
        return [windows[(slice(None),) * dim + (slice(None, None, given["step"]),)]]
    if is_padded_or_dilated(given):
        raise ValueError
    size, stride = (np.broadcast_to(given.get(key, 1), 2) for key in ("kernel_size", "stride"))
    windows = sliding_window_view(x, tuple(size), (2, 3))[:, :, :: stride[0], :: stride[1]]
    return [windows.transpose(0, 1, 4, 5, 2, 3).reshape(shapes[0])]


def _each(names: str | list[str], function: _Move) -> dict[str, _Move]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, function)


_MOVES: dict[str, _Move] = {
    **_each(_RESHAPES, lambda x, _, shapes: [x.reshape(shapes[0])]),
    **_each("expand expand_as broadcast_to", lambda x, _, to: [np.broadcast_to(x, to[0])]),
    **_each("transpose swapdims", lambda x, given, _: [x.swapaxes(given["dim0"], given["dim1"])]),
    **_each("movedim moveaxis", lambda x, by, _: [np.moveaxis(x, by["source"], by["destination"])]),
    **_each("chunk split tensor_split", _split),
    **_each("t T", lambda x, *_: [x.T]),
    "swapaxes": lambda x, given, _: [x.swapaxes(given["axis0"], given["axis1"])],
    "mT": lambda x, *_: [x.swapaxes(-1, -2)],
    "permute": lambda x, given, _: [x.transpose(given["dims"])],
    "select": lambda x, given, _: [np.asarray(x.take(given["index"], given["dim"]))],
    "unbind": lambda x, given, _: list(map(np.asarray, np.moveaxis(x, given.get("dim", 0), 0))),
    "getitem": _subscript,
    "narrow": _narrow,
    "unfold": _unfold,
}
