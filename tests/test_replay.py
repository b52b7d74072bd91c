"""`graph_module()` gives the model's result or refuses."""

import copy
import functools
import gc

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


calls = []


def test_the_graph_runs_where_it_is_sure_to_be_right():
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


def double_output(module, args, result):
    return result * 2


EDITS = {
    "layer": lambda model: setattr(model, "b", nn.Linear(4, 4)),
    "weight": lambda model: setattr(model, "shift", nn.Parameter(torch.randn(4))),
    "constant": lambda model: setattr(model, "table", torch.randn(4)),
    "number": lambda model: setattr(model, "temperature", 3.0),
    "a layer's number": lambda model: setattr(model.scaled, "scale", 3),
    "hook": lambda model: model.a.register_forward_hook(double_output),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_model_that_was_changed_after_the_trace(edit):
    def body(m, x):
        return m.scaled(m.b(m.a(x) * m.temperature + m.shift)).relu() + m.table

    members = {"shift": nn.Parameter(torch.ones(4)), "table": torch.ones(4), "scaled": Scaled(4, 4)}
    model, x = large(body, temperature=1.0, **members), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE)
    edit(model)
    replay = traced.graph_module()
    assert_close((replay(x), fx.Interpreter(replay).run(x)), (model(x), model(x)))


def test_an_edited_graph_of_a_model_that_was_changed():
    model, x = large(lambda m, x: m.a(x).relu() * m.temperature, temperature=1.0), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE)
    next(node for node in traced.graph.nodes if node.target == "relu").target = "tanh"
    model.a = nn.Linear(4, 4)
    assert_close(traced.graph_module()(x), model.a(x).tanh())
    model.temperature = 2.0
    with pytest.raises(ModflowError, match="no longer gives the traced graph"):
        traced.graph_module()(x)


QUESTIONS = {
    "grad mode": lambda m, x: torch.is_grad_enabled(),
    "inference mode": lambda m, x: torch.is_inference_mode_enabled(),
    "autocast": lambda m, x: torch.is_autocast_enabled("cpu"),
    "contiguity": lambda m, x: (x + 1).is_contiguous(),
    "stride": lambda m, x: x.stride(1) == 1,
    "requires_grad": lambda m, x: x.requires_grad,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_code_that_asks_what_no_op_shows(question, compiled):
    model = large(lambda m, x: m.a(x) if question(m, x) else m.b(x))
    replay = modflow.trace(model, SIZE).graph_module()
    if compiled:
        torch.compiler.reset()
        replay = torch.compile(replay, backend="eager")
    x = torch.randn(SIZE)
    for state in (
        torch.no_grad,
        torch.enable_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
    ):
        for given in (x, x.T.contiguous().T, x.clone().requires_grad_()):
            with state():
                assert_close(replay(given), model(given))


def test_a_weight_that_is_frozen_after_the_trace():
    model = large(lambda m, x: m.a(x) * (2 if m.a.weight.requires_grad else 3))
    replay, x = modflow.trace(model, SIZE).graph_module(), torch.randn(SIZE)
    model.requires_grad_(False)
    with torch.no_grad():
        assert_close(replay(x), model(x))


@pytest.mark.parametrize("path", ["", "1", "2", "2.0"])
def test_a_backward_hook(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Sequential(nn.Linear(4, 4)))
    model.get_submodule(path).register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    x, replay = torch.randn(SIZE, requires_grad=True), modflow.trace(model, SIZE).graph_module()
    assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (replay, model)))


def test_the_mode_of_one_submodule():
    block = Net(
        lambda m, x: m.a(x) * (2 if m.training else 1) * (3 if m.act.training else 1), act=nn.ReLU()
    )
    model, x = large(lambda m, x: m.block(x), block=block), torch.randn(SIZE)
    replay = modflow.trace(model, SIZE).graph_module()
    for training in (True, False):
        replay.block.train(training)
        model.block.train(training)
        assert_close(replay(x), model(x))


def test_a_check_of_a_result_needs_no_model():
    def body(m, x):
        y = m.a(x)
        assert y.isfinite().all()
        return m.b(y)

    model, x = large(body), torch.randn(SIZE)
    replay = saved_and_loaded(modflow.trace(model, SIZE).graph_module())
    assert_close(replay(x), model(x))
    with pytest.raises(ModflowError, match="reads a tensor value that differs"):
        replay(x / 0)


def test_a_state_in_a_closure_and_a_hook_that_collects():
    steps, seen = [], []
    model = large(
        lambda m, x: m.a(x) * m.step(), step=lambda: steps.append(1) or min(len(steps), 3)
    )
    model.a.register_forward_hook(lambda *_: seen.append(1))
    replay, x = modflow.trace(model, SIZE).graph_module(), torch.randn(SIZE)
    assert len(steps) == len(seen) == 1
    with torch.no_grad():
        assert_close([replay(x), replay(x)], [model(x), model(x)])


def test_an_edited_graph_of_a_model_with_a_global_cache():
    table = functools.cache(lambda: torch.arange(4.0).cos())

    class Caching(Net):
        def forward(self, x):
            return self.a(x).relu() + table()

    model, x = Caching(None), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE)
    next(node for node in traced.graph.nodes if node.target == "relu").target = "tanh"
    assert_close(traced.graph_module()(x), model.a(x).tanh() + table())


def test_an_argument_that_is_left_out_shifts_no_other():
    class Optional(Net):
        def forward(self, x, scale=1, shift=0):
            return self.a(x) * scale + shift

    model, x = Optional(None), torch.randn(SIZE)
    replay = modflow.trace(model, input_data=(x, 2, 3)).graph_module()
    assert_close(replay(x, shift=5), model(x, shift=5))


def test_a_train_that_merges_weights_does_not_reach_the_model():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

    model = nn.Sequential(Merging(4, 4)).eval()
    before = model[0].weight.clone()
    assert modflow.trace(model, SIZE).graph_module().train().get_submodule("0").training
    assert torch.equal(model[0].weight, before)


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="needs a newer torch")
def test_exporting_for_another_mode_or_size_warns():
    replay, x = modflow.trace(large(flattened), SIZE).graph_module(), torch.randn(SIZE)
    copy.copy(replay)  # The copy must not take the check with it.
    gc.collect()
    torch.export.export(replay, (x,))
    with pytest.warns(UserWarning, match="an input size differs"):
        torch.export.export(replay, (torch.randn(4, 4),))
    with pytest.warns(UserWarning, match="its mode"):
        torch.export.export(replay.train(), (x,))
    plain = modflow.trace(nn.Sequential(nn.Linear(4, 4)), SIZE).graph_module()
    exported = torch.export.export(plain, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert exported.module()(torch.randn(7, 4)).shape == (7, 4)


def test_a_jagged_input():
    x = torch.nested.nested_tensor([torch.randn(3, 4), torch.randn(5, 4)], layout=torch.jagged)
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
    traced = modflow.trace(model, input_data=x)
    for result in (traced.graph_module(), traced.extract("2")):
        assert_close(result(x).values(), model(x).values())
