"""Turns a finished fx graph into a `Record` of plain data, with no tensors or modules in it.

Lowering reads only the graph and its facts, never the model. It describes the run at two levels:

- `steps.py` makes the steps: the layers and the ops between them. Views are built from these.
- `operations.py` makes the operations: every op, including those inside layers.

`findings.py` then adds the notes that can only be read from the whole record.
"""

from __future__ import annotations

from torch import fx

from modflow.record import Record
from modflow.tracing.facts import run_facts
from modflow.tracing.lowering import findings
from modflow.tracing.lowering.operations import OperationLowering
from modflow.tracing.lowering.steps import StepLowering
from modflow.tracing.recording.limits import OverLimit

# A run that hit a limit is cut to this many nodes. Its start shows the loop, and the error is
# raised sooner.
_PARTIAL_NODES = 20_000


def lower(graph: fx.Graph, *, consume: bool = False) -> Record:
    """Return the record of a traced graph.

    Args:
        consume: Whether the caller is done with the graph. Its facts are then freed right away. An
            fx graph is full of cycles, and leaving all to the garbage collector takes longer.
    """
    run, nodes = run_facts(graph), list(graph.nodes)
    if run.failure is not None and isinstance(run.failure.error, OverLimit):
        del nodes[_PARTIAL_NODES:]
    steps, operations = StepLowering(run), OperationLowering(run)
    steps.add_all(nodes)
    for node in nodes:
        operations.add(node, steps.step_of.get(node))
    outputs = (index for index, step in enumerate(steps.steps) if step.kind == "output")
    for index, (_, sources) in zip(outputs, run.outputs, strict=False):
        operations.add_output(steps.steps[index].name, index, sources)
    record = Record(
        modules=run.modules,
        weights=run.weights,
        buffers=run.buffers,
        calls=steps.calls,
        steps=steps.steps,
        operations=operations.operations,
        rearranging=sorted(operations.rearranging),
        run=run.runner,
        mode=run.mode,
        notes=list(run.notes),
    )
    if run.failure is None:
        record.notes += (*findings.dead_ends(record), *findings.warm_caches(record))
    else:
        record.notes.append(f"the trace stopped in {run.failure.call.scope}")
    for node in run.nodes if consume else ():
        node.meta.clear()
    return record
