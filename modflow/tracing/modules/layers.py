"""Decides which modules are leaves and which are layers.

A *leaf* is a module that is not worth opening, judged by its structure alone. A *layer* is a module
that becomes one node of the graph. The option `layers` chooses the layers, which by default are the
leaves that have parameters or buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import nn

from modflow.errors import ModflowError, check_choice
from modflow.options import LAYER_POLICIES
from modflow.tracing import torch_compat

LayerChoice = str | type | tuple[type, ...] | Callable[[str, nn.Module], bool]
Matcher = Callable[[str, nn.Module, bool], bool]  # (path, module, whether it is a leaf)

_COLLECTIONS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# The files of `torch.nn.modules` whose classes are made of other layers.
_COMPOSITES = ("module", "container", "transformer", "adaptive")


def matcher(layers: LayerChoice) -> Matcher:
    """Check the option `layers`, and return a function that tells whether a module is a layer."""
    if isinstance(layers, str):
        check_choice("layers", layers, LAYER_POLICIES)
        if layers == "leaf":
            return lambda path, module, leaf: leaf
        return lambda path, module, leaf: leaf and is_stateful(module)
    classes = (layers,) if isinstance(layers, type) else layers
    if isinstance(classes, tuple | list):
        if classes and all(isinstance(cls, type) for cls in classes):
            return lambda path, module, leaf: isinstance(module, tuple(classes))
    elif callable(layers) and not isinstance(layers, nn.Module):
        return lambda path, module, leaf: _call_predicate(layers, path, module)
    raise ModflowError(
        "layers must be 'stateful', 'leaf', a tuple of classes such as (nn.Conv2d, nn.Linear) "
        f"or a function (path, module) -> bool, not {layers!r}."
    )


def _call_predicate(predicate: Callable[..., object], path: str, module: nn.Module) -> bool:
    """Call the user's `layers` function, and name the module in the error if it fails."""
    try:
        return bool(predicate(path, module))
    except Exception as error:
        raise ModflowError(
            f"The layers function failed on {path!r}: {error}. It is called as (path, module)."
        ) from error


def is_leaf(module: nn.Module, children: list[tuple[str, nn.Module]], *, is_root: bool) -> bool:
    """Tell whether a module has no children, or only children that are part of its own work.

    Such children are parametrizations, a quantized layer's helpers, the `out_proj` of a
    `MultiheadAttention`, or a norm's activation. A collection such as `nn.Sequential` is never a
    leaf.
    """
    if not children:
        return not isinstance(module, _COLLECTIONS)
    if isinstance(module, _COLLECTIONS):
        return False
    if isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule):
        return True
    helpers = [child for name, child in children if name != "parametrizations"]
    is_quantized, is_stock_layer = _ancestry(type(module))
    if not helpers or is_quantized:
        return True
    if is_stock_layer:
        return not any(torch_compat.parameters(part) for child in helpers for part in walk(child))
    # A module with its own weights and only stateless children is a leaf. The root is the
    # exception, because a graph of one node would say nothing.
    return not is_root and _holds_state(module) and not any(map(is_stateful, helpers))


def _ancestry(cls: type) -> tuple[bool, bool]:
    """Tell whether a class derives from a quantized layer, and from one of `torch.nn`'s layers."""
    origins = [base.__module__ for base in cls.__mro__]
    stock = (origin for origin in origins if origin.startswith("torch.nn.modules."))
    is_quantized = any(origin.startswith("torch.ao.nn.") for origin in origins)
    return is_quantized, any(not origin.endswith(_COMPOSITES) for origin in stock)


def is_stateful(module: nn.Module) -> bool:
    """Tell whether a module or any descendant has parameters, buffers or packed weights."""
    if _holds_state(module):
        return True
    return bool(torch_compat.children(module)) and any(map(_holds_state, walk(module)))


def has_packed_weights(*modules: nn.Module) -> bool:
    """Tell whether any of the modules keeps quantized weights in a C++ object."""
    attributes = chain.from_iterable(map(dict.values, map(vars, modules)))
    return torch.ScriptObject in map(type, attributes)


def _holds_state(module: nn.Module) -> bool:
    """Tell whether a module itself has parameters, buffers or packed weights."""
    if torch_compat.parameters(module) or torch_compat.buffers(module):
        return True
    return torch.ScriptObject in map(type, vars(module).values())


def walk(root: nn.Module) -> Iterator[nn.Module]:
    """Yield each module once, in the order of `root.modules()`.

    That method is not used, because a model may shadow it with an attribute called `modules`.
    """
    seen, pending = set(), [root]
    while pending:
        module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            if table := getattr(module, torch_compat.CHILDREN):
                pending += [child for _, child in table.items() if child is not None][::-1]
