"""Keeps a flag in step with the shared weights whose state it describes.

    if not self.merged:
        self.weight.data += self.up @ self.down
        self.merged = True

A part shares `weight` with the model, but has its own `merged`. Left alone, each of the two would
merge once. So the part takes the model's flag before each call, and hands back one that it changes.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing.dry_runs import dry_run
from modflow.editing.parts.absent import Absent
from modflow.editing.parts.weights import written_by
from modflow.editing.reach import names_used
from modflow.editing.sparing import sparing_stores
from modflow.editing.stores import is_library
from modflow.errors import ModflowError
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import run_facts
from modflow.tracing.modules import intercept, prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.recording.call_site import warn
from modflow.tracing.start import repeat
from modflow.tracing.torch_compat import storage_of
from modflow.undo import UndoLog


@dataclass(eq=False)
class _Link:
    """The flags of one module, and the parameters inside it to which the model's code writes."""

    path: str
    original: weakref.ref[nn.Module]
    copied: nn.Module
    names: list[str]  # of the flags
    weights: list[str]  # their paths within the module
    is_set_by_train: bool  # The module's `train` sets the flags, and not only its `forward`.
    stable: set[Any] = field(default_factory=set)  # the results of `state` that a call has kept

    def flags(self, module: nn.Module) -> dict[str, Any]:
        return {name: getattr(module, name, None) for name in self.names}

    def state(self) -> Any:
        return self.copied.training, *self.flags(self.copied).values()

    def tensors(self, module: nn.Module) -> list[Tensor]:
        held = dict(nn.Module.named_parameters(module, remove_duplicate=False))
        return [held[path] for path in self.weights if path in held]


@dataclass(eq=False)
class FlagLinks:
    """The links of one part. A copied or saved part shares no weights, and has none."""

    links: list[_Link] = field(default_factory=list)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Take the model's flags before a call, and keep the call from spoiling the model."""
        finishers = []
        for link in self.links:
            if (original := link.original()) is None:
                continue
            own, theirs = link.tensors(link.copied), link.tensors(original)
            if set(map(id, own)).isdisjoint(map(id, theirs)):
                continue  # The part has converted these weights, or needs none of them.
            vars(link.copied).update(link.flags(original))
            _warn_if_modes_differ(link, original)
            if link.state() not in link.stable and not intercept.is_tracing():
                is_partial = Absent in map(type, own)
                saved = [(x, x.detach().clone()) for x in theirs] if is_partial else []
                finishers.append(partial(_finish, link, original, link.state(), saved))
        try:
            yield
        finally:
            refusals = [finish() for finish in finishers]
        if refusal := next(filter(None, refusals), None):
            raise ModflowError(refusal)


def _warn_if_modes_differ(link: _Link, original: nn.Module) -> None:
    is_training = link.copied.training and torch.is_grad_enabled()
    if link.is_set_by_train and is_training and not original.training:
        warn(
            f"The train() method of {link.path or 'the model'} changes weights in place, as when "
            "an adapter is unmerged. A part does not do that to the weights that it shares, so "
            "some may get no gradient. Call train() on the model too."
        )


def _finish(
    link: _Link, original: nn.Module, before: Any, saved: list[tuple[Tensor, Tensor]]
) -> str | None:
    """Hand changed flags to the model. If only some weights have changed, undo that and say so."""
    if link.state() == before:
        link.stable.add(before)
    elif not saved:
        vars(original).update(link.flags(link.copied))
    else:
        for weight, values in saved:
            weight.data.copy_(values)
        vars(link.copied).update(link.flags(original))
        return (
            f"In this mode, {link.path or 'the model'} changes its weights in place, and notes "
            f"that in {' and '.join(link.names)}. This part holds only some of those weights, so "
            "the change was undone. Call the model once in this mode, and then the part."
        )
    return None


def link_flags(traced: Outcome, copied: nn.Module) -> FlagLinks:
    """Link each bool that a module's `train` or `forward` assigns, if it also writes to weights."""
    model, links = run_facts(traced.graph).model, []
    copies = dict(nn.Module.named_modules(copied))
    for method, find_writes in (("train", _written_by_train), ("forward", _written_by_forward)):
        flagged = {
            path: (module, names)
            for path, module in nn.Module.named_modules(model)
            if (names := _flags_set_by(module, method))
        }
        written = sparing_stores(model, partial(find_writes, traced)) if flagged else set()
        for path, (module, names) in flagged.items():
            named = nn.Module.named_parameters(module)
            if weights := [name for name, each in named if storage_of(each) in written]:
                original = weakref.ref(module)
                links.append(_Link(path, original, copies[path], names, weights, method == "train"))
    return FlagLinks(links)


def _flags_set_by(module: nn.Module, method: str) -> list[str]:
    """Return the bools of a module that a method may assign, itself or through other methods."""
    flags = {name for name, each in vars(module).items() if type(each) is bool} - {"training"}
    classes = [vars(cls) for cls in type(module).__mro__ if not is_library(cls)] if flags else []
    pending, met, assigned = [method], {method, "__init__"}, set[str]()
    while pending:
        name = pending.pop()
        for member in (each[name] for each in classes if type(each.get(name)) is FunctionType):
            if code := getattr(inspect.unwrap(member), "__code__", None):
                assigned |= names_used(code, "STORE_ATTR")
                pending += set(code.co_names) - met
                met.update(code.co_names)
    return sorted(flags & assigned)


def _written_by_train(traced: Outcome) -> set[Any]:
    """Return the storages to which switching the mode back and forth writes."""
    model = run_facts(traced.graph).model

    def switch(log: UndoLog) -> set[Any]:
        set_mode = partial(prepare.set_mode, list(walk(model)), snapshot=Snapshot(log))
        return set_mode("train") | set_mode("eval")

    return dry_run(model, switch)


def _written_by_forward(traced: Outcome) -> set[Any]:
    """Return the storages to which the model's next call writes, in either mode."""
    runs = (run_facts(repeat(traced, mode=mode).graph) for mode in ("train", "eval"))
    return {storage_of(each.value) for run in runs for each in written_by(run.nodes)}
