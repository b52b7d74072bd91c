"""What a layer's attributes were at the moment when it was called.

A trace undoes whatever the run changes, but a graph module must call each layer as it was called
then: in the traced mode, with its lazy weights filled, and with any attribute that its parent had
just set. Noting the attributes is cheap. `editing/copying.py` makes a module from them on demand.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.nested import LITERALS

_CONTAINERS = (dict, list, set)


@dataclass(slots=True, eq=False, repr=False)
class ModuleState:
    """The class and the `__dict__` that a module had, without the user's forward hooks.

    The ops of those hooks are nodes of the graph, so a graph module would apply them twice.
    """

    module: nn.Module
    cls: type[nn.Module]
    attributes: dict[str, Any]

    def differs_from(self, module: nn.Module, copy_of: Callable[[Any], Any] = lambda x: x) -> bool:
        """Tell whether a module has another number, text, flag or tensor in some attribute.

        If the module is a copy, `copy_of` returns its version of each recorded value.
        """
        return any(
            copy_of(self.attributes.get(name)) is not value
            for name, value in vars(module).items()
            if type(value) in LITERALS or isinstance(value, torch.Tensor)
        )

    def has_the_hooks_of(self, module: nn.Module) -> bool:
        names = torch_compat.FORWARD_HOOKS
        return all(len(self.attributes[name]) == len(vars(module)[name]) for name in names)


def states_of(layer: nn.Module) -> dict[int, ModuleState]:
    """Return the state of a layer and of each of its submodules, by the module's id.

    Scripted modules are left out, since their attributes live in C++.
    """
    modules = walk(layer) if torch_compat.children(layer) else (layer,)
    return {
        id(module): _state_of(module)
        for module in modules
        if not isinstance(module, torch.jit.ScriptModule)
    }


def _state_of(module: nn.Module) -> ModuleState:
    attributes = vars(module).copy()
    for name, value in attributes.items():
        if isinstance(value, _CONTAINERS) and value:
            attributes[name] = value.copy()
    for name in torch_compat.FORWARD_HOOKS:
        hooks = attributes[name].items()
        attributes[name] = OrderedDict(item for item in hooks if _computes_a_weight(item[1]))
    forward = attributes.pop("forward", None)
    forward = getattr(forward, "__wrapped__", forward)  # The tracer has wrapped it.
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        attributes["forward"] = forward
    return ModuleState(module, type(module), attributes)


def _computes_a_weight(hook: object) -> bool:
    """Tell whether a hook is one of torch's own, as for weight norm and `torch.nn.utils.prune`."""
    return type(hook).__module__.startswith("torch.nn.utils")
