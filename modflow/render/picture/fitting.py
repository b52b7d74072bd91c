"""Showing as much of a graph as fits on one page, or within Mermaid's limits.

The graph is drawn whole if it fits, and otherwise with each repeat shown once. If that is still too
large, the search starts from a view with all modules closed, and opens modules for as long as the
picture fits. Each kind of block is first opened once, as in a paper's figure: ResNet-50 gets one
open `Bottleneck` with a shortcut convolution and one without. A note in the picture then says how
to open the rest. The user's graph is never changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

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
_MOST_TRIED = 20  # The number of views to try. Each takes a pass over the whole trace.
# The largest picture that is drawn in about five seconds. The last number is the total length of
# the arrows, counted in the tiles that they pass.
_MOST_TILES, _MOST_ARROWS, _MOST_PASSED = 2500, 3000, 60_000


def for_page(
    graph: nx.DiGraph[str],
    view: View | None,
    collapse: bool | None,
    measure: Measure | None,
    skips: bool = True,
) -> Sheet:
    """Return the sheet to draw for an SVG, PNG or PDF, or raise an error if it is too large."""

    def fits(layout: Layout) -> bool:
        is_small = (
            len(layout.copies) <= _MOST_ON_A_PAGE and len(layout.edges()) <= 4 * _MOST_ON_A_PAGE
        )
        return (
            is_small and _best_sheet(layout, measure, _notes_on_omissions(layout, graph)).is_legible
        )

    layout = _fitted_layout(graph, view, collapse, fits, skips)
    edges = [*layout.edges(), *layout.skip_arrows()]
    row = {position: at for at, position in enumerate(layout.copies)}
    passed = sum(abs(row[target] - row[source]) for source, target in edges)
    if len(row) > _MOST_TILES or len(edges) > _MOST_ARROWS or passed > _MOST_PASSED:
        raise ModflowError(
            f"A picture of {len(row):,} boxes and {len(edges):,} arrows would "
            "take too long to draw. Save graph.view(depth='auto', reduce=True) with collapse=None "
            "(in the shell, --depth auto --reduce), or the .html page."
        )
    notes = _notes_on_omissions(layout, graph)
    sheet = _best_sheet(layout, measure, notes)
    if not sheet.is_legible and collapse is None and len(row) <= _MOST_ON_A_PAGE:
        notes.append("To fit the page, closed modules are drawn without their shapes and costs.")
        if (briefer := _best_sheet(layout, measure, notes, with_summaries=False)).is_legible:
            return briefer
    return sheet


def for_mermaid(
    graph: nx.DiGraph[str],
    view: View | None,
    collapse: bool | None,
    measure: Measure | None,
    skips: bool,
) -> Scene:
    """Return a scene for Mermaid, with modules closed if it would exceed Mermaid's limits."""

    def scene(layout: Layout) -> Scene:
        made = Scene(layout, measure)
        made.notes += _notes_on_omissions(layout, graph)
        made.bundle()
        return made

    return scene(_fitted_layout(graph, view, collapse, lambda x: mermaid.fits(scene(x)), skips))


def _fitted_layout(
    graph: nx.DiGraph[str],
    view: View | None,
    collapse: bool | None,
    fits: Callable[[Layout], bool],
    skips: bool,
) -> Layout:
    """Return the most detailed layout that `fits` accepts, or a small one if it accepts none.

    An explicit `collapse` turns fitting off. No module is closed in a graph that the user has
    edited, because a new view of the trace would lose the edits.
    """
    whole = Layout(graph, view, collapse, skips=skips)
    if collapse is not None or fits(whole):
        return whole
    folded = whole if len(whole.copies) < len(graph) else Layout(graph, view, True, skips=skips)
    if fits(folded) or view is None or not _is_unedited(graph, view):
        return folded
    return _Search(graph, view, fits, skips).run() or folded


class _Search:
    """Opens modules, from all closed, for as long as the picture fits.

    Attributes:
        best: The layout that was last found to fit.
    """

    def __init__(
        self, graph: nx.DiGraph[str], view: View, fits: Callable[[Layout], bool], skips: bool
    ) -> None:
        self._graph, self._view, self._fits, self._skips = graph, view, fits, skips
        self._allowed = opened_calls(view.record, view.options)
        self._tried: dict[frozenset[int], Layout | None] = {}
        self.best: Layout | None = None

    def run(self) -> Layout | None:
        """Return the best layout, with each main kind of block open and then what else fits."""
        opened = {0} | asked_for(self._view.record, self._view.options.open)
        if not self._can_open(opened) and (self._allowed is None or 0 in self._allowed):
            self.best = self._layout(opened, self._view, reduce=True)
        outline = Outline(self._view.record)
        outline.open_each_kind(opened, self._can_open)
        outline.open_while(opened, self._can_open)
        return self.best

    def _can_open(self, opened: set[int]) -> bool:
        """Return whether a layout with these calls open fits, and if so keep it as the best."""
        key = frozenset(opened)
        is_allowed = self._allowed is None or opened <= self._allowed
        if is_allowed and key not in self._tried and len(self._tried) < _MOST_TRIED:
            self._tried[key] = next(filter(self._fits, self._layouts(opened)), None)
        self.best = self._tried.get(key) or self.best
        return self._tried.get(key) is not None

    def _layouts(self, opened: set[int]) -> Iterator[Layout]:
        """Yield the layouts with these calls open: unreduced if the graph is, then reduced."""
        reduced = self._layout(opened, self._view, reduce=True)
        if self._skips and not self._view.options.reduce:
            # The limit gives up early on a view whose skips would be too many to read.
            limits = replace(self._view.limits, edges=30 * len(reduced.ids))
            with suppress(LimitError):
                yield self._layout(opened, replace(self._view, limits=limits), reduce=False)
        yield reduced

    def _layout(self, opened: set[int], view: View, *, reduce: bool) -> Layout:
        """Return the layout of a new view of the trace, with only the calls in `opened` open."""
        graph: nx.DiGraph[str] = nx.DiGraph()
        made = build(graph, view.record, replace(view.options, reduce=reduce), view.limits, opened)
        graph.graph.update(self._graph.graph, reduce=reduce)
        return Layout(graph, made, len(graph) > 16, title=title(self._graph), skips=self._skips)


def _is_unedited(graph: nx.DiGraph[str], view: View) -> bool:
    """Return whether the graph still has the nodes, types and edges that its trace gives."""
    plain = view.rebuilt(view.options)
    return (
        list(graph.nodes(data="type")) == list(plain.nodes(data="type"))
        and graph.edges == plain.edges
    )


def _best_sheet(
    layout: Layout, measure: Measure | None, notes: list[str], *, with_summaries: bool = True
) -> Sheet:
    """Return the sheet that is largest on the page, from trying it with and without big clusters.

    A cluster cannot continue in the next column, so leaving out the frame of a large module can
    make the picture fit. A sheet with fewer frames must be somewhat larger to win.
    """
    sheets = []
    for largest_cluster in (1, 0.6, 0.3):
        scene = Scene(layout, measure, largest_cluster, with_summaries=with_summaries)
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
            "Some modules are drawn closed, to fit the page. The option 'open' shows the inside "
            f"of one, such as {layout.ids[largest]}."
        )
    if layout.shows_skips and layout.graph.graph["reduce"] and not graph.graph.get("reduce", True):
        notes.append("Not all skips fit, so each join shows only its nearest ones.")
    return [shorten(printable(note), 400) for note in notes]
