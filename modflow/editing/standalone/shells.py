"""Stand in for an opened module that is passed to a whole call, as `self` is to a helper method.

The part does not hold an opened module, only the submodules and weights that its graph needs. So
the call gets a *shell*, which has the module's class and its *settings*: the attributes that are no
tensors and lead to no module or weight. That is right only if the call reads nothing else, on any
branch:

    def mask(self, x):
        return window(x, self.config.size) if x.size(1) > 100 else None     # can be kept whole
    def shorten(self, x):
        return self.down(x) if x.size(1) > 100 else x                       # cannot
"""

from __future__ import annotations

import inspect
from collections.abc import Container, Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from modflow.editing.standalone.bytecode import bytecode_of
from modflow.editing.standalone.holders import PLUMBING
from modflow.editing.standalone.numbers import plain
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.recording import call_site

_TABLES = (torch_compat.PARAMETERS, torch_compat.BUFFERS, torch_compat.CHILDREN)


def shell_of(module: nn.Module, leading_to_model: Container[int]) -> nn.Module:
    """Return a module with the same class and settings, and no weights, hooks or other tensors.

    Its submodules are shells too, and are plain attributes, so that the part does not list them.

    Args:
        leading_to_model: The ids of the objects that lead to a module or a weight.
    """
    shells = {id(each): object.__new__(type(each)) for each in walk(module)}
    for each in walk(module):
        state = {
            name: item
            for name, item in vars(each).items()
            if name not in ("forward", torch_compat.CALL)
            and _is_a_plain_value(item, leading_to_model)
        }
        slots = (slot for table in _TABLES for slot in getattr(each, table).items())
        state |= {name: None for name, item in slots if item is None}
        shell = shells[id(each)]
        vars(shell).update(plain(state) | vars(nn.Module()), training=each.training)
        for name, child in torch_compat.children(each):
            table = vars(shell) if each is module else getattr(shell, torch_compat.CHILDREN)
            table[name] = shells[id(child)]
    vars(shells[id(module)])["extra_repr"] = str  # The class's own may ask for a weight.
    return shells[id(module)]


def _is_a_plain_value(value: Any, leading_to_model: Container[int]) -> bool:
    return not isinstance(value, Tensor) and id(value) not in leading_to_model


class SettingsCheck:
    """Tells whether some code can do with a module's shell.

    It follows each `a.b.c` in a function, and goes on in the methods and properties among them. The
    answer is no if the code does anything else with the module than to read named attributes.

    Args:
        leading_to_model: As for `shell_of`.
    """

    def __init__(self, module: nn.Module, leading_to_model: Container[int]) -> None:
        self._root, self._leading_to_model = module, leading_to_model
        self._met = set[tuple[Any, int]]()

    def allows(self, called: Any, parameter: str) -> bool:
        """Tell whether a function or a module may get the shell for one of its parameters."""
        function = called.forward if isinstance(called, nn.Module) else called
        return self._reads_only_settings(function, parameter, self._root)

    def _reads_only_settings(self, function: Any, parameter: str | None, module: nn.Module) -> bool:
        """Search a function for the uses of a parameter, or with None of its first."""
        function = _users_code(function)
        if type(function) is not FunctionType:
            return False
        if (key := (function, id(module))) in self._met:
            return True
        self._met.add(key)
        code = bytecode_of(function.__code__)
        parameter = parameter or next(iter(code.parameters), None)
        # `super()` passes the module on without naming it.
        if parameter not in code.parameters or "super" in code.names:
            return False
        return all(self._is_a_setting(module, path) for path in code.paths_from(parameter))

    def _is_a_setting(self, module: nn.Module, path: Sequence[str]) -> bool:
        if not path:  # The module itself is called, looped over or passed on.
            return False
        name, *rest = path
        if child := [x for key, x in torch_compat.children(module) if key == name]:
            return self._is_a_setting(child[0], rest)
        if name == "training":  # The part's `train` reaches only the outermost shell.
            return module is self._root
        if name == "__class__":
            return True
        if name in PLUMBING or any(name == key for _, key, _ in torch_compat.own_slots(module)):
            return False
        member = inspect.getattr_static(module, name, None)
        if name in vars(module):
            return _is_a_plain_value(member, self._leading_to_model)
        # Of the class's members, only a method, a property or the like is given the module.
        if isinstance(member, staticmethod | classmethod) or not hasattr(type(member), "__get__"):
            return True
        function = member.fget if isinstance(member, property) else member
        return self._reads_only_settings(function, None, module)


def _users_code(function: Any) -> Any:
    """Return the function behind a bound method and behind decorators such as `torch.no_grad`."""
    if isinstance(function, MethodType):
        return _users_code(function.__func__)
    is_users = type(function) is FunctionType and call_site.is_users_file(
        function.__code__.co_filename
    )
    has_more = hasattr(function, "__wrapped__") and not is_users
    return _users_code(function.__wrapped__) if has_more else function
