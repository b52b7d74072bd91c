"""The runs that make a standalone part leave nothing behind in the objects outside the model."""

import contextlib
import math
import queue
import random
import threading
import weakref
from argparse import Namespace
from collections import deque, namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import modflow
from tests.helpers import large
from tests.test_standalone import TOKENS, between, standalone
from tests.test_standalone_tails import arguments_of


class Box:
    def __init__(self, item):
        self.item = item


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


class Registry(dict):
    pass


class History(list):
    total = 0

    def add(self):
        self.total += 1


def with_attribute(item):
    def function():
        pass

    function.item = item
    return function


Pair = namedtuple("Pair", "item other")

HOLDERS = {  # Each puts an item into a holder, and takes it out.
    "a list": (lambda x: [x], lambda x: x[0]),
    "a tuple": (lambda x: (x, 0), lambda x: x[0]),
    "a named tuple": (lambda x: Pair(x, 0), lambda x: x.item),
    "a deque": (lambda x: deque([x]), lambda x: x[0]),
    "a dict's subclass": (lambda x: Registry(key=x), lambda x: x["key"]),
    "an object": (Box, lambda x: x.item),
    "slots": (Slotted, lambda x: x.item),
    "a namespace": (lambda x: Namespace(item=x), lambda x: x.item),
    "a class": (lambda x: type("Holder", (), {"item": x}), lambda x: x.item),
    "a closure": (lambda x: lambda: x, lambda x: x()),
    "an object's class": (lambda x: type("Holder", (), {"item": x})(), lambda x: x.item),
    "a nested class": (
        lambda x: type("Outer", (), {"Inner": type("Inner", (), {"item": x})}),
        lambda x: x.Inner.item,
    ),
    "a decorated function": (lambda x: torch.no_grad()(lambda: x), lambda x: x()),
    "a function's attribute": (with_attribute, lambda x: x.item),
    "a keyword's default": (lambda x: lambda *, item=x: item, lambda x: x()),
    "nested holders": (lambda x: Box(((Box([x]),), 0)), lambda x: x.item[0][0].item[0]),
}
STATE = {  # Each makes some state, changes it, and reads it.
    "a module": (
        lambda: nn.BatchNorm1d(4, device="cpu"),
        lambda norm: norm(torch.ones(2, 4, device="cpu")),
        lambda norm: (norm.num_batches_tracked.item(), norm.running_mean.tolist()),
    ),
    "a tensor": (lambda: torch.zeros(1), lambda x: x.add_(1), torch.Tensor.item),
    "an array": (lambda: np.zeros(1), lambda x: np.add(x, 1, out=x), np.ndarray.item),
    "a list": (list, lambda x: x.append(1), len),
    "a meter": (lambda: Box(0), lambda x: setattr(x, "item", x.item + 1), lambda x: x.item),
    "a list's attribute": (History, History.add, lambda x: x.total),
    "a generator": (random.Random, random.Random.random, random.Random.getstate),
}


def calling(effect):
    """Return a model whose first layer calls `effect(x)`. Its copies share the layer's class."""

    class Calling(nn.Module):
        def forward(self, x):
            effect(x)
            return x + 1

    return large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Calling())


def assert_is_spared(model, read, inputs=None):
    traced = modflow.trace(model, TOKENS, run="real")
    before = read()
    traced.extract("c", inputs, standalone=True)
    assert read() == before
    model(torch.ones(TOKENS))
    assert read() != before


@pytest.mark.parametrize("put, take", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("make, change, read", STATE.values(), ids=STATE)
def test_state_inside_an_outside_object_is_put_back(put, take, make, change, read):
    holder = put(make())
    assert_is_spared(calling(lambda x: change(take(holder))), lambda: read(take(holder)))


@pytest.mark.parametrize("make, change, read", STATE.values(), ids=STATE)
def test_state_inside_an_outside_object_is_put_back_after_a_tails_probes(make, change, read):
    holder = Box([make()])
    assert_is_spared(calling(lambda x: change(holder.item[0])), lambda: read(holder.item[0]), "b")


def test_a_store_of_an_outside_modules_code_is_put_back():
    calls = []
    teachers = [calling(lambda x: calls.append(1))]
    assert_is_spared(calling(lambda x: teachers[0](x)), lambda: len(calls))


def test_a_decorated_method_is_searched():
    calls = []

    class Observer:
        @torch.no_grad()
        def update(self):
            calls.append(1)

    observer = Observer()
    assert_is_spared(calling(lambda x: observer.update()), lambda: len(calls))


def test_a_flag_that_the_models_own_train_method_sets_is_put_back():
    flags = {}

    class Flagging(nn.Identity):
        def train(self, mode=True):
            flags["training"] = mode
            return super().train(mode)

    traced = modflow.trace(model := large(lambda m, x: m.c(m.k(x)), k=Flagging()), TOKENS)
    model.train()
    traced.extract("c", standalone=True)
    assert flags["training"]


def test_a_list_behind_its_bound_method_is_put_back():
    log = (calls := []).append
    assert_is_spared(calling(lambda x: log(1)), lambda: len(calls))


def test_weak_references_are_followed_and_may_be_dead():
    calls = deque()
    references = [weakref.proxy(calls), weakref.proxy(Box(0))]
    take = references.__getitem__
    assert_is_spared(calling(lambda x: take(0).append(1)), lambda: len(calls))


def test_a_dead_proxy_in_an_attribute_is_no_obstacle():
    model, x = calling(lambda x: None), torch.randn(3, 5, 4)
    vars(model)["trainer"] = weakref.proxy(Box(0))
    assert_close(standalone(model)(x), model(x))


def test_a_class_that_refers_to_the_original_model_is_refused_and_changes_nothing():
    model = calling(lambda x: setattr(model, "calls", model.calls + 1))
    model.calls = 0
    traced = modflow.trace(model, TOKENS)
    with pytest.raises(modflow.ModflowError, match="gets at the original model"):
        traced.extract("c", standalone=True)
    assert model.calls == 0


@pytest.fixture
def hidden(monkeypatch):
    """A function that returns a dict in a standard module, which modflow does not search."""
    monkeypatch.setattr(math, "kept", {}, raising=False)
    return lambda: math.kept


KEEPERS = HOLDERS | {
    "a dict": (lambda x: {"size": x}, lambda x: x["size"]),
    "a simple namespace": (lambda x: SimpleNamespace(item=x), lambda x: x.item),
    "a slice": (lambda x: (slice(x),), lambda x: x[0].stop),
    "a shape": (lambda x: [torch.Size([x])], lambda x: x[0][0]),
}


@pytest.mark.parametrize("put, take", KEEPERS.values(), ids=KEEPERS)
def test_a_size_that_a_missed_cache_keeps_from_a_scout_becomes_an_int(hidden, put, take):
    def reshape(x):
        x.reshape(take(hidden().setdefault(len(x), put(x.size(0)))), -1)

    model = calling(reshape)
    standalone(model, "c", "b")
    assert {type(take(each)) for each in hidden().values()} == {int}
    assert max(hidden()) > TOKENS[0]
    assert model(torch.ones(max(hidden()), 6, 4)).shape[0] == max(hidden())


def test_a_size_that_the_code_around_the_cut_keeps_becomes_an_int(hidden):
    def body(m, x):
        hidden().setdefault("sizes", []).append(Pair(x.shape, x.size(1) / 2))
        return m.c(m.b(x))

    standalone(large(body))
    assert {(type(shape[0]), type(half)) for shape, half in hidden()["sizes"]} == {(int, float)}


def test_a_size_that_cannot_be_replaced_causes_a_warning_and_a_tail_that_takes_the_input(hidden):
    model = calling(lambda x: hidden().update({len(hidden()): partial(max, x.size(1))}))
    with pytest.warns(UserWarning, match="cannot put a plain number"):
        tail = standalone(model, "c", "b")
    assert arguments_of(tail) == ["b", "x"]


def test_a_size_that_cannot_be_replaced_is_no_obstacle_in_a_store_that_is_put_back():
    later, x = [], torch.randn(3, 5, 4)
    model = calling(lambda x: later.append(partial(max, x.size(1))))
    assert_close(standalone(model, "c", "b")(model.b(x + 1)), model(x))


def test_a_size_that_cannot_be_replaced_causes_a_warning_after_a_refusal_too(hidden):
    def body(m, x):
        hidden()[len(hidden())] = partial(max, x.size(1))
        return m.c(sum(x[:, at] for at in range(x.size(1))))

    with pytest.warns(UserWarning, match="plain number"), pytest.raises(modflow.ModflowError):
        standalone(large(body))


def test_a_part_follows_divmod_and_the_complement_of_a_size():
    model = large(lambda m, x: m.c(m.b(x) * divmod(100, x.size(1))[0] * ~x.size(1)))
    assert_close(standalone(model)(x := torch.randn(3, 9, 4)), model(x))


class Logger(threading.Thread):
    """Appends to a list when it is asked to."""

    def __init__(self, items):
        super().__init__(name="logger")
        self.items, self.requests = items, queue.Queue()

    def run(self):
        while self.requests.get():
            self.items.append("logged")
            self.requests.task_done()


@pytest.mark.parametrize("is_shared", [False, True])
def test_undoing_another_threads_writes_gives_a_warning(is_shared):
    model, seen = between(lambda m, y: y), []
    traced, thread = modflow.trace(model, TOKENS), Logger(seen if is_shared else [])
    requests = thread.requests

    def hook(*_):
        seen.append(1)
        requests.put(True)
        requests.join()

    model.a.register_forward_hook(hook)
    thread.start()
    try:
        expected = pytest.warns(UserWarning, match="The thread 'logger' uses a list")
        with expected if is_shared else contextlib.nullcontext():
            traced.extract("c", standalone=True)
    finally:
        requests.put(False)
        thread.join()
    assert seen == [] and bool(thread.items) != is_shared
