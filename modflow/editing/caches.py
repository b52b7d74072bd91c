"""Deals with the caches that a model's own `train` empties or fills.

    def train(self, mode=True):
        self.bias_cache = {}
        ...

While such a cache is full, a trace does not show the weights from which it was computed. A part
needs them all the same, in order to train them and to load them from a checkpoint. The cache, the
weights, the code that reads it and the `train` method may each belong to a different module.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modflow.editing import models
from modflow.editing.copying import ModelCopier
from modflow.editing.dry_runs import dry_run
from modflow.editing.methods import assigned_in, code_behind
from modflow.editing.parts.needs import Needs
from modflow.editing.parts.places import Places
from modflow.editing.sparing import sparing_stores
from modflow.errors import ModflowError
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import AttributeFacts, ConstantFacts, facts_of, run_facts
from modflow.tracing.lowering import lower
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.start import repeat
from modflow.undo import UndoLog, undoing


def has_own_train(model: nn.Module) -> bool:
    return any(map(prepare.overrides_train, {type(each) for each in walk(model)}))


def train_and_eval(
    model: nn.Module, log: UndoLog, in_train_mode: Callable[[], None] = lambda: None
) -> str | None:
    """Switch a model to train mode and then to eval mode. `log` undoes that.

    Returns the name of something that this has reset or computed anew, or None if there is nothing.
    """
    modules, before = list(walk(model)), _contents(model)
    (snapshot := Snapshot(log)).keep_modules(modules)
    written = prepare.set_mode(modules, "train", snapshot)
    in_train_mode()
    written |= prepare.set_mode(modules, "eval", snapshot)
    now = _contents(model)
    for path, old in before.items():
        new = now.get(path, [])
        if len(old) != len(new) or any(map(operator.is_not, old, new)):
            return path
        if not written.isdisjoint(map(torch_compat.storage_of, old[1:])):
            return path
    return "some state" if written or snapshot.has_changed() else None


def _contents(model: nn.Module) -> dict[str, list[Any]]:
    """Return each buffer and each attribute of the user's by path, followed by its tensors."""
    return {
        f"{path}.{name}".lstrip("."): [value, *_tensors_in(value)]
        for path, module in nn.Module.named_modules(model)
        for name, value in (*vars(module).items(), *torch_compat.buffers(module))
        if name not in _TORCHS_OWN
    }


_TORCHS_OWN = frozenset(vars(nn.Module()))


def weights_behind(traced: Outcome, needs: Needs) -> set[int]:
    """Return the ids of the weights that a part needs to fill its caches after `train().eval()`."""
    run = run_facts(traced.graph)
    model = run.model
    is_training = model.training if run.mode is None else run.mode == "train"
    if not has_own_train(model):
        return set()
    # The cache that the trace has read may have been emptied since.
    if not _constants(needs) and dry_run(model, partial(train_and_eval, model)) is None:
        return set()

    def trace_with_empty_caches(log: UndoLog) -> set[int]:
        with _Origins(model) as origins:
            train_and_eval(model, log)
            prepare.set_mode(list(walk(model)), "train" if is_training else None, Snapshot(log))
        again = repeat(replace(traced, options=replace(traced.options, mode=None)))
        return set[int]().union(origins.of_numbers, *map(origins.of, _needed_in(again, needs)))

    return sparing_stores(model, lambda: undoing(trace_with_empty_caches))


def _needed_in(traced: Outcome, needs: Needs) -> list[Any]:
    """Return the weights, buffers and constants that the same part needs in another trace."""
    run = run_facts(traced.graph)
    places = Places(run, lower(traced.graph))
    try:
        outputs, inputs = ([places.find(x.name) for x in y] for y in (needs.outputs, needs.inputs))
    except ModflowError:  # The run has taken another branch.
        return []
    needed = map(facts_of, Needs(run, outputs, inputs).nodes)
    return [facts.value for facts in needed if isinstance(facts, AttributeFacts)]


class _Origins(TorchFunctionMode):
    """Notes from which of a model's weights each tensor is computed. Weights go by their ids.

    Attributes:
        of_numbers: The weights from which Python numbers were computed, which cannot be followed.
    """

    def __init__(self, model: nn.Module) -> None:
        self.of_numbers = set[int]()
        self._weights = {id(each) for _, _, each in models.slots(model)}
        self._by_storage = defaultdict[Any, set[int]](set)

    def of(self, value: Any) -> set[int]:
        storage = torch_compat.storage_of(value) if isinstance(value, Tensor) else None
        return self._by_storage.get(storage, set()) | (self._weights & {id(value)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), ops.lookup(func)
        if not op.is_metadata:
            signature, tensors = ops.signature_of(op, args, kwargs or {})
            origins = set[int]().union(*map(self.of, tensors))
            self.of_numbers |= origins if op.is_value_read else set()
            for tensor in (*_tensors_in(result), *(tensors[at] for at in signature.written)):
                if (storage := torch_compat.storage_of(tensor)) is not None:
                    self._by_storage[storage] |= origins
        return result


def empty_full_caches(
    model: nn.Module, copier: ModelCopier, needs: Needs, opened: Container[int]
) -> list[str]:
    """Empty the caches in the model's copy that would become constants of a standalone part.

    A submodule that the part calls whole brings its own code, and so keeps its caches. Returns the
    paths of the caches that cannot be emptied, because `eval()` fills them and `forward` does not.

    Args:
        opened: The ids of the copy's modules whose code is recorded.
    """
    copied, read = copier.copy_of(model), _constants(needs)
    if not (read and has_own_train(copied)):
        return []
    called = (copier.copy_of(call.site.module) for call in needs.calls)
    whole = {id(each) for module in called if id(module) not in opened for each in walk(module)}
    held = {
        f"{path}.{name}".lstrip("."): (twin, name)
        for path, module in nn.Module.named_modules(model)
        if id(twin := copier.copy_of(module)) not in whole
        for name, value in vars(module).items()
        if not read.isdisjoint(map(id, _tensors_in(value)))
    }

    def values() -> dict[str, Any]:
        found = {path: vars(module).get(name) for path, (module, name) in held.items()}
        return {path: models.map_tensors(x, lambda tensor: tensor) for path, x in found.items()}

    def values_afterwards(log: UndoLog) -> dict[str, Any]:
        train_and_eval(copied, log)
        return values()

    before, filled_by_eval = values(), []
    for path, value in dry_run(copied, values_afterwards).items() if held else ():
        module, name = held[path]
        methods = code_behind(type(module), {*dir(type(module))} - {"train", "eval"})
        if tensors := _tensors_in(value):
            if set(map(id, tensors)) != set(map(id, _tensors_in(before[path]))):
                filled_by_eval.append(path)
        # A tensor that no method makes again is no cache, but was set by the user.
        elif not isinstance(before[path], Tensor) or name in assigned_in(methods):
            vars(module)[name] = value
    return filled_by_eval


def _constants(needs: Needs) -> set[int]:
    """Return the ids of the tensors that a part reads, and that are no weights or buffers."""
    return {id(x.value) for x in map(facts_of, needs.nodes) if isinstance(x, ConstantFacts)}


def _tensors_in(value: Any) -> list[Tensor]:
    is_plain = issubclass(type(value), Tensor | dict | list | tuple)
    return nested.tensors_in(value, objects=False) if is_plain else []
