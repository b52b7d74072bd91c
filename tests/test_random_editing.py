"""Seeded random models made of the habits of real code, which are cut, replayed and pruned.

Each model is built twice. The twin never meets modflow, and says what is right.
"""

import random
import types
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import modflow
from tests.helpers import Net, large

WIDTH = 6
SIZE = (2, 5, WIDTH)


def block(body, **members):
    """A block whose `body(self, y)` runs between two linear layers."""
    layers = {"a": nn.Linear(WIDTH, 8), "b": nn.Linear(8, WIDTH)}
    return Net(lambda m, x: m.b(body(m, m.a(x))), "", **layers, **members)


def cache_in_a_helper():
    def body(m, y):
        if m.cache.table is None:
            m.cache.table = m.angles.cos()
        return y + m.cache.table

    return block(body, angles=nn.Buffer(torch.rand(8)), cache=types.SimpleNamespace(table=None))


def log_in_a_defaultdict():
    return block(lambda m, y: m.log["y"].append(y.detach()) or y, log=defaultdict(list))


def weight_in_a_hooks_closure():
    made = block(lambda m, y: y.tanh())
    gate = made.a.gate = nn.Parameter(torch.randn(8))
    made.a.register_forward_hook(lambda module, args, y: y * gate)
    return made


def weight_in_a_default():
    gate = nn.Parameter(torch.randn(8))
    return block(lambda m, y, gate=gate: y * gate, gate=gate)


def value_that_is_checked_and_used():
    def body(m, y):
        if (positive := int((y.sum(-1) > 0).sum())) > 1000:
            raise ValueError(positive)
        return y * (1 + positive % 3)

    return block(body)


def mere_check():
    def body(m, y):
        assert y.isfinite().all()
        return y

    return block(body)


def backward_hook():
    made = block(lambda m, y: m.act(y), act=nn.Tanh())
    made.act.register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,))
    return made


def normalized_weight():
    made = block(lambda m, y: y.relu())
    parametrizations.weight_norm(made.b)
    return made


HABITS = [
    cache_in_a_helper,
    log_in_a_defaultdict,
    weight_in_a_hooks_closure,
    weight_in_a_default,
    value_that_is_checked_and_used,
    mere_check,
    backward_hook,
    normalized_weight,
    lambda: block(lambda m, y: y / np.sqrt(y.size(-1))),
    lambda: block(lambda m, y: y * 2 if torch.is_grad_enabled() else y),
    lambda: block(lambda m, y: y if y.is_contiguous() else -y),
    lambda: block(lambda m, y: y - torch.max(y, 1)[0][:, None] + y.std(1)[:, None]),
    lambda: block(lambda m, y: y.mT.sort(axis=1)[0].mT),
    lambda: block(
        lambda m, y: nn.functional.scaled_dot_product_attention(*[y.mT] * 3, is_causal=True).mT
    ),
]


def random_model(seed):
    torch.manual_seed(seed)
    blocks = [make() for make in random.Random(seed).choices(HABITS, k=3)]
    return large(lambda m, x: m.blocks(x), "", blocks=nn.Sequential(*blocks))


def behaviour(run, dtype=torch.float32):
    """The results with and without gradients, and the input's gradient, at two sizes."""
    found = []
    for size in (SIZE, (3, 4, WIDTH)):
        generator = torch.Generator(torch.get_default_device()).manual_seed(0)
        x = torch.randn(size, generator=generator).to(dtype)
        with torch.no_grad():
            found.append(run(x))
        y = run(x.requires_grad_())
        found += [y, *torch.autograd.grad(y.sum(), x)]
    return [each.float() for each in found]


@pytest.mark.filterwarnings("ignore:.*may depend on the channels")
@pytest.mark.parametrize("seed", range(40))
def test_results_are_right_and_the_model_is_unharmed(seed):
    model, expected = random_model(seed), behaviour(random_model(seed))
    traced = modflow.trace(model, SIZE)
    head, tail = traced.extract("blocks.1"), traced.extract("<output>", inputs="blocks.1")
    free = [group for group in traced.channel_groups() if not group.fixed]
    reordered = traced.prune(keep={group.name: range(group.size)[::-1] for group in free})
    for result in (nn.Sequential(head, tail), traced.graph_module(), reordered):
        assert_close(behaviour(result), expected, atol=1e-4, rtol=1e-4)
        behaviour(result.double(), torch.float64)
        result(torch.randn(SIZE).double()).sum().backward()
        torch.optim.SGD(result.parameters(), lr=1).step()
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(each.log for each in model.blocks if hasattr(each, "log"))
    assert_close(behaviour(model), expected, atol=0, rtol=0)
