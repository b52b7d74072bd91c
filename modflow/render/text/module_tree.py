"""The text style "modules": the hierarchy that `print(model)` gives, with facts from the trace.

Each module has its output shape, its costs, and marks such as "never ran". Unlike the other styles,
this one reads the trace's record and not the graph, so it also lists the modules that did not run.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache

from rich.cells import cell_len
from ubelt import group_items

from modflow.analysis.repeats.modules import ModuleRepeats
from modflow.options import ViewOptions
from modflow.record import Record
from modflow.render.labels import family
from modflow.render.text.table import Pen, Row
from modflow.views.opening import asked_for, opened_calls
from modflow.wording import macs_text, plural, shapes_text


def module_rows(record: Record, collapse: bool | None, options: ViewOptions) -> Iterator[Row]:
    """Return the rows for the whole model. Siblings that are alike share a row by default."""
    tree = _Tree(record, collapse is not False, options)
    return tree.rows([0], 0)


class _Tree:
    """Makes the rows for one record. A module is known by its index in `record.modules`."""

    def __init__(self, record: Record, collapse: bool, options: ViewOptions) -> None:
        self.record, self.collapse = record, collapse
        self.depth = 0 if isinstance(options.depth, str) else options.depth
        self.opened = _opened_modules(record, options)
        self.calls = group_items(record.calls, lambda call: call.module)
        self.called = {record.modules[module].same for module in self.calls}
        self.weights = cache(record.weights_under)
        self.repeats = ModuleRepeats(record, self._appearance)
        self.ran = cache(self._ran)
        self.macs = _macs_by_module(record)
        self.used = {weight for step in record.steps for weight in step.weights}

    def rows(self, alike: list[int], level: int) -> Iterator[Row]:
        """Yield one row for the sibling modules in `alike`, and then the first one's children."""
        record, first = self.record, alike[0]
        module, names = record.modules[first], [record.local_name(index) for index in alike]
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
            macs=macs_text(sum(self.macs[index] for index in alike)),
            extra=", ".join(self.marks(first)),
            style=family(classes).terminal if module.role == "layer" else "",
        )
        if self.depth is not None and level >= self.depth and first not in self.opened:
            return
        children = record.children.get(first, [])
        for run in self.repeats.runs(first) if self.collapse else ([child] for child in children):
            yield from self.rows(run, level + 1)

    def marks(self, index: int) -> Iterator[str]:
        """Yield the remarks on a module, such as "2 calls", "frozen" or "tied"."""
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
        if self.record.is_tied(index):
            yield "tied"
        if aliases := self.record.aliases(index):
            yield f"also {', '.join(aliases)}"

    def _ran(self, index: int) -> bool:
        """Return whether a module or anything under it was called or had its weights used."""
        module = self.record.modules[index]
        return (
            module.same in self.called
            or not self.used.isdisjoint(module.weights)
            or any(map(self.ran, self.record.children.get(index, ())))
        )

    def _appearance(self, index: int) -> Hashable:
        """Return a key for what the trace adds to a row. Only modules with equal keys share one."""
        shapes = [call.out_shapes for call in self.calls.get(index, [])[:1]]
        # If a list holds one module many times, each entry has other aliases but is the same.
        return (
            index in self.opened,
            *shapes,
            *(mark for mark in self.marks(index) if not mark.startswith("also ")),
        )


def _opened_modules(record: Record, options: ViewOptions) -> set[int]:
    """Return the modules whose children are listed at any depth.

    These are the modules whose calls `open` or `depth="auto"` opens, the containers such as a
    `ModuleList` that hold those calls' children, and all their ancestors.
    """
    is_auto = isinstance(options.depth, str)
    calls = opened_calls(record, options) if is_auto else asked_for(record, options.open)
    opened: set[int] = set()
    for index, call in enumerate(record.calls) if calls else ():
        if calls and (index in calls or call.parent in calls):
            module = call.module if index in calls else record.modules[call.module].parent
            while module is not None and module not in opened:
                opened.add(module)
                module = record.modules[module].parent
    return opened


def _macs_by_module(record: Record) -> list[int]:
    """Return each module's multiply-adds, including those of all modules under it."""
    macs = [0] * len(record.modules)
    for step, count in zip(record.steps, record.step_macs or (), strict=False):
        modules = (record.calls[call].module for call in record.enclosing(step.call))
        macs[next(at for at in modules if record.modules[at].path is not None)] += count
    for index, module in reversed(list(enumerate(record.modules))):
        if module.parent is not None:
            macs[module.parent] += macs[index]
    return macs


def module_lines(rows: list[Row], pen: Pen) -> Iterator[str]:
    """Yield the rows as lines, figures first, so that long configurations cannot shift them."""
    shape = max(len(pen.text(row.shape)) for row in rows)
    params = max(len(row.params) for row in rows)
    macs = max(len(row.macs) for row in rows)
    for row in rows:
        figures = f"{pen.text(row.shape):<{shape}}  {row.params:>{params}}  "
        if macs and (pen.width is None or pen.width > 2 * (shape + params + macs + 6)):
            figures += f"{row.macs:>{macs}}  "
        name, marks = (
            pen.text(row.indent + row.name),
            pen.text(f"  [{row.extra}]" * bool(row.extra)),
        )
        if pen.width:
            figures = figures if pen.width > 2 * len(figures) else ""
            marks = pen.cut(marks, (pen.width - len(figures)) // 2)
            name = pen.cut(name, pen.width - len(figures) - cell_len(marks))
        yield figures + pen.paint(name, row.style) + pen.paint(marks, "dim")
