"""Gives a call's arguments the names of the op's parameters, as torch's own parser does.

An op has several overloads, and the types of the arguments choose among them. `torch.max(x, y)` is
`max(input, other)`, but `torch.max(x, 2)` is `max(input, dim)`, because `max` takes no number for a
tensor. `x.std(2)` gives `dim` and `x.std(False)` gives `unbiased`, because an int is no bool.

Torch's schemas list the overloads. The parser behind `torch.*` and the tensor methods adds what no
schema tells, and this file repeats it: NumPy's names (`axis=` for `dim=`), sizes as separate
arguments (`view(2, 3)`), and deprecated orders (`add(x, 2, y)` for `add(x, y, alpha=2)`).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from modflow.tracing.ops.entry import Op, Overload, Parameter


@dataclass(frozen=True, slots=True)
class Operand:
    """Stands for a call's nth tensor, counted in the order in which they were passed."""

    position: int


_NUMPY_NAMES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}
# The ops that take a Python number where their schema has a tensor.
_NUMBERS_AS_TENSORS = (
    "add",
    "sub",
    "subtract",
    "mul",
    "multiply",
    "div",
    "divide",
    "floordiv",
    "copy",
)
# The older orders of positional arguments that torch still accepts, with a warning.
_DEPRECATED_ORDERS = {
    **dict.fromkeys(("add", "sub"), ("input alpha other",)),
    **dict.fromkeys(("addcmul", "addcdiv"), ("input value tensor1 tensor2",)),
    **{
        name: (f"beta input alpha {factors}", f"beta input {factors}")
        for name, factors in {
            "addmm": "mat1 mat2",
            "sspaddmm": "mat1 mat2",
            "addbmm": "batch1 batch2",
            "baddbmm": "batch1 batch2",
            "addmv": "mat vec",
            "addr": "vec1 vec2",
        }.items()
    },
}

_NUMBERS = (int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat)
# The Python types that can be passed for each type in a schema. Any other type takes anything.
_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": Operand,
    "int": (int, torch.SymInt),
    "float": _NUMBERS,
    "complex": _NUMBERS,
    "number": _NUMBERS,
    "bool": (bool, np.bool_),
    "str": str,
    "Device": (str, int, torch.device),
    "ScalarType": (torch.dtype, type),
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
    "Dict": dict,
}
_NUMBER_TYPES = ("int", "float", "number")


def parser_overloads(
    name: str, overloads: Sequence[Overload], *, is_method: bool
) -> tuple[Overload, ...]:
    """Return a built-in function's overloads, given those of its schemas.

    The deprecated orders are added. A method takes `input` first wherever the schema has it, so
    `x.where(mask, y)` is `torch.where(mask, x, y)`.
    """
    found = list(overloads)
    for order in map(str.split, _DEPRECATED_ORDERS.get(name, ())):
        having = (each for each in overloads if {p.name for p in each}.issuperset(order))
        found += [_in_order(each, order) for each in having]
    if is_method:
        for at, overload in enumerate(found):
            order = [each.name for each in _positional(overload)]
            if "input" in order[1:]:
                found[at] = _in_order(overload, sorted(order, key=lambda name: name != "input"))
    return tuple(found)


def bind(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Overload, dict[str, Any]]:
    """Return the overload that fits a call best, and the arguments by name in the schema's order.

    A keyword that the overload lacks keeps its name, and comes last: the schemas do not have
    `requires_grad=`, for example. If no overload fits, the one returned is empty, and the
    positional arguments are named "input", "1", "2" and so on.

    Args:
        args, kwargs: The call's arguments, with an `Operand` in place of each tensor.
    """
    args = _with_plain_ints(args)
    kwargs = {"input" if k == "self" else k: _with_plain_ints(item) for k, item in kwargs.items()}
    best = None
    for fit in _fits(op, args, kwargs):
        if best is None or fit[0] < best[0]:
            best = fit
        if not fit[0]:
            break
    if best:
        return best[1:]
    names = ["input", *map(str, range(1, len(args)))]
    return (), dict(zip(names, args, strict=False)) | kwargs


def _fits(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[int, Overload, dict[str, Any]]]:
    """Yield each overload that can take a call, between its number of doubts and the arguments.

    A doubt is an unknown keyword, or an argument that needs converting (see `_doubts`).
    """
    for overload in op.spelling.overloads:
        given = _by_name(op, overload, args, kwargs)
        if given is None:
            continue
        doubts, ordered = 0, {}
        for parameter in overload:
            if parameter.name in given:
                ordered[parameter.name] = given[parameter.name]
                more = _doubts(op, parameter, given[parameter.name])
            else:
                more = None if parameter.default is ... else 0
            if more is None:
                break
            doubts += more
        else:
            yield doubts + len(given) - len(ordered), overload, ordered | given


def _by_name(
    op: Op, overload: Overload, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """Name the arguments after one overload. Return None if there are too many, or one repeats."""
    positional = _positional(overload)
    last = len(positional) - 1
    if 0 <= last < len(args) and _takes_the_rest(op, positional):
        is_one = len(args) == last + 1 and isinstance(args[last], tuple | list | None)
        args = args if is_one else [*args[:last], tuple(args[last:])]
    if len(args) > len(positional):
        return None
    given = {each.name: value for each, value in zip(positional, args, strict=False)}
    names = {each.name for each in overload} if kwargs else ()
    for name, value in kwargs.items():
        if op.spelling.is_parsed and name not in names and _NUMPY_NAMES.get(name) in names:
            name = _NUMPY_NAMES[name]
        if name in given:
            return None
        given[name] = value
    return given


def _takes_the_rest(op: Op, positional: Sequence[Parameter]) -> bool:
    """Return whether the last of these parameters is a list whose items may come one by one.

    The parser allows that for a list of ints that is the only positional parameter besides a
    method's tensor. A function in Python does it with `*args`, as `einsum` does.
    """
    if op.spelling.is_parsed:
        is_alone = len(positional) == 1 + (positional[0].name == "input")
        return is_alone and positional[-1].type.removeprefix("Optional[").startswith("List[int]")
    return op.spelling.has_varargs and positional[-1].type == "List[Tensor]"


def _doubts(op: Op, parameter: Parameter, value: Any) -> int | None:
    """Return 0 if a value has a parameter's type, 1 if torch may convert it, and otherwise None."""
    kind = parameter.type.removeprefix("Optional[")
    if value is None:
        is_optional = kind != parameter.type or parameter.default is not ...
        return 0 if is_optional or kind in ("", "Tensor") else None
    if kind.startswith("List["):
        item = kind.removeprefix("List[").removeprefix("Optional[").rstrip("]")
        if not isinstance(value, tuple | list):
            return _doubts_of_type(op, item, value) if parameter.repeats_a_number else None
        # Like torch, this judges a list by its first item.
        doubts = _doubts_of_type(op, item, value[0]) if value and value[0] is not None else 0
        return None if doubts is None and op.spelling.is_parsed else int(doubts != 0)
    return _doubts_of_type(op, kind.partition("[")[0].rstrip("]"), value)


def _doubts_of_type(op: Op, kind: str, value: Any) -> int | None:
    """Return what `_doubts` does, for a type that is neither a list nor optional."""
    if isinstance(value, _PYTHON_TYPES.get(kind, object)):
        return None if kind == "int" and type(value) is bool and op.spelling.is_parsed else 0
    if type(value) is Operand:
        # A 0-d tensor can be passed for a number, but an overload that takes a tensor comes first.
        return 1 if kind in _NUMBER_TYPES else None
    if kind == "Tensor" and op.name in _NUMBERS_AS_TENSORS and isinstance(value, _NUMBERS):
        return 0
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return 1 if kind == "int" else None  # TorchScript's own schemas write these types as ints.
    # Outside the parser, as in `torch.ops`, a number is converted to whichever type is needed.
    return 1 if isinstance(value, _NUMBERS) and not op.spelling.is_parsed else None


def _positional(overload: Overload) -> list[Parameter]:
    """Return the parameters that can be passed by position, in that order."""
    return sorted((p for p in overload if p.position is not None), key=lambda p: p.position or 0)


def _in_order(overload: Overload, order: Sequence[str]) -> Overload:
    """Return a copy of an overload in which exactly these parameters are positional."""
    return tuple(
        replace(each, position=order.index(each.name) if each.name in order else None)
        for each in overload
    )


def _with_plain_ints(value: Any) -> Any:
    """Return an argument with each NumPy integer in it as a Python int, which is alike to torch."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(map(_with_plain_ints, value))
    if kind is slice:
        return slice(*_with_plain_ints((value.start, value.stop, value.step)))
    return int(value) if isinstance(value, np.integer) else value
