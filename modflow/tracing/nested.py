"""Finds and replaces the tensors inside a model's or an op's arguments and results.

Tensors can be nested in tuples, lists, mappings, dataclasses and arbitrary objects, such as a
key-value cache. The path to one is a `Keys` tuple: `output["hidden"][0].keys` has the path
`(("item", "hidden"), ("item", 0), ("attr", "keys"))`.
"""

from __future__ import annotations

import dataclasses
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

# The path to a nested value, as a sequence of ("item", key) and ("attr", name) steps.
Keys = tuple[tuple[str, Any], ...]

TENSORS = (Tensor, fx.Proxy)  # In a symbolic run, proxies stand for tensors.
LITERALS = frozenset(
    {type(None), type(...), bool, int, float, complex, str}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_TENSOR_OR_LITERAL = LITERALS | {Tensor}
_NEVER_SEARCHED = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)
_OBJECT_DEPTH = 5  # How deeply objects are searched. Plain containers may nest without limit.


def fields(value: Any) -> list[tuple[tuple[str, Any], Any]] | None:
    """Return the `(step, item)` pairs of a tuple, list, mapping or dataclass, or else None."""
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        if names and len(names) == len(value):
            return [(("attr", name), item) for name, item in zip(names, value, strict=True)]
        return [(("item", index), item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [(("item", key), item) for key, item in value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return [(("attr", name), getattr(value, name, None)) for name in names]
    return None


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes by name, from both its `__dict__` and its slots."""
    held = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    held[name] = getattr(value, name)
    return held


def is_dead_proxy(value: Any) -> bool:
    """Tell whether a value is a weak proxy whose target is gone. Even `isinstance` then raises."""
    try:
        return type(value) in weakref.ProxyTypes and not value.__class__
    except ReferenceError:
        return True


def leaves(value: Any, *, objects: bool = True) -> Iterator[tuple[Keys, Any]]:
    """Yield each tensor inside a value, in order, as `(path, tensor)`.

    Args:
        objects: Whether to search the attributes of arbitrary objects as well as containers.
            Modules, classes and functions are never searched.
    """
    pending: list[tuple[Keys, Any, int]] = [((), value, _OBJECT_DEPTH if objects else 0)]
    entered: dict[int, Any] = {}
    while pending:
        keys, item, depth = pending.pop()
        if type(item) in LITERALS:
            continue
        if isinstance(item, TENSORS):
            yield keys, item
        elif not isinstance(item, _NEVER_SEARCHED) and id(item) not in entered:
            parts = fields(item)
            if parts is None and depth:
                depth -= 1
                parts = [(("attr", name), part) for name, part in attributes(item).items()]
                if type(item).__name__ == "deque":
                    parts = fields(list(item))
            # The same tuple may appear twice, and a cycle always passes through something mutable.
            if not isinstance(item, tuple):
                entered[id(item)] = item
            pending += [((*keys, key), part, depth) for key, part in reversed(parts or ())]


def tensors_in(value: Any, *, objects: bool = True) -> list[Any]:
    """Return the tensors that `leaves` finds, without their paths."""
    if isinstance(value, TENSORS):
        return [value]
    # A flat tuple is the usual case, and needs no search.
    if type(value) is tuple and _TENSOR_OR_LITERAL.issuperset(map(type, value)):
        return [item for item in value if type(item) is Tensor]
    return [tensor for _, tensor in leaves(value, objects=objects)]


def has_numbers(value: Any) -> bool:
    """Tell whether a result holds anything other than tensors and None, such as a size."""
    if value is None or isinstance(value, TENSORS):
        return False
    parts = fields(value)
    return parts is None or any(has_numbers(part) for _, part in parts)


def results(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, list[Any]]]:
    """Split a model's return value into outputs, and yield the path and the tensors of each.

    Each tensor in a container is one output. Any other object that holds tensors, such as a
    key-value cache, is a single output with all of them.
    """
    parts = None if isinstance(value, TENSORS) else fields(value)
    if parts is not None:
        for key, part in parts:
            yield from results(part, (*keys, key))
    elif held := tensors_in(value):
        yield keys, held


def label(keys: Keys) -> str:
    """Return a path as users would write it, such as "hidden.0".

    Private attributes are left out, unless the path has nothing else.
    """
    public = [key for how, key in keys if how == "item" or not key.startswith("_")]
    return ".".join(map(str, public or [key for _, key in keys]))


def pick(value: Any, keys: Keys) -> Any:
    """Return the value that `keys` lead to. Saved graph modules call this; see `saved.py`."""
    for how, key in keys:
        value = value[key] if how == "item" else getattr(value, key)
    return value


def replace(value: Any, change: Callable[[Any], Any], *, keep_unchanged: bool = False) -> Any:
    """Return a copy of nested tuples, lists and dicts with `change` applied to each tensor.

    Named tuples keep their class. Any other object is returned as it is, without being searched.

    Args:
        keep_unchanged: Whether to return a container itself, and not a copy, if `change` returned
            all of its tensors unchanged.
    """
    kind = type(value)
    if isinstance(value, TENSORS):
        return change(value)
    is_named_tuple = isinstance(value, tuple) and hasattr(kind, "__match_args__")
    if not (kind in (tuple, list, dict) or is_named_tuple):
        return value
    before = value.values() if kind is dict else value
    items = [replace(item, change, keep_unchanged=keep_unchanged) for item in before]
    if keep_unchanged and all(map(operator.is_, items, before)):
        return value
    if kind is dict:
        return dict(zip(value, items, strict=True))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def map_operands(
    value: Any, change: Callable[[Any], Any], other: Callable[[Any], Any] = lambda item: item
) -> Any:
    """Return an op's arguments with `change` applied to each tensor, in order.

    Unlike `replace`, this also looks inside slices, and turns subclasses of tuple, list and dict
    into the plain types. `other` is applied to each item that is not a tensor, a container or a
    literal.
    """
    kind = type(value)
    if kind in LITERALS:
        return value
    if isinstance(value, TENSORS):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [map_operands(item, change, other) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if kind is slice:
        return slice(*map_operands((value.start, value.stop, value.step), change, other))
    if isinstance(value, dict):
        return {key: map_operands(item, change, other) for key, item in value.items()}
    return other(value)
