"""Finding tensors inside whatever a model takes and returns."""

from __future__ import annotations

import dataclasses
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

# The way to a nested value: ("item", key) and ("attr", name) steps.
Keys = tuple[tuple[str, Any], ...]

TENSORS = (Tensor, fx.Proxy)  # in a symbolic run, proxies stand for tensors
LITERALS = frozenset(
    {type(None), type(...), bool, int, float, complex, str}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_FLAT = LITERALS | {Tensor}
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)
_OBJECT_DEPTH = 5  # objects within objects; plain containers nest without limit


def fields(value: Any) -> list[tuple[tuple[str, Any], Any]] | None:
    """The named parts of a tuple, list, mapping or dataclass; None for anything else."""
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
    """What an object holds in its `__dict__` and its slots."""
    held = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    held[name] = getattr(value, name)
    return held


def leaves(value: Any, *, objects: bool = True) -> Iterator[tuple[Keys, Any]]:
    """Every tensor with the way to it. Without `objects`, only containers are searched."""
    pending: list[tuple[Keys, Any, int]] = [((), value, _OBJECT_DEPTH if objects else 0)]
    entered: dict[int, Any] = {}
    while pending:
        keys, item, depth = pending.pop()
        if type(item) in LITERALS:
            continue
        if isinstance(item, TENSORS):
            yield keys, item
        elif not isinstance(item, _NOT_DATA) and id(item) not in entered:
            parts = fields(item)
            if parts is None and depth:
                depth -= 1
                parts = [(("attr", name), part) for name, part in attributes(item).items()]
                if type(item).__name__ == "deque":
                    parts = fields(list(item))
            if not isinstance(item, tuple):  # a tuple may stand twice, but never inside itself
                entered[id(item)] = item
            pending += [((*keys, key), part, depth) for key, part in reversed(parts or ())]


def tensors_in(value: Any, *, objects: bool = True) -> list[Any]:
    if isinstance(value, TENSORS):
        return [value]
    if type(value) is tuple and _FLAT.issuperset(map(type, value)):  # the usual case, done quickly
        return [item for item in value if type(item) is Tensor]
    return [tensor for _, tensor in leaves(value, objects=objects)]


def has_numbers(value: Any) -> bool:
    """Whether a result holds anything but tensors and None, such as a size."""
    if value is None or isinstance(value, TENSORS):
        return False
    parts = fields(value)
    return parts is None or any(has_numbers(part) for _, part in parts)


def results(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, list[Any]]]:
    """A model's outputs: each tensor by itself, and each other object that holds some as one."""
    parts = None if isinstance(value, TENSORS) else fields(value)
    if parts is not None:
        for key, part in parts:
            yield from results(part, (*keys, key))
    elif held := tensors_in(value):
        yield keys, held


def label(keys: Keys) -> str:
    """The way to a value as users would say it, without the private attributes on the way."""
    public = [key for how, key in keys if how == "item" or not key.startswith("_")]
    return ".".join(map(str, public or [key for _, key in keys]))


def pick(value: Any, keys: Keys) -> Any:
    """Return the value that `keys` lead to. Saved graph modules call this; see `saved.py`."""
    for how, key in keys:
        value = value[key] if how == "item" else getattr(value, key)
    return value


def replace(value: Any, change: Callable[[Any], Any], *, keep_unchanged: bool = False) -> Any:
    """Copy plain containers with their tensors changed. Other objects pass as they are.

    With `keep_unchanged`, a container is copied only if something in it is changed.
    """
    kind = type(value)
    if isinstance(value, TENSORS):
        return change(value)
    is_record = isinstance(value, tuple) and hasattr(kind, "__match_args__")
    if not (kind in (tuple, list, dict) or is_record):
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
    """An op's arguments with each tensor changed, in order. `other` gets what is no literal."""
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
