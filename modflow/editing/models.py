"""What all editing needs of a model: whether it can be edited, its tensors and its mode."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modflow.editing.bases import RunsAnother
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.inputs.target import Holder
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.offload import is_offloaded
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.nested import tensors_in
from modflow.tracing.replay import Template, rebuild
from modflow.undo import UndoLog, undoing, without_collections

T = TypeVar("T")


def uses_originals(root: nn.Module) -> bool:
    """Tell whether a copy of this model would still run the original's modules."""
    return any(isinstance(module, Holder | RunsAnother) for module in walk(root))


def check_can_be_copied(root: nn.Module, purpose: str) -> None:
    """Raise if `ModelCopier` cannot make a working copy. The message starts with `purpose`."""
    if uses_originals(root):
        raise ModflowError(
            f"{purpose} needs a module or its method, but a function, a pipeline or an "
            "extracted part was traced. Trace the underlying model, or wrap the code in a module."
        )
    if any(is_lazy(held) for _, _, held in slots(root)):
        raise ModflowError(
            f"{purpose} needs the model's weights, but its lazy modules have not made theirs yet. "
            "Call the model once first."
        )
    check_is_loaded(root, purpose)


def check_is_loaded(root: nn.Module, purpose: str) -> None:
    """Raise if the model's weights are offloaded. The message starts with `purpose`."""
    if is_offloaded(list(walk(root))):
        raise ModflowError(
            f"{purpose} needs the model's weights, but they are offloaded. "
            "Load the model without offloading."
        )


def slots(root: nn.Module) -> Iterator[tuple[Any, str, Tensor]]:
    """Yield each place in a model that holds a parameter or a buffer.

    A place is a table (one module's dict of parameters or of buffers), a name in it and the tensor.
    """
    for module in walk(root):
        yield from torch_compat.own_slots(module)


def flatten_rnns(root: nn.Module, shared: Container[Tensor] = ()) -> None:
    """Put the weights of each RNN into one block of memory, without which cuDNN warns at each call.

    An RNN with a weight among `shared` is left alone.
    """
    for module in walk(root):
        if isinstance(module, nn.RNNBase) and not any(x in shared for _, _, x in slots(module)):
            module.flatten_parameters()


def tensor_paths(model: nn.Module) -> dict[int, str]:
    """Return the path of each parameter and buffer by its id, as `named_parameters` gives it."""
    named = (*nn.Module.named_buffers(model), *nn.Module.named_parameters(model))
    return {id(tensor): path for path, tensor in named}


def path_of(owner: str | None, name: str) -> str:
    """Return the path of a module's attribute, given the module's. The model's own is empty."""
    return f"{owner}.{name}" if owner else name


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a value with `change(tensor)` in the place of each tensor in it.

    The value may be a tensor, a container, or another object that holds tensors, such as a cache.
    """
    if isinstance(value, Tensor):
        return change(value)
    tensors = list({id(tensor): tensor for tensor in tensors_in(value)}.values())
    if not tensors:
        return copy.copy(value) if type(value) in (list, dict, set) else value
    return rebuild(Template(value, tensors), *map(change, tensors))


def set_training(
    root: nn.Module,
    training: bool,
    on_failure: Callable[[nn.Module, Exception], None] = lambda module, error: None,
) -> None:
    """Set a copy's mode as `train` does, but never change the weights that it shares.

    A model's own `train` may write to weights, as when a LoRA layer merges them. In that case all
    its changes are rolled back, apart from those to `training` flags. If it only freezes
    weights or clears their gradients, just that is rolled back.
    """
    modules, mode = list(walk(root)), "train" if training else "eval"

    def attempt(log: UndoLog) -> list[bool]:
        Snapshot(log).keep_modules(modules)
        if not undoing(lambda inner: prepare.set_mode(modules, mode, Snapshot(inner), on_failure)):
            log.forget()  # The changes to the attributes stay.
        return [module.training for module in modules]

    for module, flag in zip(modules, keeping_thread_state(lambda: undoing(attempt)), strict=True):
        if module.training != flag:
            module.training = flag


def keeping_thread_state(work: Callable[[], T]) -> T:
    """Return `work()`, and leave the grad mode and torch's modes as they were, even on Ctrl-C."""

    def kept(log: UndoLog) -> T:
        torch_compat.keep_thread_state(log)
        return without_collections(work)

    return undoing(kept)


def replica_tensors(source: nn.Module, replica: nn.Module) -> dict[int, Tensor]:
    """Return the tensors of a `DataParallel` replica, by the ids of those in its source."""
    found, pending = {}, [(source, replica)]
    while pending:
        module, twin = pending.pop()
        for _, name, tensor in torch_compat.own_slots(module):
            found[id(tensor)] = getattr(twin, name)
        pending += [(child, getattr(twin, name)) for name, child in torch_compat.children(module)]
    return found
