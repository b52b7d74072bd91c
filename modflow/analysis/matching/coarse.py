"""Make a `Wiring` from a record that has no ops or no shapes, so that `diff` can find renames."""

from __future__ import annotations

from collections.abc import Hashable

from modflow.analysis.matching import routes
from modflow.analysis.matching.wiring import Detail, Flow, Node, Wiring
from modflow.record import Record


def wiring_of_steps(record: Record) -> Wiring:
    """Return a coarser wiring, in which each layer is a node that is known by its class.

    This is all that a symbolic run or a file of version 1 allows.
    """
    wiring, flows = Wiring(record), list[Flow]()
    for at, step in enumerate(record.steps):
        parts = [flows[source] for source, _ in step.inputs]
        if len(parts) > 1 and step.name not in ("add", "mul"):
            parts = [routes.marked(x, (Detail.ROLE, f"operand {n}")) for n, x in enumerate(parts)]
        flow = wiring.merge(parts)
        if step.kind == "op":
            flows.append(routes.marked(flow, (Detail.NAME, step.name)))
            continue
        key: Hashable = step.kind, record.count(record.weights_of(step))[0]
        if step.kind == "layer":
            key = key, record.module_of(step.call).type, record.module_of(step.call).config
        flows.append({wiring.add(Node(step.kind, key, -1, steps=[at]), flow): ()})
    return wiring
