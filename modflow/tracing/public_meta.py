"""The entries in `node.meta` that `Trace.graph` documents.

They repeat a node's `Facts` as plain values under the names that fx's own tools use. Nothing in
modflow reads them, so `layer_graph` does not spend time on them.
"""

from __future__ import annotations

from collections.abc import Sequence

from modflow.tracing.facts import (
    KEY,
    CustomFunctionFacts,
    Facts,
    LayerFacts,
    ModuleCall,
    OpFacts,
    OutputFacts,
    RunFacts,
    TensorSpec,
    dtypes_of,
    shapes_of,
)


def add_public_meta(run: RunFacts) -> None:
    """Add the documented entries to every node of a run, inside the bodies of layers too."""
    stacks: dict[ModuleCall | None, dict[str, tuple[str, type]]] = {None: {}}
    for call in run.calls:
        path, outer = call.site.path, stacks[call.parent]
        stacks[call] = {**outer, path: (path, call.site.cls)} if path else outer
    for node in run.nodes:
        meta = node.meta
        facts: Facts = meta[KEY]
        call, source = facts.call, facts.source
        caller = call.parent if type(facts) is LayerFacts else None
        meta["path"], meta["scope"] = call.site.path, (caller or call).scope
        meta["nn_module_stack"] = stacks[call]
        meta["in_shapes"] = list(shapes_of(_inputs(facts)))
        meta["out_shapes"] = list(shapes_of(facts.results))
        meta["out_dtypes"] = list(dtypes_of(facts.results))
        meta["grad_enabled"] = not isinstance(facts, _HAVE_A_GRAD_MODE) or facts.grad_enabled
        meta["source"] = source and source.text
        if source is not None:
            meta["stack_trace"] = source.stack_trace


_HAVE_A_GRAD_MODE = (OpFacts, CustomFunctionFacts)


def _inputs(facts: Facts) -> Sequence[TensorSpec]:
    """Return the tensors whose values a node takes."""
    if isinstance(facts, OpFacts):
        return [facts.operand_specs[at] for at in facts.signature.read]
    if isinstance(facts, LayerFacts):
        return facts.call.inputs
    return facts.results if isinstance(facts, OutputFacts) else ()
