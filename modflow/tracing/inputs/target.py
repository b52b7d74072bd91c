"""What is to be run: a module, one of its methods, or a function with the modules that it uses."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from modflow.errors import ModflowError
from modflow.tracing import nested, torch_compat

_DEPTH = 3  # of containers and objects around a module


class Holder(nn.Module):
    """The root for something that is no module. It has that thing's name, and calls it."""


def resolve(model: Any, modules: Any) -> tuple[nn.Module, Callable[..., Any] | None]:
    """The module at which paths start, and the function to call on it instead of calling it."""
    if isinstance(model, type) and (issubclass(model, nn.Module) or modules is None):
        raise ModflowError(
            f"{model.__name__} is a class. Pass an instance of it: {model.__name__}(...)."
        )
    if isinstance(model, Mapping) and not callable(model):
        raise ModflowError(
            "The model must be a torch.nn.Module, and this is a mapping. If it is a state_dict, "
            "build the model that it belongs to and pass that; the graph needs no weights."
        )
    owner = model.__self__ if inspect.ismethod(model) else model
    if modules is not None:
        if isinstance(model, nn.Module) or not callable(model):
            raise ModflowError("modules= names those that a function uses. Pass the function too.")
        return _holder(model, owner, _checked(modules)), None
    if isinstance(owner, nn.Module):
        _check_is_set_up(owner)
        is_usual = owner is model or model == owner.__call__ or model == owner.forward
        return owner, None if is_usual else model.__func__
    if callable(model) and not inspect.isroutine(owner) and (held := modules_in(owner)):
        return _holder(model, owner, held), None
    hint = "Pass the model itself."
    if callable(model):
        hint = "If it builds one, call it first. If it runs some, name them: modules={'net': net}."
    raise ModflowError(f"The model must be a torch.nn.Module, not a {type(model).__name__}. {hint}")


def modules_in(value: Any, depth: int = _DEPTH) -> dict[str, Any]:
    """The modules and parameters in an object's attributes. Those in a list get a holder for it."""
    parts = nested.fields(value)
    named = nested.attributes(value).items() if parts is None else [(k, v) for (_, k), v in parts]
    found: dict[str, Any] = {}
    for key, item in named:
        if isinstance(item, nn.Module | nn.Parameter):
            found[str(key)] = item
        elif depth and _may_hold_modules(item) and (inner := modules_in(item, depth - 1)):
            found[str(key)] = _filled(nn.ModuleDict(), inner)
    return found


def _may_hold_modules(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    is_code = isinstance(value, type | types.ModuleType) or inspect.isroutine(value)
    return (
        not is_code and package not in ("torch", "logging") and type(value) not in nested.LITERALS
    )


def _holder(function: Callable[..., Any], owner: Any, held: Mapping[str, Any]) -> Holder:
    name = getattr(owner, "__name__", type(owner).__name__)
    holder: Holder = _filled(type(name, (Holder,), {"__module__": owner.__module__})(), held)
    # These are attributes so that what the run changes in them is put back.
    vars(holder).update(forward=function, _reached=[owner, *_optimizers_of(function)])
    return holder


def _filled(holder: Any, held: Mapping[str, Any]) -> Any:
    for name, item in held.items():
        kind = torch_compat.CHILDREN if isinstance(item, nn.Module) else torch_compat.PARAMETERS
        getattr(holder, kind)[name] = item  # not `add_module`, which refuses `train` or `type`
    return holder


def _optimizers_of(function: Any) -> list[Any]:
    """Those that a training step names as a global or through its closure."""
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(function)
        kinds = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
        return [
            each
            for each in {**names.globals, **names.nonlocals}.values()
            if isinstance(each, kinds)
        ]
    return []


def _checked(modules: Any) -> Mapping[str, Any]:
    if not isinstance(modules, Mapping) or not modules:
        raise ModflowError("modules must map names to modules, as in modules={'net': net}.")
    for name, module in modules.items():
        if (
            not isinstance(name, str)
            or not name
            or not isinstance(module, nn.Module | nn.Parameter)
        ):
            raise ModflowError(
                f"modules must map names to modules, and {name!r} is a {type(module).__name__}."
            )
        if isinstance(module, nn.Module):
            _check_is_set_up(module)
    return modules


def _check_is_set_up(module: nn.Module) -> None:
    if torch_compat.CHILDREN not in vars(module):
        raise ModflowError(f"{type(module).__name__}.__init__ must call super().__init__() first.")
