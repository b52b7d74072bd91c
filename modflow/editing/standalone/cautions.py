"""Warn of the ways in which a finished standalone part is not like its share of the model."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from typing import NamedTuple

from torch import fx, nn

from modflow.editing.parts import build as parts
from modflow.editing.parts.missed import Missed, find_missed, warn_of_own_eval
from modflow.editing.sparing import OutsideState
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.dependencies import enclosing
from modflow.tracing.facts import ModuleCall
from modflow.tracing.lowering import lower
from modflow.tracing.recording.call_site import warn
from modflow.tracing.start import repeat
from modflow.wording import some


class Built(NamedTuple):
    """A part that has passed its checks."""

    module: fx.GraphModule
    opened: list[str]  # the paths of the modules whose code is in its graph
    links: Mapping[str, str]  # those that were opened for a link; see `links.py`
    other_mode: str | None  # the mode that was not traced, if the part runs in it


def left_out_calls(request: parts.Request, opened: Container[str | None]) -> set[ModuleCall]:
    """Return the calls before the last output that a standalone part does not make.

    Those are the unneeded calls of modules that are not `opened`, and all calls inside them.
    """
    left_out = set()
    for call in (each for each in request.run.calls if each.end <= request.needs.span.stop):
        whole = [each for each in enclosing(call) if each.site.path not in opened]
        if whole and whole[-1] not in request.needs.calls:
            left_out.add(call)
    return left_out


def warn_of_differences(request: parts.Request, built: Built, outside: OutsideState) -> None:
    model, keys = request.run.model, built.module.state_dict().keys()
    if renamed := sorted(keys - nn.Module.state_dict(model).keys()):
        warn(
            f"fx cannot use some of the model's names, so this part has {some(renamed)} in "
            "their place. Rename those keys before you load a checkpoint of the model."
        )
    weights = nn.Module.named_parameters(model)
    if hooked := {k for k, x in weights if any(torch_compat.gradient_hooks(x).values())} & keys:
        warn(
            f"The part's copies of {some(sorted(hooked))} lack the gradient hooks that the "
            "model has on them. To get the model's gradients, register those hooks again."
        )
    if built.links:
        warn(
            f"Modules or weights that this part does not hold are referred to by "
            f"{some(sorted(set(built.links.values())))}. So as not to hide copies of those, the "
            f"part has the ops of {some(sorted(built.links))} in its graph, without their classes "
            "and hooks. To keep these modules whole, remove that reference and extract again."
        )
    loading = (x for x in built.opened if torch_compat.has_own_loading(model.get_submodule(x)))
    if names := [path or type(model).__name__ for path in loading]:
        warn(
            f"The part lacks the code that {some(names)} runs when a checkpoint is loaded. Load "
            "checkpoints into the model, and extract afterwards."
        )
    warn_of_own_eval(model)
    missed = _missed_by(request, built)
    if not (missed and missed.is_certain):
        other = outside.restoring(lambda: _missed_in_other_mode(request, built))
        missed = other if other and (other.is_certain or not missed) else missed
    if missed:
        warn(missed.text)


def _missed_by(request: parts.Request, built: Built) -> Missed | None:
    left_out = left_out_calls(request, built.opened)
    return find_missed(request.traced, request.record, request.needs, left_out)


def _missed_in_other_mode(request: parts.Request, built: Built) -> Missed | None:
    if built.other_mode is not None:
        traced = repeat(request.traced, mode=built.other_mode)
        outputs, inputs = ([x.name for x in each] for each in (request.ends, request.starts))
        with suppress(ModflowError):  # The outputs may not run in that mode.
            other = parts.resolve(traced, lower(traced.graph), outputs, inputs or None)
            return _missed_by(other, built)
    return None
