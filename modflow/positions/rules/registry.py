"""Holds the rules by the name of their op, and defines the `Call` that a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from modflow.positions.algebra import Algebra
from modflow.positions.states import State
from modflow.record import Shape
from modflow.tracing import nested


@dataclass
class Call:
    """One call of an op that has run.

    Attributes:
        given: The arguments by name, with their defaults.
        read: The tensors whose values reach the result.
        results: The tensors that it returned, or else wrote to.
        states: The state of each operand before the op, by the tensor's id.
    """

    algebra: Algebra
    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: dict[str, Any]
    read: list[Tensor]
    results: list[Tensor]
    states: dict[int, State]
    is_reflected: bool  # as in `1 - x`, where the "input" is the second operand

    @property
    def shape(self) -> Shape:
        return tuple(self.results[0].shape)

    @property
    def first(self) -> State:
        """The state of the first argument, under whichever name the op has for it."""
        return self.state(next(iter(self.given.values())))

    def state(self, value: Any) -> State:
        """Return the state of an argument. A number or None is a scalar without positions."""
        return self.states[id(value)] if isinstance(value, Tensor) else State(())

    def of(self, name: str) -> State:
        return self.state(self.given.get(name))

    def has_only(self, *names: str) -> bool:
        """Tell whether the arguments of other names, such as weights, are without positions."""
        others = [value for name, value in self.given.items() if name not in names]
        return not any(self.state(tensor).tags for tensor in nested.tensors_in(others))

    def values(self, tensor: Tensor) -> Tensor | None:
        """Return an index or a mask on the CPU, or None if the run has no values for it."""
        self.algebra.needed_values |= tensor.is_meta
        return None if tensor.is_meta else tensor.detach().cpu()

    def dims(self, name: str = "dim") -> list[int]:
        """Return the dimensions that an argument names. If it names none, all are meant."""
        value = self.given.get(name)
        dims = [value] if isinstance(value, int) else list(value or ())
        return dims or list(range(len(self.first.shape)))


Rule = Callable[[Call], State | Sequence[State] | None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule of the ops with these names, which spaces separate."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def spatial(names: str) -> str:
    """Return each name with the endings 1d, 2d and 3d."""
    return " ".join(f"{name}{count}d" for name in names.split() for count in (1, 2, 3))
