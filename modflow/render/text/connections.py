"""The text styles that show connections: lanes, and networkx's tree."""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx

from modflow.analysis.repeats.finder import Repeat
from modflow.render.labels import family
from modflow.render.layout import Layout, relative
from modflow.render.text import lanes
from modflow.render.text.table import Pen, Row
from modflow.wording import macs_text, shapes_text


def flow_rows(layout: Layout) -> Iterator[Row]:
    shown = list(layout.copies)
    row_of = {position: row for row, position in enumerate(shown)}
    targets: list[list[int]] = [[] for _ in shown]
    for source, target in layout.edges():
        targets[row_of[source]].append(row_of[target])

    for row, (position, drawn) in enumerate(zip(shown, lanes.draw(targets), strict=True)):
        around = layout.around[position]
        before = layout.around[shown[row - 1]] if row else ()
        after = layout.around[shown[row + 1]] if row + 1 < len(shown) else ()
        prefixes = ["", *map(layout.prefix, around)]
        for level, repeat in enumerate(around):
            if repeat not in before:
                yield _heading(layout, repeat, drawn.above, level, prefixes[level])
        indent = "┃ " * len(around)
        if drawn.gather:
            yield Row(drawn.gather, indent)
        yield _node(layout, position, drawn.node, indent, prefixes[-1])
        if drawn.merge:
            yield Row(drawn.merge, indent)
        if drawn.undrawn:
            names = ", ".join(layout.name(shown[source]) for source in drawn.undrawn)
            yield Row(drawn.below, indent + "  ", remark=f"← {names}")
        for level, repeat in reversed(list(enumerate(around))):
            if repeat not in after:
                inner, remark = "┃ " * (level + 1), "; ".join(layout.remarks(repeat))
                yield Row(drawn.below, inner[:-2] + "┗ ", remark=remark, next_indent=inner)


def _heading(layout: Layout, repeat: Repeat, drawing: str, level: int, prefix: str) -> Row:
    name, count = layout.heading(repeat)
    params = layout.params(repeat.start, repeat.end)
    indent = "┃ " * level + "┏ "
    return Row(
        drawing,
        indent,
        relative(name, prefix),
        count,
        "",
        _count(params),
        spills=True,
        macs=macs_text(layout.macs(repeat.start, repeat.end)),
    )


def _node(layout: Layout, position: int, drawing: str, indent: str, prefix: str) -> Row:
    facts = layout.facts[position]
    marks = ["functional"] if facts.get("functional") else []
    if facts.get("tied"):
        marks.append("tied")
    if facts.get("trainable", 0) < facts.get("params", 0):
        marks.append("partly frozen" if facts.get("trainable") else "frozen")
    if facts.get("calls", 1) > 1:
        marks.append(f"{facts['calls']} calls")
    extra = " ".join([*(f"[{mark}]" for mark in marks), layout.brief(layout.ops(position))])
    return Row(
        drawing,
        indent,
        layout.name(position, prefix),
        facts.get("type", "") if facts.get("kind") not in ("input", "output", "op") else "",
        shapes_text(layout.shapes(position), most=1),
        _count(facts.get("params", 0)),
        extra.strip(),
        style=family(facts).terminal,
        macs=macs_text(layout.mean_macs(position)),
    )


def _count(params: int) -> str:
    return f"{params:,}" if params else ""


def tree_lines(layout: Layout, pen: Pen) -> Iterator[str]:
    tree: nx.DiGraph[int] = nx.DiGraph()
    repeats: dict[Repeat, None] = {}
    for position, around in layout.around.items():
        tree.add_node(position, label=pen.text(layout.name(position)))
        repeats.update(dict.fromkeys(around))
    tree.add_edges_from(layout.edges())
    for line in nx.generate_network_text(tree, ascii_only=pen.ascii_only):
        yield pen.cut(line, pen.width) if pen.width else line
    for repeat in repeats:
        name, count = layout.heading(repeat)
        yield from pen.wrap(
            f"{name} is shown once, for {count}: {'; '.join(layout.remarks(repeat))}"
        )
