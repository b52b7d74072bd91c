"""Finding tensors inside whatever a model takes and returns."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.record import Shape

# The way to a nested value: ("item", key) and ("attr", name) steps.
Keys = tuple[tuple[str, Any], ...]

TENSORS = (Tensor, fx.Proxy)  # in a symbolic run, proxies stand for tensors
LITERALS = frozenset(
    {type(None), type(...), bool, int, float, complex, str}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)
_OBJECT_DEPTH = 5  # objects within objects; plain containers nest without limit


def operands(values: Iterable[Any], found: list[Any]) -> list[Any]:
    """Append the tensors among an op's arguments or results. This is the hot path."""
    for value in values:
        kind = type(value)
        if kind in LITERALS:
            continue
        if isinstance(value, TENSORS):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            operands(value, found)
        elif kind is slice:
            operands((value.start, value.stop, value.step), found)
        elif isinstance(value, dict):
            operands(value.values(), found)
    return found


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
    return [tensor for _, tensor in leaves(value, objects=objects)]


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
    for how, key in keys:
        value = value[key] if how == "item" else getattr(value, key)
    return value


def replace(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy plain containers with their tensors changed. Other objects pass as they are."""
    kind = type(value)
    if isinstance(value, TENSORS):
        return change(value)
    if kind is tuple or kind is list:
        return kind(replace(item, change) for item in value)
    if kind is dict:
        return {key: replace(item, change) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(replace(item, change) for item in value)
    return value


def shapes(tensors: list[Any]) -> tuple[Shape, ...]:
    """Proxies and ragged tensors have no shape, and are left out."""
    if len(tensors) == 1 and type(only := tensors[0]) is Tensor and not only.is_nested:
        return (tuple(only.shape),)
    return tuple(
        [tuple(item.shape) for item in tensors if isinstance(item, Tensor) and not item.is_nested]
    )
