"""A standalone part follows or refuses the Python that no op shows: attributes, text and `try`."""

import copy
import enum
import logging
import warnings
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from tests.helpers import Net, large, saved_and_loaded

SHORT, LONG = (2, 6, 4), (3, 60, 4)
LOGGER = logging.getLogger(__name__)


def standalone(model, inputs=None):
    traced = modflow.trace(model, SHORT)
    return saved_and_loaded(traced.extract("c", inputs, standalone=True))


def between(op, **members):
    return large(lambda m, x: m.c(op(m, m.notes(m.a(x)))), notes=Notes(), **members)


def assert_same(part, model, size=LONG):
    x, results = torch.randn(size), []
    for module in (part, model):
        torch.manual_seed(0)
        results.append(module(x))
    assert_close(*results)


def assert_right_or_asserted(part, model):
    assert_same(part, model, (3, 7, 4))
    try:
        actual = part(x := torch.randn(LONG))
    except AssertionError as error:
        assert "Trace the model as you now call it" in str(error)
    else:
        assert_close(actual, model(x))


class Notes(nn.Linear):
    """Leaves notes that are the same at all the sizes which `extract` tries."""

    def __init__(self):
        super().__init__(4, 4)
        self.table, self.history = defaultdict(int), []

    def forward(self, x):
        self.is_long = x.size(1) > 50
        self.gain = self.table["gain"] = 1 + self.is_long
        self.history[:] = [self.gain]
        self.mean = x.mean()
        return super().forward(x)


READS = {
    "number": lambda m, y: y * m.notes.gain,
    "dict": lambda m, y: y * m.notes.table["gain"],
    "list": lambda m, y: y * m.notes.history[-1],
    "tensor": lambda m, y: y * m.notes.mean,
    "two calls": lambda m, y: m.notes.gain * m.notes(y[:, :3]) * m.notes.gain,
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("op", READS.values(), ids=READS)
def test_an_attribute_that_a_submodule_sets_is_followed(op, has_run):
    model = between(op)
    if has_run:  # The attribute then has the traced value already.
        with torch.no_grad():
            model(torch.randn(SHORT))
    part = standalone(model)
    assert_same(part, model)
    assert_same(part, model, SHORT)


def test_a_branch_on_such_an_attribute_is_asserted():
    model = between(lambda m, y: -y if m.notes.is_long else y)
    part = standalone(model)
    assert_same(part, model, SHORT)
    with pytest.raises(AssertionError, match="Trace the model as you now call it"):
        part(torch.randn(LONG))


class Length(enum.Enum):
    SHORT, LONG = 1, 2


@dataclass
class Report:
    gain: int


class Info:
    def __init__(self, **fields):
        vars(self).update(fields)


class Chooses(nn.Module):
    """Leaves one of two values in an attribute, and returns it too."""

    def __init__(self, *choices):
        super().__init__()
        self.choices = choices

    def forward(self, x):
        self.choice = copy.deepcopy(self.choices[x.size(1) > 50])
        return x + 1, self.choice


def using_a_choice(short, long, use, is_returned):
    def op(m, y):
        y, choice = m.chooses(y)
        return use(choice if is_returned else m.chooses.choice, y)

    return between(op, chooses=Chooses(short, long))


CHOICES = {
    "empty list": ([], [2], lambda choice, y: y + sum(choice)),
    "enum": (Length.SHORT, Length.LONG, lambda choice, y: y * choice.value),
    "set": ({1}, {2}, lambda choice, y: y * max(choice)),
    "function": (torch.relu, torch.tanh, lambda choice, y: choice(y)),
    "namespace": (SimpleNamespace(gain=1), SimpleNamespace(gain=2), lambda x, y: y * x.gain),
    "deque": (deque([1]), deque([2]), lambda choice, y: y * choice[0]),
    "range": (range(1), range(2), lambda choice, y: y * len(choice)),
    "NumPy number": (np.int64(1), np.int64(2), lambda choice, y: y * choice),
    "field": (Report(False), Report(True), lambda choice, y: -y if choice.gain else y),
    "missing field": (Info(), Info(gain=2), lambda choice, y: y * getattr(choice, "gain", 1)),
    "tuple": ((1,), (1, 1), lambda choice, y: y * sum(1 for _ in choice)),
    "length": ([1], [1, 1], lambda choice, y: y * len(choice)),
    "key": ({"a": 1}, {"b": 1}, lambda choice, y: y * choice.get("b", 3)),
}


@pytest.mark.parametrize("is_returned", [False, True])
@pytest.mark.parametrize(("short", "long", "use"), CHOICES.values(), ids=CHOICES)
def test_a_value_that_cannot_be_followed_is_asserted(short, long, use, is_returned):
    model = using_a_choice(short, long, use, is_returned)
    part = standalone(model)
    assert_same(part, model, (3, 7, 4))
    with pytest.raises(AssertionError, match="Trace the model as you now call it"):
        part(torch.randn(LONG))


RESULTS = {
    "dataclass": (Report(1), Report(2), lambda choice, y: y * choice.gain),
    "object": (Info(sizes=[1]), Info(sizes=[2]), lambda choice, y: y * choice.sizes[0]),
    "inner object": (*(Info(part=Info(gain=n)) for n in (1, 2)), lambda x, y: y * x.part.gain),
    "ordered": (OrderedDict(gain=1), OrderedDict(gain=2), lambda choice, y: y * choice["gain"]),
    "other keys": ({(0, 1): 1}, {(0, 1): 2}, lambda choice, y: y * choice[0, 1]),
}


@pytest.mark.parametrize("is_returned", [False, True])
@pytest.mark.parametrize(("short", "long", "use"), RESULTS.values(), ids=RESULTS)
def test_a_number_inside_a_result_is_followed(short, long, use, is_returned):
    model = using_a_choice(short, long, use, is_returned)
    assert_same(standalone(model), model)


def test_a_field_of_a_result_may_be_assigned():
    def op(m, y):
        y, report = m.chooses(y)
        report.gain = 1
        return m.b(y) * report.gain

    model = between(op, chooses=Chooses(Report(1), Report(2)))
    assert_same(standalone(model), model)


class Windows(nn.Module):
    def forward(self, x):
        return x.split(50, 1)


@pytest.mark.parametrize("windows", [lambda m, y: y.split(50, 1), lambda m, y: m.windows(y)])
def test_a_length_counts_even_if_no_item_is_used(windows):
    model = between(lambda m, y: y * len(windows(m, y)), windows=Windows())
    assert_right_or_asserted(standalone(model), model)


def test_the_pieces_of_a_tensor_may_be_any_number_if_they_are_only_passed_on():
    model = between(lambda m, y: torch.cat(y.split(50, 1), 1))
    assert_same(standalone(model), model)


def counted_in_a_loop(m, y):
    count = 0
    for _ in (pieces := y.split(50, 1)):
        count += 1
    return torch.cat(pieces, 1) * count


@pytest.mark.parametrize(
    "op",
    [
        lambda m, y: y * sum([len(each) for each in [y.split(50, 1)]]),
        lambda m, y: y * sum([len(each) for each in [y[0]]]),
    ],
)
def test_a_length_is_followed_in_a_comprehension(op):
    assert_same(standalone(model := between(op)), model)


@pytest.mark.parametrize(
    "op",
    [
        counted_in_a_loop,
        lambda m, y: y * len(list(y.split(50, 1))),
        lambda m, y: y * len(y.split(50, 1)[1:]),
        lambda m, y: y * (2 if y.split(50, 1)[1:] else 1),
        lambda m, y: y * sum(1 for _ in y[0, ::50, 0].tolist()),
        lambda m, y: y * sum(1 for _ in y[:1, ::50, 0].tolist()[0]),
        lambda m, y: y * {1: 1, 2: 3}[len((y, *y.split(50, 1))) - 1],
        lambda m, y: y * (2 if len((y,) + y.split(9, 1)) == 8 else 1),  # noqa: RUF005
    ],
)
def test_an_ops_results_may_be_counted_without_being_used(op):
    assert_right_or_asserted(standalone(model := between(op)), model)


def test_a_split_that_no_output_needs_is_left_out():
    def body(m, x):
        first, second = m.a(x).chunk(2, -1)
        return m.b(torch.cat([second, first], -1)), m.c(x)

    assert [name for name, _ in standalone(large(body)).named_children()] == ["c"]


@pytest.mark.parametrize("count", [lambda shape: len(shape), lambda shape: 1 + bool(shape[2:])])
def test_the_length_of_a_shape_is_asserted(count):
    part = standalone(large(lambda m, x: m.c(x * count(x.shape))))
    with pytest.raises(AssertionError, match="having 3 dimensions"):
        part(torch.randn(2, 4))


class Finds(nn.Module):
    def forward(self, x):
        return [] if x.size(1) > 50 else [x]


@pytest.mark.parametrize(("traced", "other"), [(SHORT, LONG), ((2, 60, 4), SHORT)])
def test_a_branch_on_the_result_of_an_otherwise_unneeded_call_is_asserted(traced, other):
    model = between(lambda m, y: -y if m.finds(y) else y, finds=Finds())
    part = modflow.trace(model, traced).extract("c", standalone=True)
    assert_same(part, model, traced)
    with pytest.raises(AssertionError, match="Trace the model as you now call it"):
        part(torch.randn(other))


class Makes(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        return self.make(1 + x.size(1) // 50)


@pytest.mark.parametrize(
    ("make", "use", "cause"),
    [
        (lambda n: lambda y: y * n, lambda f, y: f(y), "calls a function that another call"),
        (lambda n: np.array([n]), lambda array, y: y * array[0], "gets a NumPy array"),
    ],
)
def test_a_result_that_hides_its_numbers_is_refused(make, use, cause):
    with pytest.raises(ModflowError, match=cause):
        standalone(between(lambda m, y: use(m.makes(y), y), makes=Makes(make)))


def test_the_length_of_a_list_argument_is_followed():
    model = large(lambda m, images: m.c(m.stacks(images)) / len(images), stacks=Stacks())
    images = list(torch.randn(3, 4))
    part = modflow.trace(model, input_data=(images[:1],)).extract("<output>", standalone=True)
    assert_close(saved_and_loaded(part)(images), model(images))


def extract_from_a_dict(model, batch):
    return modflow.trace(model, input_data=(batch,)).extract("c", standalone=True)


def test_the_function_that_calls_extract_is_not_taken_for_a_helper():
    model, batch = large(lambda m, x: m.c(x["image"])), {"image": torch.randn(SHORT), "flip": True}
    assert_close(extract_from_a_dict(model, batch)(batch), model(batch))


def test_a_loop_that_only_counts_a_list_argument_is_refused():
    model = large(lambda m, xs: m.c(m.stacks(xs) / sum(1 for _ in xs)), stacks=Stacks())
    traced = modflow.trace(model, input_data=([torch.randn(4)],))
    with pytest.raises(ModflowError, match="another result than the model"):
        traced.extract("c", standalone=True)


class Stacks(nn.Module):
    def forward(self, images):
        return torch.stack(images)


def test_a_list_argument_that_only_a_submodule_opens_may_have_any_length():
    model = large(lambda m, images: m.c(m.stacks(images)), stacks=Stacks())
    images = list(torch.randn(3, 4))
    part = modflow.trace(model, input_data=(images[:1],)).extract("c", standalone=True)
    assert_close(part(images), model(images))


class Counts(nn.Linear):
    def forward(self, x):
        self.positions = torch.arange(x.size(1))[:, None]
        return super().forward(x)[:, :32]


def test_a_tail_does_not_run_its_cut_again_for_an_attribute():
    model = between(lambda m, y: m.counts(y) * m.counts.positions.sum(), counts=Counts(4, 4))
    with pytest.raises(ModflowError, match=r"reads counts\.positions"):
        standalone(model, "counts")


def test_a_tail_refuses_an_attribute_from_before_its_cut():
    with pytest.raises(ModflowError, match=r"reads notes\.gain, which a call that the tail skips"):
        standalone(between(READS["number"]), "notes")


class Tells(nn.Linear):
    def __init__(self, listener):
        super().__init__(4, 4)
        self.listeners = [listener]

    def forward(self, x):
        self.listeners[0].gain = 1 + (x.size(1) > 50)
        return super().forward(x)


class Listens(nn.Linear):
    gain = 1

    def forward(self, x):
        return super().forward(x) * self.gain


def test_a_submodule_may_set_an_attribute_of_another():
    listens = Listens(4, 4)
    model = between(lambda m, y: m.listens(m.tells(y)), listens=listens, tells=Tells(listens))
    assert_same(standalone(model), model)


def test_a_tail_refuses_an_attribute_that_a_skipped_submodule_sets_for_another():
    listens = Listens(4, 4)
    model = between(lambda m, y: m.listens(m.tells(y)), listens=listens, tells=Tells(listens))
    with pytest.raises(ModflowError, match=r"reads listens\.gain"):
        standalone(model, "tells")


def test_a_call_stays_for_the_attribute_that_it_sets_to_the_same_value():
    listens = Listens(4, 4)
    listens.gain = 1
    model = between(
        lambda m, y: (m.tells(y), m.listens(y))[1], listens=listens, tells=Tells(listens)
    )
    assert_same(standalone(model), model)


def test_an_attribute_is_reset_even_if_it_had_that_value_in_the_trace():
    def op(m, y):
        y = m.tells(y)
        m.listens.gain = 1
        return m.listens(y)

    listens = Listens(4, 4)
    model = between(op, listens=listens, tells=Tells(listens))
    assert_same(standalone(model), model)


def test_an_attribute_that_is_set_through_vars_is_followed():
    def op(m, y):
        vars(m.listens)["gain"] = y.size(1) // 50 + 1
        return m.listens(y)

    model = between(op, listens=Listens(4, 4))
    assert_same(standalone(model), model)


def test_a_part_that_reads_an_attribute_still_follows_the_dtype():
    model = between(lambda m, y: y + torch.ones(4).to(y.dtype) * m.notes.gain)
    x = torch.randn(LONG).double()
    assert_close(standalone(model).double()(x), model.double()(x))


def test_autocast_is_asserted_even_if_a_submodule_fills_a_dict():
    model = between(lambda m, y: -y if torch.is_autocast_enabled("cpu") else READS["dict"](m, y))
    part = modflow.trace(model, SHORT).extract("c", standalone=True)
    with torch.autocast("cpu"), pytest.raises(AssertionError, match="depends on autocast"):
        part(torch.randn(SHORT))


def test_a_submodule_that_sets_an_attribute_around_the_cut_is_refused():
    model = between(lambda m, y: m.tells(y) * m.gain)
    model.tells = Tells(model)
    with pytest.raises(ModflowError, match="reads gain, which a submodule sets"):
        standalone(model)


def test_the_mode_of_a_submodule_is_its_own():
    model = between(lambda m, y: F.dropout(y, 0.5, m.a.training))
    part = standalone(model)
    for outer, inner in ((True, False), (False, True), (True, True), (False, False)):
        for each in (part, model):
            each.train(outer).a.train(inner)
        assert_same(part, model)


def test_a_branch_on_the_mode_of_a_submodule_is_asserted():
    model = between(lambda m, y: y * (0.5 if m.a.training else 2.0))
    part = standalone(model)
    for training in (True, False):
        assert_same(part.train(training), model.train(training))
    part.a.train()
    with pytest.raises(AssertionError, match="depends on training"):
        part(torch.randn(SHORT))


def test_a_block_that_was_traced_in_another_mode_than_the_model_still_trains():
    block = Net(lambda m, x: m.b(F.dropout(m.a(x), 0.5, m.training)))
    model = large(lambda m, x: m.block(x), block=block).train()
    block.eval()
    part = modflow.trace(model, SHORT, mode=None).extract("block.b", standalone=True)
    assert_same(part, model)
    for training in (True, False):
        assert_same(part.train(training), model.train(training))


def test_a_tail_may_branch_on_the_mode_of_a_submodule():
    model, x = between(lambda m, y: y.relu() if m.c.training else y), torch.randn(LONG)
    part = standalone(model, "notes")
    assert_close(part(model.notes(model.a(x))), model(x))
    with pytest.raises(AssertionError, match="Trace the model as you now call it"):
        part.train()(x)


def test_a_branch_on_the_mode_of_an_enclosing_block_is_asserted():
    block = Net(lambda m, x: m.b(m.a(x).relu() if m.training else m.a(x)))
    traced = modflow.trace(large(lambda m, x: m.block(x), block=block), SHORT)
    part = saved_and_loaded(traced.extract("block.b", standalone=True))
    part.block.train()
    with pytest.raises(AssertionError, match="With mode='train'"):
        part(torch.randn(SHORT))


def test_a_submodule_that_forward_puts_into_eval_mode_stays_so():
    model = between(lambda m, y: m.teacher.eval()(y), teacher=nn.Dropout())
    assert_same(standalone(model).train(), model.train())


LOOKUPS = {
    "str": lambda m, y: y * {"60": 2}.get(str(y.size(1)), 1),
    "f-string": lambda m, y: y * getattr(m, f"gain_{y.size(1)}", 1),
    "shape": lambda m, y: y * (1 + ("60" in str(y.shape))),
}


@pytest.mark.parametrize("op", LOOKUPS.values(), ids=LOOKUPS)
def test_a_size_that_becomes_text_is_refused(op):
    with pytest.raises(ModflowError, match=r"\.py:\d+ makes text of a size"):
        standalone(between(op, gain_60=2))


def test_a_size_in_a_message_stays_free():
    def body(m, x):
        y = m.a(x)
        print("after a:", y.shape, f"{len(y)} samples")
        LOGGER.debug(f"{y.size(1)} tokens")
        LOGGER.error("%s", y.shape)
        warnings.warn(f"{y.shape}", PendingDeprecationWarning, stacklevel=1)
        torch._assert(y.size(1) > 0, f"{y.size(1)} tokens are too few")
        return m.c(y)

    model = large(body)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        assert_same(standalone(model), model)


def test_an_exception_in_arithmetic_on_a_size_is_asserted():
    def body(m, x):
        try:
            gain = 1 / (x.size(1) // 50)
        except ZeroDivisionError:
            gain = 3
        return m.c(x * gain)

    model = large(body)
    part = standalone(model)
    assert_same(part, model, (3, 7, 4))
    with pytest.raises(AssertionError, match="depends on a size"):
        part(torch.randn(LONG))


def in_windows(y):
    try:
        return y.unflatten(1, (-1, 60)).flip(2).flatten(1, 2)
    except RuntimeError:
        return y


def test_a_helper_that_catches_an_exception_runs_its_own_code():
    model = between(lambda m, y: in_windows(y))
    part = standalone(model)
    assert_same(part, model)
    assert_same(part, model, SHORT)


@pytest.mark.parametrize("attempt", [lambda m, y: y.view(3, 60, 4), lambda m, y: m.pool(y)])
def test_an_exception_that_is_caught_around_the_cut_is_refused(attempt):
    def body(m, x):
        y = m.a(x)
        try:
            y = -attempt(m, y)
        except RuntimeError:
            y = y + 1
        return m.c(y)

    with pytest.raises(ModflowError, match=r"\.py:\d+ catches the RuntimeError"):
        standalone(large(body, pool=nn.MaxPool2d((60, 1))))
