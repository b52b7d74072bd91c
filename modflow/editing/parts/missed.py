"""Finds the updates of its state that the model makes and a part does not."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from modflow.editing.parts.needs import Needs, changed_by, paths_of
from modflow.editing.parts.triggers import find_triggers
from modflow.editing.parts.weights import attribute_ids
from modflow.record import Record
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import ModuleCall, OpFacts, facts_of, run_facts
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
    counters, calls, is_late = find_triggers(traced, needs, left_out or ())
    names = [record.calls[call.index].id for call in calls]
    if counters:
        sign = f"The model's call changes {some(counters)}, and may branch on that {_WHERE}"
    elif names:
        sign = (
            f"The model calls {some(names)} {_WHERE}. That call returns no tensor, and can get at "
            "the part's weights"
        )
    else:
        return None
    outputs = ", ".join(map(repr, [*names, "<output>"] if is_late else names))
    return Missed(
        False,
        f"{sign}. If that code updates the weights now and then, as for a target network, the part "
        f"will not. To keep the code, add {outputs} to the outputs.",
    )
