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
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modflow.editing import models
from modflow.editing.dry_runs import dry_run
from modflow.editing.methods import assigned_in, code_behind
from modflow.editing.parts.absent import Absent
from modflow.editing.parts.needs import Needs
from modflow.editing.parts.places import Places
from modflow.editing.parts.weights import attribute_ids
from modflow.editing.sparing import sparing_stores
from modflow.errors import ModflowError
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import AttributeFacts, ConstantFacts, facts_of, run_facts
from modflow.tracing.lowering import lower
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.modules.writes import is_about_gradients
from modflow.tracing.observer import Observer
from modflow.tracing.start import repeat
from modflow.undo import UndoLog

DELETED = object()  # stands for the value of an attribute that `train` deletes
_TORCHS_OWN = frozenset(vars(nn.Module()))


def any_own_train(model: nn.Module) -> bool:
    return any(map(prepare.has_own_train, walk(model)))


@dataclass
class Caches:
    """The caches of one part. Each goes by the path of its attribute.

    Attributes:
        weights: The ids of the further weights that the part needs in order to fill them anew.
        emptied: For each full one that `train()` empties and `forward` fills, its empty value.
        computed: Those that `train()` or `eval()` itself computes from parameters.
        overwritten: The parameters and buffers of the part to which those methods write in place.
        frozen: The parameters of the part that those methods freeze or unfreeze.
    """

    weights: set[int] = field(default_factory=set)
    emptied: dict[str, Any] = field(default_factory=dict)
    computed: list[str] = field(default_factory=list)
    overwritten: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)


def find_caches(traced: Outcome, needs: Needs) -> Caches:
    """Trace the model again after `train()` and `eval()`, unless those cannot affect a cache."""
    model = run_facts(traced.graph).model
    if not any_own_train(model):
        return Caches()
    return sparing_stores(model, lambda: dry_run(model, partial(_search, traced, needs)))


def _search(traced: Outcome, needs: Needs, log: UndoLog) -> Caches:
    run = run_facts(traced.graph)
    model, full = run.model, _attributes(run.model)
    is_training = model.training if run.mode is None else run.mode == "train"
    read, frozen = attribute_ids(needs.nodes), set[str]()
    flags = [(k, x, x.requires_grad) for k, x in nn.Module.named_parameters(model) if id(x) in read]

    def find_frozen() -> None:
        frozen.update(path for path, each, flag in flags if each.requires_grad != flag)

    with _Origins(model) as origins:
        renewed = train_and_eval(model, log, find_frozen)
        find_frozen()
        prepare.set_mode(list(walk(model)), "train" if is_training else None, Snapshot(log))
    # Even if the two methods change nothing now, the trace may have read a cache that was full.
    if not (renewed or any(type(facts_of(node)) is ConstantFacts for node in needs.nodes)):
        return Caches(frozen=sorted(frozen))

    reset, watch = _attributes(model), _AttributeWatch(model)
    as_it_is = replace(traced, options=replace(traced.options, mode=None, observer=watch))
    needed = _needed_in(repeat(as_it_is), needs)
    # Without a value that the user had set, such as a prompt, the run may not get to every cache.
    if settings := _restore_settings(model, full, reset, watch.filled):
        needed += _needed_in(repeat(as_it_is), needs)

    weights = set[int]().union(origins.of_numbers, *map(origins.of, needed))
    paths, parameters = models.tensor_paths(model), set(map(id, nn.Module.parameters(model)))
    derived = {id(x) for x in needed if (origins.of(x) - {id(x)}) & parameters} - parameters
    emptied = (x for x in watch.filled - settings if full[x].tensors and not reset[x].tensors)
    return Caches(
        weights=weights - read,
        frozen=sorted(frozen),
        emptied={path: _own_copy(reset[path].value) for path in emptied},
        computed=[path for path, x in reset.items() if not derived.isdisjoint(map(id, x.tensors))],
        overwritten=sorted({paths[id(x)] for x in needed if id(x) in paths and origins.wrote(x)}),
    )


def _restore_settings(
    model: nn.Module, full: _Attributes, reset: _Attributes, filled: Container[str]
) -> set[str]:
    """Put back what `train()` has cleared and no `forward` assigns. Returns the paths."""
    classes = {type(each) for each in walk(model)}
    by_forward = set[str]().union(*(assigned_in(code_behind(x, ["forward"])) for x in classes))
    restored = set[str]()
    for path, old in full.items():
        owner, _, name = path.rpartition(".")
        is_cleared = reset[path].value is None and old.value is not None
        if is_cleared and path not in filled and name not in by_forward:
            setattr(model.get_submodule(owner), name, old.value)
            restored.add(path)
    return restored


def _own_copy(empty: Any) -> Any:
    return empty if empty is DELETED else nested.replace(copy.copy(empty), lambda tensor: tensor)


def train_and_eval(
    model: nn.Module, log: UndoLog, in_train_mode: Callable[[], None] = lambda: None
) -> str | None:
    """Switch a model to train mode and then to eval mode. `log` undoes that.

    Returns None if that has changed only the mode. Otherwise it returns the path of something that
    was reset or computed anew, or a phrase if no path is known.
    """
    modules, before = list(walk(model)), _attributes(model)
    (snapshot := Snapshot(log)).keep_modules(modules)
    written = prepare.set_mode(modules, "train", snapshot)
    in_train_mode()
    written |= prepare.set_mode(modules, "eval", snapshot)
    after = _attributes(model)
    for path, old in before.items():
        now = after[path]
        if now.value is not old.value or list(map(id, now.tensors)) != list(map(id, old.tensors)):
            return path
    for path, weight in (*nn.Module.named_buffers(model), *nn.Module.named_parameters(model)):
        if written and type(weight) is not Absent and torch_compat.storage_of(weight) in written:
            return path
    return "a value that the model holds" if written or snapshot.has_changed() else None


class _Attribute(NamedTuple):
    value: Any
    tensors: list[Tensor]  # those that were in the value at the time


_Attributes = defaultdict[str, _Attribute]


def _attributes(model: nn.Module) -> _Attributes:
    """Return the modules' buffers and attributes by path, without those that every module has."""
    found: _Attributes = defaultdict(lambda: _Attribute(DELETED, []))
    for path, module in nn.Module.named_modules(model):
        for name, value in (*vars(module).items(), *torch_compat.buffers(module)):
            if name not in _TORCHS_OWN:
                found[models.path_of(path, name)] = _Attribute(value, _tensors_in(value))
    return found


class _AttributeWatch(Observer):
    """Notes which attributes hold tensors at the end of a run, before the tracer restores them."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.filled = model, set[str]()

    def stop(self) -> None:
        self.filled.update(path for path, x in _attributes(self._model).items() if x.tensors)


def _needed_in(traced: Outcome, needs: Needs) -> list[Any]:
    """Return the weights, buffers and constants that the same part needs in another trace."""
    run = run_facts(traced.graph)
    places = Places(run, lower(traced.graph))
    try:
        outputs, inputs = ([places.find(x.name) for x in y] for y in (needs.outputs, needs.inputs))
    except ModflowError:  # The run has failed, or has taken another branch.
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

    def wrote(self, value: Any) -> bool:
        return torch_compat.storage_of(value) in self._written

    def of(self, value: Any) -> set[int]:
        shared = self._by_storage.get(torch_compat.storage_of(value), set())
        return shared | (self._weights & {id(value)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), ops.lookup(func)
        if not (op.is_metadata or is_about_gradients(op)):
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
