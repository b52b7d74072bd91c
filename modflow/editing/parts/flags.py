"""Keeps a flag in step with the shared weights whose state it describes.

    if not self.merged:
        self.weight.data += self.up @ self.down
        self.merged = True

A part shares `weight` with the model, but has its own `merged`. Left alone, each of the two would
merge once. So the part takes the model's flag before each call, and hands back one that it changes.
That is done only for a flag that decides whether weights are written: `link_flags` runs the model
with each value of the flag to find out.

A call of the part is undone if it would leave the flag and the weights out of step. That happens if
the part holds only some of the weights, or ends before the line that sets the flag.
"""

from __future__ import annotations

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modflow.editing.dry_runs import dry_run
from modflow.editing.parts.absent import Absent
from modflow.editing.parts.needs import written_by
from modflow.editing.reach import names_used
from modflow.editing.sparing import sparing_stores
from modflow.editing.stores import is_library
from modflow.errors import ModflowError
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import run_facts
from modflow.tracing.modules import intercept, prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot, same_bytes
from modflow.tracing.observer import Observer
from modflow.tracing.recording.call_site import warn
from modflow.tracing.start import repeat
from modflow.tracing.torch_compat import storage_of
from modflow.undo import UndoLog, undoing


@dataclass(eq=False)
class _Flag:
    """One bool of one module, and the parameters and buffers in that module which it describes."""

    path: str  # of the module
    name: str
    original: weakref.ref[nn.Module]
    copied: nn.Module
    weights: list[str]  # their paths within the module
    companions: set[str]  # the attributes that the same code may assign, which go with the flag
    is_set_by_train: bool  # and not by `forward`
    passing: set[tuple[bool, bool]]  # each `training` and value with which the model's call sets it
    quiet: set[Any] = field(default_factory=set)  # the conditions in which a call changed nothing

    def tensors(self, module: nn.Module) -> list[Tensor]:
        held = _weights_of(module)
        return [held[path] for path in self.weights if path in held]

    def differs(self, original: nn.Module) -> bool:
        return bool(getattr(original, self.name, None) != getattr(self.copied, self.name, None))

    def pass_on(self, source: nn.Module, target: nn.Module) -> None:
        vars(target).update({k: x for k, x in vars(source).items() if k in self.companions})


@dataclass(eq=False)
class FlagLinks:
    """The flags that one part shares. A copied or saved part shares no weights, and has none."""

    flags: list[_Flag] = field(default_factory=list)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Take the model's flags before a call, and give it those that the call changes."""
        finishers = []
        for flag in self.flags:
            if (original := flag.original()) is None:
                continue
            own, theirs = flag.tensors(flag.copied), flag.tensors(original)
            if set(map(id, own)).isdisjoint(map(id, theirs)):
                continue  # The part has converted these weights, or needs none of them.
            if flag.differs(original):
                flag.pass_on(original, flag.copied)
            _warn_if_modes_differ(flag, original)
            if intercept.is_tracing():  # A trace changes nothing.
                continue
            finishers.append(
                _prepare_finish(flag, original, holds_all=Absent not in map(type, own))
            )
        try:
            yield
        finally:
            refusals = [finish() for finish in finishers]
        if refusal := next(filter(None, refusals), None):
            raise ModflowError(refusal)


def _warn_if_modes_differ(flag: _Flag, original: nn.Module) -> None:
    is_training = flag.copied.training and torch.is_grad_enabled()
    if flag.is_set_by_train and is_training and not original.training:
        warn(
            f"The train() method of {flag.path or 'the model'} changes weights in place, as when "
            "an adapter is unmerged. A part does not do that to the weights that it shares, so "
            "some may get no gradient. Call train() on the model too."
        )


def _prepare_finish(
    flag: _Flag, original: nn.Module, *, holds_all: bool
) -> Callable[[], str | None]:
    """Return what to run after a call: it hands the flag back, or undoes the call and says why.

    Saving the weights for that takes time, so it is left out if no undo can be needed, and in
    conditions in which an earlier call changed nothing.
    """
    state = flag.copied.training, getattr(original, flag.name, None)
    conditions, must_be_set = (*state, torch.is_grad_enabled()), state in flag.passing
    is_saved = (must_be_set or not holds_all) and conditions not in flag.quiet
    saved = [(x, x.detach().clone()) for x in flag.tensors(original) if is_saved]

    def finish() -> str | None:
        if flag.differs(original):
            if holds_all:
                flag.pass_on(flag.copied, original)
                return None
            problem = "holds only some of those weights"
        elif must_be_set and not all(starmap(same_bytes, saved)):
            problem = "does not run the line that sets it"
        else:
            if not must_be_set:
                flag.quiet.add(conditions)
            return None
        for weight, values in saved:
            weight.data.copy_(values)
        outcome = "The change was undone" if saved else "Reload the model's weights"
        return (
            f"In this call, {flag.path or 'the model'} changes its weights in place and notes that "
            f"in {flag.name}, but this part {problem}. {outcome}. Call the model once in this "
            "mode, and then the part."
        )

    return finish


class _Effects(NamedTuple):
    """What a method does with the bools of one name."""

    decided: set[Any]  # the storages that it writes to for only one of their values
    passing: dict[int, set[tuple[bool, bool]]]  # `_Flag.passing`, by the module's id


def link_flags(traced: Outcome, copied: nn.Module) -> FlagLinks:
    """Find the bools that `train` or `forward` assigns, and that decide its writes."""
    model, found = run_facts(traced.graph).model, []
    copies = dict(nn.Module.named_modules(copied))
    for method, find_effects in (("train", _effects_of_train), ("forward", _effects_of_forward)):
        for name, places in _assigned_bools(model, method).items():
            search = partial(find_effects, traced, name, [module for _, module, _ in places])
            decided, passing = sparing_stores(model, search)
            for path, module, assigned in places:
                weights = [k for k, x in _weights_of(module).items() if storage_of(x) in decided]
                if weights:
                    modules = weakref.ref(module), copies[path]
                    own = passing.get(id(module), set())
                    found.append(
                        _Flag(path, name, *modules, weights, assigned, method == "train", own)
                    )
    return FlagLinks(found)


def _assigned_bools(
    model: nn.Module, method: str
) -> dict[str, list[tuple[str, nn.Module, set[str]]]]:
    """Return the bools that a method of their module, or of one around it, may assign.

    Each name has the path of each such module, the module, and the flag's companions.
    """
    holders, from_around = defaultdict(list), dict[str, set[str]]()
    for path, module in nn.Module.named_modules(model):
        own = _assigned_by(module, method)
        from_around[path] = own | from_around.get(path.rpartition(".")[0], set())
        for name in sorted(x for x in from_around[path] if type(vars(module).get(x)) is bool):
            holders[name].append((path, module, own | {name}))
    return holders


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    tables = (nn.Module.named_parameters, nn.Module.named_buffers)
    return {path: x for named in tables for path, x in named(module, remove_duplicate=False)}


def _assigned_by(module: nn.Module, method: str) -> set[str]:
    """Return the attributes that a module's method may assign, itself or through other methods."""
    classes = [vars(cls) for cls in type(module).__mro__ if not is_library(cls)]
    pending, met, assigned = [method], {method, "__init__"}, set[str]()
    while pending:
        name = pending.pop()
        for member in (each[name] for each in classes if type(each.get(name)) is FunctionType):
            if code := getattr(inspect.unwrap(member), "__code__", None):
                assigned |= names_used(code, "STORE_ATTR")
                pending += set(code.co_names) - met
                met.update(code.co_names)
    return assigned - {"training"}


def _effects_of_train(traced: Outcome, name: str, modules: list[nn.Module]) -> _Effects:
    """Switch the model to train mode with each value of these modules' flag."""
    model = run_facts(traced.graph).model

    def written(value: bool, log: UndoLog) -> set[Any]:
        _set_flags(name, modules, value, log)
        return prepare.set_mode(list(walk(model)), "train", Snapshot(log))

    first, second = (dry_run(model, partial(written, value)) for value in (False, True))
    return _Effects(first ^ second, {})


class _FlagWatch(Observer):
    """Notes the modules whose flag no longer has `value` when the model returns."""

    def __init__(self, name: str, modules: list[nn.Module], value: bool) -> None:
        self._name, self._modules, self._value = name, modules, value
        self.changed: dict[int, bool] = {}  # each one's `training`, by its id

    def stop(self) -> None:
        changed = (x for x in self._modules if vars(x).get(self._name) != self._value)
        self.changed = {id(each): each.training for each in changed}


def _effects_of_forward(traced: Outcome, name: str, modules: list[nn.Module]) -> _Effects:
    """Trace the model in both modes with each value of these modules' flag."""
    effects = _Effects(set(), defaultdict(set))

    def trace(mode: str, value: bool, log: UndoLog) -> Outcome:
        _set_flags(name, modules, value, log)
        watch = _FlagWatch(name, modules, value)
        outcome = repeat(
            replace(traced, options=replace(traced.options, observer=watch)), mode=mode
        )
        for key, is_training in watch.changed.items():
            effects.passing[key].add((is_training, value))
        return outcome

    for mode in ("train", "eval"):
        outcomes = [undoing(partial(trace, mode, value)) for value in (False, True)]
        # A run that fails for only one value would lack all later writes.
        if len({bool(each.error) for each in outcomes}) == 1:
            first, second = (
                {storage_of(x.value) for x in written_by(run_facts(each.graph).nodes)}
                for each in outcomes
            )
            effects.decided.update(first ^ second)
    return effects


def _set_flags(name: str, modules: list[nn.Module], value: bool, log: UndoLog) -> None:
    for state in map(vars, modules):
        log.add(partial(state.__setitem__, name, state[name]))
        state[name] = value
