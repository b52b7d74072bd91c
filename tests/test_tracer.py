"""The tracer as an fx tracer: its hooks, its nodes, and watching a run through an observer."""

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import modflow
from modflow.options import Limits
from modflow.tracing import torch_compat
from modflow.tracing.lowering import lower
from modflow.tracing.observer import Observer
from modflow.tracing.runners.meta import MetaRunner
from modflow.tracing.runners.real import Runner
from modflow.tracing.start import watch
from modflow.tracing.tracer import Tracer
from tests.helpers import SIZE, Net, Residual, contents, large

RUNNERS = {
    "symbolic": lambda: None,
    "real": Runner,
    "shapes": lambda: MetaRunner(torch.device("cpu"), could_be_real=False, assume_routing=False),
}


@pytest.fixture(params=RUNNERS)
def trace_with(request):
    def trace(cls, model):
        return cls(RUNNERS[request.param]()).trace(model, {"input": torch.randn(SIZE)}, 1)

    return trace


def stack():
    return nn.Sequential(Residual(), nn.Linear(4, 2))


def steps(graph):
    return [step.name for step in lower(graph).steps][1:-1]


def test_the_tracer_is_an_fx_tracer():
    model, tracer = stack(), Tracer()
    graph = tracer.trace(model)
    assert isinstance(tracer, fx.Tracer) and isinstance(graph, fx.Graph)
    graph.lint()
    assert (tracer.path_of_module(model[1]), tracer.is_leaf_module(model[0], "0")) == ("1", False)
    x = torch.randn(SIZE)
    assert_close(fx.GraphModule(model, graph)(x), model(x))
    del tracer, model
    assert steps(graph) == ["0.norm", "0.fc", "relu", "add", "1"]


def test_is_leaf_module_decides_what_is_a_layer(trace_with):
    class Blocks(Tracer):
        def is_leaf_module(self, m, name):
            return isinstance(m, Residual) or (name != "1" and super().is_leaf_module(m, name))

    graph = trace_with(Blocks, stack())
    assert [node.target for node in graph.find_nodes(op="call_module")] == ["0"]
    assert steps(graph) == ["0", "linear"]


def test_path_of_module_names_each_call(trace_with):
    class Prefixed(Tracer):
        def path_of_module(self, mod):
            return "net." + super().path_of_module(mod)

    model = stack()
    model.insert(1, model[0].fc)  # a second name for one layer
    graph = trace_with(Prefixed, model)
    names = ["net.0.norm", "net.0.fc", "net.1", "net.2"]
    assert [node.target for node in graph.find_nodes(op="call_module")] == names
    assert [name for name in steps(graph) if "." in name] == names


def test_every_node_comes_from_create_node(trace_with):
    class Marking(Tracer):
        def create_node(self, *args, **kwargs):
            node = super().create_node(*args, **kwargs)
            node.meta["mine"] = True
            return node

    model = nn.Sequential(Residual(), nn.GRUCell(4, 4))
    outer = list(trace_with(Marking, model).nodes)
    inner = [each for node in outer if "body" in node.meta for each in node.meta["body"].nodes]
    assert inner and all(node.meta.get("mine") for node in outer + inner)


def test_nodes_are_added_as_fx_adds_them():
    assert torch_compat.can_append_quickly()
    graph = modflow.trace(Net(lambda m, x: (x + 1 + 2).sum() + 3), SIZE).graph
    with graph.inserting_before(graph.find_nodes(op="output")[0]):
        graph.call_function(torch.add, (1, 2))
    assert [node.name for node in graph.nodes][1:-1] == ["add", "add_1", "sum_1", "add_2", "add_3"]
    assert len(graph.nodes) == 7 and len(graph.find_nodes(op="call_method")) == 4


@pytest.mark.parametrize("fault", ["raises", "miscounts"])
def test_the_public_call_takes_over_where_private_fields_differ(fault, monkeypatch):
    expected, quickly = contents(modflow.layer_graph(stack(), SIZE)), torch_compat.append_quickly

    def on_another_torch(graph, *args):
        if fault == "raises":
            raise AttributeError("'Graph' object has no attribute '_len'")
        graph._len -= 1
        return quickly(graph, *args)

    monkeypatch.setattr(torch_compat, "append_quickly", on_another_torch)
    monkeypatch.setattr(
        torch_compat, "can_append_quickly", torch_compat.can_append_quickly.__wrapped__
    )
    traced = modflow.trace(stack(), SIZE)
    assert len(traced.graph.nodes) == 7 and contents(traced.layer_graph()) == expected


def test_the_meta_of_a_node_prints_briefly(resnet18):
    graph = modflow.trace(resnet18, (1, 3, 64, 64)).graph
    assert max(len(str(node.meta)) for node in graph.nodes) < 1000


class Keeping(Observer):
    def start(self, run):
        self.results, self.ops = {}, []

    def after_module(self, event):
        self.results[event.call_id] = event.result.clone()

    def after_op(self, event):
        if event.nodes:
            self.ops.append((event.call_id, event.op.name, event.result.clone()))
        return event.result


def watched(traced, model, observer, **options):
    outcome = watch(model, traced._example, traced._record, Limits(), observer, **options)
    assert outcome.error is None
    return lower(outcome.graph)


def test_an_observer_gets_the_real_result_of_each_call_under_its_id(resnet18):
    x, seen = torch.randn(1, 3, 64, 64), []
    traced = modflow.trace(resnet18, input_data=x)
    assert traced.run == "shapes"
    record = watched(traced, resnet18, observer := Keeping())
    assert set(observer.results) == {call.id for call in traced._record.calls}
    assert record.steps == traced._record.steps  # The observer's own ops are not recorded.
    was_training, relu = resnet18.training, resnet18.layer1[0].relu
    with relu.register_forward_hook(lambda *hook: seen.append(hook[2].clone())), torch.no_grad():
        assert_close(observer.results["<model>"], resnet18.eval()(x))
    resnet18.train(was_training)
    assert_close([observer.results["layer1.0.relu"], observer.results["layer1.0.relu:2"]], seen)


def test_an_observer_counts_calls_and_chooses_layers_as_the_graph_does():
    def body(self, x):
        return self.block(self.a(x @ self.a.weight)).tanh()

    model, x = large(body, block=Residual()), torch.randn(SIZE)
    traced = modflow.trace(model, input_data=x, layers=(nn.Linear, Residual))
    assert list(traced.layer_graph())[1:-1] == ["a", "a:2", "block"]
    watched(traced, model, observer := Keeping())
    assert list(observer.results) == ["a:2", "block", "<model>"]
    assert [event[:2] for event in observer.ops[:3]] == [
        ("<model>", "matmul"),
        ("a:2", "linear"),
        ("block", "layer_norm"),
    ]
    assert_close(observer.ops[-1][2], model(x))


def test_an_observer_can_take_gradients_and_the_model_is_left_alone():
    class Gradients(Observer):
        def after_module(self, event):
            if event.call_id == "0":
                self.hidden = event.result
            elif event.call_id == "<model>":
                (self.gradient,) = torch.autograd.grad(event.result.sum(), self.hidden)

    model = stack()
    watched(modflow.trace(model, SIZE), model, observer := Gradients(), gradients=True)
    assert_close(observer.gradient, model[1].weight.sum(0).expand(SIZE))
    assert model.training and all(weight.grad is None for weight in model.parameters())
