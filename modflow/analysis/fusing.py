"""Find sequences of modules that are safe to fuse into one (`LayerGraph.chains`).

Fusing removes the tensors between the modules and changes their weights. So each call's results
must go to the next call alone, and this must hold at every call of the modules. The search first
links each call to its sole consumer, follows these links to collect the runs of calls that match
the requested classes, and then keeps the modules whose calls all lie in such runs.

In ResNet, `chains(Conv2d, BatchNorm2d, ReLU)` finds `conv1, bn1, relu` in the stem. It finds no
chain in a block, because the block calls its `relu` a second time, after the addition.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from modflow.analysis.behaviour import CallInspector, run_inside_layers
from modflow.analysis.patterns import Pattern, is_of_class, no_such_class
from modflow.errors import ModflowError
from modflow.record import Record


def chains(record: Record, links: tuple[Pattern, ...]) -> list[tuple[str, ...]]:
    """Return the module paths of each chain that matches `links`, in execution order."""
    if len(links) < 2:
        raise ModflowError("chains needs two or more classes: chains(nn.Conv2d, nn.BatchNorm2d).")
    _check_names(record, links)
    # The steps of each call of a layer or of a stateless module, such as `nn.ReLU`.
    steps_of: dict[int, list[int]] = defaultdict(list)
    for index, step in enumerate(record.steps):
        if step.kind == "layer" or (
            step.kind == "op" and record.module_of(step.call).role == "leaf"
        ):
            steps_of[step.call].append(index)
    calls_of: dict[int, set[int]] = defaultdict(set)  # Keyed by module object, not by path.
    for call in steps_of:
        calls_of[record.module_of(call).same].add(call)
    following = _sole_consumers(record, steps_of)
    inspector, read_by_python = CallInspector(record), _calls_with_values_read(record)
    used_elsewhere = _with_buffers_read_outside(record) | run_inside_layers(record)

    runs: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    for call in steps_of:
        run = [call]
        while len(run) < len(links) and run[-1] in following:
            run.append(following[run[-1]])
        modules = [record.module_of(each) for each in run]
        if (
            len(run) == len(links)
            and all(
                module.path
                and not record.calls[each].functional
                and inspector.behaves_like(each, link)
                for module, link, each in zip(modules, links, run, strict=True)
            )
            and all(
                _can_fold_norm(record, inspector, first, second) and first not in read_by_python
                for first, second in pairwise(run)
            )
            and all(module.same not in used_elsewhere for module in modules)
        ):
            runs[tuple(module.same for module in modules)].append(run)

    found = {}
    for objects, same_runs in runs.items():
        columns = zip(objects, zip(*same_runs, strict=True), strict=True)
        if all(calls_of[module] == set(calls) for module, calls in columns):
            for run in same_runs:
                found[steps_of[run[0]][0]] = tuple(record.module_of(c).path or "" for c in run)
    return list(dict.fromkeys(found[position] for position in sorted(found)))


def _can_fold_norm(record: Record, inspector: CallInspector, first: int, second: int) -> bool:
    """Return False if the call `second` is a batch norm that cannot be folded into call `first`.

    Folding needs the norm to be a fixed scale and shift on the output channels of `first`. So the
    norm must use running statistics, and its channel axis must be that of the layer.
    """
    if not inspector.derives_from_torch(second, "_BatchNorm"):
        return True
    norms = [row.arguments or {} for row in inspector.ops(second) if row.name == "batch_norm"]
    if any(
        "running_mean" not in each or (each.get("training") and record.mode == "eval")
        for each in norms
    ):
        return False
    if not norms and "track_running_stats=False" in record.module_of(second).config:
        return False
    module, shapes = record.module_of(first), record.calls[second].in_shapes
    if inspector.derives_from_torch(first, "_ConvTransposeNd") and "groups=" in module.config:
        return False  # Its output channels are spread over two dimensions of its weight.
    # A batch norm normalizes axis 1. That is the layer's channel axis only at these input ranks.
    ranks = {"Linear": 2, "Conv1d": 3, "ConvTranspose1d": 3, "Conv2d": 4, "ConvTranspose2d": 4}
    rank = next(
        (rank for name, rank in ranks.items() if inspector.derives_from_torch(first, name)), None
    )
    if rank == 2 and not shapes:
        record.require_ops("Checking that a batch norm runs over a Linear's features")
    return rank is None or not shapes or len(shapes[0]) == rank


def _calls_with_values_read(record: Record) -> set[int]:
    """Return the calls whose results go to a value read, such as `item()`, in another call.

    Fusing would change the values that Python gets there.
    """
    operations = record.operations or []
    value_reads = (row for row in operations if row.kind == "escape")
    return {
        operations[at].call
        for row in value_reads
        for at, _ in row.reads
        if operations[at].call != row.call
    }


def _with_buffers_read_outside(record: Record) -> set[int]:
    """Return the module objects whose buffers another module reads.

    Fusing drops a norm's running statistics, so such a module cannot be fused.
    """
    holder = {buffer: module.same for module in record.modules for buffer in module.buffers}
    return {
        holder[row.held]
        for row in record.operations or ()
        if row.kind == "buffer" and row.held in holder
        if record.module_of(row.call).same != holder[row.held]
    }


def _sole_consumers(record: Record, steps_of: dict[int, list[int]]) -> dict[int, int]:
    """Map each call to the single call that takes its results, if that call takes nothing else.

    `steps_of` lists the steps of each call that may be part of a chain.
    """
    graph = record.op_graph
    call_at = {index: call for call, indices in steps_of.items() for index in indices}

    def adjacent_calls(call: int, forward: bool) -> set[int | None]:
        neighbours = graph.succ if forward else graph.pred
        return {call_at.get(other) for index in steps_of[call] for other in neighbours[index]} - {
            call
        }

    following = {}
    for call in steps_of:
        consumers = adjacent_calls(call, True)
        consumer = consumers.pop() if len(consumers) == 1 else None
        if consumer is not None and adjacent_calls(consumer, False) == {call}:
            following[call] = consumer
    return following


def _check_names(record: Record, links: tuple[Pattern, ...]) -> None:
    """Raise for a class name that no module has, since the name may be mistyped.

    A class object that the model lacks is no error: it simply has no chains.
    """
    for link in links:
        is_found = any(is_of_class(module, link) for module in record.modules)
        if isinstance(link, str) and not is_found:
            raise no_such_class(record, link)
