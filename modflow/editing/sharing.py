"""Lets a part or a replay share the model's weights without harming the model.

In this file a *result* is such a module, as `extract` or `graph_module` returns it.

Three things that torch does to a module get in the way of sharing:

- `module.double()` converts each parameter in place, which would convert the model's too. So the
  modules of a result first replace the parameters that they share, and convert those.
- `remove_parametrizations` and `prune.remove` overwrite the raw weight with the computed one. So
  that weight is replaced first too.
- `self.mean = 0.9 * self.mean + ...` puts a new tensor into one module only. `BufferLinks` passes
  such a buffer on between the model and the result.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.utils.weak import WeakIdKeyDictionary

from modflow.editing.copying import refill
from modflow.editing.models import flatten_rnns, slots
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules import intercept
from modflow.tracing.modules.layers import walk

Convert = Callable[[Tensor], Tensor]

_lent: Any = WeakIdKeyDictionary()  # Its keys are the tensors that some result shares.


def protect(modules: Iterable[nn.Module], weight_holders: Sequence[Any]) -> None:
    """Make sure that converting any of these modules leaves their present parameters as they are.

    `weight_holders` are the closures and containers that refer to those weights too, and that must
    be updated when one is replaced.
    """
    for module in modules:
        vars(module)[torch_compat.APPLY] = _ApplyToOwnWeights(module, weight_holders)
        lend(tensor for _, _, tensor in torch_compat.own_slots(module))
        if isinstance(module, parametrize.ParametrizationList) and module.is_tensor:
            vars(module)["is_tensor"] = _UnshareOnRemoval(module)
        hooks = vars(module).get(torch_compat.FORWARD_HOOKS[0], {})
        for key, hook in hooks.items():
            if isinstance(hook, prune.BasePruningMethod):
                hooks[key] = own = copy.copy(hook)
                vars(own)["remove"] = _UnshareAndRemoveMask(own)


def lend(weights: Iterable[Tensor]) -> None:
    """Note that a result shares these tensors, so that `converted` replaces them."""
    for weight in weights:
        _lent[weight] = None


def protect_like(twin: nn.Module, module: nn.Module) -> None:
    """Rebind `_apply` on the shallow copy `twin`, so that it converts `twin` and not `module`."""
    if (own := vars(module).get(torch_compat.APPLY)) is not None:
        holders = getattr(own, "weight_holders", ())
        vars(twin)[torch_compat.APPLY] = _ApplyToOwnWeights(twin, holders)


@dataclass(eq=False, repr=False)
class _ApplyToOwnWeights:
    """Takes the place of a module's `_apply`, which torch calls for `to`, `half` and the like."""

    module: nn.Module
    weight_holders: Sequence[Any]

    def __call__(self, fn: Convert, *args: Any, **kwargs: Any) -> Any:
        unshare([self.module], fn, recurse=args[0] if args else kwargs.get("recurse", True))
        return getattr(type(self.module), torch_compat.APPLY)(self.module, fn, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A saved or deep-copied module shares no weights, so it calls its class's method."""
        return partial, (getattr(type(self.module), torch_compat.APPLY), self.module)


@dataclass(eq=False, repr=False)
class _UnshareOnRemoval:
    """Takes the place of the True in a `ParametrizationList`'s `is_tensor`.

    torch has no hook for `remove_parametrizations`, but that function tests this flag just before
    it overwrites the raw weight.
    """

    parametrizations: nn.Module

    def __bool__(self) -> bool:
        removal = parametrize.remove_parametrizations.__code__
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code is removal:
            unshare([self.parametrizations], Tensor.clone, recurse=False)
        return True

    def __reduce__(self) -> Any:
        return bool, (True,)


@dataclass(eq=False, repr=False)
class _UnshareAndRemoveMask:
    """Takes the place of the method of a mask's hook that `torch.nn.utils.prune.remove` calls."""

    hook: prune.BasePruningMethod

    def __call__(self, module: nn.Module) -> None:
        raw = getattr(module, f"{torch_compat.masked_name(self.hook)}_orig")
        unshare([module], lambda x: x.clone() if x is raw else x, recurse=False)
        type(self.hook).remove(self.hook, module)

    def __reduce__(self) -> Any:
        return partial, (type(self.hook).remove, self.hook)


def unshare(roots: Sequence[nn.Module], fn: Convert, *, recurse: bool = True) -> None:
    """Replace each shared tensor that `fn` would change with a converted one."""
    swap_tensors(roots, lambda x: converted(x, fn) if x in _lent else x, recurse=recurse)


def flatten_own_rnns(root: nn.Module) -> None:
    """Flatten the RNNs that no longer share the model's weights, as torch does after `to`."""
    flatten_rnns(root, shared=_lent)


def converted(tensor: Tensor, fn: Convert) -> Tensor:
    """Return `fn(tensor)`: a new parameter for a shared one, and any other converted in place."""
    with torch.no_grad():
        new = fn(tensor)
    if new is tensor and tensor in _lent and not tensor.is_floating_point():
        # A counter must not stay shared when the statistics that it counts get another dtype.
        probe = torch.empty(0, device=tensor.device)
        new = tensor if fn(probe) is probe or isinstance(tensor, nn.Parameter) else tensor.clone()
    if new is tensor or not isinstance(tensor, nn.Parameter):
        return new
    if tensor in _lent or new.is_meta != tensor.is_meta:
        replacement = nn.Parameter(new, tensor.requires_grad)
        vars(replacement).update(vars(tensor) | vars(replacement))
        return replacement
    gradient, tensor.data = tensor.grad, new
    tensor.grad = None if gradient is None else fn(gradient)
    return tensor


def swap_tensors(roots: Sequence[nn.Module], change: Convert, *, recurse: bool = True) -> None:
    """Replace each parameter and buffer with `change(tensor)`. Tied tensors stay tied.

    Without `recurse`, only the tensors that the roots hold themselves are replaced.
    """
    places = [place for root in roots for place in slots(root)]
    own_places = (place for root in roots for place in torch_compat.own_slots(root))
    before = {id(held): held for _, _, held in (places if recurse else own_places)}
    changed = {key: new for key, held in before.items() if (new := change(held)) is not held}
    if not changed:
        return
    for table, name, held in places:
        table[name] = changed.get(id(held), held)

    def swapped(value: Any) -> Any:
        if type(value) is tuple or isinstance(value, Tensor):
            return nested.replace(value, lambda x: changed.get(id(x), x), keep_unchanged=True)
        return value

    holders: dict[int, Any] = {}
    for root in roots:
        own = vars(root).get(torch_compat.APPLY)
        holders |= {id(each): each for each in getattr(own, "weight_holders", ())}
        # An LSTM also keeps its weights in a plain list, even in a result that was loaded.
        lists = (held for each in walk(root) for held in vars(each).values() if type(held) is list)
        holders |= {id(each): each for each in lists if each and id(each[0]) in changed}
    for holder in holders.values():
        refill(holder, holder, swapped)


@dataclass(eq=False)
class _Link:
    """One place in which a result holds one of the model's buffers."""

    module: weakref.ref[nn.Module]  # the model's module that holds the buffer
    name: str
    table: dict[str, Any]  # the result's dict of buffers
    own_name: str  # the buffer's name in that dict
    shared: Any  # the tensor that both last held


class BufferLinks:
    """Keeps a buffer shared when the model's or a result's `forward` assigns a new tensor to it.

    That covers the buffers in `state_dict`, as long as they keep their shape. Any other buffer is a
    cache, which may go with attributes that are not shared. A link lapses once the user converts or
    replaces the result's buffer, and a copied or saved result has none.
    """

    def __init__(self, model: nn.Module | None = None, results: Iterable[nn.Module] = ()) -> None:
        holders = {
            id(buffer): (weakref.ref(module), name)
            for module in (walk(model) if model is not None else ())
            for name, buffer in torch_compat.buffers(module)
            if name not in getattr(module, torch_compat.UNSAVED_BUFFERS, ())
        }
        self._links = [
            _Link(*holders[id(buffer)], getattr(module, torch_compat.BUFFERS), name, buffer)
            for module in dict.fromkeys(each for result in results for each in walk(result))
            for name, buffer in torch_compat.buffers(module)
            if id(buffer) in holders and not isinstance(module, torch.jit.ScriptModule)
        ]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Take the model's new buffers before a call, and give it those that the call assigns."""
        live = []
        for link in () if intercept.is_tracing() else self._links:  # A trace changes nothing.
            models = getattr(link.module(), torch_compat.BUFFERS, {})
            theirs, own = models.get(link.name), link.table.get(link.own_name)
            if theirs is own or (own is link.shared and _can_replace(theirs, own)):
                link.table[link.own_name] = link.shared = theirs
                live.append((link, models))
        yield
        for link, models in live:
            own, old = link.table.get(link.own_name), link.shared
            if own is not old and _can_replace(own, old) and models.get(link.name) is old:
                models[link.name] = link.shared = own


def _can_replace(new: Any, old: Any) -> bool:
    return type(new) is Tensor and old is not None and new.shape == old.shape
