"""Find layers that do not affect the output, and parameters that get no gradient.

`unused_layers` follows values: a layer is used if one of its steps reaches an output.

`without_gradient` imitates autograd on the recorded ops. It walks backward from the loss and gives
each op a verdict: either the gradient reaches it, or the reason why not. One open path is enough
for a gradient. In `b(a(x).detach())`, the gradient reaches `b` and stops at `detach`, so the
verdict on `a.weight` and `a.bias` is "detached".
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from modflow.errors import ModflowError, suggestion
from modflow.record import Operation, Record, Result

# The reasons that `unused()` gives.
NEVER_RAN = "never ran"
DEAD_END = "does not reach an output"

# The reasons that `unused(grad=True)` gives.
NEVER_USED = "never used"
DETACHED = "detached"
NO_GRAD = "under no_grad"
INTEGERS = "behind integers"
NOT_IN_LOSS = "not in the loss"
_FLOWS = ""  # The gradient passes. It is falsy, so that `barrier or verdict` picks a barrier.


def unused_layers(record: Record, useful: set[int]) -> dict[str, str]:
    """Return the path of each unused layer and loose parameter, with the reason.

    `useful` holds the steps that reach an output. A loose parameter is one that no layer holds.
    """
    # For each module object that ran and each weight that was used: whether it reaches an output.
    ran: dict[int, bool] = {}
    used: dict[int, bool] = {}
    first_step: dict[str | None, int] = {}
    for index, step in enumerate(record.steps):
        module = record.module_of(step.call)
        ran[module.same] = ran.get(module.same, False) or index in useful
        first_step.setdefault(
            module.path or "<model>" if step.kind == "layer" else step.name, index
        )
        for weight in record.weights_of(step):
            used[weight] = used.get(weight, False) or index in useful
    buffers = _buffer_uses(record, useful)

    verdicts: dict[str, str] = {}
    for index, module in enumerate(record.modules):
        if module.path is None or module.same != index or module.role == "part":
            continue
        if module.role == "layer":
            held = (at for part in record.subtree(index) for at in record.modules[part].buffers)
            uses = [ran.get(index), *map(buffers.get, held)]
            entries = [(module.path or "<model>", uses)]
        elif module.role == "leaf" and index and (weights := record.weights_under(index)):
            entries = [(module.path, list(map(used.get, weights)))]
        else:
            entries = [(record.weights[at].path or "", [used.get(at)]) for at in module.weights]
        for path, uses in entries:
            if not any(uses):
                verdicts[path] = DEAD_END if False in uses else NEVER_RAN
    # Layers that ran come first, in execution order. The rest keep their order in the model.
    return dict(
        sorted(verdicts.items(), key=lambda item: first_step.get(item[0], len(record.steps)))
    )


def _buffer_uses(record: Record, useful: set[int]) -> dict[int | None, bool]:
    """Map each buffer that an op reads to whether any such op contributes to an output."""
    operations = record.operations or []
    uses: dict[int | None, bool] = {}
    for at, row in enumerate(operations):
        for reader in record.readers.get(at, ()) if row.kind == "buffer" else ():
            step = operations[reader].step
            is_useful = step is None or step in useful or record.steps[step].kind == "output"
            uses[row.held] = uses.get(row.held, False) or is_useful
    return uses


def without_gradient(record: Record, loss: str | Sequence[str] | None) -> dict[str, str]:
    """Return the path of each trainable parameter that gets no gradient, with the reason.

    `loss` names the outputs that the loss is computed from. None stands for all outputs.
    """
    operations = record.require_ops("unused(grad=True)")
    requires_grad: set[int] = set()
    for at, row in enumerate(operations):
        is_trainable = row.kind == "weight" and record.weights[row.held or 0].trainable
        sources = (row.operands if row.kind == "function" else None) or ()
        edges = _backward_edges(operations, at, is_cut_off=False)
        passing = (s for s, barrier in edges if barrier == _FLOWS and (not sources or s in sources))
        if is_trainable or any(source in requires_grad for source, _ in passing):
            requires_grad.add(at)

    verdicts = dict.fromkeys(_loss_rows(operations, loss), _FLOWS)
    by_weight: dict[int | None, str] = {}
    for at in reversed(range(len(operations))):
        row = operations[at]
        verdict = verdicts.get(at, DETACHED if row.kind == "escape" else NOT_IN_LOSS)
        if row.kind == "weight" and (at in verdicts or at in record.readers):
            by_weight[row.held] = _merge_verdicts(by_weight.get(row.held), verdict)
        is_cut_off = row.kind == "function" and at not in requires_grad
        for (source, _), barrier in _backward_edges(operations, at, is_cut_off=is_cut_off):
            reason = verdict if verdict == NOT_IN_LOSS else barrier or verdict
            verdicts[source] = _merge_verdicts(verdicts.get(source), reason)
    return {
        weight.path: by_weight.get(at, NEVER_USED)
        for at, weight in enumerate(record.weights)
        if weight.trainable and weight.path and by_weight.get(at) != _FLOWS
    }


def _merge_verdicts(earlier: str | None, later: str) -> str:
    """Return the verdict on a tensor that two paths lead to; `earlier` is None for the first path.

    One path that carries a gradient is enough. Failing that, a named barrier such as "detached"
    tells the user more than "not in the loss".
    """
    return later if earlier in (None, NOT_IN_LOSS) or later == _FLOWS else earlier


def _backward_edges(
    operations: list[Operation], at: int, *, is_cut_off: bool
) -> Iterator[tuple[Result, str]]:
    """Yield each input of the op at row `at`, with the barrier that stops its gradient or `_FLOWS`.

    `is_cut_off` marks an `autograd.Function` none of whose inputs requires a gradient. Autograd
    never calls its `backward`, so even the weights that it uses inside get no gradient.
    """
    row = operations[at]
    barrier = (
        NO_GRAD if not row.grad_enabled else DETACHED if row.detaches or is_cut_off else _FLOWS
    )
    for position, operand in enumerate(row.operands):
        if operand is not None and position not in row.patterns:
            # A tensor that is changed in place under `no_grad` keeps its history.
            keeps_history = position in row.writes and not row.detaches
            passes = _FLOWS if keeps_history else barrier
            yield operand, INTEGERS if _is_integer(operations, operand) else passes
    for result in row.writers:
        writer = operations[result[0]]
        targets = (writer.operands[position] for position in writer.writes)
        is_unseen = any(_is_detached_view(operations, target) for target in targets)
        yield result, DETACHED if is_unseen else barrier


def _is_integer(operations: list[Operation], result: Result) -> bool:
    """Return whether a result has a dtype that carries no gradient: an integer or a boolean."""
    dtypes = [each.dtype or "" for each in operations[result[0]].results[result[1] :][:1]]
    return not all("float" in dtype or "complex" in dtype for dtype in dtypes)


def _is_detached_view(operations: list[Operation], result: Result | None) -> bool:
    """Return whether a result is a view of a tensor taken through `.data` or `detach()`.

    Autograd does not see an in-place write to such a view.
    """
    while result is not None:
        row = operations[result[0]]
        if row.detaches:
            return True
        result = row.operands[0] if row.axes is not None or row.writes else None
    return False


def _loss_rows(operations: list[Operation], loss: str | Sequence[str] | None) -> list[int]:
    """Return the rows of the outputs that `loss` names, as `<output:key>` or just as `key`."""
    outputs = {row.name: at for at, row in enumerate(operations) if row.kind == "output"}
    if loss is None:
        return list(outputs.values())
    found = []
    for name in loss if isinstance(loss, list | tuple) else [loss]:
        at = outputs.get(str(name), outputs.get(f"<output:{name}>"))
        if at is None:
            hint = suggestion(name, outputs) or f" The outputs are {', '.join(outputs)}."
            raise ModflowError(
                f"loss must name an output of the model, and {name!r} does not.{hint}"
            )
        found.append(at)
    return found
