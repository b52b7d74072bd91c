"""Finds the updates of its state that the model makes and a part does not, and warns of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx

from modflow.editing.parts.needs import Needs, written_by
from modflow.editing.parts.weights import attribute_ids
from modflow.tracing.dependencies import controls_a_branch, upstream
from modflow.tracing.facts import RunFacts, StateFacts, facts_of
from modflow.tracing.recording.call_site import warn
from modflow.wording import some

_ADVICE = "To keep that code, add '<output>' to the outputs."


class Missed(NamedTuple):
    """The paths of the state that the model changes where the part does not."""

    updates: list[str]  # The part reads these.
    counters: list[str]  # These may trigger an update that the trace does not show.

    def warn(self) -> None:
        if self.updates:
            warn(
                f"The model updates {some(self.updates)} after this part's last output or in code "
                f"that it skips, so calls of the part will not make that update. {_ADVICE}"
            )
        elif self.counters:
            warn(
                f"The model changes {some(self.counters)} in every call, and reads that after this "
                "part's last output. If it triggers a periodic update there, as of a target "
                f"network, the part skips that update. {_ADVICE}"
            )


def find_missed(
    run: RunFacts, needs: Needs, skipped: Sequence[fx.Node], *, skips_statistics: bool
) -> Missed:
    """Return what the model changes after a part's last output, or in the nodes that it skips.

    Args:
        skips_statistics: Whether a skipped batch norm leaves its statistics as they are. A default
            part makes every call of one that it needs.
    """
    late = run.nodes[needs.span.stop :]
    changed = _changed_by(run, skipped, with_statistics=skips_statistics)
    changed += _changed_by(run, late, with_statistics=True)
    read = attribute_ids(needs.nodes)
    facts = ((node, facts_of(node)) for node in late)
    branches = (node for node, x in facts if controls_a_branch(x) and x.call in needs.calls)
    deciding = attribute_ids(upstream(branches))
    changed_anywhere = _changed_by(run, run.nodes if deciding else (), with_statistics=False)
    return Missed(
        updates=_paths(each for each in changed if id(each.value) in read),
        counters=_paths(each for each in changed_anywhere if id(each.value) in deciding),
    )


def _changed_by(
    run: RunFacts, nodes: Sequence[fx.Node], *, with_statistics: bool
) -> list[StateFacts]:
    assigned = filter(None, map(run.unrecorded.assigned.get, nodes))
    return [*written_by(nodes, with_statistics=with_statistics), *assigned]


def _paths(tensors: Iterable[StateFacts]) -> list[str]:
    holders = filter(None, (each.holder for each in tensors))
    return list(dict.fromkeys(str(site.join(name)) for site, name in holders))
