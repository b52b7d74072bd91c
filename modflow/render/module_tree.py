"""The module hierarchy as `print(model)` gives it, with what the trace adds."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache
from itertools import groupby

from rich.cells import cell_len
from ubelt import group_items

from modflow.record import Record
from modflow.render.labels import family, plural, shapes_text
from modflow.render.table import Pen, Row


def module_rows(record: Record, collapse: bool | None, depth: int | None) -> Iterator[Row]:
    tree = _Tree(record, collapse is not False, depth)
    return tree.rows([0], 0)


class _Tree:
    def __init__(self, record: Record, collapse: bool, depth: int | None) -> None:
        self.record, self.collapse, self.depth = record, collapse, depth
        self.calls = group_items(record.calls, lambda call: call.module)
        self.called = {record.modules[module].same for module in self.calls}
        self.weights = cache(record.weights_under)
        self.signature = cache(self._signature)
        self.ran = cache(self._ran)
        self.numbers: dict[Hashable, int] = {}
        self.used = {weight for step in record.steps for weight in step.weights}

    def rows(self, alike: list[int], level: int) -> Iterator[Row]:
        """The rows of one module, or of several in a row that are alike."""
        record, first = self.record, alike[0]
        module, names = record.modules[first], [self.name(index) for index in alike]
        if not level:
            label = ""
        else:
            label = f"({names[0]}-{names[-1]}): {len(alike)} x " if alike[1:] else f"({names[0]}): "
        total = record.count(set().union(*map(self.weights, alike)))[0]
        calls = self.calls.get(first)
        classes = {"type": module.type, "bases": module.classes}
        yield Row(
            indent="  " * level,
            name=label + module.type + (f"({module.config})" if module.config else ""),
            shape=shapes_text(calls[0].out_shapes, most=1) if calls else "",
            params=f"{total:,}" if total else "",
            extra=", ".join(self.marks(first)),
            style=family(classes).terminal if module.role == "layer" else "",
        )
        if self.depth is not None and level >= self.depth:
            return
        children = record.children.get(first, [])
        for _, run in groupby(children, self.run_key):
            yield from self.rows(list(run), level + 1)

    def run_key(self, index: int) -> Hashable:
        is_numbered = self.name(index).isdecimal()
        return self.signature(index) if self.collapse and is_numbered else ("alone", index)

    def name(self, index: int) -> str:
        module = self.record.modules[index]
        parent = "" if module.parent is None else self.record.modules[module.parent].path
        return (module.path or "").removeprefix(f"{parent}.")

    def marks(self, index: int) -> Iterator[str]:
        module, calls = self.record.modules[index], self.calls.get(index, [])
        if len(calls) > 1:
            yield plural(len(calls), "call")
        if any(call.functional for call in calls):
            yield "functional"
        if module.role != "part" and not self.ran(index):
            yield "never ran"
        total, trainable = self.record.count(self.weights(index))
        if trainable < total:
            yield "partly frozen" if trainable else "frozen"
        if aliases := self.record.aliases(index):
            yield f"also {', '.join(aliases)}"

    def _ran(self, index: int) -> bool:
        module = self.record.modules[index]
        return (
            module.same in self.called
            or not self.used.isdisjoint(module.weights)
            or any(map(self.ran, self.record.children.get(index, ())))
        )

    def _signature(self, index: int) -> int:
        module, children = self.record.modules[index], self.record.children.get(index, ())
        shapes = [call.out_shapes for call in self.calls.get(index, [])[:1]]
        sizes = [self.record.weights[weight].size for weight in module.weights]
        # The names of one object in a list all differ, but say the same.
        marks = [mark for mark in self.marks(index) if not mark.startswith("also ")]
        shared = module.same if self.record.aliases(index) else None
        own = module.classes[0], module.config, shared, *shapes, *sizes, *marks
        key = own, *((self.name(child), self.signature(child)) for child in children)
        return self.numbers.setdefault(key, len(self.numbers))


def module_lines(rows: list[Row], pen: Pen) -> Iterator[str]:
    """Figures first, in columns, so that a long configuration can run on to the right."""
    shape = max(len(pen.text(row.shape)) for row in rows)
    params = max(len(row.params) for row in rows)
    for row in rows:
        figures = f"{pen.text(row.shape):<{shape}}  {row.params:>{params}}  "
        name, marks = (
            pen.text(row.indent + row.name),
            pen.text(f"  [{row.extra}]" * bool(row.extra)),
        )
        if pen.width:
            figures = figures if pen.width > 2 * len(figures) else ""
            marks = pen.cut(marks, (pen.width - len(figures)) // 2)
            name = pen.cut(name, pen.width - len(figures) - cell_len(marks))
        yield figures + pen.paint(name, row.style) + pen.paint(marks, "dim")
