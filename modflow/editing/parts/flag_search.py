"""Finds the flags that a part must share with its model, as `flags.py` describes them.

The candidates are the bools whose names the model's code assigns. The model is run with each value
of one, which shows whether it decides a write to weights, and when the model flips it.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from modflow.editing.dry_runs import dry_run
from modflow.editing.methods import assigned_in, code_behind
from modflow.editing.parts.endings import EndWatch
from modflow.editing.parts.flags import (
    Flag,
    FlagLinks,
    FlagState,
    Marker,
    can_be_a_marker,
    weights_of,
)
from modflow.editing.parts.needs import written_by
from modflow.editing.parts.places import Place
from modflow.editing.reach import names_used
from modflow.editing.sparing import sparing_stores
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import RunFacts, run_facts
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.start import repeat
from modflow.tracing.torch_compat import storage_of
from modflow.undo import UndoLog, undoing

_WRITING = frozenset({"data", "add_", "sub_", "mul_"})


class _Effects(NamedTuple):
    """What a method does with the bools of one name."""

    decided: set[Any]  # the storages that it writes to for only one of their values
    late_flips: dict[int, set[FlagState]]  # by the module's id


def link_flags(traced: Outcome, copied: nn.Module, outputs: Sequence[Place]) -> FlagLinks:
    """Find the bools that `train` or `forward` assigns, and that decide its writes to weights."""
    run, found = run_facts(traced.graph), []
    model = run.model
    copies = dict(nn.Module.named_modules(copied))
    searches: dict[str, Callable[..., _Effects]] = {
        "train": _effects_of_train,
        "forward": partial(_effects_of_forward, outputs=outputs),
    }
    for method, find_effects in searches.items():
        for name, places in _assigned_bools(model, method).items():
            search = partial(find_effects, traced, name, [module for _, module, _ in places])
            decided, late_flips = sparing_stores(model, search)
            for path, module, companions in places:
                weights = [k for k, x in weights_of(module).items() if storage_of(x) in decided]
                if weights:
                    modules, late = (weakref.ref(module), copies[path]), late_flips[id(module)]
                    found.append(
                        Flag(path, name, *modules, weights, companions, method == "train", late)
                    )
    return FlagLinks(found, list(_markers(model, copies)))


def _markers(model: nn.Module, copies: dict[str, nn.Module]) -> Iterator[Marker]:
    """Yield the bools and lists of names that a method such as `merge` may change."""
    by_class: Callable[[type], set[str]] = cache(_changed_beside_weights)
    for path, module in nn.Module.named_modules(model):
        for name in sorted(by_class(type(module))):
            if can_be_a_marker(value := vars(module).get(name)):
                weights = list(map(weakref.ref, weights_of(module).values()))
                yield Marker(path, name, weakref.ref(module), copies[path], value, weights)


def _changed_beside_weights(cls: type) -> set[str]:
    """Return what is changed by methods that write to weights, and that only the user calls."""
    by_itself = code_behind(cls, ["forward", "train"])
    found = set[str]()
    for code in code_behind(cls, dir(cls)) - by_itself:
        if _WRITING.isdisjoint(code.co_names):
            continue
        if "append" in code.co_names:
            found.update(code.co_names)
        elif "copy_" not in code.co_names:  # A loader overwrites, and so applies nothing twice.
            found.update(names_used(code, "STORE_ATTR"))
    return found - assigned_in(by_itself) - {"training"}


def _assigned_bools(
    model: nn.Module, method: str
) -> dict[str, list[tuple[str, nn.Module, set[str]]]]:
    """Find the bool attributes that `method` of their module, or of an ancestor, may assign.

    Returns a list of `(path, module, companions)` for the name of each.
    """
    holders, assigned = defaultdict(list), dict[str, set[str]]()
    by_class: Callable[[type], set[str]] = cache(
        lambda cls: assigned_in(code_behind(cls, [method]))
    )
    for path, module in nn.Module.named_modules(model):
        assigned[path] = by_class(type(module)) | assigned.get(path.rpartition(".")[0], set())
        for name in sorted(x for x in assigned[path] if type(vars(module).get(x)) is bool):
            holders[name].append((path, module, assigned[path]))
    return holders


def _effects_of_train(traced: Outcome, name: str, modules: list[nn.Module]) -> _Effects:
    """Return what `train()` does for each value of these modules' flag."""
    model = run_facts(traced.graph).model

    def written(value: bool, log: UndoLog) -> set[Any]:
        _set_flags(name, modules, value, log)
        return prepare.set_mode(list(walk(model)), "train", Snapshot(log))

    first, second = (dry_run(model, partial(written, value)) for value in (False, True))
    return _Effects(first ^ second, defaultdict(set))


class _FlagWatch(EndWatch):
    """Notes the modules whose flag loses `value` in a run, and when.

    Attributes:
        flipped: The `training` of each such module, by its id.
        flipped_in_time: The same, at the part's last output, if the run has come to that.
    """

    def __init__(
        self,
        run: RunFacts,
        outputs: Sequence[Place],
        name: str,
        modules: list[nn.Module],
        value: bool,
    ) -> None:
        super().__init__(run, outputs)
        self._name, self._modules, self._value = name, modules, value
        self.flipped: dict[int, bool] = {}
        self.flipped_in_time: dict[int, bool] = {}

    def at_end(self) -> None:
        self.flipped_in_time = self._flipped()

    def stop(self) -> None:
        self.flipped = self._flipped()

    def _flipped(self) -> dict[int, bool]:
        return {id(x): x.training for x in self._modules if vars(x).get(self._name) != self._value}


def _effects_of_forward(
    traced: Outcome, name: str, modules: list[nn.Module], outputs: Sequence[Place]
) -> _Effects:
    """Return what a call of the model does in both modes, for each value of these modules' flag."""
    effects = _Effects(set(), defaultdict(set))

    def trace(mode: str, value: bool, log: UndoLog) -> Outcome:
        _set_flags(name, modules, value, log)
        watch = _FlagWatch(run_facts(traced.graph), outputs, name, modules, value)
        outcome = repeat(traced, mode=mode, observer=watch)
        for key, is_training in watch.flipped.items():
            if watch.has_ended and key not in watch.flipped_in_time:
                effects.late_flips[key].add((is_training, value))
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
