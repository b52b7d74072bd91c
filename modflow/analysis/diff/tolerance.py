"""Decide which properties a diff compares, and which values count as equal.

A diff leaves out what the user ignores, and what one trace cannot know, such as the shapes in a
symbolic run. It also accepts sizes that differ for a harmless reason. With `ignore="batch"` and
batches of 2 and 3, the shapes `(10, 32)` and `(15, 32)` are equal, because 10 : 15 is 2 : 3.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from modflow.record import Operation, Record, Shape

# The op arguments that `train()` and `eval()` change.
_MODE_ARGUMENTS = frozenset({"training", "train", "dropout_p", "use_input_stats", "momentum"})
_EXTREME = 6e4  # A larger float is likely the limit of a dtype; that of float16 is 65504.


class Tolerance:
    """The rules for comparing the records `a` and `b`, given the aspects that the user ignores."""

    def __init__(self, a: Record, b: Record, ignore: Collection[str]) -> None:
        # A symbolic trace has no shapes, and records some ops under other names.
        self.has_shapes = "symbolic" not in (a.run, b.run)
        self.has_ops = a.has_shapes_and_ops and b.has_shapes_and_ops
        self.compares_dtypes = self.has_ops and "dtype" not in ignore
        self.compares_trainable = "trainable" not in ignore
        self.ignored_arguments = _MODE_ARGUMENTS if a.mode != b.mode else frozenset()
        if not self.compares_dtypes:
            self.ignored_arguments |= {"dtype"}
        self._batches = (_batch_size(a), _batch_size(b)) if "batch" in ignore else (1, 1)
        self._from_values: set[tuple[int, int]] = set()
        self._learn_sizes_from_values(a, b)

    def same(self, before: Any, after: Any) -> bool:
        """Return whether two shapes or op arguments count as equal, looking into lists and dicts.

        Two integers may differ in the ratio of the batch sizes if the batch is ignored, or as a
        size that depends on values does. If dtypes are ignored, two huge floats of the same sign
        are equal, because a mask is usually filled with `torch.finfo(dtype).min`.
        """
        if before == after:
            return True
        if isinstance(before, dict) and isinstance(after, dict):
            return before.keys() == after.keys() and all(
                self.same(before[k], after[k]) for k in before
            )
        if isinstance(before, list | tuple) and isinstance(after, list | tuple):
            return len(before) == len(after) and all(map(self.same, before, after))
        if type(before) is type(after) is int:
            is_scaled = before * self._batches[1] == after * self._batches[0]
            return is_scaled or (before, after) in self._from_values
        is_limit = type(before) is type(after) is float and min(abs(before), abs(after)) > _EXTREME
        return is_limit and not self.compares_dtypes and before * after > 0

    def _learn_sizes_from_values(self, a: Record, b: Record) -> None:
        """Collect the pairs of sizes that differ only because the values of tensors do.

        Such a size comes from an op like `nonzero` that has equal arguments and operand shapes in
        both runs. The number of boxes that a detector finds is an example.
        """
        rows = ([row for row in each.operations or () if row.sized_by_values] for each in (a, b))
        for first, second in zip(*rows, strict=False):
            if (first.name, first.call) != (second.name, second.call):
                return
            if self.same(first.arguments, second.arguments) and self.same(
                _operand_shapes(a, first), _operand_shapes(b, second)
            ):
                for old, new in zip(first.results, second.results, strict=False):
                    self._from_values.update(zip(old.shape or (), new.shape or (), strict=False))


def _operand_shapes(record: Record, row: Operation) -> list[Shape | None]:
    """Return the shapes of the tensors that an op was passed."""
    rows = record.operations or []
    sources = filter(None, row.operands)
    return [each.shape for at, slot in sources for each in rows[at].results[slot : slot + 1]]


def _batch_size(record: Record) -> int:
    """Return the first dimension of the first input that has one, or else 1."""
    shapes = (shape for step in record.steps if step.kind == "input" for shape in step.out_shapes)
    return next((shape[0] for shape in shapes if shape), 1)
