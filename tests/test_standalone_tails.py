"""A standalone tail takes a size from its cut only if the two are equal for every input."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.extraction import hooked
from tests.helpers import large
from tests.test_standalone import standalone


def test_a_tail_takes_its_sizes_from_the_cut_and_leaves_its_input():
    def body(m, x):
        batch, length, _ = x.shape
        return m.c(m.b(m.a(x)).relu_().view(batch * length, 4))

    model, x = large(body), torch.randn(3, 5, 4)
    features, tail = standalone(model, "b")(x), standalone(model, "<output>", "b")
    before = features.clone()
    assert_close((tail(features), features), (model(x), before))
    assert list(tail.state_dict()) == ["c.weight", "c.bias"]


def test_a_tail_asks_for_an_input_whose_size_the_cut_hides():
    model = large(lambda m, x: m.c(m.b(m.a(x).mean(1))) * x.size(1))
    x, tail = torch.randn(3, 5, 4), standalone(model, "<output>", "b")
    assert_close(tail(hooked(model, "b", (x,)), x=x), model(x))


def test_a_tail_does_not_take_a_padded_size_or_a_cast_dtype_for_the_inputs():
    def body(m, x):
        y = m.a(F.pad(x.float(), (0, 0, 0, -x.size(-2) % 32)))
        return m.c(y)[..., : x.size(-2), :].to(x.dtype)

    model, x = large(body), torch.randn(1, 2, 100, 4).half()
    tail = standalone(model, "<output>", "a", (1, 2, 128, 4))
    assert_close(tail(hooked(model, "a", (x,)), x), model(x))


class Whole(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def square(n):
    return torch.from_numpy(np.ones((n, n), "f"))


def step_by_step(x):
    return torch.stack([x[:, at] + 1 for at in range(x.size(1))], 1)


def arguments_of(tail):
    return [node.target for node in tail.graph.nodes if node.op == "placeholder"]


OBSTACLES = {  # to a run on `meta` at a large size
    "none": lambda x: x + 1,
    "a real mask": lambda x: square(x.size(1)).to(x.device) @ x / x.size(1),
    "a mask on another device": lambda x: x + square(x.size(1))[:, :1] if x.size(1) > 99 else x,
    "a loop": step_by_step,
    "a number": lambda x: x / x.abs().max().item(),
    "a number, if long": lambda x: x / x.abs().max().item() if x.size(1) > 99 else x,
    "a branch": lambda x: x if x.isnan().any() else x + 1,
    "a selection": lambda x: x + x[x > 0].mean(),
    "a longest length": lambda x: x + torch.ones(3000, 4, device=x.device)[: x.size(1)],
}


@pytest.mark.parametrize("obstacle", OBSTACLES.values(), ids=OBSTACLES)
def test_a_tail_does_not_take_a_cropped_length_for_the_inputs(obstacle):
    model = large(lambda m, x: m.c(m.b(m.k(x)[:, -2900:]) * x.size(1)), k=Whole(obstacle))
    x = torch.randn(1, 2950, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


@pytest.mark.parametrize("name", ["none", "a branch", "a longest length"])
def test_a_tail_takes_a_length_that_nothing_crops_from_the_cut(name):
    model = large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Whole(OBSTACLES[name]))
    x = torch.randn(1, 2950, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,))), model(x))


def test_code_after_the_cut_that_needs_values_does_not_make_a_tail_ask_for_the_input():
    model = large(lambda m, x: m.c(m.k(m.b(x)) * x.size(1)), k=Whole(OBSTACLES["a number"]))
    assert arguments_of(standalone(model, "c", "b")) == ["b"]


def test_a_tail_does_not_take_a_cropped_first_dimension_for_the_inputs():
    model, x = large(lambda m, x: m.c(m.b(x[:512]) * len(x))), torch.randn(600, 2, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


def test_a_tail_does_not_take_a_least_length_for_the_inputs():
    def padded(x):
        return F.pad(x, (0, 0, 0, max(0, 8 - x.size(1)))) + x[:, 2:3]  # It needs three steps.

    model = large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Whole(padded))
    x, tail = torch.randn(1, 5, 4), standalone(model, "c", "b", (2, 40, 4))
    assert_close(tail(hooked(model, "b", (x,)), x), model(x))


def cropped_if_long(m, x):
    length = x.size(1)
    return m.c(m.b(x[:, -50:] if length > 50 else x) * length)


def scaled_if_folded(m, x):
    windows = m.k(x)
    return m.c(m.b(windows.mean(1)) * (2 if windows.size(1) > 1 else 1))


def averaged_over_windows(m, x):
    means = [window.mean(1) for window in x.split(50, 1)]
    return m.c(m.b(sum(means)) / len(means))


@pytest.mark.parametrize("body", [cropped_if_long, scaled_if_folded, averaged_over_windows])
def test_a_tail_asserts_a_branch_before_its_cut_on_the_true_input(body):
    fold = Whole(lambda x: torch.stack([each.mean(1) for each in x.split(5000, 1)], 1))
    model, short, long = large(body, k=fold), torch.randn(3, 9, 4), torch.randn(1, 6000, 4)
    tail = standalone(model, "c", "b")
    assert_close(tail(hooked(model, "b", (short,)), short), model(short))
    with pytest.raises(AssertionError, match="Trace the model as you now call it"):
        tail(hooked(model, "b", (long,)), long)


class Masks(nn.Module):
    note = staticmethod(lambda size, is_real: None)

    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        self.note(x.size(1), is_real := not self.make(1).is_meta)
        assert not is_real or x.size(1) < 10_000
        return self.make(x.size(1)).to(x.device) @ x


@pytest.mark.parametrize("make", [lambda n: torch.ones(n, n), square])
def test_a_tail_is_not_tried_on_an_input_that_takes_much_memory(make):
    model = large(lambda m, x: m.c(m.b(m.masks(x)) * x.size(1)), masks=Masks(make))
    with mock.patch.object(Masks, "note") as note:
        standalone(model, "c", "b")
    assert max(size for (size, _), _ in note.call_args_list) > 1000
    assert max(size for (size, is_real), _ in note.call_args_list if is_real) < 5000
