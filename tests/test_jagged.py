"""Nested tensors, which have a size that is no number."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import modflow
from tests.helpers import Net, contents, edges, large


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.randn(n, 4) for n in lengths], layout=torch.jagged)


def packs(m, x):
    h = m.a(x)
    return m.c(m.b(torch.nested.as_nested_tensor([h[0, :1], h[1]], layout=torch.jagged)).values())


def attends(m, x):
    heads = m.a(x).unflatten(-1, (2, 2)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(-2)
    return m.c(m.b(mixed))


def writes(m, x):
    h = m.a(x.mul_(2))
    return m.c(h.add_(m.b(h)).view(x.shape[0], x.shape[1], 4))


CASES = {
    "made inside": (packs, lambda: torch.randn(2, 3, 4)),
    "passed through": (lambda m, x: m.c(m.b(m.a(x).relu())), lambda: jagged(2, 3)),
    "padded": (lambda m, x: m.c(m.b(m.a(x)).to_padded_tensor(0.0)), lambda: jagged(2, 3)),
    "attention": (attends, lambda: jagged(2, 3)),
    "in place": (writes, lambda: jagged(2, 3)),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("run", ["auto", "real"])
@pytest.mark.parametrize("name", CASES)
def test_the_graph_is_right_and_can_be_saved(name, run, tmp_path):
    body, make = CASES[name]
    x = make()
    before = x.clone()
    graph = modflow.layer_graph(large(body), input_data=x, run=run)
    assert edges(graph) == {"x>a", "a>b", "b>c", "c>out"}
    assert graph.nodes["b"]["out_shapes"] == [] and "Linear" in str(graph)
    assert all(map(torch.equal, x.unbind(), before.unbind()))
    for suffix in ("json", "graphml", "html"):
        graph.save(tmp_path / f"net.{suffix}")
    for copy in (modflow.load(tmp_path / "net.json"), pickle.loads(pickle.dumps(graph))):
        assert contents(copy) == contents(graph) and not modflow.diff(copy, graph)


def test_the_other_runs_and_the_fx_graph():
    model, x = Net(CASES["passed through"][0]), jagged(2, 3)
    assert "a>b" in edges(modflow.layer_graph(model, input_data=x, run="symbolic"))
    assert "b" in [node.name for node in modflow.trace(model, input_data=x).graph.nodes]
    with pytest.raises(modflow.TraceError, match=r"(?s)NestedTensor.*run='real'"):
        modflow.layer_graph(model, input_data=x, run="shapes")
