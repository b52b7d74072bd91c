"""Nothing that is done to a part, a replay or a pruned model reaches the original."""

import copy
import functools
import itertools
import logging
import random
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from tests.helpers import SIZE, Net, large, saved_and_loaded

RESULTS = {
    "part": lambda traced: traced.extract("<output>"),
    "replay": lambda traced: traced.graph_module(),
    "pruned": lambda traced: traced.prune(keep={}),
}
each_result = pytest.mark.parametrize("make", RESULTS.values(), ids=RESULTS)
sharing_results = pytest.mark.parametrize("make", [RESULTS["part"], RESULTS["replay"]])


def chain(m, x):
    return m.c(m.b(m.a(x)))


class Helper:
    def __init__(self):
        self.lock, self.log, self.items = threading.Lock(), logging.getLogger("helper"), {}


class Slotted:
    __slots__ = ("items",)

    def __init__(self):
        self.items = {}


class AttributeDict(dict):  # `deepcopy` fails on this, with a KeyError
    __getattr__ = dict.__getitem__


def in_a_closure():
    items = {}
    return lambda: items


def in_a_default():
    return lambda items={}: items


# Each makes an attribute, and says how to get a dict out of it.
STORES = {
    "namespace": (lambda: types.SimpleNamespace(items={}), lambda store: store.items),
    "object with a lock": (Helper, lambda store: store.items),
    "slots": (Slotted, lambda store: store.items),
    "defaultdict": (lambda: defaultdict(dict), lambda store: store[0]),
    "deque": (lambda: deque([{}], maxlen=1), lambda store: store[0]),
    "attribute dict": (lambda: AttributeDict(inner={}), lambda store: store.inner),
    "tuple": (lambda: (1, {}), lambda store: store[1]),
    "closure": (in_a_closure, lambda store: store()),
    "default": (in_a_default, lambda store: store()),
    "partial": (lambda: functools.partial(lambda items: items, {}), lambda store: store()),
    "bound method": (lambda: [{}].__getitem__, lambda store: store(0)),
    "lru_cache": (lambda: functools.cache(in_a_closure()), lambda store: store()),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
@each_result
def test_a_cache_is_the_results_own(store, make):
    build, open_ = store

    def body(m, x):
        cache = open_(m.store)
        if "table" not in cache:
            cache["table"] = m.angles.cos()
        return m.b(m.a(x) + cache["table"])

    model, x = large(body, angles=nn.Buffer(torch.rand(4)), store=build()), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE)
    made = make(traced).double()
    open_(model.store).clear()
    traced.extract("a")(x)
    result = made(x.double())
    assert not open_(model.store)
    assert_close(result.float(), model(x))


def through(route):
    """A model that reaches its own gate by a route other than an attribute."""
    model = large(lambda m, x: m.b(m.step(m.a(x))), gate=nn.Parameter(torch.randn(4)))
    model.step = route(model)
    return model


def by_a_global(model):
    space = {"net": model}
    exec("def step(y):\n    return y * net.gate", space)
    return space["step"]


class Calling:
    def __init__(self, gate):
        self.gate = gate

    def scale(self, y):
        return y * self.gate


ROUTES = {
    "closure": lambda model: (lambda gate: lambda y: y * gate)(model.gate),
    "default": lambda model: lambda y, gate=model.gate: y * gate,
    "keyword default": lambda model: lambda y, *, net=model: y * net.gate,
    "partial": lambda model: functools.partial(torch.mul, other=model.gate),
    "method of a helper": lambda model: Calling(model.gate).scale,
    "weak reference": lambda model: lambda y, ref=weakref.ref(model): y * ref().gate,  # noqa: B008
    "weak proxy": lambda model: lambda y, net=weakref.proxy(model): y * net.gate,  # noqa: B008
    "global": by_a_global,
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@each_result
def test_training_a_converted_result_does_not_train_the_model(route, make):
    model, x = through(route), torch.randn(SIZE)
    result = make(modflow.trace(model, SIZE)).double()
    (y := result(x.double())).sum().backward()
    assert_close(y.float(), model(x))
    assert result.gate.grad is not None
    assert {(each.dtype, each.grad) for each in model.parameters()} == {(torch.float32, None)}


@sharing_results
def test_converting_a_submodule_or_a_result_of_a_pass(make):
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4))
    model = large(lambda m, x: m.block(m.a(x))[0], block=block)
    result = make(modflow.trace(model, SIZE))
    assert result.a.weight is model.a.weight and result.float().a.weight is model.a.weight
    result.block.double()
    result.a.to("meta")
    if isinstance(result, fx.GraphModule):
        other = make(modflow.trace(model, SIZE))
        fx.GraphModule(other, other.graph).half()
    assert {each.dtype for each in result.block.parameters()} == {torch.float64}
    assert {(each.dtype, each.is_meta) for each in model.parameters()} == {(torch.float32, False)}


@sharing_results
def test_tied_weights_stay_tied_when_converted(make):
    model = large(chain)
    model.c.weight = model.a.weight
    result = make(modflow.trace(model, SIZE)).double()
    assert result.c.weight is result.a.weight is not model.a.weight


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_a_clone_converts_its_own_layers(clone):
    part = modflow.trace(nn.Sequential(nn.Linear(4, 4)), SIZE).extract("0")
    layer = clone(part.get_submodule("0"))
    weight = layer.weight
    assert layer.double().weight is weight and weight.dtype is torch.float64
    assert part.get_submodule("0").weight.dtype is torch.float32


@each_result
def test_removing_a_parametrization(make):
    model, x = large(chain), torch.randn(SIZE)
    parametrizations.weight_norm(model.b)
    expected, result = model(x), make(modflow.trace(model, SIZE))
    parametrize.remove_parametrizations(result.b, "weight")
    assert_close((model(x), result(x)), (expected, expected))


@each_result
def test_a_plain_tensor_that_forward_writes_to(make):
    model = large(lambda m, x: m.a(x) * m.steps.add_(1), steps=torch.zeros(()))
    result, x = make(modflow.trace(model, SIZE)), torch.randn(SIZE)
    assert_close((result(x), result(x)), (model.a(x), model.a(x) * 2))
    assert model.steps == 0


def test_editing_a_graph_module_inside_a_result():
    inner = fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4)))
    model, x = large(lambda m, x: m.inner(x), inner=inner), torch.randn(SIZE)
    expected, pruned = model(x), modflow.trace(model, SIZE).prune(keep={})
    assert_close(pruned(x), expected)
    first, _, output = pruned.inner.graph.nodes
    output.args = (first,)
    pruned.inner.recompile()
    assert_close((model(x), pruned(x)), (expected, x))


UNSET = object()


class Marker:
    pass


MARKER = Marker()


@each_result
def test_markers_keep_their_identity(make):
    def body(m, x):
        return m.a(x) if m.first is UNSET and m.second is MARKER else m.b(x)

    model, x = large(body, first=UNSET, second=MARKER), torch.randn(3, 4)
    assert_close(make(modflow.trace(model, SIZE)).train()(x), model.a(x))


@each_result
def test_what_leads_to_the_model_and_cannot_be_copied_is_refused(make):
    model = large(chain, counter=(n for n in range(3)))
    make(modflow.trace(model, SIZE))
    model.layers = (layer for layer in [model.a, model.b])
    with pytest.raises(ModflowError, match="holds a generator that refers back"):
        make(modflow.trace(model, SIZE))


def averaging(m, x):
    y = m.a(x)
    m.mean = 0.5 * m.mean + y.detach().mean(0)
    return m.b(y - m.mean)


@sharing_results
def test_a_buffer_that_forward_assigns_is_shared(make):
    model = large(averaging, mean=nn.Buffer(torch.zeros(4)))
    twin, result = copy.deepcopy(model), make(modflow.trace(model, SIZE))
    for runner in (result, result, model, result):
        x = torch.randn(SIZE)
        assert_close(runner(x), twin(x))
        assert_close(model.mean, twin.mean)
    modflow.layer_graph(result, SIZE, run="real")
    result.double()(x.double())
    assert_close(model.mean, twin.mean)


def interrupted(work, at):
    """Raise Ctrl-C at the nth event in torch's grad mode code. Returns whether there was one."""
    count = 0

    def watch(frame, event, arg):
        nonlocal count
        if not frame.f_code.co_filename.endswith("grad_mode.py"):
            return None
        count += 1
        if count == at:
            raise KeyboardInterrupt
        return watch

    sys.settrace(watch)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("action", ["extract", "graph_module", "train"])
def test_ctrl_c_leaves_gradients_on(action):
    traced = modflow.trace(Net(chain), SIZE)
    part = traced.extract("b")
    work = {
        "extract": lambda: traced.extract("b"),
        "graph_module": traced.graph_module,
        "train": lambda: part.train(not part.training),
    }[action]
    at = 1
    while interrupted(work, at):
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled(), at
        at += 1
    assert at > 10


class CopiesItself:
    def __init__(self, step):
        self.step = step

    def __deepcopy__(self, memo):
        return CopiesItself(copy.deepcopy(self.step, memo))


def test_a_closure_inside_an_object_that_copies_itself():
    model = through(lambda model: lambda y: model.holder.step(y))
    model.holder = CopiesItself(ROUTES["closure"](model))
    modflow.trace(model, SIZE).prune(keep={})(torch.randn(SIZE)).sum().backward()
    assert model.gate.grad is None


def test_converting_writes_to_no_global_of_the_users():
    space = {"other": None}
    exec("def make(gate):\n    return lambda y, gate=gate: y * gate if other is None else y", space)
    model = through(lambda model: space["make"](model.gate))
    part = modflow.trace(model, SIZE).extract("b")
    space["other"] = model.gate
    part.double()
    assert space["other"] is model.gate


@each_result
def test_keys_that_hash_by_their_contents(make):
    def body(m, x):
        return m.a(x) * m.scales[Path("a"), m.a] * (Path("b") in m.known)

    model, x = large(body, known=frozenset([Path("b")])), torch.randn(SIZE)
    model.scales = {(Path("a"), model.a): 2}
    assert_close(make(modflow.trace(model, SIZE)).train()(x), model(x))


@each_result
def test_a_global_generator_still_follows_its_seed(make):
    model = large(
        lambda m, x: m.a(x) * m.draw() + m.other(), draw=np.random.rand, other=random.random
    )
    result, x, results = make(modflow.trace(model, SIZE)), torch.randn(SIZE), []
    for each in (result, model):
        np.random.seed(0)
        random.seed(0)
        results.append(each(x))
    assert_close(*results)


@sharing_results
def test_a_converted_norm_counts_its_own_batches(make):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    make(modflow.trace(model, SIZE, mode="train")).double()(torch.randn(SIZE).double())
    assert model[1].num_batches_tracked == 0


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@sharing_results
def test_removing_a_parametrization_leaves_the_models(make):
    model, x = Net(chain).eval(), torch.randn(SIZE)
    parametrize.register_parametrization(model.b, "weight", Doubled())
    expected, result = model(x), make(modflow.trace(model, SIZE))
    assert_close(result(x), expected)
    assert result.b.parametrizations.weight.original is model.b.parametrizations.weight.original
    parametrize.remove_parametrizations(result.b, "weight")
    assert_close((model(x), result(x), copy.deepcopy(result)(x)), (expected,) * 3)


@sharing_results
def test_converting_without_recursion_leaves_the_children(make):
    model = Net(chain)
    result = make(modflow.trace(model, SIZE)).to_empty(device="meta", recurse=False)
    assert result.a.weight is model.a.weight


@pytest.mark.parametrize("make_steps", [itertools.count, lambda: itertools.cycle([0, 1, 2, 3, 4])])
@each_result
def test_an_iterator_is_not_advanced(make, make_steps):
    model = Net(lambda m, x: chain(m, x) + next(m.steps), steps=make_steps())
    result, x = make(modflow.trace(model, SIZE)), torch.randn(SIZE)
    for step in range(3):
        assert_close((model(x), result(x)), (chain(model, x) + step,) * 2)


@sharing_results
def test_removing_a_mask_leaves_the_models_raw_weight(make):
    model, x = Net(chain).eval(), torch.randn(SIZE)
    prune.l1_unstructured(model.b, "weight", 0.5)
    result = make(modflow.trace(model, SIZE))
    prune.remove(result.b, "weight")
    assert model.b.weight_orig.all() and not result.b.weight.all()
    assert_close(result(x), model(x))


def test_a_train_method_of_its_own_keeps_a_norm_frozen():
    class Frozen(Net):
        def train(self, flag=True):
            super().train(flag).norm.eval()
            return self

    model = Frozen(lambda m, x: m.norm(m.a(x)), norm=nn.BatchNorm1d(4))
    assert not modflow.trace(model, SIZE, mode="train").extract("norm").norm.training
