"""Whether a module computes what a class computes. A subclass or a hook may do something else."""

from __future__ import annotations

from functools import cached_property

from ubelt import group_items

from modflow.analysis.patterns import Pattern, matching_classes
from modflow.record import Operation, Record, class_name

_STOCK = "torch.nn.modules."
# The one op that each of the classes that people fuse runs.
_OPS = {
    "Linear": "linear",
    "ReLU": "relu",
    "LayerNorm": "layer_norm",
    **{f"Conv{n}d": f"conv{n}d" for n in "123"},
    **{f"ConvTranspose{n}d": f"conv_transpose{n}d" for n in "123"},
    **dict.fromkeys(("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "_BatchNorm"), "batch_norm"),
}


class Behaviour:
    """Looks at what ran in each call of one record."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._operations = record.operations or []

    def is_like(self, call: int, pattern: Pattern) -> bool:
        """Whether this call is of a class in the pattern, and does what that class does."""
        module = self._record.module_of(call)
        return any(self._does_as(call, base) for base in matching_classes(module, pattern))

    def is_stock(self, call: int, *names: str) -> bool:
        """Whether its module derives from one of torch's classes with these names."""
        classes = self._record.module_of(call).classes
        return any(each.startswith(_STOCK) and class_name(each) in names for each in classes)

    def ops(self, call: int) -> list[Operation]:
        """The ops of a call whose results are used."""
        return self._used_ops.get(call, [])

    def _does_as(self, call: int, base: int) -> bool:
        record = self._record
        module = record.module_of(call)
        name = module.classes[base]
        if name.startswith(_STOCK) and class_name(name) in _OPS and record.has_shapes_and_ops:
            return self._runs_only(call, _OPS[class_name(name)])
        if module.forward_class is None:  # a version 1 file tells only of an activation inside it
            return not base or record.calls[call].module not in record.children
        return base <= module.forward_class or module.classes[module.forward_class].startswith(
            _STOCK
        )

    def _runs_only(self, call: int, name: str) -> bool:
        module, ops = self._record.module_of(call), self.ops(call)
        if "padding_mode=" in module.config and len(ops) == 2 and ops[0].name == "pad":
            ops = ops[1:]
        if [row.name for row in ops] != [name]:
            return False
        # Its weights go in as they are, which weight norm and pruning would not let them.
        own = {"weight": module.weights, "buffer": module.buffers}
        sources = [self._operations[result[0]] for result in ops[0].operands[1:] if result]
        is_unchanged = set(ops[0].operands[1:]) <= set(ops[0].reads)
        return is_unchanged and all(row.held in own.get(row.kind, ()) for row in sources)

    @cached_property
    def _used_ops(self) -> dict[int, list[Operation]]:
        readers = self._record.readers
        ops = [(at, row) for at, row in enumerate(self._operations) if row.kind == "op"]
        last = {row.call: at for at, row in ops}
        used = (row for at, row in ops if at in readers or at == last[row.call])
        return group_items(used, lambda row: row.call)
