"""Check that a module call computes what a given class computes.

`isinstance` is not enough for fusing layers or moving a scale between them: a subclass of
`BatchNorm2d` may apply an activation too, and weight norm recomputes a convolution's weight before
every call. For the torch classes in `_OP_OF_CLASS`, the check looks at the ops that ran. For any
other class, it looks at which class defines `forward`.
"""

from __future__ import annotations

from functools import cached_property

from ubelt import group_items

from modflow.analysis.patterns import Pattern, matching_classes
from modflow.record import Operation, Record, class_name

_TORCH_NN = "torch.nn.modules."
# The single op that each commonly fused `torch.nn` class runs.
_OP_OF_CLASS = {
    "Linear": "linear",
    "ReLU": "relu",
    "LayerNorm": "layer_norm",
    **{f"Conv{n}d": f"conv{n}d" for n in "123"},
    **{f"ConvTranspose{n}d": f"conv_transpose{n}d" for n in "123"},
    **dict.fromkeys(("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "_BatchNorm"), "batch_norm"),
}


def run_inside_layers(record: Record) -> set[int]:
    """Return the module objects, as `Module.same`, that take part in another layer's call.

    The record has no calls for what runs inside a layer. So a module with parameters counts if the
    layer read one of them, and any other module counts if a layer that ran holds it.
    """
    read: dict[int, set[int | None]] = {
        record.calls[step.call].module: set() for step in record.steps if step.kind == "layer"
    }
    for at, row in enumerate(record.operations or ()):
        if row.kind == "weight" and at in record.readers:
            read.get(record.calls[row.call].module, set()).add(row.held)
    found = set()
    for layer, weights in read.items():
        for part in record.subtree(layer):
            own = record.weights_under(part)
            may_have_run = record.operations is None or not own or not weights.isdisjoint(own)
            if part != layer and may_have_run:
                found.add(record.modules[part].same)
    return found


class CallInspector:
    """Answers what the module calls of one record compute. Calls are indices in `record.calls`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._operations = record.operations or []

    def behaves_like(self, call: int, pattern: Pattern) -> bool:
        """Return whether the called module is of a class in `pattern` and computes the same."""
        module = self._record.module_of(call)
        return any(
            self._behaves_like_base(call, base) for base in matching_classes(module, pattern)
        )

    def derives_from_torch(self, call: int, *names: str) -> bool:
        """Return whether the called module is an instance of a `torch.nn` class in `names`."""
        classes = self._record.module_of(call).classes
        return any(each.startswith(_TORCH_NN) and class_name(each) in names for each in classes)

    def ops(self, call: int) -> list[Operation]:
        """Return the ops that ran directly in a call, without those whose results are unused."""
        return self._used_ops.get(call, [])

    def _behaves_like_base(self, call: int, base: int) -> bool:
        """Return whether a call computes what the class `module.classes[base]` computes."""
        record = self._record
        module = record.module_of(call)
        name = module.classes[base]
        if (
            name.startswith(_TORCH_NN)
            and class_name(name) in _OP_OF_CLASS
            and record.has_shapes_and_ops
        ):
            return self._runs_only(call, _OP_OF_CLASS[class_name(name)])
        if module.forward_class is None:
            # A version 1 file does not say which class defines `forward`. There, a subclass matches
            # unless it has a child module, which is usually an activation.
            return not base or record.calls[call].module not in record.children
        is_overridden = module.forward_class < base
        return not is_overridden or module.classes[module.forward_class].startswith(_TORCH_NN)

    def _runs_only(self, call: int, name: str) -> bool:
        """Return whether a call runs just the op `name`, on the module's own unmodified weights."""
        module, ops = self._record.module_of(call), self.ops(call)
        if "padding_mode=" in module.config and len(ops) == 2 and ops[0].name == "pad":
            ops = ops[1:]  # A convolution with a padding mode pads in a separate op.
        if [row.name for row in ops] != [name]:
            return False
        # Weight norm and pruning masks fail this test: they pass the op a computed weight.
        own = {"weight": module.weights, "buffer": module.buffers}
        sources = [self._operations[result[0]] for result in ops[0].operands[1:] if result]
        is_unchanged = set(ops[0].operands[1:]) <= set(ops[0].reads)
        return is_unchanged and all(row.held in own.get(row.kind, ()) for row in sources)

    @cached_property
    def _used_ops(self) -> dict[int, list[Operation]]:
        """Group by call the ops that another row reads, and the last op of each call."""
        readers = self._record.readers
        ops = [(at, row) for at, row in enumerate(self._operations) if row.kind == "op"]
        last = {row.call: at for at, row in ops}
        used = (row for at, row in ops if at in readers or at == last[row.call])
        return group_items(used, lambda row: row.call)
