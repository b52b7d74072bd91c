"""A standalone part has no hidden copy of the model, and never uses the model itself."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modflow import ModflowError
from tests.helpers import Net, saved_and_loaded
from tests.test_standalone import between, standalone

pytestmark = pytest.mark.filterwarnings("ignore:Modules or weights that this part does not hold")
MODEL = WEIGHT = VIEWS = None  # Tests set these, as a notebook has its model in a global.


def shifted_if_long(y, owner):
    return y + getattr(owner, "shift", 0) * (1 + owner.training) if y.size(1) > 100 else y


def through(y, context):
    return shifted_if_long(y, context.owner)


class Context:
    def __init__(self, owner=None):
        self.owner = owner

    def run(self, y):
        return through(y, self)


class Child(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, y, *args):
        return self.body(self, y, *args)


def linked(op, body=None):
    """A model whose `child` and `context` refer back to it."""
    members = {"shift": nn.Parameter(torch.ones(4)), "other": nn.Linear(4, 4), "gain": 3}
    model = between(op, child=Child(body), free=Child(body), **members)
    model.context, model.space = Context(model), SimpleNamespace(owner=model)
    model.child.parent = [model]
    return model


def call_child(m, y):
    return m.child(y)


def assert_same_gradients(part, model, x):
    for training in (False, True):
        results = [each.train(training)(x) for each in (part, model)]
        assert_close(*results)
        gradients = []
        for each, result in zip((part, model), results, strict=True):
            each.zero_grad()
            result.sum().backward()
            gradients.append({k: p.grad for k, p in each.named_parameters() if p.grad is not None})
        assert_close(*gradients)


def live_models():
    gc.collect()
    return sum(type(each) is Net for each in gc.get_objects())


CHILDREN = {
    "a weight": lambda s, y: y + s.parent[0].shift,
    "a sibling": lambda s, y: s.parent[0].other(y),
    "a setting": lambda s, y: y * s.parent[0].gain,
    "the mode": lambda s, y: y * (1 + s.parent[0].training),
}


@pytest.mark.parametrize("body", CHILDREN.values(), ids=CHILDREN)
def test_a_submodule_that_refers_to_its_parent(body):
    model, count = linked(call_child, body), live_models()
    part = saved_and_loaded(standalone(model))
    assert live_models() == count
    assert_same_gradients(part, model, torch.randn(3, 9, 4))


LINKS = {
    "a weak reference": (weakref.ref, lambda link, y: link().other(y)),
    "a proxy": (weakref.proxy, lambda link, y: link.other(y)),
    "a sibling": (lambda m: [m.other], lambda link, y: link[0](y)),
    "a weight": (lambda m: {"w": m.other.weight}, lambda link, y: y @ link["w"]),
    "a method": (lambda m: m.other.forward, lambda link, y: link(y)),
    "a closure": (lambda m: lambda y: y + m.shift, lambda link, y: link(y)),
}


@pytest.mark.parametrize(("make", "use"), LINKS.values(), ids=LINKS)
def test_each_kind_of_link_from_deep_in_a_submodule(make, use):
    model = linked(lambda m, y: m.block(y))
    model.block = nn.Sequential(nn.Linear(4, 4), Child(lambda s, y: use(s.link[0], y))).eval()
    model.block[1].link = [make(model)]
    assert_same_gradients(standalone(model), model, torch.randn(3, 9, 4))


def test_a_link_to_an_unused_block_of_the_same_list():
    blocks = nn.ModuleList([Child(lambda s, y: s.twin[0](y)), nn.Linear(4, 4)])
    blocks[0].twin = [blocks[1]]
    model = between(lambda m, y: m.blocks[0](y), blocks=blocks)
    assert_same_gradients(standalone(model), model, torch.randn(3, 9, 4))


def test_a_link_to_a_layer_that_the_part_holds_follows_every_branch():
    model = linked(lambda m, y: m.free(y), lambda s, y: s.first[0](y) if y.size(1) > 100 else y)
    model.free.first = [model.a]
    assert_same_gradients(standalone(model), model, torch.randn(2, 200, 4))


def test_a_tail_holds_the_weight_that_it_borrows_from_before_the_cut():
    model = linked(lambda m, y: m.free(y), lambda s, y: y @ s.first[0].weight)
    model.free.first = [model.a]
    tail = standalone(model, "c", "b")
    tail(torch.randn(3, 9, 4)).sum().backward()
    assert tail.a.weight.grad is not None and model.a.weight.grad is None


def test_a_hook_that_uses_the_parents_weight():
    model = linked(lambda m, y: m.other(y))
    model.other.register_forward_hook(lambda module, args, y: y * model.shift)
    assert_same_gradients(standalone(model), model, torch.randn(3, 9, 4))


def test_the_warning_names_the_link_and_a_checkpoint_reaches_the_borrowed_weight():
    model, x = linked(call_child, CHILDREN["a sibling"]), torch.randn(3, 9, 4)
    with pytest.warns(UserWarning, match="referred to by child.parent.* ops of child"):
        part = standalone(model)
    nn.init.normal_(model.other.weight)
    part.load_state_dict(model.state_dict(), strict=False)
    assert_close(part(x), model(x))


def test_a_refusal_names_the_link():
    model = linked(lambda m, y: m.other(y))
    model.other.register_full_backward_hook(lambda *_: model.gain and None)
    with pytest.raises(ModflowError, match="because a hook on other refers to modules"):
        standalone(model)


@pytest.mark.parametrize("op", [lambda m, y: m.free(y), lambda m, y: y @ m.free.view])
def test_a_stored_view_of_a_weight_that_the_part_lacks(op):
    model = linked(op, lambda s, y: y @ s.view)
    model.free.view = model.other.weight.detach().T
    with pytest.raises(ModflowError, match=r"keeps a view of other\.weight"):
        standalone(model)


def in_a_new_namespace(m, y):
    context = SimpleNamespace()
    context.owner = m
    return through(y, context)


ON_ANOTHER_BRANCH = {
    "a child": call_child,
    "an older object": lambda m, y: through(y, m.context),
    "an older namespace": lambda m, y: through(y, m.space),
    "an older object's method": lambda m, y: m.context.run(y),
    "a namespace that is filled later": in_a_new_namespace,
}


@pytest.mark.parametrize("op", ON_ANOTHER_BRANCH.values(), ids=ON_ANOTHER_BRANCH)
def test_a_branch_that_may_use_the_parent_is_asserted(op):
    model = linked(op, lambda s, y: shifted_if_long(y, s.parent[0]))
    part = standalone(model)
    assert_same_gradients(part, model, torch.randn(3, 9, 4))
    with pytest.raises(AssertionError, match="depends on a size"):
        part(torch.randn(2, 200, 4))


def in_a_new_object(m, y):
    context = Context()
    context.owner = m
    return through(y, context)


def in_an_attribute(m, y):
    m.free.parent = [m]
    return m.free(y)


REFUSED = {
    in_a_new_object: r"test_standalone_links.py:\d+ follows a change to Context",
    in_an_attribute: "passes on the enclosing Net inside another object",
    lambda m, y: m.free(y, m): "passes the enclosing Net to free",
    lambda m, y: m.free(y, m.context): "passes on a Context that refers back to the model",
}


@pytest.mark.parametrize(("op", "message"), REFUSED.items())
def test_a_whole_call_may_not_get_the_parent(op, message):
    def body(s, y, *args):
        return y + s.parent[0].shift if y.size(1) > 100 else y

    with pytest.raises(ModflowError, match=message):
        standalone(linked(op, body))


class UsesTheGlobalModel(nn.Module):
    def forward(self, y):
        return MODEL.a(y) if y.size(1) > 100 else y


class UsesTheGlobalWeight(nn.Module):
    def forward(self, y):
        return y @ WEIGHT if y.size(1) > 100 else y


class UsesAGlobalList(nn.Module):
    def forward(self, y):
        return y @ VIEWS[0]


@pytest.mark.parametrize(
    ("child", "message"),
    [
        (UsesTheGlobalModel, "gets at the original model through the variable MODEL"),
        (UsesTheGlobalWeight, "gets at the original model through the variable WEIGHT"),
        (UsesAGlobalList, r"links.py:\d+ gets the original model's a.weight from outside"),
    ],
)
def test_a_submodule_that_uses_the_model_through_a_global(child, message, monkeypatch):
    model = between(call_child, child=child())
    monkeypatch.setitem(globals(), "MODEL", model)
    monkeypatch.setitem(globals(), "WEIGHT", model.a.weight)
    monkeypatch.setitem(globals(), "VIEWS", [model.a.weight.detach().T])
    with pytest.raises(ModflowError, match=message):
        standalone(model)
