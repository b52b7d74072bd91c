"""Finds the Python numbers that a model holds, and follows them into the branches they decide."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from modflow.tracing import nested
from modflow.tracing.modules.snapshot import is_plain_data, stored_items

_MAX_DEPTH, _MAX_ITEMS = 3, 100  # of the containers and objects that are searched for numbers


def numbers_in(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path of each int and float in the modules, with the dict or list and its key."""

    def search(prefix: str, table: Any, depth: int) -> Iterator[tuple[str, Any, Any]]:
        for key, value in enumerate(table) if type(table) is list else stored_items(table).items():
            if type(value) in (int, float):
                yield f"{prefix}{key}", table, key
            elif depth and (inner := _table_of(value)):
                yield from search(f"{prefix}{key}.", inner, depth - 1)

    for path, module in nn.Module.named_modules(model):
        yield from search(f"{path}.".lstrip("."), vars(module), _MAX_DEPTH)


def _table_of(value: Any) -> Any:
    """Return the dict or list with the contents of a container or a plain object, or None."""
    if nested.is_dead_proxy(value) or isinstance(value, nn.Module):
        return None
    if not isinstance(value, dict) and type(value) is not list:
        value = getattr(value, "__dict__", None) if is_plain_data(value) else None
    return value if value is not None and len(value) <= _MAX_ITEMS else None


class _Number:
    """A number that is computed from `counters`, and reports each decision that depends on it.

    The result of a comparison is such a number too, since the code may branch on it much later.
    """

    value: Any  # the plain int, float or bool
    counters: frozenset[str]
    report: Callable[[frozenset[str]], None]

    def __bool__(self) -> bool:
        self.report(self.counters)
        return bool(self.value)

    def __hash__(self) -> int:  # as in `if self.steps in milestones`
        self.report(self.counters)
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> Any:
        return type(self.value), (self.value,)

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        counters = (each.counters for each in operands if isinstance(each, _Number))
        result = function(*map(plain, operands))
        return followed(result, self.counters.union(*counters), self.report)


def _operators() -> Mapping[str, Any]:
    """Return the special methods by which a `_Number` passes its counters on to a result."""

    def method(function: Any, order: int = 1) -> Callable[..., Any]:
        return lambda self, *others: self._compute(function, *(self, *others)[::order])

    arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
    others = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")
    found = {f"__{x}__": method(getattr(operator, f"__{x}__")) for x in (*arithmetic, *others)}
    found |= {f"__r{x}__": method(getattr(operator, f"__{x}__"), -1) for x in arithmetic}
    return found | {"__hash__": _Number.__hash__}  # Python drops it from a class with `__eq__`.


_Int, _Float = (type(x.__name__, (_Number, x), dict(_operators())) for x in (int, float))


def followed(value: Any, counters: frozenset[str], report: Callable[..., None]) -> Any:
    """Return a stand-in for a number, which calls `report(counters)` when it decides a branch."""
    if type(value) not in (int, float, bool):
        return value
    number = (_Float if type(value) is float else _Int)(value)
    vars(number).update(value=value, counters=counters, report=report)
    return number


def plain(value: Any) -> Any:
    return value.value if isinstance(value, _Number) else value
