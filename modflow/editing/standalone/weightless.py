"""Stand in for an opened module that is passed to a whole call, as `self` is to a helper method.

The part does not hold an opened module, only the submodules and weights that its graph needs. So
the call gets a *weightless* twin, with the module's class and settings. That is right only if the
call reads nothing but settings, on every branch:

    def mask(self, x):
        return window(x, self.config.size) if x.size(1) > 100 else None     # can be kept whole
    def shorten(self, x):
        return self.down(x) if x.size(1) > 100 else x                       # cannot
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from modflow.editing.standalone.bytecode import bytecode_of
from modflow.editing.standalone.holders import PLUMBING
from modflow.editing.standalone.numbers import plain
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk


def without_weights(module: nn.Module) -> nn.Module:
    """Return a module with the same class and settings, and no weights, hooks or other tensors.

    Its submodules are alike, and are plain attributes, so that the part does not list them.
    """
    twins = {id(each): object.__new__(type(each)) for each in walk(module)}
    for each in walk(module):
        state = {
            name: item
            for name, item in vars(each).items()
            if name not in ("forward", torch_compat.CALL) and not isinstance(item, Tensor)
        }
        twin = twins[id(each)]
        vars(twin).update(plain(state) | vars(nn.Module()), training=each.training)
        for name, child in torch_compat.children(each):
            table = vars(twin) if each is module else getattr(twin, torch_compat.CHILDREN)
            table[name] = twins[id(child)]
    vars(twins[id(module)])["extra_repr"] = str  # The class's own may ask for a weight.
    return twins[id(module)]


def items_within(value: Any) -> Iterator[Any]:
    """Yield a value, and the items of its tuples, lists and dicts."""
    yield value
    if isinstance(value, tuple | list | dict):
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from items_within(item)


def reads_only_settings(called: Any, parameter: str, module: nn.Module) -> bool:
    """Tell whether a function or a module can do with a weightless twin for one of its arguments.

    The answer is no if the code uses the argument in any other way than to read named attributes.
    """
    function = inspect.unwrap(called.forward if isinstance(called, nn.Module) else called)
    function = getattr(function, "__func__", function)
    return _Search(module).allows(function, parameter, module)


class _Search:
    """Follows each `a.b.c` in a function, and goes on in the methods and properties among them."""

    def __init__(self, root: nn.Module) -> None:
        self._root, self._met = root, set[tuple[Any, int]]()

    def allows(self, function: Any, parameter: str | None, module: nn.Module) -> bool:
        """Tell whether a function reads only settings of a parameter, by default its first."""
        function = inspect.unwrap(function)
        if type(function) is not FunctionType:
            return False
        if (key := (function, id(module))) in self._met:
            return True
        self._met.add(key)
        code = bytecode_of(function.__code__)
        parameter = parameter or next(iter(code.parameters), None)
        if parameter not in code.parameters or "super" in code.names:
            return False
        return all(self._is_a_setting(module, path) for path in code.paths_from(parameter))

    def _is_a_setting(self, module: nn.Module, path: Sequence[str]) -> bool:
        if not path:  # The module itself is called, looped over or passed on.
            return False
        name, *rest = path
        if child := [x for key, x in torch_compat.children(module) if key == name]:
            return self._is_a_setting(child[0], rest)
        if name == "training":  # The part's `train` reaches only the outermost twin.
            return module is self._root
        if name == "__class__":
            return True
        if name in PLUMBING or any(name == key for _, key, _ in torch_compat.own_slots(module)):
            return False
        member = inspect.getattr_static(module, name, None)
        member = member.fget if isinstance(member, property) else member
        if name in vars(module) or isinstance(member, staticmethod | classmethod):
            return not isinstance(member, Tensor)
        return not hasattr(type(member), "__get__") or self.allows(member, None, module)
