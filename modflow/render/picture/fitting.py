"""Showing as much of a graph as fits: on a page, or within Mermaid's limits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count

import networkx as nx

from modflow.errors import LimitError, ModflowError
from modflow.render.colors import Measure
from modflow.render.labels import title
from modflow.render.layout import Layout
from modflow.render.picture import mermaid
from modflow.render.picture.scene import Scene
from modflow.render.picture.sheet import Sheet
from modflow.views.opening import Outline, asked_for, opened_calls
from modflow.views.view import View, build
from modflow.wording import printable, shorten

_MOST_ON_A_PAGE = 200  # tiles, beyond which no layout is legible
_MOST_TRIED = 14  # views, each of which takes a pass over the trace
# What is drawn in about five seconds: tiles, arrows, and the rows that all arrows pass.
_MOST_TILES, _MOST_ARROWS, _MOST_PASSED = 2500, 3000, 60_000


def for_page(
    graph: nx.DiGraph[str], view: View | None, collapse: bool | None, measure: Measure | None
) -> Sheet:
    def fits(layout: Layout) -> bool:
        is_small = (
            len(layout.copies) <= _MOST_ON_A_PAGE and len(layout.edges()) <= 4 * _MOST_ON_A_PAGE
        )
        return is_small and _best_sheet(layout, measure, _advice(layout, graph)).is_legible

    layout = fitted(graph, view, collapse, fits, adds_skips=True)
    edges = layout.edges()
    row = {position: at for at, position in enumerate(layout.copies)}
    passed = sum(abs(row[target] - row[source]) for source, target in edges)
    if len(row) > _MOST_TILES or len(edges) > _MOST_ARROWS or passed > _MOST_PASSED:
        raise ModflowError(
            f"A picture of {len(row):,} boxes and {len(edges):,} arrows would "
            "take too long to draw. Save graph.view(depth='auto', reduce=True) with collapse=None "
            "(in the shell, --depth auto --reduce), or the .html page."
        )
    return _best_sheet(layout, measure, _advice(layout, graph))


def for_mermaid(
    graph: nx.DiGraph[str], view: View | None, collapse: bool | None, measure: Measure | None
) -> Scene:
    def scene(layout: Layout) -> Scene:
        made = Scene(layout, measure)
        made.notes += _advice(layout, graph)
        made.bundle()
        return made

    return scene(
        fitted(graph, view, collapse, lambda layout: mermaid.fits(scene(layout)), adds_skips=False)
    )


def fitted(
    graph: nx.DiGraph[str],
    view: View | None,
    collapse: bool | None,
    fits: Callable[[Layout], bool],
    *,
    adds_skips: bool,
) -> Layout:
    """The graph if it fits or `collapse` is given, or else a view that closes the least."""
    whole = Layout(graph, view, collapse)
    if collapse is not None or fits(whole):
        return whole
    folded = whole if len(whole.copies) < len(graph) else Layout(graph, view, True)
    if fits(folded) or view is None or not _is_unedited(graph, view):
        return folded
    record, most = view.record, opened_calls(view.record, view.options)
    tries, best = count(1), list[Layout]()

    def layouts(opened: set[int]) -> Iterator[Layout]:
        """The skips between closed modules say much of a model, so none is lost to open more."""
        plain = _rebuilt(graph, view, opened, reduce=True)
        if adds_skips or not view.options.reduce:
            limits = replace(view.limits, edges=len(plain.ids) * (3 if view.options.reduce else 30))
            with suppress(LimitError):
                whole = _rebuilt(graph, replace(view, limits=limits), opened, reduce=False)
                if not view.options.reduce or _has_skips_of_modules(whole):
                    yield whole
        if not best or not any(best[0].edges().values()):
            yield plain

    def can_open(opened: set[int]) -> bool:
        is_allowed = next(tries) <= _MOST_TRIED and (most is None or opened <= most)
        found = next(filter(fits, layouts(opened)), None) if is_allowed else None
        best[:] = [found] if found else best
        return found is not None

    least = {0} | asked_for(record, view.options.open)
    if not can_open(least) and (most is None or 0 in most):
        best.append(_rebuilt(graph, view, least, reduce=True))
    Outline(record).open_while(least, can_open)
    return best[0] if best else folded


def _has_skips_of_modules(layout: Layout) -> bool:
    """As opposed to those of a residual stream between single layers."""
    skips = [pair for pair, facts in layout.graph.edges.items() if facts["skip"]]
    closed = [any(layout.is_closed(layout.position[node]) for node in pair) for pair in skips]
    return 2 * sum(closed) > len(closed)


def _rebuilt(graph: nx.DiGraph[str], view: View, opened: set[int], *, reduce: bool) -> Layout:
    other: nx.DiGraph[str] = nx.DiGraph()
    other_view = build(
        other, view.record, replace(view.options, reduce=reduce), view.limits, opened
    )
    other.graph.update(graph.graph, reduce=reduce)
    return Layout(other, other_view, len(other) > 16, title=title(graph))


def _is_unedited(graph: nx.DiGraph[str], view: View) -> bool:
    plain = view.rebuilt(view.options)
    return (
        list(graph.nodes(data="type")) == list(plain.nodes(data="type"))
        and graph.edges == plain.edges
    )


def _best_sheet(layout: Layout, measure: Measure | None, notes: list[str]) -> Sheet:
    """A cluster cannot go on in the next column, so large ones are left out where that helps."""
    sheets = []
    for most_of in (1, 0.6, 0.3):
        scene = Scene(layout, measure, most_of)
        scene.notes += notes
        sheets.append((min((sheet := Sheet(scene)).scale, 1) * most_of**0.1, sheet))
        if sheet.scale >= 1 or len(scene.tiles) > _MOST_ON_A_PAGE:
            break
    return max(sheets, key=lambda pair: (pair[1].is_legible, pair[0]))[1]


def _advice(layout: Layout, graph: nx.DiGraph[str]) -> list[str]:
    if layout.graph is graph:
        return []
    closed = [at for at in layout.copies if layout.is_closed(at) and layout.ids[at] not in graph]
    notes = []
    if closed:
        largest = max(closed, key=lambda at: layout.facts[at].get("params", 0))
        notes.append(
            f"Some modules are drawn closed, to fit. view(open=[{layout.ids[largest]!r}]) or "
            "--open opens one, and collapse=True all."
        )
    if layout.graph.graph["reduce"] and not graph.graph.get("reduce", True):
        notes.append("The skips are left out, to fit. collapse=True draws them.")
    return [shorten(printable(note), 400) for note in notes]
