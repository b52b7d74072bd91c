"""`graph_module()` gives the model's result or refuses."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from tests.helpers import SIZE, Net, large, saved_and_loaded, tiny_llama


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def flattened(m, x):
    return m.a(x).relu().view(len(x), -1)


def frozen(m, x):
    with torch.no_grad():
        target = m.a(x)
    return m.a(x) * target


def mixed_precision(m, x):
    with torch.autocast("cpu"):
        return m.a(x)


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.a(x) * m.calls


def lending(m, x):
    first = m.scaled(m.a(x))
    m.scaled.scale = 3
    second = m.scaled(x)
    m.scaled.scale = 1
    return first + second


class Scaled(nn.Linear):
    scale = 1

    def forward(self, x):
        return super().forward(x) * self.scale


class Remembering(nn.Linear):
    state = None

    def forward(self, x):
        self.state = super().forward(x) + (0 if self.state is None else self.state.detach())
        return self.state


class Sizing(nn.Linear):
    def forward(self, x):
        return super().forward(x), len(x)


BODIES = {
    "size": flattened,
    "rows": lambda m, x: sum(m.a(x).unbind()),
    "size from a layer": lambda m, x: torch.mul(*m.sizing(x)) + m.a(x),
    "branch on the input": lambda m, x: m.a(x) if x.sum() > 0 else -m.a(x),
    "branch on a result": lambda m, x: y if (y := m.a(x)).sum() > m.a.bias.sum() * len(x) else -y,
    "number": lambda m, x: m.a(x) * x.max().item(),
    "count": lambda m, x: m.a(x) * len(x[x > 0]),
    "no_grad": frozen,
    "custom backward": lambda m, x: Reverse.apply(m.a(x)),
    "autocast": mixed_precision,
    "counter": counting,
    "setting": lending,
    "first state": lambda m, x: m.remembering(m.a(x)[:1]),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_results_and_gradients_are_the_models(body):
    parts = {"scaled": Scaled(4, 4), "remembering": Remembering(4, 4), "sizing": Sizing(4, 4)}
    model = large(body, **parts)
    replay = modflow.trace(model, input_data=torch.ones(SIZE)).graph_module()
    for x in (torch.ones(SIZE), -torch.ones(SIZE), torch.randn(SIZE), torch.randn(6, 4)):
        results = replay(x), model(x)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.sum(), model.a.bias) for y in results))


def test_another_number_or_keyword():
    class Scaling(nn.Linear):
        def forward(self, x, scale, shift=0):
            return super().forward(x) * scale + shift

    model, x = nn.Sequential(), torch.randn(SIZE)
    model.layer, model.forward = (
        Scaling(4, 4),
        lambda x, scale, shift=0: model.layer(x, scale) + shift,
    )
    replay = modflow.trace(model, input_data=(x, 2.0)).graph_module()
    assert_close(replay(x, scale=5.0), model(x, 5.0))
    assert_close(replay(x, 2.0, shift=1), model(x, 2.0, 1))


def test_a_layer_that_is_made_and_not_used_is_no_obstacle():
    model, x = Net(lambda m, x: (nn.Linear(4, 4), m.a(x))[1]), torch.randn(SIZE)
    assert_close(modflow.trace(model, SIZE).graph_module()(x), model(x))


def test_compiling_keeps_the_checks():
    model, x = large(flattened), torch.randn(4, 4)
    compiled = torch.compile(modflow.trace(model, SIZE).graph_module(), backend="eager")
    for batch in (x[:2], x):
        assert_close(compiled(batch), model(batch))


def test_modes():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(64, 4)
    assert_close(modflow.trace(model, SIZE, mode="train").graph_module().eval()(x), model[0](x))
    assert (modflow.trace(model, SIZE).graph_module().train()(x) == 0).any()


def test_a_hook_that_sets_a_weight():
    model, x = large(lambda m, x: m.b(m.a(x))), torch.randn(SIZE)
    model.a.raw = model.a.weight
    del model.a.weight
    model.a.register_forward_pre_hook(lambda m, args: setattr(m, "weight", m.raw * 2))
    replay = modflow.trace(model, SIZE).graph_module()
    model.a.raw.data += 1
    assert_close(replay(x), model(x))


def test_the_graph_runs_where_it_is_sure_to_be_right():
    calls = []

    def body(m, x):
        calls.append(len(x))
        return m.a(x) if x.sum() > 0 else m.b(x)

    replay = modflow.trace(large(body), input_data=torch.ones(SIZE)).graph_module()
    calls.clear()
    for x in (torch.rand(SIZE), torch.ones(3, 4), -torch.ones(SIZE)):
        replay(x)
    assert calls == [3, 2]


@pytest.mark.parametrize(
    "clone", [lambda module: module, copy.copy, copy.deepcopy, saved_and_loaded]
)
def test_a_padded_mask_after_a_full_one(clone):
    model, ids, mask = tiny_llama(), torch.randint(96, (2, 8)), torch.ones(2, 8).long()
    example = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    traced = modflow.trace(model, input_data=example)
    replay = clone(traced.graph_module())
    assert isinstance(replay, fx.GraphModule)
    for padding in (0, 3):
        mask[0, :padding] = 0
        assert_close(replay(**example).logits, model(**example).logits)


def test_layers_that_are_replaced_or_cast_count_in_every_call():
    model, x = large(flattened), torch.randn(3, 4).double()
    replay = copy.deepcopy(modflow.trace(model, SIZE).graph_module())
    replay.a = nn.Linear(4, 4)
    assert_close(replay.double()(x), replay.a(x).relu())


def test_an_edited_graph_runs_as_edited_or_refuses():
    def body(m, x):
        return m.a(x).relu() * (2 if len(x) < 5 else 3)

    model = large(body)
    traced = modflow.trace(model, SIZE)
    next(node for node in traced.graph.nodes if node.target == "relu").target = "tanh"
    replay = traced.graph_module()
    for x in (torch.randn(SIZE), torch.randn(4, 4)):
        assert_close(replay(x), model.a(x).tanh() * 2)
    with pytest.raises(ModflowError, match=r"an input size differs.*the graph was edited"):
        replay(torch.randn(6, 4))


def test_a_model_that_cannot_be_saved_is_left_out():
    model, x = Net(lambda m, x: Reverse.apply(flattened(m, x))), torch.randn(SIZE)
    replay = saved_and_loaded(modflow.trace(model, SIZE).graph_module())
    assert_close(replay(x), model(x))
    with pytest.raises(ModflowError, match="cannot give the model's gradients"):
        replay(x).sum().backward()
    with pytest.raises(ModflowError, match="could not be saved"):
        replay(torch.randn(4, 4))


@pytest.mark.filterwarnings("ignore:The TorchScript type system")  # as for any graph module
def test_torchs_tools_take_it():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.MaxPool2d(2)).eval()
    x = torch.randn(2, 3, 4, 4)
    replay = modflow.trace(model, (1, 3, 8, 8)).graph_module()
    tools = [fx.symbolic_trace, torch.jit.script, saved_and_loaded, lambda m: fx.Interpreter(m).run]
    tools.append(lambda m: torch.compile(m, backend="eager", fullgraph=True))
    for tool in (*tools, lambda m: torch.export.export(m, (x,)).module()):
        assert_close(tool(replay)(x), model(x))
    assert list(modflow.layer_graph(replay, x.shape)) == ["<input:input>", "0", "<output>"]
