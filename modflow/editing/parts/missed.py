"""Finds the updates of its state that the model makes and a part does not."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from modflow.editing.methods import has_own_eval
from modflow.editing.models import path_of
from modflow.editing.parts.caches import Caches
from modflow.editing.parts.flags import FlagLinks
from modflow.editing.parts.needs import Needs, changed_by, paths_of
from modflow.editing.parts.triggers import Triggers, find_triggers
from modflow.editing.parts.weights import attribute_ids
from modflow.record import Record
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import ModuleCall, OpFacts, facts_of, run_facts
from modflow.tracing.recording.call_site import warn
from modflow.wording import some

_WHERE = "after this part's last output or in code that it skips"


class Missed(NamedTuple):
    """The warning for what the model changes, or may change, where the part does not."""

    is_certain: bool  # The trace shows the update.
    text: str


def find_missed(
    traced: Outcome, record: Record, needs: Needs, left_out: Collection[ModuleCall] | None = None
) -> Missed | None:
    """Return what the model changes after a part's last output, or in the code that it skips.

    Args:
        left_out: The calls before the last output that a standalone part does not make. A default
            part makes them all. It skips only arithmetic, and no batch norm whose result it needs.
    """
    run = run_facts(traced.graph)
    if left_out is None:
        skipped = [node for node in run.nodes[needs.span] if node not in needs.nodes]
    else:
        ops = (node for node in run.nodes[needs.span] if isinstance(facts_of(node), OpFacts))
        skipped = [node for node in ops if facts_of(node).call in left_out]
    changed = changed_by(run, skipped, with_statistics=left_out is not None)
    changed += changed_by(run, run.nodes[needs.span.stop :], with_statistics=True)
    read = attribute_ids(needs.nodes)
    if updates := paths_of(each for each in changed if id(each.value) in read):
        return Missed(
            True,
            f"The model updates {some(updates)} {_WHERE}, so calls of the part will not make that "
            "update. To keep it, add '<output>' and any skipped module that it uses to the "
            "outputs.",
        )
    found = find_triggers(traced, needs, left_out or ())
    names = [record.calls[call.index].id for call in found.calls]
    if not (sign := _describe(found, names)):
        return None
    if found.is_in_enclosing_code or any(map(needs.is_late, found.calls)):
        names.append("<output>")
    advice = f"To keep that code, add {', '.join(map(repr, names))} to the outputs"
    if found.is_in_enclosing_code and left_out is not None:
        advice += ", and leave out standalone=True, with which the traced branch would be asserted"
    return Missed(False, f"{sign} {advice}.")


def _describe(found: Triggers, calls: list[str]) -> str | None:
    """Return the sentences for the strongest of the signs, or None if there is none."""
    if found.attributes:
        return (
            f"The model may assign {some(found.attributes)} after this part's last output. Calls "
            "of the part will not, and go on with the old value."
        )
    risk = "If that updates weights now and then, as for a target network, the part will not."
    if found.counters:
        changes = f"The model's call changes {some(found.counters)}"
        return f"{changes}, and may branch on that {_WHERE}. {risk}"
    if calls:
        return (
            f"The model calls {some(calls)} {_WHERE}. That call returns no tensor, and can get at "
            f"the part's weights. {risk}"
        )
    return None


def warn_of_mode_switches(model: nn.Module, caches: Caches, links: FlagLinks) -> None:
    """Warn of what the model's `train()` and `eval()` do, and a default part's do not."""
    warn_of_own_eval(model)
    # For the weights that a flag describes, a call of the part warns when there is cause.
    described = {path_of(x.path, name) for x in links.flags for name in x.weights}
    if overwritten := [path for path in caches.overwritten if path not in described]:
        warn(
            f"The model's own train() or eval() writes to {some(overwritten)}. A part's methods "
            "never write to what it shares with the model, so switch the model's mode too."
        )
    if caches.frozen:
        warn(
            f"The model's own train() or eval() sets requires_grad of {some(caches.frozen)}. A "
            "part's methods leave shared weights alone, so switch the model's mode too."
        )


def warn_of_own_eval(model: nn.Module) -> None:
    """Warn if the model overrides `eval`. modflow never calls that: it may be a test loop."""
    if has_own_eval(type(model)):
        warn(
            f"{type(model).__name__} has its own eval(), which a part's eval() does not run. If "
            "that resets a cache or a setting, move the code to train(mode) and extract again."
        )
