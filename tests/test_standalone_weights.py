"""A standalone part leaves the model's weights alone, and has each one that its code may use."""

import copy
import ctypes
import dataclasses
import functools
import gc
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from modflow.tracing.modules import snapshot
from tests.helpers import Net, cases, large
from tests.test_standalone import TOKENS, between, standalone

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


@torch.library.custom_op("modflow_tests::shrink_unannounced", mutates_args=())
def shrink_unannounced(weight: torch.Tensor) -> torch.Tensor:
    weight.numpy(force=True)[...] *= 0.5
    return torch.ones(1)


def shrink(weight: torch.Tensor):
    weight.detach().mul_(0.5)


def backward_pass(weight):
    with torch.enable_grad():
        weight.sum().backward()


WRITES = {
    "max_norm": lambda w: F.embedding(torch.tensor([0]), w, max_norm=0.01),
    "a bag's max_norm": lambda w: F.embedding_bag(torch.tensor([[0]]), w, max_norm=0.01),
    "batch norm": lambda w: F.batch_norm(torch.ones(3, 4), w.data[0], w.data[1], training=True),
    "instance norm": lambda w: F.instance_norm(torch.ones(3, 4, 5), w.data[0], w.data[1]),
    "a custom op": lambda w: shrink_unannounced(w.data),
    "TorchScript": lambda w: torch.jit.script(shrink)(w),
    "numpy": lambda w: w.detach().numpy().fill(0),
    "asarray": lambda w: np.asarray(w.data).fill(0),
    "a pointer": lambda w: ctypes.memset(w.data_ptr(), 0, 4),
    "its storage": lambda w: w.untyped_storage().fill_(0),
    "another gradient": lambda w: setattr(w, "grad", None),
    "its gradient": lambda w: w.grad is None or w.grad.zero_(),
    "backward": backward_pass,
    "a hook": lambda w: w.register_hook(lambda gradient: 2 * gradient),
}


class Writer(nn.Module):
    def __init__(self, write, *, only_in_training=False):
        super().__init__()
        self.write, self.only_in_training = write, only_in_training
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.weight.grad = torch.ones(4, 4)

    def forward(self, x):
        if self.training or not self.only_in_training:
            self.write(self.weight)
        return x @ self.weight


def state_of(weight):
    hooks = len(weight._backward_hooks or ())
    return weight.tolist(), weight._version, weight.grad.tolist(), hooks


@pytest.mark.parametrize("only_in_training", [False, True])
@pytest.mark.parametrize("cut", [None, "a"])
@pytest.mark.parametrize("write", cases(WRITES, on_cpu=["numpy", "asarray", "a pointer"]))
def test_a_write_to_a_weight_is_undone(write, cut, only_in_training):
    writer = Writer(write, only_in_training=only_in_training)
    before = state_of(writer.weight)
    part = standalone(between(lambda m, y: m.writer(y), writer=writer), inputs=cut)
    assert state_of(writer.weight) == before
    assert torch.equal(part.writer.weight, writer.weight)


@pytest.mark.parametrize("written", [0, 11])
@pytest.mark.on_cpu
def test_a_write_through_the_pointer_of_a_large_weight_is_undone(written, monkeypatch):
    monkeypatch.setattr(snapshot, "_RECENT_BYTES", 0)
    weights = nn.ParameterList(torch.ones(600, 600) for _ in range(12))

    def write(m, y):
        for at, weight in enumerate(m.weights):
            address = weight.data_ptr()
            if at == written:
                ctypes.memset(address, 0, 4)
        return y

    model = between(lambda m, y: m.writer(y), writer=Net(write, "", weights=weights))
    modflow.trace(model, TOKENS, run="real").extract("c", standalone=True)
    assert all(each.min() == 1 for each in weights)


def test_the_copies_of_large_weights_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(snapshot, "_RECENT_BYTES", 0)
    weights, counts = nn.ParameterList(torch.ones(601, 601) for _ in range(20)), []

    def point(m, x):
        assert all(each.data_ptr() for each in m.weights)
        with torch._C.DisableTorchFunction():
            plain = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            counts.append(sum(each.shape == (601, 601) for each in plain))
        return m.a(x)

    modflow.trace(Net(point, weights=weights), TOKENS, run="real")
    assert max(counts) == 8


class Tagged(nn.Parameter):
    pass


class NeedsATag(nn.Parameter):
    """`deepcopy` cannot make one."""

    def __new__(cls, data, *, tag):
        return super().__new__(cls, data)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "kind",
    [Tagged, functools.partial(NeedsATag, tag=1), lambda x: nn.Buffer(x.as_subclass(Marked))],
)
def test_a_write_to_a_tensor_subclass_is_undone(kind):
    writer = Writer(shrink, only_in_training=True)
    del writer.weight
    writer.weight = kind(torch.ones(4, 4))
    part = standalone(between(lambda m, y: m.writer(y), writer=writer))
    part.train()(torch.randn(TOKENS))
    assert type(part.writer.weight) is type(writer.weight)
    assert writer.weight.tolist() == torch.ones(4, 4).tolist()


@pytest.mark.on_cpu
def test_pruning_gives_no_kernel_the_originals_address():
    writer = Writer(WRITES["a pointer"])
    model = nn.Sequential(nn.Linear(4, 4), writer, nn.Linear(4, 4), nn.Linear(4, 2))
    before = state_of(writer.weight)
    modflow.trace(model, (2, 4)).prune(ratio=0.5)
    assert state_of(writer.weight) == before


COMPILERS = {
    "script": torch.jit.script,
    "trace": lambda block: torch.jit.trace(block, torch.randn(TOKENS)),
}


@pytest.mark.parametrize("compiled", COMPILERS.values(), ids=COMPILERS)
def test_a_scripted_submodule_keeps_its_mode_and_gets_its_own_gradients(compiled):
    block = compiled(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(6), nn.Dropout()).eval())
    model, x = between(lambda m, y: m.block(y), block=block), torch.randn(3, 6, 4)
    part = standalone(model)
    assert not any(each.training for each in part.modules())
    assert_close(part(x), model(x))
    part.train()(x).sum().backward()
    assert all(each.grad is not None for each in part.parameters())
    assert all(each.grad is None for each in model.parameters())


def test_a_pruned_models_scripted_submodule_gets_its_own_gradients():
    layers = nn.Linear(4, 8), nn.Linear(8, 4), torch.jit.script(nn.Linear(4, 2))
    model = nn.Sequential(*layers)
    pruned = modflow.trace(model, (2, 4)).prune(ratio=0.5)
    pruned(torch.randn(2, 4)).sum().backward()
    assert all(each.grad is not None for each in pruned.parameters())
    assert all(each.grad is None for each in model.parameters())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.sizes = 0, [0]
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.sizes.append(x.size(0))
        self.total = self.total + 1
        return x * self.calls


def test_a_scripted_modules_attributes_are_restored():
    model = between(lambda m, y: m.counting(y), counting=torch.jit.script(Counting()))
    part = standalone(model)
    for each in (model.counting, part.counting):
        assert (each.calls, list(each.sizes), each.total.item()) == (0, [0], 0)


SAVES_A_SCRIPT_CLASS = """
import sys, torch

@torch.jit.script
class Gain:
    def __init__(self, value: float):
        self.value = value

class Scaled(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight * self.gain.value

module = Scaled(4, 4)
module.gain = Gain(2.0)
torch.jit.script(module).save(sys.argv[1])
"""


def test_a_loaded_module_whose_script_class_is_not_defined(tmp_path):
    (script := tmp_path / "save.py").write_text(SAVES_A_SCRIPT_CLASS)
    subprocess.run([sys.executable, script, tmp_path / "module.pt"], check=True)
    loaded = torch.jit.load(tmp_path / "module.pt", torch.get_default_device())
    model, x = between(lambda m, y: m.loaded(y), loaded=loaded).train(), torch.randn(3, 5, 4)
    part = standalone(model)
    assert loaded.training and not part.loaded.training
    assert_close(part(x), model(x))


@pytest.mark.parametrize("whole", [False, True])
def test_nothing_is_compiled(whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    plain = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU())).eval()
    model, x = copy.deepcopy(plain), torch.randn(3, 5, 4)
    if whole:
        model = torch.compile(model, backend=backend)
    else:
        model[1] = torch.compile(model[1], backend=backend)
    part = modflow.trace(model, TOKENS).extract("<output>", standalone=True)
    assert graphs == []
    with torch.no_grad():
        assert_close(part(x), plain(x))


def with_bias(method):
    @functools.wraps(method)
    def wrapper(self, y):
        return method(self, y) + getattr(self, "bias", 0)

    return wrapper


class WithHelper(nn.Module):
    """Its subclasses have a helper that does something only for a long input."""

    def __init__(self):
        super().__init__()
        self.a, self.c, self.ballast = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(600, 600)
        self.down, self.drop = nn.Linear(4, 4), nn.Dropout()
        self.extra = nn.ModuleList([nn.Linear(4, 4)])
        self.bias, self.plain = nn.Parameter(torch.randn(4)), torch.randn(4)
        self.register_buffer("table", torch.randn(4))
        self.config, self.name = SimpleNamespace(gain=3), "bias"
        self.layers, self.tensors, self.bound = [self.drop], {"table": self.table}, self.shifted
        self.register_parameter("unset", None)

    @with_bias
    def decorated(self, y):
        return y

    @torch.enable_grad()
    def with_gradients(self, y):
        return y * self.gain

    @property
    def offset(self):
        return self.bias

    @property
    def gain(self):
        return self.config.gain

    def shifted(self, y):
        return y + self.table

    def scaled(self, y):
        return y * self.gain

    def forward(self, x):
        return self.c(self.helper(self.a(x)))

    def helper(self, y):
        return self.if_long(y) if y.size(1) > 100 else y


def shifted_by(module, y):
    return y + module.bias


def with_helper(if_long):
    return type("Model", (WithHelper,), {"if_long": if_long})().eval()


NEEDS_WEIGHTS = {
    "a submodule": lambda m, y: m.down(y),
    "one that the part holds": lambda m, y: m.c(y),
    "a dropout": lambda m, y: m.drop(y),
    "a submodule's mode": lambda m, y: y * m.drop.training,
    "a submodule's weight": lambda m, y: y + m.down.bias,
    "a submodule's forward": lambda m, y: m.down.forward(y),
    "a list": lambda m, y: sum(each(y) for each in m.extra),
    "getattr": lambda m, y: y + getattr(m, "bias", 0),
    "a computed name": lambda m, y: y + getattr(m, m.name, 0),
    "a name from a constant": lambda m, y: y + getattr(m, "BIAS".lower(), 0),
    "hasattr": lambda m, y: y + hasattr(m, "table"),
    "a plain tensor": lambda m, y: y + m.plain,
    "parameters": lambda m, y: y + len(list(m.parameters())),
    "vars": lambda m, y: y + vars(m).get("plain", 0),
    "a property": lambda m, y: y + m.offset,
    "a method": lambda m, y: m.shifted(y),
    "a function": lambda m, y: shifted_by(m, y),
    "a plain list of modules": lambda m, y: m.layers[0](y),
    "a dict of buffers": lambda m, y: y + m.tensors["table"],
    "a stored method": lambda m, y: m.bound(y),
    "a decorator": lambda m, y: m.decorated(y),
    "a closure": lambda m, y: (lambda: y + m.bias)(),
}


@pytest.mark.parametrize("if_long", NEEDS_WEIGHTS.values(), ids=NEEDS_WEIGHTS)
def test_a_helper_that_may_use_weights_asserts_its_branch(if_long):
    model, x = with_helper(if_long), torch.randn(3, 9, 4)
    part = standalone(model)
    assert_close(part(x), model(x))
    with pytest.raises(AssertionError, match="depends on a size"):
        part(torch.randn(2, 200, 4))


NEEDS_SETTINGS = {
    "a config": lambda m, y: y * m.config.gain,
    "a submodule's setting": lambda m, y: y * m.down.in_features,
    "getattr": lambda m, y: y * getattr(m, "missing", 2),
    "a parameter that is None": lambda m, y: y * (2 + (m.unset is None)),
    "one of torch's decorators": lambda m, y: m.with_gradients(y),
    "its mode": lambda m, y: y * (2 + m.training),
    "a method and a property": lambda m, y: m.scaled(y),
    "a closure": lambda m, y: sum(y * m.gain for _ in range(2)),
}


@pytest.mark.parametrize("if_long", NEEDS_SETTINGS.values(), ids=NEEDS_SETTINGS)
def test_a_helper_that_reads_only_settings_follows_every_branch(if_long):
    model, x = with_helper(if_long), torch.randn(2, 200, 4)
    part = standalone(model)
    for training in (False, True):
        assert_close(part.train(training)(x), model.train(training)(x))


class TakesItsParent(nn.Module):
    def forward(self, y, parent):
        return y + getattr(parent, "shift", 0) if y.size(1) > 100 else y


class ReadsItsParent(nn.Module):
    def forward(self, y, parent):
        return y * parent.gain if y.size(1) > 100 else y


def test_a_submodule_that_is_passed_its_parent():
    members = {"shift": nn.Parameter(torch.ones(4)), "gain": 3}
    model = between(lambda m, y: m.child(y, m), child=ReadsItsParent(), **members)
    x = torch.randn(2, 200, 4)
    assert_close(standalone(model)(x), model(x))
    model.child = TakesItsParent()
    with pytest.raises(ModflowError, match="passes the enclosing Net to child, which may use"):
        standalone(model)


@dataclasses.dataclass
class Context:
    owner: nn.Module


def shifted_if_long(y, context):
    return y + getattr(context.owner, "shift", 0) if y.size(1) > 100 else y


@pytest.mark.parametrize("kind", [Context, SimpleNamespace])
def test_a_helper_that_gets_the_module_inside_an_object_asserts_its_branch(kind):
    shift = nn.Parameter(torch.ones(4))
    model = between(lambda m, y: shifted_if_long(y, kind(owner=m)), shift=shift)
    part, x = standalone(model), torch.randn(3, 9, 4)
    assert_close(part(x), model(x))
    with pytest.raises(AssertionError, match="depends on a size"):
        part(torch.randn(2, 200, 4))


def test_a_skip_that_no_layer_returns_is_not_called_by_a_layers_name():
    def body(m, x):
        both = m.a(x) + m.b(x)
        return m.d(m.c(both) + both)

    with pytest.raises(ModflowError, match="also needs a tensor that Net computes after 'b'"):
        modflow.trace(large(body, "abcd"), TOKENS).extract("d", inputs="c")


def test_a_skipped_kernel_gets_an_address_that_stays_valid():
    def kernel(m, x):
        addresses = [each.data_ptr() for each in m.weights]
        assert len(set(addresses)) == len(addresses)  # Freed memory would be handed out again.
        return x + sum(m.weights)[:4]

    weights = nn.ParameterList(torch.ones(2**16) for _ in range(50))
    model = large(lambda m, x: m.c(m.first(x)), first=Net(kernel, weights=weights))
    y = torch.randn(TOKENS)
    assert_close(modflow.trace(model, TOKENS).extract("c", inputs="first")(y), model.c(y))
