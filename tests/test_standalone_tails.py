"""A standalone tail takes a size from its cut only if the two are equal for every input."""

import collections
import functools
import math
import operator
import sys
import types
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import modflow
from benchmarks.extraction import hooked
from tests.helpers import Net, cases, large
from tests.test_standalone import TOKENS, standalone


def test_a_tail_takes_its_sizes_from_the_cut_and_does_not_write_to_its_argument():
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


def without_autocast(x):
    with torch.autocast(x.device.type, enabled=False):
        return x + 1


def checked(x):
    assert x.isfinite().all()
    assert not x.isnan().any()
    return x + 1


def arguments_of(tail):
    return [node.target for node in tail.graph.nodes if node.op == "placeholder"]


OBSTACLES = {  # to a run on `meta` at a large size
    "none": lambda x: x + 1,
    "a real mask": lambda x: square(x.size(1)).to(x.device) @ x / x.size(1),
    "a mask on another device": lambda x: x + square(x.size(1))[:, :1] if x.size(1) > 99 else x,
    "a loop": step_by_step,
    "item": lambda x: x / x.abs().max().item(),
    "item, if long": lambda x: x / x.abs().max().item() if x.size(1) > 99 else x,
    "a branch": lambda x: x if x.isnan().any() else x + 1,
    "a selection": lambda x: x + x[x > 0].mean(),
    "autocast": without_autocast,
    "autocast, if long": lambda x: without_autocast(x) if x.size(1) > 99 else x,
    "two branches, if long": lambda x: checked(x) if x.size(1) > 99 else x,
    "a position table": lambda x: x + torch.ones(3000, 4, device=x.device)[: x.size(1)],
}


@pytest.mark.parametrize("obstacle", cases(OBSTACLES, on_cpu=["a mask on another device"]))
def test_a_tail_does_not_take_a_cropped_length_for_the_inputs(obstacle):
    model = large(lambda m, x: m.c(m.b(m.k(x)[:, -2900:]) * x.size(1)), k=Whole(obstacle))
    x = torch.randn(1, 2950, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


@pytest.mark.parametrize("name", ["none", "a branch", "autocast", "a position table"])
def test_a_tail_takes_a_length_that_nothing_crops_from_the_cut(name):
    model = large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Whole(OBSTACLES[name]))
    x = torch.randn(1, 2950, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,))), model(x))


def test_code_after_the_cut_that_needs_values_does_not_make_a_tail_ask_for_the_input():
    model = large(lambda m, x: m.c(m.k(m.b(x)) * x.size(1)), k=Whole(OBSTACLES["item"]))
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


RESIZINGS = {  # with a traced size and another
    "a far crop": (lambda x: x[:, :60_000] + 1, (2, 6, 4), (1, 60_001, 4)),
    "padding, if long": (
        lambda x: F.pad(x, (0, 0, 0, -x.size(1) % 128)) if x.size(1) > 512 else x + 1,
        (2, 128, 4),
        (1, 1000, 4),
    ),
    "whole windows, if long": (
        lambda x: x.view(len(x), -1, 500, 4).mean(1) if x.size(1) > 100 else x + 1,
        (2, 6, 4),
        (1, 1500, 4),
    ),
    "a crop on one branch": (
        lambda x: x[:, :100] + 1 if x.isfinite().all() else x + 1,
        (2, 6, 4),
        (1, 200, 4),
    ),
    "a crop of a square": (
        lambda x: (x + x.transpose(-1, -2))[..., :100, :100].mean(-1).transpose(1, 2),
        (2, 4, 6, 6),
        (1, 4, 200, 200),
    ),
}


@pytest.mark.parametrize(("resize", "traced", "other"), RESIZINGS.values(), ids=RESIZINGS)
def test_a_tail_does_not_take_a_length_that_differs_for_some_inputs(resize, traced, other):
    model, x = (
        large(lambda m, x: m.c(m.b(m.k(x)) * x.size(-2)), k=Whole(resize)),
        torch.randn(other),
    )
    assert_close(standalone(model, "c", "b", traced)(hooked(model, "b", (x,)), x), model(x))


BANDS = {  # conditions that hold for the length 45, and for none of 1, 5, 6, 7, 24, 96 and so on
    "a range": lambda x: 26 <= x.size(1) < 64,
    "a range object": lambda x: x.size(1) in range(26, 64),
    "one length": lambda x: x.shape[1] == 45,
    "a tuple": lambda x: x.size()[-2] in (45, 47),
    "a shape": lambda x: x.shape[1:] == (45, 4),
    "a difference": lambda x: 0 < 64 - x.size(1) < 20,
    "a distance": lambda x: abs(x.size(1) - 45) < 3,
    "a quotient": lambda x: x.size(1) // 32 and not x.size(1) // 64,
    "the length after a stride": lambda x: 20 < x[:, ::2].size(1) < 30,
    "a table": lambda x: any(a < x.size(1) < b for a, b in [(10, 10), (40, 50), (70, 70)]),
    "a remainder": lambda x: x.size(1) % 64 > 40,
    "a multiple": lambda x: x.size(1) % 45 == 0,
    "a multiple, if long": lambda x: x.size(1) > 30 and x.size(1) % 15 == 0,
    "a shifted multiple": lambda x: x.size(1) > 1 and (x.size(1) - 1) % 44 == 0,
    "a multiple after a stride": lambda x: x[:, ::2].size(1) % 23 == 0,
    "two remainders": lambda x: x.size(1) % 9 == 0 and x.size(1) % 5 == 0,
    "a multiple without a remainder": lambda x: x.size(1) // 45 * 45 == x.size(1),
    "a conversion": lambda x: int(x.size(1)) == 45,
    "a ratio": lambda x: 4 < x.size(1) / 10 < 5,
    "len": lambda x: 26 <= len(x[0]) < 64,
    "some bits": lambda x: x.size(1) & 63 == 45,
    "a product with a float": lambda x: 20 < x.size(1) * 0.5 < 25,
    "a ratio to a float": lambda x: 4 < x.size(1) / 10.0 < 5,
    "a remainder by a float": lambda x: x.size(1) % 64.0 == 45,
    "a remainder by hand": lambda x: 40 < x.size(1) - x.size(1) // 64 * 64 < 48,
    "a square": lambda x: (x.size(1) - 45) * (x.size(1) - 45) < 9,
    "two rounded sizes": lambda x: x.size(1) // 45 * 45 >= x.size(1),
    "a stride": lambda x: 160 < x.stride(0) < 200,
    "a float on the left": lambda x: 20 < 0.5 * x.size(1) < 25,
    "floats that compare": lambda x: 40.0 < x.size(1) and 50.0 > x.size(1),  # noqa: SIM300
    "a logarithm": lambda x: 5.4 < math.log2(x.size(1)) < 5.6,
    "the length of a range": lambda x: len(range(x.size(1))) == 45,
    "the elements of a shape": lambda x: x.shape[1:].numel() == 180,
    "an old format": lambda x: "%d" % x.size(1) == "45",  # noqa: UP031
    "the text of a shape": lambda x: "45" in str(x.shape),
    "the size of a new tensor": lambda x: 26 <= torch.ones(x.size(1)).exp().size(0) < 64,
    "a root": lambda x: 6.5 < x.size(1) ** 0.5 < 7,
    "other bits": lambda x: x.size(1) ^ 45 == 0,
    "a count of bits": lambda x: x.size(1).bit_length() == 6,
    "a distance to an array": lambda x: abs(x.size(1) - np.array([45, 47])).min() == 0,
    "an order with an array": lambda x: (x.size(1) > np.array([40, 50])).sum() == 1,
    "a NumPy operator": lambda x: np.mod(x.size(1), 64) == 45,
    "a NumPy function": lambda x: np.searchsorted([40, 50], x.size(1)) == 1,
    "a NumPy array": lambda x: (np.array(x.shape[1:]) == [45, 4]).all(),
    "a comparison with an array": lambda x: (np.array([45, 47]) == x.size(1)).any(),
    "a comparison with an array, reversed": lambda x: (x.size(1) == np.array([45, 47])).any(),
    "a NumPy scalar": lambda x: np.int64(40) < x.size(1) < np.int64(50),
    "a key of text": lambda x: str(x.size(1)) in {"45": None},
    "a formatted key": lambda x: f"{x.size(1):d}x{x.size(2):d}" in {"45x4": None},
    "a range on one branch": lambda x: x.isfinite().all() and 26 <= x.size(1) < 64,
}


def scaled_by_length(function):
    return large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Whole(function))


@pytest.mark.parametrize("is_in_band", BANDS.values(), ids=BANDS)
def test_a_tail_takes_the_input_if_a_narrow_band_changes_the_length(is_in_band):
    padding = scaled_by_length(lambda x: F.pad(x, (0, 0, 0, 3)) if is_in_band(x) else x + 1)
    x = torch.randn(2, 45, 4)
    features = hooked(padding, "b", (x,))
    assert features.size(1) == 48
    assert_close(standalone(padding, "c", "b")(features, x), padding(x))


CROPS = {  # that a scout cannot follow, or for which it would take another branch
    "a set": lambda x: x[:, :20] if x.size(1) in {45, 47} else x + 1,
    "a lookup by the width": lambda x: x[:, : {4: 20}.get(x.size(-1))] + 1,
    "a test of the type": lambda x: x[:, :20] if type(x.size(1)) is int else x + 1,
    "a band that fails on meta": lambda x: (
        x[:, :20] * (1 // (not x.is_meta)) if 26 <= x.size(1) < 64 else x + 1
    ),
}


@pytest.mark.parametrize("crop", CROPS.values(), ids=CROPS)
def test_a_tail_takes_the_input_where_a_scout_is_no_guide(crop):
    model, x = scaled_by_length(crop), torch.randn(2, 45, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


def test_a_tail_asserts_a_branch_that_only_a_narrow_band_takes_before_the_cut():
    def body(m, x):
        y = x[:, :20] if 26 <= x.size(1) < 64 else x
        return m.c(m.b(y) * x.size(1))

    model, x = large(body), torch.randn(2, 45, 4)
    with pytest.raises(AssertionError, match="depends on a size"):
        standalone(model, "c", "b")(hooked(model, "b", (x,)), x)


CHECKS = {  # of sizes, which are no branch among the inputs that the model takes
    "a multiple": lambda x: x.size(1) % 2 == 0,
    "the width": lambda x: x.shape[-1] == 4 and x.size(-1) % 3 == 1,
    "a size and a table's": lambda x: x.size(1) <= torch.ones(600).size(0),
    "a product of sizes": lambda x: x.size(0) * x.size(1) == x.flatten(0, 1).size(0),
    "two equal sizes": lambda x: x.shape == (x + 1).shape,
}


@pytest.mark.parametrize("holds", CHECKS.values(), ids=CHECKS)
def test_a_check_of_a_size_does_not_make_a_tail_ask_for_the_input(holds):
    def checking(x):
        assert x.size(1) <= 512
        assert holds(x)
        return x + 1

    assert arguments_of(standalone(scaled_by_length(checking), "c", "b")) == ["b"]


def test_a_logged_size_does_not_make_a_tail_ask_for_the_input():
    def logging_length(x):
        print(f"The length is {x.size(1)}.", x.size(1))
        return x.size(1) * x + (x.size(1) > torch.arange(4, device=x.device))

    assert arguments_of(standalone(scaled_by_length(logging_length), "c", "b")) == ["b"]


def test_a_branch_after_the_cut_does_not_make_a_tail_ask_for_the_input():
    doubling = Whole(lambda x: x * 2 if 26 <= x.size(1) < 64 else x + 1)
    model, x = large(lambda m, x: m.c(m.k(m.b(x)) * x.size(1)), k=doubling), torch.randn(2, 45, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,))), model(x))


@pytest.mark.parametrize("crop", [lambda x: x[:, :160_000] + 1, lambda x: x[:, -480_000:] + 1])
def test_a_tail_notices_a_crop_of_long_audio(crop):
    model, x = scaled_by_length(crop), torch.randn(1, 500_000, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


LARGE_IMAGES = {
    "the short side": lambda h, w: min(h, w) > 512,
    "both sides": lambda h, w: h > 512 and w > 512,
    "both sides, as floats": lambda h, w: h / 512 > 1 and w / 512 > 1,
    "one resolution": lambda h, w: (h, w) == (540, 960),
}


@pytest.mark.parametrize("is_large", LARGE_IMAGES.values(), ids=LARGE_IMAGES)
def test_a_tail_notices_a_resizing_that_depends_on_two_dimensions(is_large):
    halving = Whole(lambda x: x[:, ::2, ::2] + 1 if is_large(*x.shape[1:3]) else x + 1)
    model = large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=halving)
    x, tail = torch.randn(1, 540, 960, 4), standalone(model, "c", "b", (1, 32, 48, 4))
    assert_close(tail(hooked(model, "b", (x,)), x), model(x))


def test_a_tail_that_asserts_a_branch_on_the_input_takes_its_sizes_from_there():
    def body(m, x):
        y = x[:, ::2] if 512 / min(x.shape[1:3]) < 1 else x
        return m.c(m.b(y) * x.size(1))

    model, x = large(body), torch.randn(1, 540, 960, 4)
    with pytest.raises(AssertionError, match="depends on a size"):
        standalone(model, "c", "b", (1, 32, 48, 4))(hooked(model, "b", (x,)), x)


@functools.cache
def sinusoids(length):
    table = torch.zeros(length, 4)
    table[:, ::2] = torch.arange(length)[:, None].sin()
    return table[None].to(torch.ones(1).device)


BUCKETS = {
    "by a comparison": lambda n: 128 if n <= 128 else 512,
    "by a float": lambda n: 128 * math.ceil(n / 128),
    "the length itself": lambda n: n,
}


@pytest.mark.parametrize("bucket", BUCKETS.values(), ids=BUCKETS)
def test_a_cache_keeps_no_table_without_values(bucket):
    def add_positions(x):
        return x + sinusoids(bucket(x.size(1)))[:, : x.size(1)].to(x.device)

    sinusoids.cache_clear()
    standalone(scaled_by_length(add_positions), "c", "b")
    assert sinusoids.cache_info().currsize < 10
    for length in (1, 24, 96, 128, 384, 512, 1536):
        assert_close(sinusoids(length), sinusoids.__wrapped__(length))


def from_a_reused_array():
    array = np.ones(4)
    table = torch.tensor(array)
    array *= 2
    return table


@pytest.mark.parametrize("make", [from_a_reused_array, lambda: torch.ones(4, requires_grad=True)])
def test_a_repaired_table_is_as_the_model_would_make_it(make, hidden):
    def masking(x):
        if x.size(1) == 1:  # No scout goes before the probe at this size.
            hidden().append(make())
        return x + 1

    standalone(scaled_by_length(masking), "c", "b")
    assert_close(hidden()[0], make())
    assert hidden()[0].requires_grad == make().requires_grad


UNREPAIRABLE = {
    "a write from one that is too large": lambda: torch.zeros(4).add_(
        torch.ones(1).expand(2**15, 2**15)[0, :4]
    ),
    "too large": lambda: torch.ones(2**15, 2**15),
    "a parameter": lambda: nn.Parameter(torch.ones(2, 2)),
    "a seeded draw": lambda: torch.manual_seed(12345) and torch.randn(4),
    "a draw from a generator": lambda: torch.randn(
        4, generator=torch.Generator(torch.get_default_device())
    ),
}


@pytest.mark.parametrize("make", UNREPAIRABLE.values(), ids=UNREPAIRABLE)
def test_a_table_that_cannot_be_repaired_causes_a_warning(make, hidden):
    def masking(x):
        if x.size(1) == 1:  # No scout goes before the probe at this size.
            hidden().append(make())
        return x + 1

    with pytest.warns(UserWarning, match="cache_clear"):
        standalone(scaled_by_length(masking), "c", "b")


def test_a_cached_workspace_stays_usable_and_causes_a_warning():
    workspace = functools.lru_cache(None)(lambda batch: torch.zeros(batch, 1, 1))

    class Scratching(nn.Module):
        def forward(self, x):
            return x + workspace(len(x)).to(x.device).copy_(x.detach()[:, :1, :1])

    model = large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Scratching())
    with pytest.warns(UserWarning, match="cache_clear"):
        standalone(model, "c", "b")
    assert model.k(torch.ones(1, 6, 4)).eq(2).all()


def is_zero(x):
    return bool((x == 0).all())


def trimmed_unless_empty(x):
    if is_zero(x):
        return x + 1
    return x[:, :-1] if is_zero(x[:, -1]) else x + 1


def trimmed_if_one_end_is_zero(x):
    first, last = (is_zero(x[:, at]) for at in (0, -1))
    return x[:, :-1] if first != last else x + 1


@pytest.mark.parametrize("trim", [trimmed_unless_empty, trimmed_if_one_end_is_zero])
def test_a_tail_notices_a_crop_behind_two_branches_on_values(trim):
    model, x = scaled_by_length(trim), F.pad(torch.randn(2, 5, 4), (0, 0, 0, 1))
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


def test_branches_on_values_that_keep_the_size_do_not_hinder_a_tail():
    model = scaled_by_length(lambda x: x + is_zero(x) + is_zero(x[:, -1]))
    assert arguments_of(standalone(model, "c", "b")) == ["b"]


def test_many_assertions_on_values_do_not_hinder_a_tail():
    def checked(x):
        for _ in range(20):
            assert x.isfinite().all()
        return x + 1

    assert arguments_of(standalone(scaled_by_length(checked), "c", "b")) == ["b"]


def test_no_probe_enters_a_branch_that_grows_some_state(hidden):
    def growing(x):
        if x.size(1) > 2048:
            hidden().append(x.size(1))
        return x + 1

    assert arguments_of(standalone(scaled_by_length(growing), "c", "b")) == ["b", "x"]
    assert hidden() == []


class Meter:
    seen = 0


class Hub:
    meter, meters = Meter(), {"length": Meter()}

    @classmethod
    def get(cls):
        return cls.meter


@functools.lru_cache(4)
def bounded_meter():
    return Meter()


@functools.cache
def unbounded_meter():
    return Meter()


def imported_meter():
    from meter_of_a_test import meter

    return meter


METERS = {
    "a class attribute": lambda: Hub.meter,
    "a dict in a class": lambda: Hub.meters["length"],
    "a singleton": lambda: Hub.get(),
    "a bounded cache": lambda: bounded_meter(),
    "an unbounded cache": lambda: unbounded_meter(),
    "a local import": lambda: imported_meter(),
}


@pytest.mark.parametrize("meter", METERS.values(), ids=METERS)
def test_a_helper_object_outside_the_model_is_put_back(meter, monkeypatch):
    def counting(x):
        meter().seen += x.size(1)
        return x + 1

    monkeypatch.setitem(sys.modules, "meter_of_a_test", types.ModuleType("meter_of_a_test"))
    sys.modules["meter_of_a_test"].meter = Meter()
    traced = modflow.trace(scaled_by_length(counting), TOKENS)
    before = meter().seen
    traced.extract("c", "b", standalone=True)
    assert meter().seen == before > 0


@pytest.mark.parametrize("kind", [collections.Counter, set])
def test_a_counter_or_set_in_a_class_is_put_back(kind):
    class Counting(nn.Module):
        seen = kind()

        def forward(self, x):
            type(self).seen.update([len(x)])
            return x + 1

    traced = modflow.trace(large(lambda m, x: m.c(m.k(x)), k=Counting()), TOKENS)
    Counting.seen.clear()
    traced.extract("c", standalone=True)
    assert not Counting.seen


NOTED = []


class Notebook:
    def add(self, x):
        NOTED.append(x)


class Noting(nn.Module):
    def forward(self, x):
        self.note(x)
        return x + 1


class NotingInAMethod(Noting):
    def note(self, x):
        NOTED.append(x)


class NotingInAStaticMethod(Noting):
    @staticmethod
    def note(x):
        NOTED.append(x)


class NotingInAProperty(Noting):
    @property
    def note(self):
        return NOTED.append


class NotingInAHelper(Noting):
    notebook = Notebook()

    def note(self, x):
        self.notebook.add(x)


@pytest.mark.parametrize("layer", Noting.__subclasses__())
def test_a_list_that_a_method_fills_is_put_back(layer):
    traced = modflow.trace(large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=layer()), TOKENS)
    NOTED.clear()
    traced.extract("c", "b", standalone=True)
    assert NOTED == []


@pytest.mark.parametrize(
    "statement",
    [
        "from .. import state; items = state.items",
        "from ..state import items",
        "from package_of_a_test import state; items = state.items",
    ],
)
def test_a_list_that_a_local_import_leads_to_is_put_back(statement, monkeypatch):
    package, state = map(types.ModuleType, ("package_of_a_test", "package_of_a_test.state"))
    package.state, state.items = state, []
    for module in (package, state):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    space = {"__package__": "package_of_a_test.layers"}
    exec(f"def noting(x): {statement}; items.append(x); return x + 1", space)
    traced = modflow.trace(scaled_by_length(space["noting"]), TOKENS)
    state.items.clear()
    traced.extract("c", "b", standalone=True)
    assert state.items == []


def test_a_tensor_that_a_hook_writes_to_is_put_back():
    model, calls = scaled_by_length(lambda x: x + 1), torch.zeros(1)

    def count(module, args, result):
        calls.add_(1)

    model.k.register_forward_hook(count)
    standalone(model, "c", "b")
    assert calls.item() == 0


def test_a_global_hook_may_expect_tensors():
    model, x, shapes = scaled_by_length(lambda x: x + 1), torch.randn(2, 9, 4), []
    with register_module_forward_hook(lambda module, args, y: shapes.append(y.shape)):
        traced = modflow.trace(model, TOKENS)
        before = list(shapes)
        tail = traced.extract("c", "b", standalone=True)
    assert shapes == before
    assert_close(tail(hooked(model, "b", (x,))), model(x))


class WithOptions(nn.Module):
    def forward(self, x, **options):
        if x.size(1) < 0:
            options["scale"] = 2
        return x * options["scale"]


def test_to_set_a_keyword_argument_is_no_write_to_a_tensor():
    def body(m, x):
        scale = torch.arange(4.0)
        return m.c(m.second(m.b(m.first(x, scale=scale)), scale=scale))

    model, x = large(body, first=WithOptions(), second=WithOptions()), torch.randn(2, 9, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,))), model(x))


class WritesAnOption(nn.Module):
    def forward(self, x, **options):
        if x.size(1) > 99:
            options["scale"][0] = 2
        return x * options["scale"]


def test_a_refused_tail_names_a_later_start_that_works():
    def body(m, x):
        scale = torch.arange(4.0)
        return m.c(m.second(m.first(x, scale=scale), scale=scale))

    model = large(body, first=WritesAnOption(), second=WithOptions())
    with pytest.raises(modflow.ModflowError, match="Start at inputs='second' instead"):
        standalone(model, "c", "first")


def test_a_tail_notices_a_crop_when_one_input_is_much_longer_than_another():
    class Crop(nn.Module):
        def forward(self, x, other):
            return x[:, :20] if x.size(1) > other.size(1) + 30 else x + other.mean()

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.k, self.b, self.c = Crop(), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, other):
            return self.c(self.b(self.k(x, other)) * x.size(1))

    model, x, other = Pair().eval(), torch.randn(2, 50, 4), torch.randn(2, 6, 4)
    tail = modflow.trace(model, input_data=(other, other + 1)).extract("c", "b", standalone=True)
    assert_close(tail(hooked(model, "b", (x, other)), x), model(x, other))


@pytest.fixture
def hidden(monkeypatch):
    """A function that returns a list, which modflow cannot find and so does not restore."""
    monkeypatch.setattr(math, "kept", [], raising=False)
    return lambda: math.kept


def test_a_cache_keyed_by_a_size_keeps_nothing_from_a_scout():
    same = functools.lru_cache(None)(lambda size: size)
    standalone(scaled_by_length(lambda x: x + same(x.size(1))), "c", "b")
    assert {type(same(size)) for size in (1, 6, 24)} == {int}


@pytest.mark.parametrize("maxsize", [None, 128])
def test_a_cache_after_the_cut_gives_the_model_no_size_from_a_scout(maxsize):
    def body(m, x):
        length = x.size(1)
        return m.c(m.k(m.b(x), length))

    layout = functools.lru_cache(maxsize)(lambda length, width: ((-1, length, width), 0))

    class Reshaping(nn.Module):  # A copy of the model shares the class, and so the cache.
        def forward(self, y, length):
            return y.reshape(layout(length, 4)[0])

    model = large(body, k=Reshaping())
    assert arguments_of(standalone(model, "c", "b")) == ["b"]
    for length in (2, 5, 24, 96):
        assert model(torch.ones(2, length, 4)).shape == (2, length, 4)


def test_a_cache_keeps_plain_sizes_of_the_tensors_that_it_makes():
    shape = functools.lru_cache(128)(lambda length: torch.ones(length, 4).exp().shape)

    class Adding(nn.Module):
        def forward(self, x):
            return x + torch.ones(shape(len(x[0])))

    standalone(large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Adding()), "c", "b")
    assert {type(size) for length in range(1, 100) for size in shape(length)} == {int}


class Steps(nn.Module):
    note = staticmethod(lambda size: None)

    def forward(self, x):
        self.note(x.size(1))
        return torch.stack([each + 1 for each in x.unbind(1)], 1)


def test_a_loop_is_not_run_over_a_very_long_input():
    model = large(lambda m, x: m.c(m.b(m.k(x)) * x.size(1)), k=Steps())
    with mock.patch.object(Steps, "note") as note:
        standalone(model, "c", "b")
    assert 100 < max(size for (size,), _ in note.call_args_list) < 10_000


@pytest.mark.parametrize("rnn", [nn.LSTM, nn.GRU])
def test_a_tail_takes_its_sizes_from_the_cut_after_an_rnn(rnn):
    def body(m, x):
        return m.c(m.b(m.rnn(x)[0]).reshape(-1, 4)).view(len(x), x.size(1), 4)

    model, x = large(body, rnn=rnn(4, 4)), torch.randn(3, 5, 4)
    assert_close(standalone(model, "<output>", "b")(hooked(model, "b", (x,))), model(x))


def test_a_tail_makes_a_tensor_like_the_input_from_the_input():
    model = large(lambda m, x: m.c(m.b(x[:, :50]) * torch.ones_like(x).sum()))
    x = torch.randn(1, 60, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


def written_into(y, number):
    y = y.clone()
    y[..., 0] = number
    return y


@pytest.mark.parametrize("use", [operator.truediv, written_into])
@pytest.mark.parametrize(
    "number", [lambda m, x: len(x.split(50, 1)), lambda m, x: m.k(x)[1]], ids=["count", "result"]
)
def test_a_tail_computes_a_number_from_before_its_cut(number, use):
    k = Whole(lambda x: (x + 1, x.size(1) // 50 + 1))
    model, x = large(lambda m, x: m.c(use(m.b(x), number(m, x))), k=k), torch.randn(1, 200, 4)
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,)), x), model(x))


def test_a_tail_asserts_a_flag_from_before_its_cut_or_in_it():
    def body(m, x):
        y, is_long = m.k(x)
        return m.c(m.b(y) * (2 if is_long else 1))

    model = large(body, k=Whole(lambda x: (x + 1, x.size(1) > 50)))
    after, at, x = standalone(model, "c", "b"), standalone(model, "c", "k"), torch.randn(1, 60, 4)
    for call in (lambda: after(hooked(model, "b", (x,)), x), lambda: at(model.k(x))):
        with pytest.raises(AssertionError, match="Trace the model as you now call it"):
            call()


def test_a_tail_takes_the_input_for_its_dtype_only_if_that_matters_after_the_cut():
    def casts(m, x):
        return m.c(m.b(x if x.dtype == torch.float else x.float()))

    def casts_back(m, x):
        is_half = x.dtype == torch.half
        return casts(m, x).half() if is_half else casts(m, x)

    assert arguments_of(standalone(large(casts), "<output>", "b")) == ["b"]
    with pytest.raises(AssertionError, match="depends on dtype"):
        standalone(large(casts_back), "<output>", "b")(
            torch.ones(TOKENS), torch.ones(TOKENS).half()
        )


@pytest.mark.parametrize(
    "ask", [lambda x: x.stride(1), lambda x: x.is_contiguous(), lambda x: x.requires_grad]
)
def test_a_tail_asserts_the_layout_of_the_input_on_the_input(ask):
    model = large(lambda m, x: m.c(m.b(x) * (1 + ask(x))))
    x = torch.randn(5, 3, 4, requires_grad=True).transpose(0, 1)
    with pytest.raises(AssertionError, match="Trace the model as you now call it"):
        standalone(model, "c", "b")(model.b(x), x)


def test_a_tail_asserts_the_grad_mode():
    tail = standalone(large(lambda m, x: m.c(m.b(x) * (1 + torch.is_grad_enabled()))), "c", "b")
    with pytest.raises(AssertionError, match="grad mode"):
        tail(torch.ones(TOKENS))


@dataclass
class Batch:
    x: torch.Tensor


def test_a_tail_does_not_fix_the_size_of_a_tensor_inside_an_object():
    model = large(lambda m, batch: m.c(m.b(batch.x) * batch.x.size(1)))
    traced, batch = (
        modflow.trace(model, input_data=(Batch(torch.ones(TOKENS)),)),
        Batch(torch.ones(3, 9, 4)),
    )
    assert_close(traced.extract("c", "b", standalone=True)(model.b(batch.x), batch), model(batch))


class Pair(Net):
    def forward(self, x, other):
        return self.body(self, x, other)


PAIRS = {  # how two inputs are joined, with their traced sizes and others
    "the shorter": (
        lambda x, other: x[:, : other.size(1)] + other[:, : x.size(1)],
        [(2, 6, 4), (2, 6, 4)],
        [(2, 30, 4), (2, 6, 4)],
    ),
    "broadcast": (operator.add, [(2, 6, 4), (2, 6, 4)], [(2, 1, 4), (2, 9, 4)]),
    "a square mask": (
        lambda x, other: (other @ x).mean(1),
        [(2, 6, 4), (6, 6)],
        [(2, 9, 4), (9, 9)],
    ),
    "one longer": (
        lambda x, other: (x + other[:, 1:]).mean(1),
        [(2, 6, 4), (2, 7, 4)],
        [(2, 9, 4), (2, 10, 4)],
    ),
    "twice as long": (
        lambda x, other: (x + other[:, ::2]).mean(1),
        [(2, 6, 4), (2, 12, 4)],
        [(2, 9, 4), (2, 18, 4)],
    ),
}


@pytest.mark.parametrize(("join", "traced", "others"), PAIRS.values(), ids=PAIRS)
def test_a_tail_knows_which_sizes_of_two_inputs_go_together(join, traced, others):
    model = Pair(lambda m, x, other: m.c(m.b(join(x, other)) * x.size(1))).eval()
    tail, inputs = standalone(model, "c", "b", traced), tuple(map(torch.randn, others))
    assert_close(tail(hooked(model, "b", inputs), x=inputs[0]), model(*inputs))


def shifted(x, sizes):
    sizes = sizes.copy()
    if x.size(1) > 50:
        sizes[0] = 0
    return x.roll(sizes[0], 1)


class Shifts(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, x):
        return shifted(x, self.window)


def test_layers_may_share_a_list_of_which_they_change_only_a_copy():
    window, x = [2], torch.randn(3, 60, 4)
    members = {"first": Shifts(window), "second": Shifts(window)}
    model = large(lambda m, x: m.c(m.second(m.first(x))), **members)
    assert_close(standalone(model, "c", "first")(model.first(x)), model(x))


class Adapter(nn.Linear):
    merged: list = []  # noqa: RUF012

    def __init__(self):
        super().__init__(4, 4)
        self.merged = []

    def forward(self, x):
        if self.merged:
            self.merged.pop()
        return super().forward(x)


def test_a_list_of_a_class_is_not_shared_by_layers_that_have_their_own():
    model = large(lambda m, x: m.c(m.second(m.first(x))), first=Adapter(), second=Adapter())
    x = torch.randn(3, 5, 4)
    assert_close(standalone(model, "c", "first")(model.first(x)), model(x))


class Weight(nn.Linear):
    def forward(self):
        return self.bias


@pytest.mark.parametrize(
    "after",
    [
        lambda m, y: m.same(y).clamp(-50, 50),
        lambda m, y: y + m.same(m.a(y)),
        lambda m, y: m.doubles_if_long(y),
        lambda m, y: y + m.weight(),
    ],
)
def test_a_tail_keeps_a_submodule_that_ran_no_op_in_the_trace(after):
    doubles = Whole(lambda y: y * 2 if y.size(1) > 100 else y)
    members = {"same": nn.Identity(), "doubles_if_long": doubles, "weight": Weight(4, 4)}
    model = large(lambda m, x: m.c(after(m, m.b(m.same(x)))), **members)
    x = torch.randn(1, 200, 4) * 100
    assert_close(standalone(model, "c", "b")(hooked(model, "b", (x,))), model(x))


class Joins(nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.longest = longest

    def forward(self, y, skip):
        return y + (skip if y.size(1) > self.longest else torch.ones_like(skip))


@pytest.mark.parametrize(("longest", "arguments"), [(100, ["b", "x"]), (math.inf, ["b"])])
def test_a_tail_replaces_a_tensor_only_if_no_size_needs_its_values(longest, arguments):
    def body(m, x):
        skip = m.a(x)
        skip[..., 0] = 0
        return m.c(m.joins(m.b(skip), skip))

    model = large(body, joins=Joins(longest))
    tail, x = standalone(model, "c", "b"), torch.randn(1, 200, 4)
    assert arguments_of(tail) == arguments
    assert_close(tail(*(hooked(model, "b", (x,)), x)[: len(arguments)]), model(x))


def test_no_kernel_gets_an_index_that_is_out_of_range():
    """On a GPU, such an index would end all further work in the process."""
    highest = []

    class Notes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.embedding.default and not args[1].is_meta:
                highest.append(int(args[1].max()))
            return func(*args, **kwargs or {})

    def body(m, x):
        return m.c(m.b(x + m.places(torch.arange(x.size(1), device=x.device))) * x.size(1))

    traced = modflow.trace(large(body, places=nn.Embedding(7, 4)), (2, 6, 4))
    with Notes():
        traced.extract("c", "b", standalone=True)
    assert max(highest) < 7


def cropped_if_long(m, x):
    length = x.size(1)
    return m.c(m.b(x[:, -50:] if length > 50 else x) * length)


def scaled_if_folded(m, x):
    windows = m.k(x)
    return m.c(m.b(windows.mean(1)) * (2 if windows.size(1) > 1 else 1))


def averaged_over_windows(m, x):
    means = [window.mean(1) for window in x.split(50, 1)]
    return m.c(m.b(sum(means)) / len(means))


def cropped_and_read(m, x):
    y = cropped_if_long(m, x)
    return m.c(y / m.peak(y))


def read_and_averaged(m, x):
    return averaged_over_windows(m, x / m.peak(x))


def read_and_counted(m, x):
    means = [each.mean(1) for each in m.windows(x / m.peak(x))]
    return m.c(m.b(sum(means)) / len(means))


@pytest.mark.parametrize(
    "body",
    [
        *(cropped_if_long, scaled_if_folded, averaged_over_windows),
        *(cropped_and_read, read_and_averaged, read_and_counted),
    ],
)
def test_a_tail_asserts_a_branch_before_its_cut_on_the_true_input(body):
    fold = Whole(lambda x: torch.stack([each.mean(1) for each in x.split(5000, 1)], 1))
    peak, windows = Whole(lambda y: y.abs().max().item()), Whole(lambda y: (y + 1).split(50, 1))
    model = large(body, k=fold, peak=peak, windows=windows)
    short, long = torch.randn(3, 9, 4), torch.randn(1, 6000, 4)
    tail = standalone(model, "<output>", "b")
    assert_close(tail(hooked(model, "b", (short,)), short), model(short))
    with pytest.raises(AssertionError, match="Trace the model as you now call it"):
        tail(hooked(model, "b", (long,)), long)


class Masks(nn.Module):
    """Makes a square mask. It reports its size to `note`, and refuses one that would be huge."""

    note = staticmethod(lambda size, is_real: None)

    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        self.note(x.size(1), is_real := not self.make(1).is_meta)
        assert not is_real or x.size(1) < 10_000
        return self.make(x.size(1)).to(x.device) @ x


@pytest.mark.parametrize(
    "make", [lambda n: torch.ones(n, n), lambda n: torch.ones(n, n, device="cpu")]
)
def test_a_tail_is_not_tried_on_an_input_that_takes_much_memory(make):
    model = large(lambda m, x: m.c(m.b(m.masks(x)) * x.size(1)), masks=Masks(make))
    with mock.patch.object(Masks, "note") as note:
        standalone(model, "c", "b")
    assert max(size for (size, _), _ in note.call_args_list) > 1000
    assert max(size for (size, is_real), _ in note.call_args_list if is_real) < 5000
