"""Make sure that a standalone part uses the weights that it has learned or loaded.

The model's own `train` may reset a cache of something that is computed from weights. A part lacks
the `train` methods of its opened modules, and may hold a cached tensor as a constant. So the caches
are emptied before the recording. Afterwards, the part and the model go through what a user would
do: a call in eval mode, `train()`, new weights, `eval()`, and another call.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, fx, nn

from modflow.editing import models
from modflow.editing.parts.caches import DELETED, Caches, any_own_train, train_and_eval
from modflow.editing.standalone.checks import AssertionFailed, Interlude, Reference
from modflow.editing.standalone.graph import Unfollowable
from modflow.editing.standalone.samples import Arguments
from modflow.tracing.modules.layers import walk
from modflow.tracing.nested import tensors_in
from modflow.undo import UndoLog

_LACKING = "and the part would lack that method"


def empty_caches(model: nn.Module, caches: Caches, whole: list[nn.Module]) -> None:
    """Empty the caches whose tensors would otherwise become constants of the graph.

    The `whole` submodules bring their own code, and so keep theirs. Raises `Unfollowable` if the
    part needs a `train` method that it will lack.
    """
    with_train = (module for module in whole if any_own_train(module))
    switched_by_the_part = {id(each) for module in with_train for each in walk(module)}
    for path in caches.overwritten:
        if id(model.get_submodule(path.rpartition(".")[0])) not in switched_by_the_part:
            raise Unfollowable(f"the model's own train() or eval() writes to {path}, {_LACKING}")
    in_whole_calls = {id(each) for module in whole for each in walk(module)}
    for path in (*caches.computed, *caches.emptied):
        owner, _, name = path.rpartition(".")
        if id(module := model.get_submodule(owner)) in in_whole_calls:
            continue
        if path in caches.computed:
            raise Unfollowable(f"the model reads {path}, which its train() or eval() computes anew")
        if tensors_in(vars(module).get(name), objects=False):
            del vars(module)[name]
            if caches.emptied[path] is not DELETED:
                vars(module)[name] = caches.emptied[path]


def check_after_switch(
    reference: Reference, module: fx.GraphModule, arguments: Arguments, caches: Caches
) -> str | None:
    """Raise `Unfollowable` if the part would go on using what its old weights gave.

    If `train` only resets a setting, the part is right for as long as it stays in its mode. Then
    this returns the reason for asserting that mode.
    """
    if not any_own_train(model := reference.extraction.model):
        return None
    renewed: dict[nn.Module, str | None] = {}  # what `switch` has changed in the model and the part
    # Parameters that are equal for now, as a teacher's and its student's, must come to differ.
    numbers, named = dict[int, int](), nn.Module.named_parameters(model, remove_duplicate=False)
    phases = {path: numbers.setdefault(id(each), len(numbers)) for path, each in named}

    def switch(each: nn.Module, log: UndoLog) -> None:
        renewed[each] = train_and_eval(each, log)

    def retrain(each: nn.Module, log: UndoLog) -> None:
        train_and_eval(each, log, partial(_replace_parameters, each, phases))

    def differs_after(step: Interlude) -> bool:
        expected = reference.run("eval", arguments, arguments, between=step)
        if expected is None or not renewed.get(model):
            return False
        try:
            reference.compare(module, expected.without_buffers(), "eval", step)
        except Unfollowable as error:  # New weights may rightly fail an assertion on values.
            return not isinstance(error, AssertionFailed)
        return False

    if differs_after(switch):
        reason = f"the model's own train() resets {renewed[model]}"
        if caches.computed or caches.emptied:  # It may be a cache that is stale already.
            raise Unfollowable(f"{reason}, {_LACKING}")
        return reason
    # Code that keeps a parameter in a plain list goes on using the old one. The two then differ
    # without any switch of the mode, which says nothing about a cache.
    is_stale = renewed.get(model) and differs_after(retrain)
    if is_stale and not differs_after(lambda each, log: _replace_parameters(each, phases)):
        raise Unfollowable(
            f"the model's own train() or eval() renews {renewed[model]}, which depends on its "
            "weights. The part would keep the old value after training or loading a checkpoint"
        )
    return None


def _replace_parameters(model: nn.Module, phases: Mapping[str, int]) -> None:
    """Give a model other parameters, and leave the old ones, which may be the user's, as they are.

    Call this in a dry run, which puts them back. `phases` has the phase of `_shifted` by path.
    """
    paths, replaced = models.tensor_paths(model), dict[Tensor, Tensor]()
    for table, name, old in list(models.slots(model)):
        is_plain = type(old) is nn.Parameter and old.layout is torch.strided
        if is_plain and old.is_floating_point() and old.itemsize > 1 and old.numel():
            if old not in replaced:
                values = _shifted(old.detach(), phases.get(paths.get(id(old), ""), 0))
                replaced[old] = nn.Parameter(values, old.requires_grad)
            table[name] = replaced[old]


def _shifted(values: Tensor, phase: int) -> Tensor:
    """Return the values plus a sine wave of about half their size."""
    wave = torch.arange(values.numel(), dtype=torch.float32, device=values.device).add_(phase + 1)
    size = float(values.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float32)) or 1.0
    return values + wave.sin_().mul_(size / 2).to(values.dtype).view(values.shape)
