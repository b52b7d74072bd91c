"""A second trace, in which each whole number knows the sizes and attributes that it was made from.

The graph has `view(1, 197, 12, 64)`. Whether heads can go depends on where the 12 came from.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx, nn

from modflow.options import Limits
from modflow.tracing import ops, torch_compat
from modflow.tracing.facts import OpFacts, RunFacts, facts_of, run_facts
from modflow.tracing.inputs.example import Example
from modflow.tracing.observer import Arguments, LiveRun, Observer, OpEvent
from modflow.tracing.recording import call_site
from modflow.tracing.start import trace_again

Lookup = Callable[[Any], int]


class Attribute(NamedTuple):
    module: int  # its place in `walk`
    name: str
    item: int | None  # in a tuple or list
    value: int


class Size(NamedTuple):
    node: fx.Node
    dim: int


class Number(int):
    """`compute` gives its value for other values of its `leaves`."""

    compute: Callable[[Lookup], int]
    leaves: frozenset[Attribute | Size]
    log: Callable[..., Any]

    @classmethod
    def of(cls, value: int, compute: Any, leaves: frozenset[Any], log: Any) -> Number:
        number = cls(value)
        number.compute, number.leaves, number.log = compute, leaves, log
        return number

    def __eq__(self, other: object) -> bool:
        is_equal = int(self) == (int(other) if type(other) is Number else other)
        if is_equal is True and isinstance(other, int):
            self.log(self, other)
        return is_equal

    def __ne__(self, other: object) -> bool:
        is_equal = self == other
        return not is_equal if isinstance(is_equal, bool) else is_equal == 0

    def __hash__(self) -> int:
        self.log(self, int(self), is_key=True)
        return hash(int(self))

    def __float__(self) -> float:
        self.log(self, int(self))
        return float(int(self))

    def __neg__(self) -> int:
        return 0 - self

    def __reduce__(self) -> Any:
        return int, (int(self),)


def _arithmetic(op: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    if not isinstance(first, int | float) or not isinstance(second, int | float):
        return NotImplemented
    known = [each for each in (first, second) if type(each) is Number]
    result = op(*(int(each) if type(each) is Number else each for each in (first, second)))
    if type(result) is not int:  # as in a scale, which must stay what it is
        for each in known:
            each.log(each, int(each))
        return result

    def compute(lookup: Lookup) -> int:
        return op(value_of(first, lookup), value_of(second, lookup))  # type: ignore[no-any-return]

    return Number.of(result, compute, known[0].leaves | known[-1].leaves, known[0].log)


def _order(op: Callable[[Any, Any], bool], number: Number, other: Any) -> bool:
    """A number that the code tests must stay, if the answer would be another at a size of 1."""
    if type(other) is Number:
        return op(int(number), int(other))
    result = op(int(number), other)
    if type(result) is bool and result != op(min(1, int(number)), other):
        number.log(number, int(number))
    return result


for _name in ("lt", "le", "gt", "ge"):
    _op = getattr(operator, _name)
    setattr(Number, f"__{_name}__", lambda a, b, op=_op: _order(op, a, b))
for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow"):
    _op = getattr(operator, _name)
    setattr(Number, f"__{_name}__", lambda a, b, op=_op: _arithmetic(op, a, b))
    setattr(Number, f"__r{_name}__", lambda a, b, op=_op: _arithmetic(op, b, a))


def value_of(number: Any, lookup: Lookup) -> int:
    return number.compute(lookup) if type(number) is Number else int(number)


def leaves_of(number: int) -> frozenset[Attribute | Size]:
    return number.leaves if type(number) is Number else frozenset()


def map_numbers(value: Any, change: Callable[[int], Any]) -> Any:
    kind = type(value)
    if kind is int or kind is Number:
        return change(value)
    if kind is tuple or kind is list or kind is torch.Size:
        items = [map_numbers(item, change) for item in value]
        return items if kind is list else tuple(items)
    if kind is slice:
        return slice(*map_numbers((value.start, value.stop, value.step), change))
    if kind is dict:
        return {key: map_numbers(item, change) for key, item in value.items()}
    return value


@dataclass(eq=False)
class NumberedRun:
    run: RunFacts
    modules: list[nn.Module]  # those that ran, in the order of the model's
    numbers: dict[fx.Node, list[int]] = field(default_factory=dict)  # in each op's arguments
    lines: dict[fx.Node, str] = field(default_factory=dict)
    # What the code found equal, or needs to stay as it is: two numbers, and the place.
    equalities: list[tuple[int, int, str]] = field(default_factory=list)


def trace_numbers(run: RunFacts, example: Example, limits: Limits) -> NumberedRun:
    """Trace the model again with a `Number` for each size and each integer attribute.

    At first a `Number` refuses to be a dict key, which makes a cache such as that of einops compute
    its answer afresh. If the model then fails, numbers may be keys, and those keep their value.
    """
    for may_be_keys in (False, True):
        tracker = _NumberTracker(NumberedRun(run, []), may_be_keys)
        outcome = trace_again(run.model, example, run, limits, tracker)
        if outcome.error is None:
            tracker.found.run = run_facts(outcome.graph)
            return tracker.found
    raise outcome.error  # type: ignore[misc]


class _NumberTracker(Observer):
    """Hands the model a `Number` for each size that it reads, and the recorder plain integers."""

    def __init__(self, found: NumberedRun, may_be_keys: bool) -> None:
        self.found, self._may_be_keys = found, may_be_keys
        self._run: LiveRun | None = None

    def start(self, run: LiveRun) -> None:
        self._run, self.found = run, NumberedRun(self.found.run, list(run.modules))
        for position, module in enumerate(run.modules):
            self._mark_attributes(position, module)

    def stop(self) -> None:
        self._run = None

    def before_op(self, op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if op.is_metadata and len(args) == 1 and not kwargs:
            return args, kwargs
        return map_numbers((args, kwargs), int)  # type: ignore[no-any-return]

    def after_op(self, event: OpEvent) -> Any:
        op, args, result = event.op, event.args, event.result
        if event.func is Tensor.__len__:  # `len` gives a plain integer, whatever it is handed.
            self._log(self._size(args[0], result, 0), result)
            return result
        numbers: list[int] = []
        if not op.is_metadata or len(args) > 1 or event.kwargs:
            map_numbers((args, event.kwargs), numbers.append)
        if op.kind is ops.Kind.SIZE:
            return self._size(args[0], result, int(numbers[0]) if numbers else None)
        for node in event.nodes:
            self.found.lines[node] = call_site.users_line()
        if [cast(OpFacts, facts_of(node)).signature.op for node in event.nodes] == [op]:
            self.found.numbers[event.nodes[0]] = numbers
        else:  # No one node takes these numbers, so they must keep their values.
            for number in numbers:
                self._log(number, int(number))
        return result

    def _mark_attributes(self, position: int, module: nn.Module) -> None:
        """Replace a module's integer attributes by `Number`s. The tracer restores them."""

        def mark(name: str, item: int | None, value: Any) -> Any:
            if type(value) is not int or value < 2:
                return value
            return self._leaf(Attribute(position, name, item, value), value)

        state = vars(module)
        for name, value in state.items():
            if type(value) in (tuple, list, torch.Size) and int in map(type, value):
                state[name] = type(value)([mark(name, *pair) for pair in enumerate(value)])
            elif type(value) is int:
                state[name] = mark(name, None, value)

    def _size(self, tensor: Any, result: Any, dim: int | None) -> Any:
        with torch_compat.no_function_modes():
            if not isinstance(tensor, Tensor) or tensor.is_nested:
                return result
            assert self._run is not None
            node = self._run.node_of(tensor)
            sizes = [
                n if n < 2 else self._leaf(Size(node, at), n) for at, n in enumerate(tensor.shape)
            ]
            if isinstance(result, torch.Size):
                return torch.Size(sizes)
            if dim is not None:
                return sizes[dim]
            total = 1
            for size in sizes:
                total = total * size
            return total * (result // tensor.numel()) if tensor.numel() else result

    def _leaf(self, leaf: Hashable, value: int) -> Number:
        return Number.of(value, lambda lookup: lookup(leaf), frozenset([leaf]), self._log)

    def _log(self, first: int, second: int, *, is_key: bool = False) -> None:
        if self._run is None or not leaves_of(first):
            return
        if not leaves_of(second) and call_site.is_torchs_choice():
            return
        if is_key and not self._may_be_keys:
            raise TypeError("unhashable type: 'Number'")
        place = f"{self._run.current_call().scope} at {call_site.users_line()}"
        self.found.equalities.append((first, second, place))
