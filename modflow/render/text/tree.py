"""The text style "tree": chains run straight down, branches step right, and joins return left.

With the edges a → b, b → c, a → d, c → e and d → e:

    ○ a
    ├─╼ b
    │ ╽ c
    └─╼ d
    ● e  ← c, d

`○` has no source, `╽` is fed by the nearest line above it at the same level, and `╼` by the node
that its branch hangs from. `●` lists all its sources. A node is written under its *dominator*, the
last node that all paths to it pass through, which is how `e` gets back to the level of `a`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx
from rich.cells import cell_len

from modflow.render.labels import family, ops_text
from modflow.render.layout import Layout
from modflow.render.text.table import Pen
from modflow.wording import shapes_text

_USUAL_WIDTH = 110
_WIDEST_TYPE = 28
_GAPS = 4  # There are two spaces after the name, and two after the class.
_ROOT = -1  # It stands before all nodes that have no source.
_DEEPEST = 4  # From this level on, the longest branch continues straight down, to save width.


@dataclass
class _Line:
    """One node's line. `below` continues the drawing beside any further lines of its text."""

    position: int
    drawing: str
    below: str


def tree_lines(layout: Layout, pen: Pen) -> Iterator[str]:
    """Yield the lines of the tree, followed by a sentence for each repeat."""
    sources: dict[int, list[int]] = {position: [] for position in layout.copies}
    for source, target in sorted(layout.edges()):
        sources[target].append(source)
    lines, width = list(_arranged(sources)), pen.width or _USUAL_WIDTH
    columns = [_columns(layout, line, pen) for line in lines]
    # These are the widths of the three columns.
    names, types, shapes = (max((cell_len(x[at]) for x in columns), default=0) for at in range(3))
    # A few long names or classes push their own lines to the right, and not all others.
    types = min(types, _WIDEST_TYPE)
    names = min(names, width - types - shapes - _GAPS)
    for line, texts in zip(lines, columns, strict=True):
        name, type_, shape = _fitted(texts, names, types, width, pen)
        facts = layout.facts[line.position]
        text = f"{name}{pen.paint(type_, family(facts).terminal)}{shape}"
        remark = pen.text(_remark(layout, line.position, sources[line.position]))
        used = cell_len(name + type_) + max(cell_len(shape), shapes)
        if remark and used + 2 + cell_len(remark) <= width:
            yield f"{text}{' ' * (shapes - cell_len(shape))}  {pen.paint(remark, 'dim')}"
            continue
        yield text.rstrip()
        indent = pen.text(line.below + "  ")
        for more in Pen(width, ascii_only=pen.ascii_only).wrap(remark, len(indent)):
            if more:
                yield pen.cut(indent, width - cell_len(more)) + pen.paint(more, "dim")
    for repeat in dict.fromkeys(repeat for around in layout.around.values() for repeat in around):
        name, count = layout.heading(repeat)
        remarks = "; ".join(layout.remarks(repeat))
        yield from pen.wrap(f"{name} is shown once, for {count}: {remarks}")


def _columns(layout: Layout, line: _Line, pen: Pen) -> list[str]:
    """Return a line's drawing with the name, then its class, and then its output shape."""
    at = line.position
    shape = shapes_text(layout.shapes(at), most=1)
    return [pen.text(x) for x in (line.drawing + layout.name(at), layout.class_name(at), shape)]


def _fitted(texts: list[str], names: int, types: int, width: int, pen: Pen) -> list[str]:
    """Pad the columns to these widths if there is room. Otherwise cut them, if a width is set."""
    name, type_, shape = texts
    if pen.width:
        shape = shape if cell_len(shape) < width / 3 else ""
        room = width - _GAPS - cell_len(shape)
        type_ = pen.cut(type_, max(room - cell_len(name), room // 3))
        name = pen.cut(name, room - cell_len(type_), middle=True)
    spare = max(width - _GAPS - cell_len(name + type_ + shape), 0)
    after_name = min(max(names - cell_len(name), 0), spare)
    after_type = max(names + types - cell_len(name + type_) - after_name, 0)
    after_type = min(after_type, spare - after_name)
    return [name + " " * (after_name + 2), type_ + " " * (after_type + 2), shape]


def _remark(layout: Layout, position: int, sources: list[int]) -> str:
    """Return the number of blocks that a line stands for, the sources of a join, and its skips."""
    copies = len(layout.copies[position])
    parts = [f"(×{copies})"] if copies > 1 else []
    if _is_join(position, sources):
        parts.append(f"← {', '.join(map(layout.name, sources))}")
    skips = ops_text([op for op in layout.ops_with_skips(position) if "←" in op])
    return "  ".join(filter(None, [*parts, skips]))


def _is_join(position: int, sources: list[int]) -> bool:
    """Tell whether a node must name its sources: it has several, or one that runs later."""
    return len(sources) > 1 or any(source >= position for source in sources)


def _arranged(sources: dict[int, list[int]]) -> Iterator[_Line]:
    """Yield a line for each node, in an order in which its earlier sources come before it."""
    forward: nx.DiGraph[int] = nx.DiGraph()
    forward.add_node(_ROOT)
    for node, found in sources.items():
        forward.add_edges_from((x, node) for x in [x for x in found if x < node] or [_ROOT])
    dominator = nx.immediate_dominators(forward, _ROOT)
    children: dict[int, list[int]] = {node: [] for node in forward}
    size = dict.fromkeys(forward, 1)
    for node in reversed(sources):
        children[dominator[node]].insert(0, node)
        size[dominator[node]] += size[node]

    def mark(node: int) -> str:
        return "● " if _is_join(node, sources[node]) else "╽ " if sources[node] else "○ "

    # Each entry is a node, the drawing before its name, and the drawing left of its own level.
    pending = [(node, mark(node), "") for node in reversed(children[_ROOT])]
    while pending:
        node, drawing, indent = pending.pop()
        joins = [child for child in children[node] if _is_join(child, sources[child])]
        branches = [child for child in children[node] if not _is_join(child, sources[child])]
        trunk = []
        if len(branches) == 1 or (branches and (not joins or len(indent) >= 2 * _DEEPEST)):
            trunk.append(max(reversed(branches), key=size.__getitem__))
            branches.remove(trunk[0])
        yield _Line(node, drawing, indent + ("│ " if trunk or branches else "  "))
        following = []
        for child in branches:
            is_last = child == branches[-1] and not trunk
            corner, rail = ("└─╼ ", "  ") if is_last else ("├─╼ ", "│ ")
            following.append((child, indent + corner, indent + rail))
        following += [(child, indent + mark(child), indent) for child in (*trunk, *joins)]
        pending += reversed(following)
