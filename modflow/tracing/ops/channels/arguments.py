"""Helpers with which channel rules read their arguments.

Torch accepts more than a rule can follow: None or a name for a dimension, dimension 0 of a 0-d
tensor, a tensor for a number. These helpers raise `UnsupportedCall` for such arguments.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modflow.tracing.ops.calling import require
from modflow.tracing.ops.channels.system import Dims


def as_int(value: Any) -> int:
    """Return a whole-number argument as a plain int."""
    require(isinstance(value, int | np.integer), "a whole number")
    return int(value)


def as_dim(dim: Any, ndim: int) -> int:
    """Return a `dim` argument as a position from 0 to `ndim - 1`."""
    position = as_int(dim)
    require(-ndim <= position < ndim, "a dimension that the tensor has")
    return position % ndim


def as_dims(dims: Any, ndim: int) -> list[int]:
    """Return an argument that names one dimension or several as a list of positions."""
    return [as_dim(dim, ndim) for dim in ([dims] if isinstance(dims, int) else as_sequence(dims))]


def as_sequence(value: Any) -> Sequence[Any]:
    """Return an argument that must be a tuple or a list, with its items unchanged."""
    require(isinstance(value, tuple | list), "a tuple or a list")
    items: Sequence[Any] = value
    return items


def as_tensors(value: Any) -> Sequence[Dims]:
    """Return an argument that must be a tuple or a list of tensors."""
    tensors = as_sequence(value)
    require(all(isinstance(each, Dims) for each in tensors), "a list of tensors")
    return tensors


def tensors_among(arguments: Mapping[str, Any]) -> list[Dims]:
    """Return the arguments that are tensors, in order."""
    return [each for each in arguments.values() if isinstance(each, Dims)]
