"""Call-site paths, and weights that are used without a call."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional

import modflow
from tests.helpers import SIZE, Net, Residual, check

ALL_RUNS = ("real", "shapes", "symbolic")


def linears(count):
    return [nn.Linear(4, 4) for _ in range(count)]


def through(layers, x):
    for layer in layers:
        x = layer(x)
    return x


@pytest.mark.parametrize(
    "body", [lambda m, x: m.a(m.b(x)), lambda m, x: m.a.forward(m.b.forward(x))]
)
def test_one_module_under_two_names(body):
    model = Net(body, "a")
    model.b = model.a
    graph = check(model, "x>b b>a a>out", runs=ALL_RUNS)
    assert (graph.nodes["a"]["aliases"], graph.nodes["b"]["aliases"]) == (["b"], ["a"])
    assert graph.graph["params"] == 20


def test_one_module_twice_in_a_sequential():
    check(nn.Sequential(*linears(1) * 2), "input>0 0>1 1>out", runs=ALL_RUNS)


def test_the_children_of_a_shared_container_take_its_name():
    block, layers = Net(lambda m, x: m.a(x), "a"), nn.ModuleList(linears(1))
    model = Net(
        lambda m, x: m.p.a(m.q(through(m.s, m.r[0](x)))), "", p=block, q=block, r=layers, s=layers
    )
    graph = check(model, "x>r.0 r.0>s.0 s.0>q.a q.a>p.a p.a>out", runs=ALL_RUNS)
    assert graph.nodes["q.a"]["aliases"] == ["p.a"]


def test_calls_in_a_loop_are_numbered_and_can_be_rolled():
    graph = check(Net(lambda m, x: through([m.a, m.b] * 2, x)), "x>a a>b b>a:2 a:2>b:2 b:2>out")
    assert (graph.nodes["a:2"]["path"], graph.nodes["a:2"]["call"]) == ("a", 2)
    rolled = graph.view(roll=True)
    assert set(rolled.edges) == {("<input:x>", "a"), ("a", "b"), ("b", "a"), ("b", "<output>")}
    assert rolled.nodes["a"]["calls"] == 2
    assert "← b" in rolled.to_text()


def test_sliced_and_reversed_lists():
    model = Net(
        lambda m, x: m.s[1:](through(reversed(m.l[:2]), x)),
        "",
        l=nn.ModuleList(linears(3)),
        s=nn.Sequential(*linears(2)),
    )
    graph = check(model, "x>l.1 l.1>l.0 l.0>s.1 s.1>out", runs=ALL_RUNS)
    assert list(graph.view(depth=1)) == list(graph)  # neither a list nor a slice is a level


def test_odd_keys_work_in_the_graph_module_too():
    keys = ["class", 'say"hi"', "it's", "back\\slash", "graph", "0x"]
    table = nn.ModuleDict(dict(zip(keys, linears(6), strict=True)))
    ids = ["x", *(f"d.{key}" for key in keys), "out"]
    expected = " ".join(f"{a}>{b}" for a, b in pairwise(ids))
    check(Net(lambda m, x: through(m.d.values(), x), "", d=table), expected)


def test_ids_stay_unique_whatever_modules_are_called():
    model = Net(lambda m, x: through([m.a, m.a, m._modules["a:2"], m._modules["<output>"]], x), "a")
    for name in ("a:2", "<output>"):
        model.add_module(name, nn.Linear(4, 4))
    graph = modflow.layer_graph(model, SIZE)
    assert list(graph) == ["<input:x>", "a", "a:2'", "a:2", "<output>", "<output>'"]


@pytest.mark.parametrize("name", ["modules", "children", "parameters", "named_modules", "train"])
def test_an_attribute_may_hide_a_method(name):
    model = Net(lambda m, x: through(getattr(m, name), x), "ab")
    setattr(model, name, [model.b, model.a])
    check(model, "x>b b>a a>out", replay=False)


def test_closures_bound_methods_and_plain_lists():
    model = Net(lambda m, x: m.closure(m.method(m.plain[0](x))))
    first = model.a
    model.closure, model.method, model.plain = (lambda x: first(x)), model.b.forward, [model.c]
    graph = check(model, "x>c c>b b>a a>out")
    assert not any(used for _, used in graph.nodes(data="functional"))


def test_a_leaf_that_calls_another_layer_does_not_hide_it():
    gate = Net(lambda m, x: model.a(x * m.gain), "", gain=nn.Parameter(torch.ones(4)))
    model = Net(lambda m, x: m.gate(x), "a", gate=gate)
    check(model, "x>a gate.gain>a a>out")


def test_a_module_may_refer_to_its_parent():
    model = Net(lambda m, x: m.child(m.a(x)), "ab", child=Net(lambda m, x: m.parent.b(x), ""))
    model.child.parent = model
    check(model, "x>a a>b b>out", replay=False)


def test_a_bare_layer_and_a_model_without_parameters():
    graph = check(nn.Linear(4, 2), "input><model <model>out", runs=ALL_RUNS)
    assert graph.nodes["<model>"]["scope"] == "Linear"
    graph = check(nn.Sequential(nn.ReLU(), nn.Tanh()), "input>out", runs=ALL_RUNS)
    assert graph.nodes["<input:input>"]["ops"] == ["relu", "tanh"]


def test_a_tied_weight_in_a_closure_goes_by_the_nearest_name():
    inner = Net(lambda m, x: x @ weight, "a")
    model = Net(lambda m, x: m.inner(x), "a", inner=inner)
    weight = inner.a.weight = model.a.weight
    check(model, "x>inner.a inner.a>out")


def test_a_bare_layer_with_machinery():
    graph = modflow.layer_graph(nn.MultiheadAttention(4, 2), [SIZE] * 3)
    assert graph.find("Module") == ["<model>"]


def test_tied_weights_count_once_and_keep_their_names():
    model = Net(lambda m, x: functional.linear(m.b(m.a(x)), m.b.weight), "ab")
    model.b.weight = model.a.weight
    graph = check(model, "x>a a>b b>b:2 b:2>out")
    assert (graph.graph["params"], graph.nodes["b"]["params"]) == (24, 20)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer, y: functional.linear(y, layer.weight, layer.bias),
        lambda layer, y: y @ layer.weight.T,
        lambda layer, y: y @ functional.normalize(layer.weight).t() + layer.bias,
    ],
)
def test_weights_used_without_a_call(use):
    graph = check(Net(lambda m, x: m.c(use(m.b, m.a(x)))), "x>a a>b b>c c>out", runs=ALL_RUNS)
    assert [node for node, used in graph.nodes(data="functional") if used] == ["b"]
    assert graph.nodes["b"]["in_shapes"] == graph.nodes["b"]["out_shapes"] == [SIZE]


def test_a_table_that_is_added_is_a_source():
    def body(self, x):
        positions = self.pos.weight[:2]
        return self.b(self.a(x + positions) + positions)

    graph = check(Net(body, pos=nn.Embedding(9, 4)), "x>a pos>a a>b pos>b b>out", runs=ALL_RUNS)
    assert (graph.nodes["pos"]["functional"], graph.nodes["pos"]["out_shapes"]) == (True, [(9, 4)])


def test_the_weights_of_several_layers_in_one_op():
    model = Net(lambda m, x: functional.linear(x, torch.cat([m.a.weight, m.b.weight])))
    check(model, "x>a x>b a>out b>out", runs=ALL_RUNS)


def test_a_containers_own_parameters_are_nodes():
    model = Net(
        lambda m, x: m.b(m.a(x) * m.gain + m.more[1]) + m.c(m.query),
        gain=nn.Parameter(torch.ones(4)),
        query=nn.Parameter(torch.ones(4), requires_grad=False),
        more=nn.ParameterList([torch.ones(4), torch.ones(4)]),
    )
    graph = check(model, "x>a a>b gain>b more.1>b query>c b>out c>out", runs=ALL_RUNS)
    facts = graph.nodes["query"]
    assert (facts["kind"], facts["params"], facts["trainable"]) == ("parameter", 4, 0)
    assert graph.unused() == {"more.0": "never ran"}


def test_a_weight_passed_through_a_quantizer():
    model = Net(
        lambda m, x: functional.linear(x, m.quantizer(m.weight)),
        "",
        weight=nn.Parameter(torch.ones(4, 4)),
        quantizer=nn.PReLU(),
    )
    check(model, "x>out weight>quantizer quantizer>out", runs=ALL_RUNS)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ((Residual,), "input>0 0>1 1>out"),
        (lambda path, module: path == "1.fc", "input>1.fc 1.fc>out input>out"),
        (nn.Linear, "input>0.fc input>1.fc 0.fc>1.fc input>out 0.fc>out 1.fc>out"),
    ],
)
def test_choosing_the_layers(layers, expected):
    graph = check(nn.Sequential(Residual(), Residual()), expected, layers=layers)
    assert graph.unused() == {}


def test_depth_takes_a_blocks_parameters_in():
    block = Net(lambda m, x: m.a(x) * m.gain, "a", gain=nn.Parameter(torch.ones(4)))
    graph = modflow.layer_graph(nn.Sequential(block, nn.ReLU()), SIZE, depth=1)
    assert list(graph) == ["<input:input>", "0", "<output>"]
    assert (graph.nodes["0"]["params"], graph.nodes["0"]["ops"]) == (24, ["relu"])
    assert list(graph.view(depth=0)) == ["<input:input>", "<model>", "<output>"]
