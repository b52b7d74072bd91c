"""Numbers that turn Python's arithmetic on sizes into nodes of a graph.

While a standalone part is recorded, `x.shape[0]` gives a `SymbolicInt`. It has the traced value,
so the model runs as usual, and it has the node that computes that value for any input:

    n = x.shape[1] // 2     # adds the node `floordiv(size, 2)`
    if n > 4: ...           # answers as for the traced value, and adds an assertion of that answer
    range(n)                # Python needs a real int, so an assertion fixes `n` at its value

Pruning's `TrackedInt` is a subclass of `int`, which `range` and `1.0 / n` use without asking it.
These classes derive from `torch.SymInt` and `torch.SymFloat` instead, which torch takes for sizes
too. Python calls their methods for arithmetic, comparison and conversion alike.
"""

from __future__ import annotations

import builtins
import math
import operator
import types
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from numbers import Real
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, fx

from modflow.editing.standalone.holders import DICTS, SEQUENCES
from modflow.tracing.recording import call_site
from modflow.undo import UndoLog

# Gets a reference to each number that is made; see `kept_numbers.py`.
NEW_NUMBERS: ContextVar[list[weakref.ref[Symbolic]]] = ContextVar("NEW_NUMBERS")


class Follower(Protocol):
    """What numbers use of a `Recording` or a `Scout`, whose files import this one."""

    has_keys: bool  # whether one of its numbers has served as the key of a dict or a cache

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return `function(*operands)`, of which at least one is symbolic."""

    def fix(self, number: Symbolic, *, is_key: bool = False, what: str | None = None) -> None:
        """Note that the code depends on a number's exact value. `what` words that for a message."""


class Symbolic:
    """What symbolic integers and floats have in common.

    Attributes:
        value: The number in this run.
        source: The node that computes it.
        origins: The source lines at which the sizes behind it were read.
    """

    def __new__(cls, *args: Any) -> Any:
        number = super().__new__(cls)
        NEW_NUMBERS.get([]).append(weakref.ref(number))
        return number

    def __init__(
        self, value: Any, source: fx.Node, origins: frozenset[str], follower: Follower
    ) -> None:
        self.value, self.source, self.origins, self.follower = value, source, origins, follower

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Let `isinstance(n, int)` hold, as it does for the size that this stands for."""
        return type(self.value)

    def fixed(self) -> Any:
        """Return the plain number, and add an assertion that it stays as it is."""
        self.follower.fix(self)
        return self.value

    def __bool__(self) -> bool:
        return bool(_apply(operator.ne, self, 0))

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        self.follower.fix(self, what="depends on a size that it passes to NumPy")
        return np.array(self.value, *args, **kwargs)

    def __hash__(self) -> int:
        """Hash by identity, so that a later lookup with a plain number misses this entry."""
        self.follower.has_keys = True
        self.follower.fix(self, is_key=True)
        return id(self)

    def __repr__(self) -> str:
        return repr(self._for_text())

    def __format__(self, spec: str) -> str:
        return format(self._for_text(), spec)

    def _for_text(self) -> Any:
        """Return the plain number, and fix it unless the text is a message: it may be a key."""
        if not call_site.is_only_a_message():
            self.follower.fix(self, what="makes text of a size, which might serve as a key")
        return self.value

    def __deepcopy__(self, memo: Any) -> Symbolic:
        return self

    def __divmod__(self, other: Any) -> Any:
        return _apply(operator.floordiv, self, other), _apply(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _apply(operator.floordiv, other, self), _apply(operator.mod, other, self)


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    if not all(isinstance(each, Symbolic | Real) for each in operands):
        return NotImplemented
    numbers = [each.item() if isinstance(each, np.generic) else each for each in operands]
    return next(filter(is_symbolic, numbers)).follower.compute(function, *numbers)


def _method(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: _apply(function, *(operands[::-1] if is_reflected else operands))


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbolic, f"__{_name}__", _method(_function))
    setattr(Symbolic, f"__r{_name}__", _method(_function, is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Symbolic, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (round, math.ceil, math.floor, math.trunc):
    setattr(Symbolic, f"__{_function.__name__}__", _method(_function))


class SymbolicInt(Symbolic, torch.SymInt):
    pass


class SymbolicFloat(Symbolic, torch.SymFloat):
    pass


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Symbolic)


def plain(value: Any) -> Any:
    """Return a value with ordinary numbers for its symbolic ones, or itself if it has none."""
    kind: Any = type(value)
    if issubclass(kind, Symbolic):
        return value.value
    if kind is slice:
        bounds = value.start, value.stop, value.step
        return slice(*plain(bounds)) if any(map(is_symbolic, bounds)) else value
    if kind not in (*SEQUENCES, *DICTS):
        return value
    before = list(value.values() if kind in DICTS else value)
    items = list(map(plain, before))
    if all(map(operator.is_, items, before)):
        return value
    return with_items(value, items)


def with_items(container: Any, items: list[Any]) -> Any:
    """Return a tuple, list or dict like this one, with other items."""
    if type(container) not in DICTS:
        return getattr(type(container), "_make", type(container))(items)
    copy = container.copy()
    copy.update(zip(container, items, strict=True))
    return copy


def refill(container: Any, other: Any) -> None:
    """Give a list or a dict the items of another, which has the same keys."""
    if type(container) is list:
        container[:] = other
    else:
        container.update(other)


def shadow_conversions(space: dict[str, Any], log: UndoLog) -> None:
    """Let the code of one file pass symbolic numbers through `int`, `min`, `math` and so on.

    Python insists that these return plain numbers, so the file's globals get stand-ins for them
    until `log` is undone. For any other argument a stand-in returns what the original does.
    It is another object, so code such as `dtype=int` fails, and the part is refused.
    """
    shadows = {name: each for name, each in _BUILTINS.items() if name not in space}
    for name, value in space.items():
        if value is math:
            shadows[name] = _MATH
        elif isinstance(value, types.BuiltinFunctionType) and value.__module__ == "math":
            shadows[name] = getattr(_MATH, value.__name__)
    for name, stand_in in shadows.items():
        shadow(space, name, stand_in, log)


def shadow(space: dict[str, Any], name: str, stand_in: Any, log: UndoLog) -> None:
    """Let the code of one file find a stand-in under a name, until `log` is undone."""
    if name in space:
        log.add(partial(space.__setitem__, name, space[name]))
    else:
        log.add(partial(space.pop, name, None))
    space[name] = stand_in


def _accepting_symbolic(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_followed = not kwargs and any(map(is_symbolic, args))
        result = _apply(function, *args) if is_followed else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result

    return call


class _Conversion(type):
    """The class of the stand-ins for `int` and `float`, which code also uses as types."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tensor):
            args = (args[0].item(),)
        if len(args) == 1 and type(args[0]) is SymbolicInt and cls.__base__ is int:
            return args[0]
        return _accepting_symbolic(cls.__bases__[0])(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


_BUILTINS: dict[str, Any] = {
    "int": _Conversion("int", (int,), {}),
    "float": _Conversion("float", (float,), {}),
    "min": _accepting_symbolic(builtins.min),
    "max": _accepting_symbolic(builtins.max),
}
_MATH = types.SimpleNamespace(
    **{
        name: _accepting_symbolic(each) if callable(each) else each
        for name, each in vars(math).items()
    }
)
