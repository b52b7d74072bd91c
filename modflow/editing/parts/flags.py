"""Keeps a flag in step with the shared weights whose state it describes.

    if not self.merged:
        self.weight.data += self.up @ self.down
        self.merged = True

A part shares `weight` with the model, but has its own `merged`. Left alone, each of the two would
merge once. So the part takes the model's flag before each call, and hands back one that it changes.
That is done only for a flag that decides whether weights are written: `flag_search.py` finds those.

A call may leave the flag and the weights out of step, if the part holds only some of the weights or
ends before the line that sets the flag. The part then restores those weights, and raises an error.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing.parts.absent import Absent
from modflow.errors import ModflowError
from modflow.tracing.modules import intercept
from modflow.tracing.modules.snapshot import same_bytes
from modflow.tracing.recording.call_site import warn

FlagState = tuple[bool, bool]  # a module's `training`, and the value of its flag


@dataclass(eq=False)
class Flag:
    """One bool of one module, and the parameters and buffers in that module which it describes."""

    path: str  # of the module
    name: str
    original: weakref.ref[nn.Module]
    copied: nn.Module
    weights: list[str]  # their paths within the module
    companions: set[str]  # the attributes that the same code may assign, which go with the flag
    is_set_by_train: bool  # and not by `forward`
    late_flips: set[FlagState]  # those in which the model flips it after the part's last output
    quiet: set[Any] = field(default_factory=set)  # the conditions in which a call changed nothing

    def tensors(self, module: nn.Module) -> list[Tensor]:
        held = weights_of(module)
        return [held[path] for path in self.weights if path in held]

    def differs(self, original: nn.Module) -> bool:
        return bool(getattr(original, self.name, None) != getattr(self.copied, self.name, None))

    def pass_on(self, source: nn.Module, target: nn.Module) -> None:
        vars(target).update({k: x for k, x in vars(source).items() if k in self.companions})


@dataclass(eq=False)
class Marker:
    """A bool or a list that a method such as `merge` may change, along with the module's weights.

    Only the user calls that method, so modflow cannot try it, and merely warns of a difference.
    """

    path: str  # of the module
    name: str
    original: weakref.ref[nn.Module]
    copied: nn.Module
    models_value: Any  # A list still shows a merge once peft has unloaded the module.
    weights: list[weakref.ref[Tensor]]  # the model's, at the time of extraction

    def is_out_of_step(self) -> bool:
        own = vars(self.copied).get(self.name)
        theirs = getattr(self.original(), self.name, self.models_value)
        if not all(map(can_be_a_marker, (own, theirs))) or theirs == own:
            return False
        shared = {id(weight()) for weight in self.weights}
        return not shared.isdisjoint(map(id, weights_of(self.copied).values()))

    def warn(self) -> None:
        warn(
            f"{self.name} of {self.path or 'the model'} differs between this part and the model, "
            "which share its weights. If an adapter was merged in only one of the two, the other "
            "now applies it twice. Undo that merge, or merge in the model and extract again."
        )


@dataclass(eq=False)
class FlagLinks:
    """The flags that one part shares. A copied or saved part shares no weights, and has none."""

    flags: list[Flag] = field(default_factory=list)
    markers: list[Marker] = field(default_factory=list)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Take the model's flags before a call, and give it those that the call changes."""
        if marker := next(filter(Marker.is_out_of_step, self.markers), None):
            marker.warn()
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


def _warn_if_modes_differ(flag: Flag, original: nn.Module) -> None:
    is_training = flag.copied.training and torch.is_grad_enabled()
    if flag.is_set_by_train and is_training and not original.training:
        warn(
            f"The train() method of {flag.path or 'the model'} changes weights in place, as when "
            "an adapter is unmerged. A part does not do that to the weights that it shares, so "
            "some may get no gradient. Call train() on the model too."
        )


def _prepare_finish(
    flag: Flag, original: nn.Module, *, holds_all: bool
) -> Callable[[], str | None]:
    """Return a function to run after the part's call.

    It copies a changed flag to the model, or restores the weights and returns an error message.
    Copying the weights takes time, so it is left out where an earlier call has changed nothing.
    """
    state = flag.copied.training, getattr(original, flag.name, None)
    conditions, flips_late = (*state, torch.is_grad_enabled()), state in flag.late_flips
    is_saved = (flips_late or not holds_all) and conditions not in flag.quiet
    saved = [(x, x.detach().clone()) for x in flag.tensors(original) if is_saved]

    def finish() -> str | None:
        if flag.differs(original):
            if holds_all:
                flag.pass_on(flag.copied, original)
                return None
            problem = "holds only some of those weights"
        elif flips_late and not all(starmap(same_bytes, saved)):
            problem = "does not run the line that sets it"
        else:
            if not flips_late:
                flag.quiet.add(conditions)
            return None
        for weight, values in saved:
            weight.data.copy_(values)
        outcome = "Those weights were restored" if saved else "Reload the model's weights"
        return (
            f"In this call, {flag.path or 'the model'} changes its weights in place and notes that "
            f"in {flag.name}, but this part {problem}. {outcome}. Call the model once in this "
            f"mode, and then the part. If that call leaves {flag.name} as it is, the model has "
            "changed since the extraction, so extract again."
        )

    return finish


def can_be_a_marker(value: Any) -> bool:
    return type(value) is bool or (type(value) is list and all(type(x) is str for x in value))


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    tables = (nn.Module.named_parameters, nn.Module.named_buffers)
    return {path: x for named in tables for path, x in named(module, remove_duplicate=False)}
