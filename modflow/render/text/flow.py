"""The text style "flow": a row for each node, with the edges drawn at its left by `lanes.py`."""

from __future__ import annotations

from modflow.analysis.repeats.boxes import Box
from modflow.analysis.repeats.finder import Repeat
from modflow.render.labels import family, relative
from modflow.render.layout import Layout
from modflow.render.text import lanes
from modflow.render.text.table import Row
from modflow.wording import macs_text, shapes_text

# If any name is very long, modules with long names inside get headings. Both are in characters.
_VERY_LONG_NAME, _LONG_NAME = 44, 28
_FEWEST_ROWS = 5  # A module with fewer rows gets no heading.


def flow_rows(layout: Layout) -> list[Row]:
    """Return the rows of the "flow" style, for `table.lines` to align.

    Besides a row for each shown node, there are rows where lanes join, headings for repeats and
    modules, and a closing row with each repeat's remarks.
    """
    shown = list(layout.copies)
    row_of = {position: row for row, position in enumerate(shown)}
    targets: list[list[int]] = [[] for _ in shown]
    for source, target in layout.edges():
        targets[row_of[source]].append(row_of[target])

    scopes, rows = _headed_boxes(layout), list[Row]()
    for row, (position, drawn) in enumerate(zip(shown, lanes.draw(targets), strict=True)):
        around = scopes[position]
        before = scopes[shown[row - 1]] if row else ()
        after = scopes[shown[row + 1]] if row + 1 < len(shown) else ()
        prefixes, indents = [""], [""]
        for box in around:
            is_repeat = isinstance(box, Repeat)
            if box not in before and isinstance(box, Repeat):
                rows.append(_repeat_heading(layout, box, drawn.above, indents[-1], prefixes[-1]))
            elif box not in before:
                # The heading can share the previous row if that has no text.
                has_only_lanes = rows and not (rows[-1].name or rows[-1].remark)
                name = f"{relative(box.path, prefixes[-1])}: {layout.type_of(box)}".removesuffix(
                    ": "
                )
                rows.append(
                    Row(
                        rows.pop().drawing if has_only_lanes else drawn.above,
                        indents[-1],
                        name,
                        is_heading=True,
                    )
                )
            prefixes.append(
                (layout.prefix(box) if isinstance(box, Repeat) else box.path) or prefixes[-1]
            )
            indents.append(indents[-1] + ("┃ " if is_repeat else "  "))
        indent = indents[-1]
        if drawn.gather:
            rows.append(Row(drawn.gather, indent))
        rows.append(_node_row(layout, position, drawn, indent, prefixes[-1]))
        if drawn.merge:
            rows.append(Row(drawn.merge, indent))
        if drawn.undrawn:
            names = ", ".join(layout.name(shown[source]) for source in drawn.undrawn)
            rows.append(Row(drawn.below, indent + "  ", remark=f"← {names}"))
        for level, box in reversed(list(enumerate(around))):
            if isinstance(box, Repeat) and box not in after:
                inner, remark = indents[level + 1], "; ".join(layout.remarks(box))
                rows.append(Row(drawn.below, inner[:-2] + "┗ ", remark=remark, wrap_indent=inner))
    return rows


def _headed_boxes(layout: Layout) -> dict[int, tuple[Box, ...]]:
    """Return the boxes with a heading around each shown node, outermost first.

    Every repeat has a heading. In a deeply nested model some modules get one too, so that the names
    under it can drop the module's path.
    """
    scopes: dict[int, tuple[Box, ...]] = dict(layout.around)
    prefix = {
        at: layout.prefix(around[-1]) if around else "" for at, around in layout.around.items()
    }
    length = {at: len(layout.name(at, prefix[at])) for at in scopes}
    if max(length.values(), default=0) <= _VERY_LONG_NAME:
        return scopes
    headed: set[Box] = set()

    def choose_headings(box: Box) -> tuple[int, int]:
        """Add modules to `headed`, innermost first.

        Returns how many rows the box has, and how many of those have a long name and no heading
        yet.
        """
        if not box.items:
            return 1, length[box.start] > _LONG_NAME
        rows, long = map(sum, zip(*map(choose_headings, box.items), strict=True))
        is_module = box.path and not isinstance(box, Repeat) and box.path != prefix[box.start]
        if is_module and long and rows >= _FEWEST_ROWS and len(box.items) > 1:
            headed.add(box)
            return rows, 0
        return rows, long

    def collect(box: Box, around: tuple[Box, ...]) -> None:
        around = (*around, box) if box in headed or isinstance(box, Repeat) else around
        scopes.update({} if box.items else {box.start: around})
        for item in box.items:
            collect(item, around)

    choose_headings(layout.root)
    collect(layout.root, ())
    return scopes


def _repeat_heading(layout: Layout, repeat: Repeat, drawing: str, indent: str, prefix: str) -> Row:
    """Return the row that opens a repeat, with the costs of all its blocks together."""
    name, count = layout.heading(repeat)
    params = layout.params(repeat.start, repeat.end)
    indent += "┏ "
    return Row(
        drawing,
        indent,
        relative(name, prefix),
        count,
        "",
        _count_text(params),
        spills=True,
        macs=macs_text(layout.macs(repeat.start, repeat.end)),
    )


def _node_row(layout: Layout, position: int, drawn: lanes.Rows, indent: str, prefix: str) -> Row:
    """Return the row of one node. `drawn` has its lanes, and `prefix` is cut from its name."""
    facts = layout.facts[position]
    marks = ["functional"] if facts.get("functional") else []
    if facts.get("tied"):
        marks.append("tied")
    if facts.get("trainable", 0) < facts.get("params", 0):
        marks.append("partly frozen" if facts.get("trainable") else "frozen")
    if facts.get("calls", 1) > 1:
        marks.append(f"{facts['calls']} calls")
    start = "".join(f"[{mark}] " for mark in marks)
    ops = layout.ops_with_skips(position, prefix)
    extras = [(start + text).strip() for text in layout.brief_ops_texts(ops)]
    return Row(
        drawn.node,
        indent,
        layout.name(position, prefix),
        layout.class_name(position),
        shapes_text(layout.shapes(position), most=1),
        _count_text(facts.get("params", 0)),
        extras[0],
        shorter_extras=extras[1:],
        style=family(facts).terminal,
        below=drawn.node.replace(lanes.NODE, "│") if drawn.merge else drawn.below,
        macs=macs_text(layout.mean_macs(position)),
    )


def _count_text(params: int) -> str:
    return f"{params:,}" if params else ""
