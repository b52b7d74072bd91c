"""Showing as much of a graph as fits on one page, or within Mermaid's limits.

The graph is drawn whole if it fits, and otherwise with each repeat shown once. If that is still too
large, the search starts from a view with all modules closed, and opens modules for as long as the
picture fits. For example, a model whose `encoder` and `decoder` do not both fit may be drawn with
`encoder` open and `decoder` as one box. A note in the picture then says how to open the rest. The
user's graph is never changed.
"""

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

_MOST_ON_A_PAGE = 200  # No picture with more tiles than this is legible on one page.
_MOST_TRIED = 14  # The number of views to try. Each takes a pass over the whole trace.
# The largest picture that is drawn in about five seconds. The last number is the total length of
# the arrows, counted in the tiles that they pass.
_MOST_TILES, _MOST_ARROWS, _MOST_PASSED = 2500, 3000, 60_000


def for_page(
    graph: nx.DiGraph[str], view: View | None, collapse: bool | None, measure: Measure | None
) -> Sheet:
    """Return the sheet to draw for an SVG, PNG or PDF, or raise an error if it is too large."""

    def fits(layout: Layout) -> bool:
        is_small = (
            len(layout.copies) <= _MOST_ON_A_PAGE and len(layout.edges()) <= 4 * _MOST_ON_A_PAGE
        )
        return (
            is_small and _best_sheet(layout, measure, _notes_on_omissions(layout, graph)).is_legible
        )

    layout = _fitted_layout(graph, view, collapse, fits, adds_skips=True)
    edges = layout.edges()
    row = {position: at for at, position in enumerate(layout.copies)}
    passed = sum(abs(row[target] - row[source]) for source, target in edges)
    if len(row) > _MOST_TILES or len(edges) > _MOST_ARROWS or passed > _MOST_PASSED:
        raise ModflowError(
            f"A picture of {len(row):,} boxes and {len(edges):,} arrows would "
            "take too long to draw. Save graph.view(depth='auto', reduce=True) with collapse=None "
            "(in the shell, --depth auto --reduce), or the .html page."
        )
    return _best_sheet(layout, measure, _notes_on_omissions(layout, graph))


def for_mermaid(
    graph: nx.DiGraph[str], view: View | None, collapse: bool | None, measure: Measure | None
) -> Scene:
    """Return a scene for Mermaid, with modules closed if it would exceed Mermaid's limits."""

    def scene(layout: Layout) -> Scene:
        made = Scene(layout, measure)
        made.notes += _notes_on_omissions(layout, graph)
        made.bundle()
        return made

    return scene(
        _fitted_layout(
            graph, view, collapse, lambda layout: mermaid.fits(scene(layout)), adds_skips=False
        )
    )


def _fitted_layout(
    graph: nx.DiGraph[str],
    view: View | None,
    collapse: bool | None,
    fits: Callable[[Layout], bool],
    *,
    adds_skips: bool,
) -> Layout:
    """Return the most detailed layout that `fits` accepts, or a small one if it accepts none.

    An explicit `collapse` turns fitting off. No module is closed in a graph that the user has
    edited, because a new view of the trace would lose the edits.

    Args:
        adds_skips: Whether a view with closed modules may show skips although the graph hides them.
    """
    whole = Layout(graph, view, collapse)
    if collapse is not None or fits(whole):
        return whole
    folded = whole if len(whole.copies) < len(graph) else Layout(graph, view, True)
    if fits(folded) or view is None or not _is_unedited(graph, view):
        return folded
    record, allowed = view.record, opened_calls(view.record, view.options)
    tries, best = count(1), list[Layout]()

    def layouts(opened: set[int]) -> Iterator[Layout]:
        """Yield the layouts to try with these calls open: first with skips, then without.

        Skips between closed modules, as in a U-Net, say much about a model. Once the best layout so
        far shows some, they are not given up in order to open more modules.
        """
        plain = _layout_with_open_calls(graph, view, opened, reduce=True)
        if adds_skips or not view.options.reduce:
            # The limit gives up early on a view whose skips would be too many to read.
            limits = replace(view.limits, edges=len(plain.ids) * (3 if view.options.reduce else 30))
            with suppress(LimitError):
                whole = _layout_with_open_calls(
                    graph, replace(view, limits=limits), opened, reduce=False
                )
                if not view.options.reduce or _most_skips_touch_modules(whole):
                    yield whole
        if not best or not any(best[0].edges().values()):
            yield plain

    def can_open(opened: set[int]) -> bool:
        """Return whether a layout with these calls open fits, and if so keep it as the best."""
        is_allowed = next(tries) <= _MOST_TRIED and (allowed is None or opened <= allowed)
        found = next(filter(fits, layouts(opened)), None) if is_allowed else None
        best[:] = [found] if found else best
        return found is not None

    required = {0} | asked_for(record, view.options.open)
    if not can_open(required) and (allowed is None or 0 in allowed):
        best.append(_layout_with_open_calls(graph, view, required, reduce=True))
    Outline(record).open_while(required, can_open)
    return best[0] if best else folded


def _most_skips_touch_modules(layout: Layout) -> bool:
    """Return whether most skips start or end at a closed module.

    Such skips show a model's structure, unlike those of a residual stream between single layers.
    """
    skips = [pair for pair, facts in layout.graph.edges.items() if facts["skip"]]
    closed = [any(layout.is_closed(layout.position[node]) for node in pair) for pair in skips]
    return 2 * sum(closed) > len(closed)


def _layout_with_open_calls(
    graph: nx.DiGraph[str], view: View, opened: set[int], *, reduce: bool
) -> Layout:
    """Return the layout of a new view of the trace, with only the calls in `opened` open."""
    other: nx.DiGraph[str] = nx.DiGraph()
    other_view = build(
        other, view.record, replace(view.options, reduce=reduce), view.limits, opened
    )
    other.graph.update(graph.graph, reduce=reduce)
    return Layout(other, other_view, len(other) > 16, title=title(graph))


def _is_unedited(graph: nx.DiGraph[str], view: View) -> bool:
    """Return whether the graph still has the nodes, types and edges that its trace gives."""
    plain = view.rebuilt(view.options)
    return (
        list(graph.nodes(data="type")) == list(plain.nodes(data="type"))
        and graph.edges == plain.edges
    )


def _best_sheet(layout: Layout, measure: Measure | None, notes: list[str]) -> Sheet:
    """Return the sheet that is largest on the page, from trying it with and without big clusters.

    A cluster cannot continue in the next column, so leaving out the frame of a large module can
    make the picture fit. A sheet with fewer frames must be somewhat larger to win.
    """
    sheets = []
    for largest_cluster in (1, 0.6, 0.3):
        scene = Scene(layout, measure, largest_cluster)
        scene.notes += notes
        sheets.append((min((sheet := Sheet(scene)).scale, 1) * largest_cluster**0.1, sheet))
        if sheet.scale >= 1 or len(scene.tiles) > _MOST_ON_A_PAGE:
            break
    return max(sheets, key=lambda pair: (pair[1].is_legible, pair[0]))[1]


def _notes_on_omissions(layout: Layout, graph: nx.DiGraph[str]) -> list[str]:
    """Return notes that say what a layout leaves out of the user's graph, and how to see it."""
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
