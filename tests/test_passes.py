"""The passes and the lanes, on random DAGs."""

from itertools import product

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modflow.render.text import lanes
from modflow.views.fold import fold
from modflow.views.group import group
from modflow.views.reduce import edges
from modflow.views.roll import roll


@st.composite
def dags(draw, kinds=("layer", "op"), most=14):
    graph = nx.DiGraph()
    for node in range(draw(st.integers(1, most))):
        graph.add_node(node, kind=draw(st.sampled_from(kinds)))
        sources = draw(st.sets(st.integers(0, node - 1), max_size=4)) if node else ()
        graph.add_edges_from((source, node) for source in sorted(sources))
    return graph


def folded(graph, mode, reduce):
    folding, result = fold(graph, mode), nx.DiGraph()
    result.add_nodes_from(folding.hosted)
    for source, target, skip in edges(folding.wiring, folding.hosted, reduce=reduce, limit=10**6):
        result.add_edge(source, target, skip=skip)
    return result


@given(dags(), st.sampled_from(["exact", "joins", "merge", "none"]))
def test_reduction_equals_that_of_networkx(graph, mode):
    whole, reduced = folded(graph, mode, False), folded(graph, mode, True)
    assert set(reduced.edges) == set(nx.transitive_reduction(whole).edges)
    assert set(reduced.edges) == {(u, v) for u, v, skip in whole.edges(data="skip") if not skip}
    assert list(reduced) == sorted(whole)


@given(dags(), st.sampled_from(["exact", "joins", "none"]), st.booleans())
def test_folding_keeps_reachability_between_layers(graph, mode, reduce):
    result = folded(graph, mode, reduce)
    layers = [node for node, kind in graph.nodes(data="kind") if kind == "layer"]
    for source, target in product(layers, layers):
        assert nx.has_path(result, source, target) == nx.has_path(graph, source, target)


@given(dags())
def test_an_exact_edge_is_a_path_through_ops_alone(graph):
    result = folded(graph, "exact", False)
    ops = set(graph) - set(result)
    for u, v in product(result, result):
        assert result.has_edge(u, v) == (u != v and nx.has_path(graph.subgraph({u, v, *ops}), u, v))


def test_hosts():
    graph = nx.DiGraph()
    graph.add_nodes_from([("a", {"kind": "layer"}), ("b", {"kind": "layer"})])
    graph.add_nodes_from(["arange", "add", "relu"], kind="op")
    graph.add_edges_from([("b", "add"), ("a", "add"), ("arange", "add"), ("add", "relu")])
    assert fold(graph, "exact").hosted == {"a": [], "b": ["arange", "add", "relu"]}
    assert fold(graph, "joins").hosted == {"a": [], "b": [], "add": ["arange", "relu"]}
    assert list(folded(graph, "merge", False).edges) == [("a", "b")]


def test_group_and_roll():
    graph = nx.path_graph(4, nx.DiGraph)
    for node, path in enumerate("abab"):
        graph.nodes[node].update(kind="layer", path=path)
    grouped, stands_for = group(graph, {1: "inner", 2: "inner"})
    assert (list(grouped.edges), stands_for) == ([(0, 2), (2, 3)], {2: "inner"})
    rolled = roll(graph)
    assert (set(rolled.edges), dict(rolled.nodes(data="calls"))) == ({(0, 1), (1, 0)}, {0: 2, 1: 2})


def read_back(rows):
    """The edges of a drawing, read as a person would: down the lanes and along the joints."""
    found, carried, node = set(), {}, 0
    for row, following in zip(rows, [*rows[1:], ""], strict=True):
        cells = dict(enumerate(row[::2]))
        below = {at: carried[at] for at, cell in cells.items() if cell in "│├┤┼"}
        joined = [at for at, cell in cells.items() if cell in "├┤┼╰╯┴╭╮┬"]
        if "●" in row:
            column = row.index("●") // 2
            found |= {(source, node) for source in carried.get(column, ())}
            below[column], node = {node}, node + 1
        elif joined:
            onward = [at for at in joined if cells[at] not in "╰╯┴"]
            (column,) = [at for at in onward if following[2 * at : 2 * at + 1] == "●"] or onward
            below[column] = set().union(*(carried[at] for at in joined if cells[at] not in "╭╮┬"))
        carried = below
    return found


def drawing(graph):
    drawn = list(lanes.draw([list(graph.succ[node]) for node in graph]))
    rows = [row for each in drawn for row in (each.gather, each.node, each.merge) if row]
    return rows, {(source, node) for node, each in enumerate(drawn) for source in each.undrawn}


@settings(max_examples=500)
@given(dags(most=24))
def test_the_edges_can_be_read_back_from_the_lanes(graph):
    rows, written_out = drawing(graph)
    assert read_back(rows) | written_out == set(graph.edges)
    assert not written_out or max(map(len, rows)) > 2 * lanes.MOST_LANES


@pytest.mark.parametrize(
    ("pairs", "width"),
    [
        ([(n, n + 1) for n in range(500)], 1),
        ([pair for n in range(1, 65) for pair in [(0, n), (n, 65)]], 3),
        ([(m, n) for n in range(40) for m in range(n)], 2),
        ([pair for n in range(40) for pair in [(n, n + 1), (n, 80 - n)]], lanes.MOST_LANES + 2),
    ],
    ids=["chain", "fan", "dense", "nested skips"],
)
def test_drawings_stay_narrow(pairs, width):
    graph = nx.DiGraph()
    graph.add_nodes_from(range(max(map(max, pairs)) + 1))
    graph.add_edges_from(pairs)
    rows, written_out = drawing(graph)
    assert max(map(len, rows)) <= 2 * width - 1
    assert read_back(rows) | written_out == set(pairs)
