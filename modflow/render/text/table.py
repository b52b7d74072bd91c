"""Aligning rows of text in columns, and fitting them to the width of a terminal.

Widths are counted in terminal cells, since some characters take two.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.style import Style

from modflow.render.text import lanes
from modflow.wording import printable

USUAL_WIDTH = 100
_GAP = 2
_ASCII = {
    **{code: chr(plain) for code, plain in lanes.ASCII.items()},
    **dict(zip(map(ord, "→←…"), ("->", "<-", "..."), strict=True)),
    **dict(zip(map(ord, "×┏┃┗○╽╼└"), "x/:\\o|>'", strict=True)),
}


@dataclass(slots=True)
class Row:
    """One row: the lanes in `drawing`, followed either by the columns or by a wrapped `remark`.

    The columns are name, type, shape, params, macs and extra. `style` is the node's colour. If
    `extra` does not fit, the first of `shorter_extras` is tried. If that does not fit either, the
    text moves to a line of its own, where the others are tried too.
    """

    drawing: str = ""
    indent: str = ""
    name: str = ""
    type: str = ""
    shape: str = ""
    params: str = ""
    extra: str = ""
    remark: str = ""
    style: str = ""
    macs: str = ""
    shorter_extras: list[str] = field(default_factory=list)
    below: str = ""  # The lanes beside a further line of this row.
    spills: bool = False  # Whether the type may extend into the empty shape column.
    is_heading: bool = False  # Whether the row heads a module. Its name may then span all columns.
    wrap_indent: str | None = None  # The indent for all lines of a wrapped remark but the last.


@dataclass(frozen=True)
class Pen:
    """Writes text as the output can show it. A `width` of None means that none was set."""

    width: int | None = None
    color: bool = False
    ascii_only: bool = False

    def text(self, text: str) -> str:
        """Return text with control characters escaped, and in ASCII if the output needs that."""
        text = printable(text)
        if self.ascii_only and not text.isascii():
            return text.translate(_ASCII).encode("ascii", "backslashreplace").decode()
        return text

    def paint(self, text: str, style: str) -> str:
        """Return text with the ANSI codes for a `rich` style, if colour is on."""
        return Style.parse(style).render(text) if self.color and style and text.strip() else text

    def cut(self, text: str, width: int, *, middle: bool = False) -> str:
        """Shorten text to a width, with an ellipsis at its end or else in the `middle`."""
        if _width(text) <= width:
            return text
        mark = "~" if self.ascii_only else "…"
        head = (width - 1) // 3 if middle else width - 1
        tail = set_cell_size(text[::-1], width - 1 - head)[::-1] if middle else ""
        return set_cell_size(text, head).rstrip() + mark + tail.lstrip() if width > 0 else ""

    def wrap(self, text: str, indent: int = 0) -> list[str]:
        """Return text as lines that fit after `indent` cells. Only a set width breaks words."""
        width = max((self.width or USUAL_WIDTH) - indent, 8)
        lines = [""]
        for word in re.split("(?<!←)(?<!<-) (?!←|<-)", self.text(text)):  # `add ← a` stays whole.
            for piece in chop_cells(word, width) if self.width and _width(word) > width else [word]:
                if lines[-1] and _width(lines[-1]) + 1 + _width(piece) > width:
                    lines.append("")
                lines[-1] += f" {piece}" if lines[-1] else piece
        return lines


def lines(rows: list[Row], pen: Pen) -> Iterator[str]:
    """Yield the rows as lines with aligned columns, narrowed to the pen's width if necessary."""
    cells = [
        [pen.text(cell) for cell in (r.indent + r.name, r.type, r.shape, r.params, r.macs, r.extra)]
        for r in rows
    ]
    left = max((len(row.drawing) for row in rows), default=0)
    left += _GAP if left else 0
    wanted = [0] * 6
    spill = 0
    for row, texts in zip(rows, cells, strict=True):
        for column, text in enumerate(texts):
            if column == 1 and row.spills:
                spill = max(spill, _width(text))
            elif text and not row.remark and not row.is_heading:
                wanted[column] = max(wanted[column], _width(text))
    wanted[1] = max(wanted[1], min(spill - wanted[2] - _GAP * bool(wanted[2]), 24))
    room = (pen.width or USUAL_WIDTH) - left
    widths = _fit(wanted, room, may_cut_names=pen.width is not None)[:-1]

    for row, texts in zip(rows, cells, strict=True):
        drawing, gap = pen.text(row.drawing), " " * (left - len(row.drawing))
        if pen.color:
            node = pen.text(lanes.NODE)
            drawing = pen.paint(node, row.style).join(
                pen.paint(p, "dim") for p in drawing.split(node)
            )
        drawing += gap
        if row.remark:
            *earlier, last = pen.wrap(row.remark, left + len(row.indent))
            indent = row.indent if row.wrap_indent is None else row.wrap_indent
            yield from (drawing + pen.paint(pen.text(indent) + line, "dim") for line in earlier)
            yield drawing + pen.paint(pen.text(row.indent) + last, "dim")
        elif row.is_heading:
            heading = pen.cut(texts[0], pen.width - left, middle=True) if pen.width else texts[0]
            yield (drawing + pen.paint(heading, "bold")).rstrip()
        else:
            yield from _with_extra(row, drawing, texts, widths, room, pen)


def _with_extra(
    row: Row, drawing: str, texts: list[str], widths: list[int], room: int, pen: Pen
) -> Iterator[str]:
    """Yield a row's line, with its extra text after the columns or else on a line of its own."""
    extras = [pen.text(text) for text in (row.extra, *row.shorter_extras)]
    # The text starts after all five columns, or else in the last one if that has no multiply-adds.
    column_counts = (5,) if row.macs else (5, 4)
    for extra in extras[:2]:  # The later ones lack ops that compute something.
        for end in column_counts:
            used = sum(width + _GAP for width in widths[:end] if width)
            if not extra or used + _width(extra) <= room:
                columns = _columns(row, texts[:end], widths[:end], pen)
                yield f"{drawing}{columns}{' ' * _GAP}{pen.paint(extra, 'dim')}".rstrip()
                return
    yield (drawing + _columns(row, texts[:-1], widths, pen)).rstrip()
    whole = pen.width or USUAL_WIDTH
    indent = pen.text(f"{row.below:<{whole - room}}{row.indent}  ")
    extra = next((x for x in extras[1:] if len(indent) + _width(x) <= whole), extras[-1])
    yield from (pen.paint(indent + line, "dim") for line in pen.wrap(extra, len(indent)))


def _columns(row: Row, texts: list[str], widths: list[int], pen: Pen) -> str:
    """Return a row's texts cut and padded to the columns' widths, with numbers right-aligned."""
    if row.spills and widths[2]:
        widths = [widths[0], widths[1] + _GAP * bool(widths[1]) + widths[2], 0, *widths[3:]]
    styles = ("bold" if row.spills else "", row.style, "", "", "")
    parts = []
    for column, (text, width) in enumerate(zip(texts, widths, strict=True)):
        if width:
            text = pen.cut(text, width, middle=column == 0)
            padding, painted = " " * (width - _width(text)), pen.paint(text, styles[column])
            parts.append(padding + painted if column in (3, 4) else painted + padding)
    return (" " * _GAP).join(parts)


def _fit(wanted: list[int], room: int, *, may_cut_names: bool) -> list[int]:
    """Return column widths that fit into `room`, by narrowing the least important columns first.

    A column of numbers is shown whole or dropped. Without `may_cut_names`, the names and the
    costs stay whole even if the table is then too wide.
    """
    name, type_, shape, params, macs, extra = range(6)
    steps = [(extra, 12), (type_, 20), (extra, 0), (type_, 12), (shape, 18)]
    if may_cut_names:
        with_costs = _narrowed(wanted, [*steps, (name, 36), (type_, 9), (name, 30)], room)
        if _total(with_costs) <= room:
            return with_costs
        steps += [(name, 36), (macs, 0), (params, 0), (type_, 0), (name, 24), (shape, 0), (name, 4)]
    return _narrowed(wanted, steps, room)


def _narrowed(wanted: list[int], steps: list[tuple[int, int]], room: int) -> list[int]:
    """Narrow columns until they fit into `room`, and return their widths.

    Each step is a column and the least width that it may shrink to. A least width of 0 drops the
    column.
    """
    widths = list(wanted)
    for column, least in steps:
        if (over := _total(widths) - room) > 0:
            widths[column] = min(widths[column], max(least, widths[column] - over) if least else 0)
    return widths


def _total(widths: list[int]) -> int:
    return sum(width + _GAP for width in widths if width) - _GAP


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
