"""Finds the caches that a model's own `train` empties or fills.

    def train(self, mode=True):
        self.bias_cache = {}
        ...

While such a cache is full, a trace does not show the weights from which it was computed. A part
needs them all the same, in order to train them and to load them from a checkpoint. The cache, the
weights, the code that reads it and the `train` method may each belong to a different module.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modflow.editing import models
from modflow.editing.dry_runs import dry_run
from modflow.editing.parts.absent import Absent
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
from modflow.tracing.observer import Observer
from modflow.tracing.start import repeat
from modflow.undo import UndoLog

DELETED = object()  # stands for the value of an attribute that `train` deletes
_TORCHS_OWN = frozenset(vars(nn.Module()))


def has_own_train(model: nn.Module) -> bool:
    return any(map(prepare.overrides_train, {type(each) for each in walk(model)}))


@dataclass
class Caches:
    """The caches of one part. Each goes by the path of its attribute.

    Attributes:
        weights: The ids of the weights that the part needs in order to fill them anew.
        emptied: For each one that `train()` empties and `forward` fills, its value in between.
        computed: Those that `train()` or `eval()` itself computes from parameters.
        overwritten: The parameters and buffers of the part to which those methods write in place.
    """

    weights: set[int] = field(default_factory=set)
    emptied: dict[str, Any] = field(default_factory=dict)
    computed: list[str] = field(default_factory=list)
    overwritten: list[str] = field(default_factory=list)


def find_caches(traced: Outcome, needs: Needs) -> Caches:
    """Trace the model again after `train()` and `eval()`, unless those cannot affect a cache."""
    run = run_facts(traced.graph)
    model = run.model
    if not has_own_train(model):
        return Caches()
    # Even if the two methods change nothing now, the trace may have read a cache that was full.
    reads_constants = any(type(facts_of(node)) is ConstantFacts for node in needs.nodes)
    if not reads_constants and dry_run(model, partial(train_and_eval, model)) is None:
        return Caches()
    is_training = model.training if run.mode is None else run.mode == "train"

    def search(log: UndoLog) -> Caches:
        with _Origins(model) as origins:
            train_and_eval(model, log)
            prepare.set_mode(list(walk(model)), "train" if is_training else None, Snapshot(log))
        before, after = _attributes(model), _AttributeWatch(model)
        as_it_is = replace(traced, options=replace(traced.options, mode=None))
        needed = _needed_in(repeat(as_it_is, observer=after), needs)
        found = Caches(weights=set[int]().union(origins.of_numbers, *map(origins.of, needed)))
        parameters = set(map(id, nn.Module.parameters(model)))
        derived = {id(x) for x in needed if (origins.of(x) - {id(x)}) & parameters} - parameters
        paths, written = models.tensor_paths(model), filter(origins.was_written, needed)
        found.overwritten = sorted({paths[id(each)] for each in written if id(each) in paths})
        for path, now in after.attributes.items():
            old = before.get(path, _Attribute(None, []))
            if not derived.isdisjoint(map(id, old.tensors)):
                found.computed.append(path)
            elif now.tensors and not old.tensors:
                own = nested.replace(copy.copy(old.value), lambda tensor: tensor)
                found.emptied[path] = own if path in before else DELETED
        return found

    return sparing_stores(model, lambda: dry_run(model, search))


def train_and_eval(
    model: nn.Module, log: UndoLog, in_train_mode: Callable[[], None] = lambda: None
) -> str | None:
    """Switch a model to train mode and then to eval mode. `log` undoes that.

    Returns words for a message that say what this has reset or computed anew, or None if nothing.
    """
    modules, before = list(walk(model)), _attributes(model)
    (snapshot := Snapshot(log)).keep_modules(modules)
    written = prepare.set_mode(modules, "train", snapshot)
    in_train_mode()
    written |= prepare.set_mode(modules, "eval", snapshot)
    after = _attributes(model)
    for path, old in before.items():
        now = after.get(path, _Attribute(None, []))
        if now.value is not old.value or list(map(id, now.tensors)) != list(map(id, old.tensors)):
            return path
    for path, weight in (*nn.Module.named_buffers(model), *nn.Module.named_parameters(model)):
        if written and type(weight) is not Absent and torch_compat.storage_of(weight) in written:
            return path
    return "a value that the model holds" if written or snapshot.has_changed() else None


class _Attribute(NamedTuple):
    value: Any
    tensors: list[Tensor]  # those that were in the value at the time


def _attributes(model: nn.Module) -> dict[str, _Attribute]:
    """Return the modules' buffers and attributes by path, without those that every module has."""
    return {
        f"{path}.{name}".lstrip("."): _Attribute(value, _tensors_in(value))
        for path, module in nn.Module.named_modules(model)
        for name, value in (*vars(module).items(), *torch_compat.buffers(module))
        if name not in _TORCHS_OWN
    }


class _AttributeWatch(Observer):
    """Keeps the attributes as they are at the end of a run, before the tracer restores them."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.attributes = model, dict[str, _Attribute]()

    def stop(self) -> None:
        self.attributes = _attributes(self._model)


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
        self._by_storage, self._written = defaultdict[Any, set[int]](set), set[Any]()

    def was_written(self, value: Any) -> bool:
        return torch_compat.storage_of(value) in self._written

    def of(self, value: Any) -> set[int]:
        shared = self._by_storage.get(torch_compat.storage_of(value), set())
        return shared | (self._weights & {id(value)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), ops.lookup(func)
        sets_a_flag = op.memory.changes_only_metadata or op.spelling.attribute == "requires_grad"
        if not (op.is_metadata or op.autograd.sets_gradients or sets_a_flag):
            signature, tensors = ops.signature_of(op, args, kwargs or {})
            origins = set[int]().union(*map(self.of, tensors))
            self.of_numbers |= origins if op.is_value_read else set()
            written = {torch_compat.storage_of(tensors[at]) for at in signature.written} - {None}
            self._written |= written
            for storage in {*map(torch_compat.storage_of, _tensors_in(result)), *written} - {None}:
                self._by_storage[storage] |= origins
        return result


def _tensors_in(value: Any) -> list[Tensor]:
    is_plain = issubclass(type(value), Tensor | dict | list | tuple)
    return nested.tensors_in(value, objects=False) if is_plain else []
