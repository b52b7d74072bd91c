"""Prepares a model for one run: sets its mode, and adapts lazy modules and parallel wrappers.

The tracer takes a snapshot before these changes, and restoring it undoes them. Only `finish_setup`
comes before the snapshot, because its effect has to last.
"""

from __future__ import annotations

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.modules.writes import WriteGuard
from modflow.undo import UndoLog, undoing


def finish_setup(modules: list[nn.Module]) -> None:
    """Let FSDP do its one-time setup. Call this before the snapshot is taken."""
    for module in _sharded(modules):
        torch_compat.finish_fsdp_setup(module)


def _sharded(modules: list[nn.Module]) -> list[Any]:
    """Return the modules that `fully_shard` was applied to, outermost first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def set_mode(
    modules: list[nn.Module],
    mode: str | None,
    snapshot: Snapshot,
    on_failure: Callable[[nn.Module, Exception], None] = lambda module, error: None,
) -> set[Any]:
    """Do what a model's `train()` or `eval()` does, for a `mode` of that name. None does nothing.

    Returns the storages to whose values a module's own `train` method wrote, as one that merges
    LoRA weights does. The snapshot saves such tensors first.

    Args:
        modules: All modules of the model, and the model itself first.
        on_failure: If a module's own `train` raises, each such method in it is tried alone. This
            is told of those that raise then.
    """
    training = mode == "train"
    # A model is built with all flags set to train, before its own `train` has frozen anything.
    if mode is None or not (training or any(module.training for module in modules)):
        return set()
    plain, overriding = _up_to_overrides(modules)
    with (guard := WriteGuard(snapshot)), torch.no_grad():
        _set_flags(plain, training)
        for module in overriding:
            try:
                module.train(training)
            except Exception:  # It recurses endlessly if a module refers to its parent.
                undoing(partial(_train_each, list(walk(module)), training, on_failure))
    return guard.written


def set_mode_for_trace(modules: list[nn.Module], mode: str | None, snapshot: Snapshot) -> None:
    """Call `set_mode`. In eval mode, also switch the modules that their own `train` leaves out."""
    set_mode(modules, mode, snapshot)
    if mode == "eval":
        _set_flags([module for module in modules if module.training], False)


def _up_to_overrides(modules: list[nn.Module]) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the modules that torch's `train` gets to: the ordinary ones, and those with their own.

    It is up to the latter whether they pass the call on, or keep their submodules frozen.
    """
    root = modules[0]
    own = {id(each) for each in modules if has_own_train(each)}
    if "train" in vars(root) and not _takes_a_mode(vars(root)["train"]):
        own.discard(id(root))  # It may be a training loop. torch never calls the root's.
    if not own:
        return modules, []
    met, pending = dict[int, nn.Module](), [root]
    while pending:
        if id(module := pending.pop()) not in met:
            met[id(module)] = module
            if id(module) not in own:
                pending += [child for _, child in torch_compat.children(module)][::-1]
    plain = [each for key, each in met.items() if key not in own]
    return plain, [each for key, each in met.items() if key in own]


def _set_flags(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):  # Its flag is stored in C++.
            module.training = training
        else:
            vars(module)["training"] = training


def _train_each(
    modules: list[nn.Module], training: bool, on_failure: Callable[..., None], log: UndoLog
) -> None:
    """Set all flags, and call each module's own `train`. The outermost has the final say."""
    _set_flags(modules, training)
    for module in filter(has_own_train, reversed(modules)):
        try:
            module.train(training)
        except Exception as error:
            on_failure(module, error)
            # The methods around this one are to get past it.
            log.add(partial(_put_back, vars(module), dict(vars(module)), "train"))
            vars(module)["train"] = partial(lambda module, mode=True: module, module)


def _put_back(state: dict[str, Any], before: dict[str, Any], name: str) -> None:
    state.pop(name, None)
    if name in before:
        state[name] = before[name]


def has_own_train(module: nn.Module) -> bool:
    """Tell whether a module overrides `train(mode)`, or was given a function in its place."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    if "train" in vars(module):  # as in `encoder.train = disabled_train`
        return callable(vars(module)["train"])
    return overrides_train(type(module))


def _takes_a_mode(function: Any) -> bool:
    """Tell whether a function's first parameter, or its first after `self`, is called `mode`."""
    with suppress(TypeError, ValueError):  # It has no signature.
        return "mode" in list(inspect.signature(function).parameters)[:2]
    return False


def overrides_train(cls: type[nn.Module]) -> bool:
    """Tell whether a class overrides `train(mode)`.

    A method such as `train(self, loader)` is a training loop, and must not be called.
    """
    if cls.train is nn.Module.train or not inspect.isfunction(cls.train):
        return False
    first = list(inspect.signature(cls.train).parameters.values())[1:2]
    return any(p.name == "mode" or p.default is True or p.kind is p.VAR_POSITIONAL for p in first)


def replace_lazy_weights(modules: list[nn.Module]) -> None:
    """Give lazy modules new uninitialized weights, so that the run leaves the originals alone.

    A lazy weight is initialized in place, which could not be undone.
    """
    for module in modules:
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            for table in (
                vars(module)[torch_compat.PARAMETERS],
                vars(module)[torch_compat.BUFFERS],
            ):
                for name, held in table.items():
                    if is_lazy(held):
                        cls: Any = type(held)
                        table[name] = cls(held.requires_grad, held.device, held.dtype)


def replace_iterators(modules: list[nn.Module], attribute_types: set[type]) -> None:
    """Give the run copies of iterators such as `itertools.count()`, which cannot be wound back."""
    kinds = {kind for kind in attribute_types if kind.__module__ in ("itertools", "builtins")}
    kinds = {kind for kind in kinds if hasattr(kind, "__next__")}
    for state in map(vars, modules) if kinds else ():
        for name in [name for name, value in state.items() if type(value) in kinds]:
            # Newer versions of Python warn of such a copy, and a generator has none.
            with warnings.catch_warnings(), suppress(TypeError):
                warnings.simplefilter("ignore", DeprecationWarning)
                state[name] = _independent_copy(state[name])


def _independent_copy(iterator: Any) -> Any:
    """Return a copy of an iterator and of those inside it, which yields the very same items."""
    make, args, *state = iterator.__reduce__()
    copied = make(*(_independent_copy(x) if isinstance(x, Iterator) else x for x in args))
    if state:
        copied.__setstate__(
            tuple(map(copy.copy, state[0])) if type(state[0]) is tuple else state[0]
        )
    return copied


def disable_parallelism(
    modules: list[nn.Module], has_finished: Callable[[], bool], log: UndoLog
) -> None:
    """Make torch's parallel wrappers run in this thread, and leave FSDP in order afterwards.

    Args:
        has_finished: Tells, when `log` runs, whether `forward` ran to its end.
    """
    for module in (under_fsdp := _sharded(modules)):
        log.add(module.reshard)
    for root in filter(torch_compat.is_fsdp_root, under_fsdp):
        log.add(partial(_reset_fsdp_if_failed, has_finished, root))
    for module in modules:
        if isinstance(module, _PARALLEL):
            if isinstance(module, nn.parallel.DistributedDataParallel):
                vars(module)["require_forward_param_sync"] = False  # One rank can trace alone.
            elif module.device_ids:  # The replicas would run in other threads.
                vars(module)["forward"] = partial(_on_first_device, module)


_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def wrap_setup_hooks(modules: list[nn.Module], wrapper: Callable[..., Any]) -> None:
    """Have each hook that only makes weights available run as `wrapper(hook, module, ...)`."""
    for name in torch_compat.FORWARD_HOOKS:
        for hooks in filter(None, [vars(module).get(name) for module in modules]):
            for key, hook in hooks.items():
                if _is_setup_hook(hook):
                    hooks[key] = partial(wrapper, hook)


def _on_first_device(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module inside a `DataParallel` on its first device, without replicas."""
    device = wrapper.src_device_obj
    args, kwargs = nested.replace(
        (args, kwargs), lambda x: x if x.device == device else x.to(device)
    )
    return wrapper.module(*args, **kwargs)


def _reset_fsdp_if_failed(has_finished: Callable[[], bool], fsdp_root: Any) -> None:
    """Reset FSDP after a failed run, and only then: a reset drops unsynchronized gradients."""
    if not has_finished():
        torch_compat.reset_fsdp(fsdp_root)


def _is_setup_hook(hook: Any) -> bool:
    """Tell whether a hook only makes weights available, as a lazy module's and FSDP's do."""
    origin = getattr(hook, "__module__", None) or ""
    return origin.startswith(("torch.nn.modules.lazy", "torch.distributed.fsdp"))
