"""Finds the `Op` for a function that the tracer sees.

Three sources are combined. The function's name tells the spelling: `add_` and `__iadd__` are `add`
in place, and `__radd__` is `add` with its operands swapped. Torch's schemas and tags tell the
parameters, and whether the op is a view, pointwise or random. The op's entry in `table/`, if it has
one, supplies the rest.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from modflow.tracing import torch_compat
from modflow.tracing.ops import binding, costs, expansions
from modflow.tracing.ops.channels.computing import pointwise
from modflow.tracing.ops.entry import Op, Overload, Parameter, Spelling, overload_of
from modflow.tracing.ops.table import ENTRIES

_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_NO_ENTRY = Op()
_builtin_ops: dict[Any, Op] = {}  # Other functions are not cached, as they may keep a model alive.


def lookup(func: Callable[..., Any]) -> Op:
    """Return the `Op` for a function, method, attribute accessor or dispatcher op."""
    op = _builtin_ops.get(func)
    if op is None:
        op = _describe(func)
        if op.is_builtin:
            _builtin_ops[func] = op
    return op


@cache
def lookup_attribute(attribute: str, *, setter: bool = False) -> Op:
    """Return the `Op` for reading a tensor's attribute, such as `x.T`, or for assigning to it."""
    descriptor = getattr(Tensor, attribute, None)
    entry = ENTRIES.get((setattr, descriptor) if setter else descriptor, _NO_ENTRY)
    changes_only_metadata = setter and attribute not in ("real", "imag")
    return replace(
        entry,
        name=f"set_{attribute}" if setter else attribute,
        memory=replace(
            entry.memory, is_view=True, in_place=setter, changes_only_metadata=changes_only_metadata
        ),
        spelling=Spelling(
            overloads=(overload_of("input", "value") if setter else overload_of("input"),),
            fx_target=setattr if setter else getattr,
            attribute=attribute,
        ),
    )


def _describe(func: Any) -> Op:
    """Build a function's `Op` from its name, its schemas and its entry in the table."""
    spelled = getattr(func, "__name__", type(func).__name__).partition(".")[0]
    if spelled in ("__get__", "__set__"):
        descriptor = func.__self__
        attribute = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        return lookup_attribute(attribute, setter=spelled == "__set__")

    name = spelled.strip("_")
    is_operator = spelled.endswith("__") or func is vars(operator).get(spelled)
    in_place = spelled.endswith("_") and not is_operator
    reflected = False
    if (is_operator or name == "rsub") and name not in _OPERATORS and name[1:] in _OPERATORS:
        name, in_place, reflected = name[1:], name[0] == "i", name[0] == "r"
    in_place |= is_operator and name == "setitem"

    dispatcher_name = torch_compat.dispatcher_name(func)
    namespace = dispatcher_name.partition("::")[0] if dispatcher_name else _namespace(func)
    entry = ENTRIES.get(dispatcher_name or func, _NO_ENTRY)
    overloads = torch_compat.overloads(func) if dispatcher_name else []
    if not overloads and namespace == "aten":
        overloads = torch_compat.aten_overloads(spelled) or torch_compat.aten_overloads(name)
    schemas = list(map(torch_compat.schema, overloads))
    tags = {tag for overload in overloads for tag in overload.tags}
    is_foreach = namespace == "aten" and spelled.startswith("_foreach_")
    # Some in-place forms, such as `abs_`, lack the tag that their op has.
    forms_of_op = torch_compat.aten_overloads(name) if in_place and namespace == "aten" else []
    is_pointwise = namespace == "aten" and any(
        torch.Tag.pointwise in each.tags for each in (*overloads, *forms_of_op)
    )
    method = _method_name(func, spelled)
    is_python = inspect.isfunction(inspect.unwrap(func))
    is_parsed = namespace == "aten" and not (dispatcher_name or is_python)
    forms = tuple(map(_schema_parameters, schemas))
    if is_parsed:
        forms = binding.parser_overloads(name, forms, is_method=bool(method))
    if not forms and is_operator and name in _OPERATORS:
        forms = (overload_of("input", "other"),)
    parameters = inspect.signature(func).parameters.values() if is_python else ()
    is_seeded = torch.Tag.nondeterministic_seeded in tags
    return replace(
        entry,
        name=entry.name or name,
        memory=replace(
            entry.memory,
            in_place=in_place and (namespace == "aten" or not schemas),
            is_view=entry.memory.is_view or any(map(_returns_view, schemas[:1])),
            changes_only_metadata=in_place
            and (entry.memory.changes_only_metadata or torch.Tag.inplace_view in tags),
        ),
        values=replace(entry.values, is_random=entry.values.is_random or is_seeded),
        shapes=replace(
            entry.shapes, broadcasts=entry.shapes.broadcasts or torch.Tag.pointwise in tags
        ),
        spelling=Spelling(
            namespace=namespace,
            overloads=entry.spelling.overloads or _python_overloads(parameters) or forms,
            is_parsed=is_parsed,
            has_varargs=any(each.kind is each.VAR_POSITIONAL for each in parameters),
            is_reflected=reflected,
            takes_functions=torch_compat.is_higher_order(func),
            returns_nothing=entry.spelling.returns_nothing or is_foreach,
            fx_op="call_method" if method else "call_function",
            fx_target=method or func,
        ),
        channels=entry.channels or (pointwise if is_pointwise else None),
        may_be_heavy=not entry.is_vetted and (namespace != "aten" or costs.may_be_heavy(name)),
        expand=expansions.foreach if is_foreach else entry.expand,
    )


def _namespace(func: Any) -> str:
    """Return "aten" for a built-in op, and the name of its Python module for any other function."""
    module = getattr(func, "__module__", None) or "torch"  # A method of Tensor has no module.
    package = module.partition(".")[0]
    is_torchs = package in ("torch", "_operator") and not module.startswith("torch.distributed")
    return "aten" if is_torchs else module


def _method_name(func: Any, spelled: str) -> str | None:
    """Return the name under which the function is a method of `Tensor`, or None if it is not."""
    names = (spelled, f"__{spelled}__", f"__i{spelled.rstrip('_')}__")
    return next((name for name in names if getattr(Tensor, name, None) is func), None)


def _returns_view(schema: Any) -> bool:
    return any(item.alias_info and not item.alias_info.is_write for item in schema.returns)


def _python_overloads(parameters: Iterable[inspect.Parameter]) -> tuple[Overload, ...]:
    """Return a Python function's named parameters as its one overload, or () if it has none."""
    overload = tuple(
        Parameter(
            "input" if each.name == "self" else each.name,
            default=... if each.default is each.empty else each.default,
            position=None if each.kind is each.KEYWORD_ONLY else at,
        )
        for at, each in enumerate(parameters)
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return (overload,) if overload else ()


def _schema_parameters(schema: Any) -> Overload:
    """Return a dispatcher schema's parameters. `self` becomes `input`, as in torch's functions."""
    return tuple(
        Parameter(
            "input" if each.name == "self" else each.name,
            str(each.real_type),  # `type` would call a dtype or a layout an int.
            each.default_value if each.has_default_value() else ...,
            position=None if each.kwarg_only else at,
            is_written=bool(each.alias_info and each.alias_info.is_write),
            repeats_a_number=bool(each.N),
        )
        for at, each in enumerate(schema.arguments)
    )
