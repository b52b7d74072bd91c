"""Build a standalone part, or explain why there is none and which cuts nearby would do."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress

from torch import fx

from modflow.editing import models
from modflow.editing.parts import build as parts
from modflow.editing.sparing import OutsideState
from modflow.editing.standalone.builder import Builder
from modflow.editing.standalone.cautions import warn_of_differences
from modflow.editing.standalone.graph import Unfollowable
from modflow.editing.standalone.kept_numbers import plain_afterwards
from modflow.errors import ModflowError
from modflow.record import Record
from modflow.tracing.attempts import Outcome
from modflow.tracing.dependencies import enclosing
from modflow.tracing.recording.call_site import warn

_MAX_CUTS_TRIED = 4  # on each side of a refused one
_KEPT_WARNING = (
    "extract has run the model with symbolic sizes, and its code has kept one where modflow cannot "
    "put a plain number. Clear the caches that the model uses."
)


def extract_standalone(
    traced: Outcome, record: Record, outputs: parts.Names, inputs: parts.Names | None
) -> fx.GraphModule:
    """Return the standalone part that computes `outputs`, from `inputs` if there are any."""
    record.require_ops("extract(standalone=True)")
    request = parts.resolve(traced, record, outputs, inputs)
    if any(tensor.is_meta for _, _, tensor in models.slots(request.run.model)):
        raise ModflowError(
            "extract(standalone=True) runs the model, but its weights are on the meta device. "
            "Build the model with weights, random ones if need be, and trace it again."
        )
    try:
        with plain_afterwards() as still_kept:
            return _build_or_explain(request)
    finally:
        # No later lookup finds what a cache holds under a symbolic key, so that does no harm.
        if any((x := each()) is not None and not x.follower.has_keys for each in still_kept):
            warn(_KEPT_WARNING)


def _build_or_explain(request: parts.Request) -> fx.GraphModule:
    outside, handled = OutsideState(request.run.model), sys.exc_info()[1]
    try:
        built = outside.restoring(lambda: Builder(request).build())
    except Unfollowable as error:
        _clear_variables(error, handled)
        nearby = outside.restoring(lambda: list(_working_cuts_near(request)))
        advice = f"Cut at {' or '.join(map(repr, nearby))} instead, or" if nearby else "Instead,"
        if not nearby and (start := outside.restoring(lambda: _later_start(request))):
            advice = f"Start at inputs={start!r} instead, or"
        raise ModflowError(
            f"No plain graph gives {', '.join(repr(each.name) for each in request.ends)} for every "
            f"input: {error}. {advice} extract without standalone=True."
        ) from error.__cause__
    warn_of_differences(request, built, outside)
    return built.module


def _clear_variables(error: BaseException | None, handled: BaseException | None) -> None:
    """Keep an error's tracebacks from holding on to the recordings, with their symbolic sizes.

    Args:
        handled: The exception that the caller is handling. It and its causes are left alone.
    """
    while error is not None and error is not handled:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _working_cuts_near(request: parts.Request) -> Iterator[str]:
    """Yield the nearest calls around the last output and before it at which extraction works."""
    run, last = request.run, max(request.ends, key=lambda place: place.end)
    around = list(enclosing(last.call if last.op else last.call.parent))
    # Of the calls directly in each enclosing one: the last that ended before, and the first.
    earlier = []
    for outer in around:
        inside = [x for x in run.calls if x.parent is outer and x.returned and x.end < last.end]
        earlier += inside[-1:] + inside[:1]
    inputs = [place.name for place in request.starts] or None
    for calls in (around, earlier):
        for call in [each for each in dict.fromkeys(calls) if each.site.path][:_MAX_CUTS_TRIED]:
            name = request.record.calls[call.index].id
            if name not in (inputs or ()) and _works(request, name, inputs):
                yield name
                break


def _later_start(request: parts.Request) -> str | None:
    """Return a call around a tail's last cut, or one after it, from which a tail does work."""
    if not request.starts:
        return None
    run, cut = request.run, max(request.starts, key=lambda place: place.end)
    end, calls = min(place.end for place in request.ends), []
    for outer in enclosing(cut.call if cut.op else cut.call.parent):
        later = [x for x in run.calls if x.parent is outer and x.returned and cut.end < x.end < end]
        calls += [*later[:1], *later[-1:], outer]
    fitting = [x for x in dict.fromkeys(calls) if x.site.path and x.returned and x.end < end]
    names = (request.record.calls[call.index].id for call in fitting[:_MAX_CUTS_TRIED])
    outputs = [place.name for place in request.ends]
    return next((name for name in names if _works(request, outputs, name)), None)


def _works(request: parts.Request, outputs: parts.Names, inputs: parts.Names | None) -> bool:
    with suppress(Unfollowable, ModflowError):
        Builder(parts.resolve(request.traced, request.record, outputs, inputs)).build()
        return True
    return False
