"""From a finished fx graph to a record of plain data. It reads the graph and nothing else."""

from __future__ import annotations

from torch import fx

from modflow.record import Record
from modflow.tracing.facts import run_facts
from modflow.tracing.limits import OverLimit
from modflow.tracing.lowering import findings
from modflow.tracing.lowering.operations import lower_operations
from modflow.tracing.lowering.steps import StepLowering

_PARTIAL_NODES = 20_000  # the start of an endless run shows it, and the refusal comes sooner


def lower(graph: fx.Graph) -> Record:
    run, nodes = run_facts(graph), list(graph.nodes)
    is_endless = run.failure is not None and isinstance(run.failure.error, OverLimit)
    if is_endless:
        del nodes[_PARTIAL_NODES:]
    lowering = StepLowering(run)
    lowering.add_all(nodes)
    operations, rearranging = lower_operations(run, nodes, lowering.step_of)
    record = Record(
        modules=run.modules,
        weights=run.weights,
        buffers=run.buffers,
        calls=lowering.calls,
        steps=lowering.steps,
        operations=operations,
        rearranging=rearranging,
        run=run.runner,
        mode=run.mode,
        notes=list(run.notes),
    )
    if run.failure is None:
        record.notes += (*findings.dead_ends(record), *findings.warm_caches(record))
    else:
        record.notes.append(f"the trace stopped in {run.failure.call.scope}")
    return record
