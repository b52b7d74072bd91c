"""Helpers with which channel rules declare and read their arguments.

A rule must name every argument that it lets pass, as a parameter or with `knows`. An unknown one
might make positions matter, as `is_causal=True` does in attention, and so fixes the channels.

Torch also accepts more than a rule can follow: None or a name for a dimension, dimension 0 of a 0-d
tensor, a tensor for a number. The `as_` functions raise `UnsupportedCall` for such arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, TypeVar

from modflow.tracing.ops.calling import require
from modflow.tracing.ops.channels.system import Dims

Rule = TypeVar("Rule", bound=Callable[..., Any])

_KNOWN: dict[Callable[..., Any], tuple[list[str], list[str]]] = {}  # What `knows` was told.


def knows(*, ignored: str = "", operands: str = "") -> Callable[[Rule], Rule]:
    """Return a decorator that names the arguments that a rule covers besides its own parameters.

    Args:
        ignored: Names, separated by spaces, of the arguments that make no difference to which
            indices correspond, such as `eps`. The rule is not passed these.
        operands: Names of the arguments that the rule treats alike. It is passed the tensors among
            them, in this order, as the list `operands`. Numbers and None are left out.
    """

    def decorate(rule: Rule) -> Rule:
        _KNOWN[rule] = ignored.split(), operands.split()
        return rule

    return decorate


def arguments_for(rule: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments as a rule takes them, following what it declared with `knows`."""
    ignored, operands = _KNOWN.get(rule, ((), ()))
    left = dict(arguments)
    for name in ignored:
        require(not _has_axes(left.pop(name, None)), f"`{name}` to be no tensor with dimensions")
    if operands:
        values = [left.pop(name, None) for name in operands]
        require(all(isinstance(each, Dims | Number | None) for each in values), "plain operands")
        left["operands"] = [each for each in values if isinstance(each, Dims)]
    return left


def _has_axes(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_axes, value))
    return isinstance(value, Dims) and value.ndim > 0


def as_int(value: Any) -> int:
    """Return a whole-number argument as a plain int."""
    require(isinstance(value, int), "a whole number")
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
