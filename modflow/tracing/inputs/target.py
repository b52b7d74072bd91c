"""Works out what to run from the user's `model` argument.

That argument may be a module, a bound method such as `model.generate`, an object that holds
modules, or a function together with `modules=`. The tracer always needs a root module from which
layers get their paths, so the last two are wrapped in a `Holder`.
"""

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

_DEPTH = 3  # How many levels of containers and objects are searched for modules.


class Holder(nn.Module):
    """The root module that stands in for a function or an object that is not a module.

    Its class has the name of that function or object, and its `forward` calls it.
    """


def resolve(model: Any, modules: Any) -> tuple[nn.Module, Callable[..., Any] | None]:
    """Return the root module, and the method to call on it, or None to call the module itself.

    Raises `ModflowError` if `model` cannot be traced, or `modules` does not go with it.
    """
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
            raise ModflowError(
                "modules= names the modules that a plain function uses. Pass the function too, "
                "as the model. To trace a torch.nn.Module, leave modules= out."
            )
        return _make_holder(model, owner, _checked_modules(modules)), None
    if isinstance(owner, nn.Module):
        _check_is_initialized(owner)
        is_usual = owner is model or model == owner.__call__ or model == owner.forward
        return owner, None if is_usual else model.__func__
    if callable(model) and not inspect.isroutine(owner) and (held := modules_in(owner)):
        return _make_holder(model, owner, held), None
    hint = "Pass the model itself."
    if callable(model):
        hint = (
            "If it builds a model, call it and pass the result. If it runs modules, name them: "
            "modules={'net': net}."
        )
    raise ModflowError(f"The model must be a torch.nn.Module, not a {type(model).__name__}. {hint}")


def modules_in(value: Any, depth: int = _DEPTH) -> dict[str, Any]:
    """Return the modules and parameters in an object's attributes or a container's items, by name.

    Those that lie deeper, down to `depth` levels, are wrapped in a `ModuleDict` for each level.
    """
    parts = nested.fields(value)
    named = nested.attributes(value).items() if parts is None else [(k, v) for (_, k), v in parts]
    found: dict[str, Any] = {}
    for key, item in named:
        if isinstance(item, nn.Module | nn.Parameter):
            found[str(key)] = item
        elif depth and _may_hold_modules(item) and (inner := modules_in(item, depth - 1)):
            found[str(key)] = _register_all(nn.ModuleDict(), inner)
    return found


def _may_hold_modules(value: Any) -> bool:
    """Return whether a value is worth searching: not code, a literal, or from torch or logging."""
    package = str(type(value).__module__).partition(".")[0]
    is_code = isinstance(value, type | types.ModuleType) or inspect.isroutine(value)
    return (
        not is_code and package not in ("torch", "logging") and type(value) not in nested.LITERALS
    )


def _make_holder(function: Callable[..., Any], owner: Any, held: Mapping[str, Any]) -> Holder:
    """Return a `Holder` that is named after `owner`, calls `function` and contains `held`."""
    name = getattr(owner, "__name__", type(owner).__name__)
    origin = getattr(owner, "__module__", None) or "__main__"  # A function from `exec` has none.
    holder: Holder = _register_all(type(name, (Holder,), {"__module__": origin})(), held)
    # The tracer restores whatever a module's attributes reach, so `_reached` protects these too.
    vars(holder).update(forward=function, _reached=[owner, *_optimizers_of(function)])
    return holder


def _register_all(holder: Any, held: Mapping[str, Any]) -> Any:
    """Register these modules and parameters on `holder`, and return it."""
    for name, item in held.items():
        kind = torch_compat.CHILDREN if isinstance(item, nn.Module) else torch_compat.PARAMETERS
        getattr(holder, kind)[name] = item  # `add_module` would refuse a name such as `train`.
    return holder


def _optimizers_of(function: Any) -> list[Any]:
    """Return the optimizers and schedulers that a function uses as globals or in its closure."""
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(function)
        kinds = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
        return [
            each
            for each in {**names.globals, **names.nonlocals}.values()
            if isinstance(each, kinds)
        ]
    return []


def _checked_modules(modules: Any) -> Mapping[str, Any]:
    """Return `modules=`, after checking that it maps names to modules or parameters."""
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
            _check_is_initialized(module)
    return modules


def _check_is_initialized(module: nn.Module) -> None:
    if torch_compat.CHILDREN not in vars(module):
        raise ModflowError(f"{type(module).__name__}.__init__ must call super().__init__() first.")
