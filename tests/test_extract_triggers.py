"""`extract` warns if code that a part does not run may update its weights in a later call."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import modflow
from tests.helpers import Net, large
from tests.test_standalone import TOKENS, standalone


class Synchronises(Net):
    def __init__(self, steps):
        super().__init__(None, steps=steps, ballast=nn.Linear(600, 600))

    def forward(self, x):
        y = self.c(self.a(x) - self.b(x))
        if self.training:
            self.steps += 1
            if self.steps % 10 == 0:
                self.b.load_state_dict(self.a.state_dict())
        return y


@pytest.mark.parametrize(
    ("is_a_buffer", "is_standalone", "mode"),
    [
        (True, False, "train"),
        (True, True, "train"),
        (True, True, "eval"),
        (False, True, "eval"),
        (False, False, "train"),
    ],
)
def test_a_counter_that_may_set_off_a_later_update_gives_a_warning(
    is_a_buffer, is_standalone, mode
):
    model = Synchronises(nn.Buffer(torch.tensor(0)) if is_a_buffer else 0)
    with pytest.warns(UserWarning, match="changes steps,"):
        modflow.trace(model, TOKENS, mode=mode).extract("c", standalone=is_standalone)


class CountsFirst(Net):
    def forward(self, x):
        self.steps += 1
        y = self.c(self.a(x) - self.b(x))
        self.synchronise()
        return y

    def synchronise(self):
        if self.steps % 10 == 0:
            self.b.load_state_dict(self.a.state_dict())


def test_a_counter_that_advances_first_and_is_read_by_a_method_gives_a_warning():
    with pytest.warns(UserWarning, match="changes steps,"):
        standalone(CountsFirst(None, steps=0))


def body_with_a_dict(m, x):
    m.state["steps"] += 1
    y = m.c(m.a(x))
    if m.state["steps"] in {100, 200}:
        m.a.reset_parameters()
    return y


def body_that_decides_first(m, x):
    m.clock.time += 0.5
    is_due = m.clock.rate * m.clock.time >= 100
    y = m.c(m.a(F.dropout(x, 0.1, is_due)))
    if is_due:
        m.a.reset_parameters()
    return y


def reset_if_due(m):
    if m.steps == 100:
        m.a.reset_parameters()
        m.steps = 0


def body_with_a_helper(m, x):
    y = m.c(m.a(x))
    m.steps += 1
    reset_if_due(m)
    return y


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (body_with_a_dict, "state.steps"),
        (body_that_decides_first, "clock.time"),
        (body_with_a_helper, "steps"),
    ],
)
def test_a_counter_wherever_it_is_held_and_read(body, path):
    model = large(body, steps=0, state={"steps": 0}, clock=SimpleNamespace(time=0.0, rate=2))
    with pytest.warns(UserWarning, match=f"changes {path},.*add '<output>' to"):
        modflow.trace(model, TOKENS).extract("c")
    assert (model.state["steps"], model.clock.time) == (0, 0)


@pytest.mark.parametrize(
    "is_due",
    [
        lambda steps: steps % np.int64(10) == 0,
        lambda steps: 0.01 * steps >= 1,
        lambda steps: list(range(steps // 100)),
    ],
)
def test_any_use_of_a_counter_after_the_last_output(is_due):
    def body(m, x):
        y = m.c(m.a(x))
        m.steps = int(m.steps + 1)
        if is_due(m.steps):
            m.a.reset_parameters()
        return y

    with pytest.warns(UserWarning, match="changes steps,"):
        standalone(large(body, steps=0))


def test_numbers_that_decide_nothing_give_no_warning():
    def body(m, x):
        m.width, y = x.size(1), m.c(m.a(x))
        m.steps += 1
        if m.cached != m.width:
            m.cached = m.width
        return y if m.best != m.best else -y

    model, x = large(body, steps=0, width=0, cached=0, best=float("nan")), torch.randn(TOKENS)
    assert_close(modflow.trace(model, TOKENS).extract("c")(x), model(x))


class Sync(nn.Module):
    """Copies one weight into another in every fifth call."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, source, target, result=None):
        self.steps += [0] if type(self.steps) is list else 1
        if (len(self.steps) if type(self.steps) is list else self.steps) % 5 == 0:
            getattr(target, "weight", target).data.copy_(getattr(source, "weight", source))
        return result


def syncs_last(m, x):
    y = m.c(m.a(x) - m.b(x))
    m.sync(m.a, m.b)
    return y


def syncs_first(m, x):
    m.sync(m.a, m.b)
    return m.c(m.a(x) - m.b(x))


def syncs_on_the_way(m, x):
    return m.sync(m.a.weight.data, m.b.weight.data, m.c(m.a(x) - m.b(x))) + 0


STEPS = {"int": lambda: 0, "buffer": lambda: nn.Buffer(torch.tensor(0)), "list": list}


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize(
    ("body", "is_standalone"), [(syncs_last, False), (syncs_last, True), (syncs_first, True)]
)
def test_a_child_that_updates_the_weights_and_the_advice_for_it(body, is_standalone, steps):
    model = large(body, sync=Sync(STEPS[steps]()))
    twin, traced, x = copy.deepcopy(model), modflow.trace(model, TOKENS), torch.randn(TOKENS)
    sign = "calls sync after" if steps == "list" else r"changes sync\.steps,"
    with pytest.warns(UserWarning, match=f"{sign}.* add 'sync'"):
        traced.extract("c", standalone=is_standalone)
    part = traced.extract(["c", "sync"], standalone=is_standalone)
    for _ in range(7):
        assert_close(part(x)["c"], twin(x))
    assert_close(twin.a.weight, twin.b.weight)


@pytest.mark.parametrize("steps", ["int", "buffer"])
def test_a_child_that_returns_a_tensor_and_is_passed_aliases_of_the_weights(steps):
    with pytest.warns(UserWarning, match=r"changes sync\.steps,"):
        standalone(large(syncs_on_the_way, sync=Sync(STEPS[steps]())))


def test_a_default_part_runs_a_child_before_its_output():
    model, x = large(syncs_first, sync=Sync(0)), torch.randn(TOKENS)
    twin, part = copy.deepcopy(model), modflow.trace(model, TOKENS).extract("c")
    for _ in range(7):
        assert_close(part(x), twin(x))


class Ramp(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x) * (self.steps / 9 if self.steps < 9 else 1)


class Meter(nn.Module):
    def forward(self, x):
        self.last = x.shape


@pytest.mark.parametrize("is_standalone", [False, True])
def test_later_layers_that_cannot_get_at_the_weights_give_no_warning(is_standalone):
    def body(m, x):
        y = m.norm(m.second(m.first(x)))
        m.meter(y)
        return y

    members = {"first": Ramp(), "second": Ramp(), "meter": Meter()}
    model = large(body, norm=nn.BatchNorm1d(4, momentum=None), **members)
    twin, traced, x = (
        copy.deepcopy(model),
        modflow.trace(model, (3, 4), mode="train"),
        torch.ones(4),
    )
    assert_close(traced.extract("first", standalone=is_standalone)(x), twin.first(x))


def test_a_branch_just_before_an_op_that_is_the_output_gives_no_warning():
    def body(m, x):
        y = m.a(x)
        m.steps += 1
        return m.c(F.linear(y if m.steps < 3 else -y, m.b.weight))

    model, x = large(body, steps=0), torch.randn(TOKENS)
    part = modflow.trace(model, TOKENS).extract("b")
    assert_close(part(x), model.a(x) @ model.b.weight.T)


def test_a_schedule_after_the_last_output_and_the_advice_for_it():
    def body(m, x):
        y = m.c(m.act(m.a(x)))
        m.act.negative_slope *= 2
        return y

    model, x = large(body, act=nn.LeakyReLU()), torch.randn(TOKENS)
    twin, traced = copy.deepcopy(model), modflow.trace(model, TOKENS)
    with pytest.warns(UserWarning, match=r"may assign act\.negative_slope.*add '<output>'"):
        traced.extract("c")
    part = traced.extract(["c", "<output>"])
    for _ in range(3):
        assert_close(part(x)["c"], twin(x))


def test_the_advice_for_a_periodic_branch_is_a_default_part():
    model, x = Synchronises(0), torch.randn(TOKENS)
    twin, traced = copy.deepcopy(model), modflow.trace(model, TOKENS, mode="train")
    with pytest.warns(UserWarning, match="add '<output>' to the outputs, and leave out standalone"):
        traced.extract("c", standalone=True)
    part = traced.extract(["c", "<output>"])
    for _ in range(12):
        assert_close(part(x)["c"], twin(x))


def test_a_setting_of_a_config_is_not_taken_for_a_modules():
    def body(m, x):
        y = m.act(m.a(x))
        m.config.inplace = True
        return y

    model = large(body, act=nn.ReLU(), config=SimpleNamespace(inplace=False))
    x = torch.randn(TOKENS)
    assert_close(modflow.trace(model, TOKENS).extract("act")(x), model(x))


@pytest.mark.parametrize("is_standalone", [False, True])
def test_a_counter_that_the_first_call_creates(is_standalone):
    def body(m, x):
        y = m.c(m.a(x))
        m.steps = (getattr(m, "steps", None) or 0) + 1
        if m.steps % 10 == 0:
            m.a.reset_parameters()
        return y

    with pytest.warns(UserWarning, match="changes steps,"):
        modflow.trace(large(body), TOKENS).extract("c", standalone=is_standalone)


def test_ordinary_code_after_the_last_output_gives_no_warning():
    def body(m, x):
        warnings.warn("the model's own", stacklevel=1)
        m.steps += 1
        y = m.drop(m.a(x if m.steps < 9 else -x))
        for layer in (m.b, m.c):
            y = layer(y)
        result = SimpleNamespace()
        result.p = y
        return result.p

    model = large(body, drop=nn.Dropout(), steps=0)
    with pytest.warns(UserWarning, match="the model's own"):
        traced = modflow.trace(model, TOKENS)
    assert list(traced.extract("drop").state_dict()) == ["a.weight", "a.bias"]
