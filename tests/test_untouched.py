"""The model, the caller's tensors and the process are as they were."""

import collections
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import modflow
from tests.helpers import SIZE, Net, contents, edges


def meddle(self, x):
    self.calls += 1
    self.history.append(x)
    self.nested["seen"].append(1)
    self.options.step += 1
    self.array += 1
    self.fresh = nn.Linear(1, 1)
    self.register_buffer("late", torch.ones(1))
    self.counter.add_(1)
    self.plain[0] = 5
    self.a.weight.data.mul_(2)
    self.a.bias.data = torch.zeros(4)
    self.b.weight.requires_grad_(False)
    self.b.bias.grad = None
    self.b.register_forward_hook(lambda *given: None)
    self.frozen.train()
    x.mul_(3).unsqueeze_(0)
    random.random(), np.random.rand(), torch.rand(1, generator=self.generator)
    y = self.drop(self.frozen(self.norm(self.a(x[0])))) + self.table(torch.tensor([0, 1]))
    self.ending()
    return self.b(y)


def meddlesome(ending=lambda: None):
    model = Net(
        meddle,
        "ab",
        norm=nn.BatchNorm1d(4),
        frozen=nn.BatchNorm1d(4).eval(),
        drop=nn.Dropout(),
        table=nn.Embedding(2, 4, max_norm=0.1),
        calls=0,
        history=[],
        nested={"seen": []},
        options=SimpleNamespace(step=0),
        array=np.zeros(2),
        plain=torch.zeros(2),
        generator=torch.Generator(torch.get_default_device()),
        ending=ending,
    )
    model.register_buffer("counter", torch.zeros(()))
    model.b(torch.ones(4)).sum().backward()
    return model


def state(model, x):
    tensors = [x, model.plain, *model.parameters(), *model.buffers()]
    return (
        [(id(t), t.tolist(), t.data_ptr(), t.requires_grad, t._version) for t in tensors],
        [None if weight.grad is None else weight.grad.tolist() for weight in model.parameters()],
        [
            {k: (id(v), len(v) if isinstance(v, dict) else 0) for k, v in vars(m).items()}
            for m in model.modules()
        ],
        (
            model.calls,
            len(model.history),
            model.nested["seen"][:],
            model.options.step,
            model.array.tolist(),
        ),
        (torch.get_rng_state().tolist(), model.generator.get_state().tolist()),
        (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        process_state(),
    )


def process_state():
    stacks = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return dict(vars(nn.Module)), stacks, torch.is_grad_enabled()


@pytest.mark.parametrize("mode", ["eval", "train", None])
def test_after_a_trace(mode):
    model, x = meddlesome(), torch.randn(SIZE)
    before = state(model, x)
    graph = modflow.layer_graph(model, input_data=x, mode=mode)
    assert state(model, x) == before
    assert "frozen" in graph
    model(x)
    assert state(model, x) != before


@pytest.mark.parametrize(
    ("thrown", "caught"), [(ValueError, modflow.TraceError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_after_a_failure_or_an_interrupt(thrown, caught):
    def ending():
        raise thrown

    model, x = meddlesome(ending), torch.randn(SIZE)
    before = state(model, x)
    with pytest.raises(caught):
        modflow.layer_graph(model, input_data=x, mode="train")
    assert state(model, x) == before


def test_tensors_inside_the_callers_objects():
    batch = SimpleNamespace(image=torch.ones(SIZE))

    def body(self, x):
        x.image.zero_().add_(2).t_()
        x.extra = 1
        return self.a(x.image.T)

    modflow.layer_graph(Net(body), input_data=batch)
    assert torch.equal(batch.image, torch.ones(SIZE)) and list(vars(batch)) == ["image"]


def test_a_backward_pass_inside_forward_leaves_no_gradients():
    model = Net(lambda m, x: (m.a(x).sum().backward(), m.b(x))[1])
    modflow.layer_graph(model, SIZE)
    assert model.a.weight.grad is None


def test_a_pending_backward_pass_still_runs():
    model = Net(lambda m, x: m.b(m.a(x)))
    loss = model(torch.randn(SIZE)).sum()
    model.body = lambda m, x: m.b.weight.mul_(2) @ x.T
    modflow.layer_graph(model, SIZE)
    loss.backward()
    assert model.a.weight.grad is not None


def test_an_override_of_train_is_followed_and_undone():
    class Merging(Net):
        def train(self, mode=True):
            super().train(mode)
            self.merged = not mode
            self.a.weight.data += 1
            return self

    model = Merging(lambda m, x: m.a(x) if m.merged else m.b(x), merged=False)
    weight = model.a.weight.clone()
    assert edges(modflow.layer_graph(model, SIZE)) == {"x>a", "a>out"}
    assert not model.merged and torch.equal(model.a.weight, weight)


def test_a_training_loop_named_train_is_not_called():
    started = []

    class Trainable(Net):
        def train(self, epochs=1):
            started.append(epochs)

    assert "a" in modflow.layer_graph(Trainable(lambda m, x: m.a(x)), SIZE)
    assert started == []


def test_the_graph_holds_neither_model_nor_tensors():
    data = pickle.dumps(modflow.layer_graph(meddlesome(), SIZE))
    assert b"_rebuild" not in data and b"meddle" not in data


def test_two_threads_trace_while_a_third_trains():
    meeting = threading.Barrier(3, timeout=60)

    def body(self, x):
        y = self.a(x)
        meeting.wait()
        y = self.norm(y + 1)
        meeting.wait()
        return self.b(y)

    models = [Net(body, "ab", norm=nn.BatchNorm1d(4)) for _ in range(3)]
    before = process_state()
    with ThreadPoolExecutor(3) as pool:
        traces = [pool.submit(modflow.layer_graph, model, SIZE) for model in models[:2]]
        output = pool.submit(models[2], torch.randn(SIZE)).result()
    for future in traces:
        assert edges(future.result()) == {"x>a", "a>norm", "norm>b", "b>out"}
    assert output.requires_grad
    assert [int(model.norm.num_batches_tracked) for model in models] == [0, 0, 1]
    assert process_state() == before


@pytest.mark.on_cpu
def test_threads_that_trace_one_model_take_turns():
    model, x = meddlesome(), torch.randn(SIZE)
    before = state(model, x)
    with ThreadPoolExecutor(4) as pool:
        graphs = list(pool.map(lambda _: modflow.layer_graph(model, input_data=x), range(12)))
    assert all(contents(graph) == contents(graphs[0]) for graph in graphs)
    assert state(model, x) == before


def test_a_dict_that_computes_its_items_keeps_what_it_stores():
    class Factories(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    model = Net(lambda m, x: m.factories["act"](m.a(x)), factories=Factories(act=nn.ReLU))
    modflow.layer_graph(model, SIZE)
    assert dict.__getitem__(model.factories, "act") is nn.ReLU
