"""What counts as equal in one comparison."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from modflow.record import Operation, Record, Shape

_MODE_ARGUMENTS = frozenset({"training", "train", "dropout_p", "use_input_stats", "momentum"})
_EXTREME = 6e4  # from about here on, a number is likely to be the limit of some dtype


class Tolerance:
    """Leaves out what the caller ignores, and what only one of the two records holds."""

    def __init__(self, a: Record, b: Record, ignore: Collection[str]) -> None:
        # A symbolic trace has no shapes, and spells some ops otherwise.
        self.has_shapes = "symbolic" not in (a.run, b.run)
        self.has_ops = a.has_shapes_and_ops and b.has_shapes_and_ops
        self.sees_dtypes = self.has_ops and "dtype" not in ignore
        self.sees_training = "trainable" not in ignore
        self.unseen_arguments = _MODE_ARGUMENTS if a.mode != b.mode else frozenset()
        if not self.sees_dtypes:
            self.unseen_arguments |= {"dtype"}
        self._batches = (_batch_size(a), _batch_size(b)) if "batch" in ignore else (1, 1)
        self._from_values: set[tuple[int, int]] = set()
        self._learn_sizes_from_values(a, b)

    def same(self, before: Any, after: Any) -> bool:
        """For shapes and arguments. With the batch ignored, a number may grow as the batch did."""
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
        return is_limit and not self.sees_dtypes and before * after > 0

    def _learn_sizes_from_values(self, a: Record, b: Record) -> None:
        """Find the sizes that differ only because values do, such as the number of boxes found."""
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
    rows = record.operations or []
    sources = filter(None, row.operands)
    return [each.shape for at, slot in sources for each in rows[at].results[slot : slot + 1]]


def _batch_size(record: Record) -> int:
    shapes = (shape for step in record.steps if step.kind == "input" for shape in step.out_shapes)
    return next((shape[0] for shape in shapes if shape), 1)
