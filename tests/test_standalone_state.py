"""A standalone part heeds the state that its submodules share, on branches that never ran too."""

import copy
import gc
import weakref
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from tests.helpers import large, saved_and_loaded

SHORT, LONG = (2, 6, 4), (3, 60, 4)
ADVICE = "Trace the model as you now call it"
TABLE, GAIN = {"gain": 1}, 1


class State:
    def __init__(self):
        self.gain = 1

    def __setitem__(self, name, value):
        vars(self)[name] = value

    def add(self, number):
        return self.gain + number

    def double(self):
        self.gain = 2

    def update(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


STATE = State()


@dataclass
class Context:
    gain: int = 1


class Rarely(nn.Linear):
    """Calls `write` only for inputs that are longer than any which `extract` tries."""

    default = 1

    def __init__(self, write):
        super().__init__(4, 4)
        self.write, self.gain, self.scale = write, 1, nn.Buffer(torch.ones(()))
        self.table, self.history, self.state = {"gain": 1}, [1], State()
        self.space, self.inner = SimpleNamespace(gain=1), nn.Dropout(0.0)
        self.puts, self.tables = Puts(), {"a": {"gain": 1}}

    level = property(lambda self: self.gain, lambda self, value: setattr(self, "gain", value))

    def forward(self, x):
        if x.size(1) > 50:
            self.write(self)
        return super().forward(x)


def assign(m):
    m.gain = 2


def create(m):
    m.extra = 2


def override(m):
    m.default = 2


def in_a_dict(m):
    m.table["gain"] += 1


def through_a_variable(m):
    for table in [m.table]:
        alias = table
        alias["gain"] = 2


def put(into):
    into["gain"] = 2


def in_an_object(m):
    m.state.gain = 2


def by_a_setter(m):
    m.level = 2


def by_setitem(m):
    m.state["gain"] = 2


def behind_a_call(m):
    table = next(iter(m.tables.values()))
    table["gain"] = 2


def in_a_global_object(m):
    STATE.gain = 2


def in_a_child(m):
    m.inner.p = 0.5


def in_a_buffer(m):
    m.scale = m.scale * 2


def in_a_namespace(m):
    m.space.gain = 2


def in_a_global(m):
    TABLE["gain"] = 2


def as_a_global(m):
    global GAIN
    GAIN = 2


def in_its_class(m):
    type(m).default = 2


class Puts(nn.Module):
    def forward(self, place):
        place["gain"] = 2


def model_that_reads(write, read):
    return large(lambda m, x: m.c(m.sub(m.a(x)) * read(m.sub)), sub=Rarely(write))


def standalone(model, inputs=None):
    return modflow.trace(model, SHORT).extract("c", inputs, standalone=True)


def assert_same(part, model, sizes=(SHORT, LONG, SHORT)):
    for x in map(torch.randn, sizes):
        assert_close(part(x), model(x))


FOLLOWED = {
    "attribute": (assign, lambda m: m.gain),
    "class default": (override, lambda m: m.default),
    "computed name": (lambda m: setattr(m, "GAIN".lower(), 2), lambda m: m.gain),
    "vars": (lambda m: vars(m).update(gain=2), lambda m: m.gain),
    "dict": (in_a_dict, lambda m: m.table["gain"]),
    "alias": (through_a_variable, lambda m: m.table["gain"]),
    "helper": (lambda m: put(m.table), lambda m: m.table["gain"]),
    "submodule": (lambda m: m.puts(m.table), lambda m: m.table["gain"]),
    "object": (in_an_object, lambda m: m.state.gain),
    "method": (lambda m: m.state.double(), lambda m: m.state.gain),
    "update": (lambda m: m.state.update(gain=2), lambda m: m.state.gain),
    "setter": (by_a_setter, lambda m: m.gain),
    "setitem": (by_setitem, lambda m: m.state.gain),
    "behind a call": (behind_a_call, lambda m: m.tables["a"]["gain"]),
    "child": (in_a_child, lambda m: 1 + m.inner.p),
    "buffer": (in_a_buffer, lambda m: m.scale),
}


@pytest.mark.parametrize(("write", "read"), FOLLOWED.values(), ids=FOLLOWED)
def test_an_untraced_write_is_followed(write, read):
    model = model_that_reads(write, read)
    assert_same(copy.deepcopy(standalone(model)), model)


@pytest.mark.parametrize("name", ["attribute", "dict", "object", "buffer"])
def test_an_untraced_write_is_followed_after_loading(name):
    model = model_that_reads(*FOLLOWED[name])
    assert_same(saved_and_loaded(standalone(model)), model)


ASSERTED = {
    "new attribute": (create, lambda m: getattr(m, "extra", 1)),
    "list": (lambda m: m.history.append(2), lambda m: m.history[-1]),
    "namespace": (in_a_namespace, lambda m: m.space.gain),
}


@pytest.mark.parametrize(("write", "read"), ASSERTED.values(), ids=ASSERTED)
def test_an_untraced_write_is_asserted_if_it_cannot_be_followed(write, read):
    part = standalone(model := model_that_reads(write, read))
    assert_same(part, model, [SHORT])
    with pytest.raises(AssertionError, match=ADVICE):
        part(torch.randn(LONG))


REFUSED = {
    "global dict": (in_a_global, lambda m: TABLE["gain"], "shares TABLE"),
    "global object": (in_a_global_object, lambda m: STATE.add(0), "shares STATE"),
    "global": (as_a_global, lambda m: GAIN, "shares the variable GAIN"),
    "class": (in_its_class, lambda m: m.default, "shares the variable default"),
}


@pytest.mark.parametrize(("write", "read", "cause"), REFUSED.values(), ids=REFUSED)
def test_an_untraced_write_outside_the_model_is_refused(write, read, cause):
    with pytest.raises(ModflowError, match=cause):
        standalone(model_that_reads(write, read))


@pytest.mark.parametrize("name", ["attribute", "dict", "object"])
def test_a_tail_refuses_an_untraced_write_before_its_cut(name):
    with pytest.raises(ModflowError, match="which a call that the tail skips may set"):
        standalone(model_that_reads(*FOLLOWED[name]), "sub")


@pytest.mark.parametrize("name", ["attribute", "object"])
def test_a_read_before_an_untraced_write_sees_it_in_the_next_call(name):
    write, read = FOLLOWED[name]
    model = large(lambda m, x: m.c(read(m.sub) * m.sub(x)), sub=Rarely(write))
    assert_same(standalone(model), model)


def test_a_dict_that_was_fetched_before_an_untraced_write_is_asserted():
    def body(m, x):
        table = m.sub.table
        return m.c(m.sub(x) * table["gain"])

    part = standalone(model := large(body, sub=Rarely(in_a_dict)))
    for each in (saved_and_loaded(part), part):
        assert_same(each, model, [SHORT])
        with pytest.raises(AssertionError, match="what a call leaves in"):
            each(torch.randn(LONG))


def test_a_dict_that_two_submodules_only_read_does_not_hinder_a_tail():
    first, second = Reads(), Reads()
    second.table = first.table
    model = large(lambda m, x: m.c(m.second(m.first(x))), first=first, second=second)
    x = torch.randn(LONG)
    assert_close(standalone(model, "first")(first(x)), model(x))


@pytest.mark.parametrize("name", ["dict", "alias", "helper"])
def test_a_tail_refuses_a_dict_that_a_skipped_submodule_may_change_for_another(name):
    sub, reads = Rarely(FOLLOWED[name][0]), Reads()
    reads.table = sub.table
    with pytest.raises(ModflowError, match="reads table, which a call that the tail skips"):
        standalone(large(lambda m, x: m.c(m.reads(m.sub(x))), sub=sub, reads=reads), "sub")


def test_an_attribute_that_nothing_writes_stays_a_constant():
    part = standalone(model_that_reads(assign, lambda m: m.in_features * m.table["gain"]))
    assert [node.target for node in part.graph.nodes] == ["x", "a", "sub", "mul", "c", "output"]


class Reads(nn.Linear):
    def __init__(self, state=None):
        super().__init__(4, 4)
        self.state, self.table, self.steps, self.sizes = state or State(), {"gain": 1}, 0, [1]

    def forward(self, x):
        return super().forward(x) * self.state.gain * self.table["gain"] * self.sizes[0] + (
            self.steps > 2
        )


def with_shared_state(body):
    sub = Rarely(in_an_object)
    return large(body, sub=sub, reads=Reads(sub.state))


def test_a_call_stays_for_an_object_that_it_shares_with_another():
    model = with_shared_state(lambda m, x: m.c((m.sub(x), m.reads(x))[1]))
    assert_same(saved_and_loaded(standalone(model)), model)


def test_a_tail_refuses_an_object_that_it_shares_with_a_skipped_call():
    with pytest.raises(ModflowError, match=r"reads state\.gain"):
        standalone(with_shared_state(lambda m, x: m.c(m.reads(m.sub(x)))), "sub")


def set_an_item(m, n):
    m.reads.table["gain"] = n


def set_a_field(m, n):
    m.reads.state.gain = n


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("write", [set_an_item, set_a_field])
def test_a_write_into_a_submodules_dict_or_object_is_refused(write, is_first):
    def body(m, x):
        x = x if is_first else m.reads(x)
        write(m, x.size(1) // 50 + 1)
        return m.c(m.reads(x) if is_first else x)

    with pytest.raises(ModflowError, match=r"\.py:\d+ follows a change to reads\.(table|state)"):
        standalone(large(body, reads=Reads()))


def test_a_list_that_is_assigned_to_a_submodule_is_followed():
    def body(m, x):
        m.reads.sizes = [x.size(1) // 50 + 1]
        return m.c(m.reads(x) * m.reads.sizes[0])

    assert_same(standalone(model := large(body, reads=Reads())), model)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_counter_in_a_submodule_goes_on_counting(is_first):
    def body(m, x):
        x = x if is_first else m.reads(x)
        m.reads.steps += 1
        return m.c(m.reads(x) if is_first else x)

    assert_same(standalone(model := large(body, reads=Reads())), model, [SHORT] * 5)


class Fills(nn.Linear):
    def forward(self, x, context):
        if x.size(1) > 50 and isinstance(context, dict):
            context["gain"] = 2
        elif x.size(1) > 50:
            context.gain = 2
        return super().forward(x)


class Takes(nn.Linear):
    def forward(self, x, context):
        return super().forward(x) * gain_in(context)


def gain_in(context):
    return context["gain"] if isinstance(context, dict) else context.gain


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"gain": 1, "n": x.size(1)},
        lambda x: defaultdict(int, gain=1),
        lambda x: State(),
        lambda x: Context(),
        lambda x: Namespace(gain=1),
    ],
)
def test_an_argument_that_a_call_may_change_is_followed(make):
    def body(m, x):
        y = m.fills(x, context := make(x))
        return m.c(m.takes(y, context) + gain_in(context))

    model = large(body, fills=Fills(4, 4), takes=Takes(4, 4))
    assert_same(saved_and_loaded(standalone(model)), model)
    with pytest.raises(ModflowError, match="which a call that the tail skips may set"):
        standalone(model, "fills")


def test_a_namespace_that_a_call_may_change_is_asserted():
    def body(m, x):
        return m.c(m.fills(x, context := SimpleNamespace(gain=1)) * context.gain)

    part = standalone(model := large(body, fills=Fills(4, 4)))
    assert_same(part, model, [SHORT])
    with pytest.raises(AssertionError, match=ADVICE):
        part(torch.randn(LONG))


class FillsInside(Fills):
    def forward(self, x, outer):
        inner = outer[0]
        if x.size(1) > 50 and isinstance(inner, dict):
            inner["gain"] = 2
        elif x.size(1) > 50:
            inner.gain = 2
        return x + 1


AROUND = {"tuple": lambda x: (x,), "list": lambda x: [x], "dict": lambda x: {0: x}}


@pytest.mark.parametrize("size", [SHORT, LONG])
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize(
    "make", [lambda x: {"gain": 1}, lambda x: {"gain": 1, "n": x.size(1)}, lambda x: Context()]
)
def test_an_object_inside_an_argument_is_followed(make, around, size):
    def body(m, x):
        y = m.fills(x, outer := around(context := make(x)))
        return m.c(m.takes(y, context) * gain_in(outer[0]) + gain_in(context))

    model = large(body, fills=FillsInside(4, 4), takes=Takes(4, 4))
    part = modflow.trace(model, size).extract("c", standalone=True)
    assert_same(saved_and_loaded(part), model)


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_a_dict_of_the_models_inside_an_argument_is_refused_if_it_may_change(around):
    def body(m, x):
        return m.c(m.reads(m.fills(x, around(m.reads.table))))

    with pytest.raises(ModflowError, match="passes on a dict that the call may change"):
        standalone(large(body, fills=FillsInside(4, 4), reads=Reads()))


def test_a_dict_that_is_twice_in_the_arguments_is_refused_if_it_may_change():
    def body(m, x):
        return m.c(m.fills(x, [context := {"gain": 1}, context]) * context["gain"])

    with pytest.raises(ModflowError, match="passes on a dict that the call may change"):
        standalone(large(body, fills=FillsInside(4, 4)))


def test_extracting_does_not_keep_a_model_alive():
    def closes_over(layer):
        return large(lambda m, x: m.c(layer(x)), layer=layer)

    model = closes_over(nn.Linear(4, 4))
    weight = weakref.ref(model.layer.weight)
    standalone(model)
    del model
    gc.collect()
    assert weight() is None


class Edits(nn.Linear):
    """Changes its buffer and its further arguments, but only for a long input."""

    def __init__(self):
        super().__init__(4, 4)
        self.scale = nn.Buffer(torch.ones(()))

    def forward(self, x, mask, options, queue=None):
        if x.size(1) > 50:
            self.scale.fill_(2)
            mask[0] = 0
            options["inner"]["gain"] = 2
        if x.size(1) > 50 and queue is not None:
            queue.append(2)
        return super().forward(x)


EDITED = {
    "buffer": lambda m, mask, options: m.edits.scale,
    "tensor": lambda m, mask, options: mask,
    "inner dict": lambda m, mask, options: options["inner"]["gain"],
}


@pytest.mark.parametrize("read", EDITED.values(), ids=EDITED)
def test_an_untraced_write_in_place_is_followed_by_a_head_and_refused_by_a_tail(read):
    def body(m, x):
        mask, options = torch.ones(4), {"inner": {"gain": 1}}
        return m.c(m.b(m.edits(x, mask, options)) * read(m, mask, options))

    assert_same(saved_and_loaded(standalone(model := large(body, edits=Edits()))), model)
    with pytest.raises(ModflowError, match=r"which a call that the tail skips may set\. Instead"):
        standalone(large(body, edits=Edits()), "b")


class Measures(nn.Module):
    def forward(self, x):
        state = State()
        state.sizes = [(len(x), x.size(1))]
        return state


class Scales(nn.Module):
    def forward(self, x, sizes):
        return x * sizes[0][1]


def test_a_list_of_sizes_in_a_result_may_be_passed_on_twice():
    def body(m, x):
        state = m.measures(x)
        return m.c(m.scales(m.scales(x, state.sizes), state.sizes))

    assert_same(standalone(model := large(body, measures=Measures(), scales=Scales())), model)


class Doubles(nn.Module):
    def forward(self, y):
        doubled_if_long(y)
        return y


def doubled_if_long(tensor):
    if tensor.size(1) > 50:
        tensor *= 2


def test_a_call_that_is_made_for_its_write_in_place_stays():
    def body(m, x):
        m.doubles(y := m.a(x))
        return m.c(y)

    assert_same(standalone(model := large(body, doubles=Doubles())), model)


def test_an_argument_that_the_graph_cannot_make_anew_is_refused_if_it_may_change():
    def body(m, x):
        return m.c(m.edits(x, torch.ones(4), {"inner": {}}, deque()))

    with pytest.raises(ModflowError, match="passes on a deque that the call may change"):
        standalone(large(body, edits=Edits()))


def running_maximum(m, x):
    m.longest = max(m.longest, x.size(1))
    return m.c(x / m.longest)


def annealing(m, x):
    m.longest *= 0.5
    return m.c(x / m.longest)


@pytest.mark.parametrize("body", [running_maximum, annealing])
def test_a_number_that_the_code_around_the_cut_keeps_between_calls_is_followed(body):
    model = large(lambda m, x: body(m, x), longest=32)
    assert_same(standalone(model), model)


def remembering(m, x):
    y = m.c(x if m.memory is None else x + m.memory)
    m.memory = y.detach().mean()
    return y


def annealing_slowly(m, x):
    y = m.c(x / m.temperature)
    m.temperature *= 0.999999
    return y


def restoring(m, x):
    y, m.reads.steps = m.reads(x), 3
    y, m.reads.steps = m.c(m.reads(y)), 0
    return y


@pytest.mark.parametrize("body", [remembering, annealing_slowly, restoring])
def test_state_that_changes_after_the_last_output_is_refused(body):
    with pytest.raises(ModflowError, match="after the part's last output, the model changes"):
        standalone(large(body, memory=None, temperature=1.0, reads=Reads()))


def test_a_change_after_the_last_output_is_refused_on_an_untraced_branch_too():
    def body(m, x):
        y = m.c(x / m.longest)
        if x.size(1) > m.longest:
            m.longest = x.size(1)
        return y

    with pytest.raises(ModflowError, match="may change its attribute longest"):
        standalone(large(body, longest=32))


def test_a_part_asserts_eval_mode_if_only_training_makes_such_a_change():
    def body(m, x):
        y = m.c(x / m.temperature)
        if m.training:
            m.temperature *= 0.9
        return y

    assert_same(part := standalone(model := large(body, temperature=1.0)), model)
    with pytest.raises(AssertionError, match="after the part's last output"):
        part.train()(torch.randn(SHORT))


def test_a_counter_after_the_last_output_does_no_harm():
    def body(m, x):
        y = m.c(x)
        m.calls += 1
        return y

    assert_same(standalone(model := large(body, calls=0)), model)


def test_a_branch_that_only_the_first_call_takes_is_refused():
    def body(m, x):
        if m.is_ready.item() == 0:
            m.is_ready.fill_(1)
            x = x - x.mean()
        return m.c(x)

    with pytest.raises(ModflowError, match="which its first call changes"):
        standalone(large(body, is_ready=nn.Buffer(torch.zeros(()))))


class Positions(nn.Module):
    cache = torch.zeros(0, 1)

    def forward(self, x):
        if len(Positions.cache) < x.size(1):
            Positions.cache = torch.arange(x.size(1), device=x.device)[:, None]
        return x + Positions.cache[: x.size(1)]


def test_a_cache_in_a_class_does_not_hinder_a_tail():
    model = large(lambda m, x: m.c(m.b(m.positions(x))), positions=Positions())
    x, tail = torch.randn(LONG), standalone(model, "b")
    assert_close(tail(model.b(model.positions(x))), model(x))


def test_a_change_to_an_object_that_is_then_passed_on_is_refused():
    def body(m, x):
        state = State()
        state.gain = x.size(1) // 50 + 1
        return m.c(m.takes(x, state))

    with pytest.raises(ModflowError, match="follows a change to State"):
        standalone(large(body, takes=Takes(4, 4)))


def test_hooks_that_only_fill_a_list_do_not_hinder_a_tail():
    seen, model = [], large(lambda m, x: m.c(m.b(m.a(x))))
    for layer in (model.a, model.b, model.c):
        layer.register_forward_hook(lambda module, args, y: seen.append(y))
    x = torch.randn(LONG)
    assert_close(standalone(model, "a")(model.a(x)), model(x))


def test_a_value_that_a_hook_passes_on_outside_the_model_is_refused():
    seen = {}
    model = large(lambda m, x: m.c(m.a(x) * seen["gain"]))
    model.a.register_forward_hook(lambda _, args, y: seen.update(gain=y.size(1) // 50 + 1))
    with pytest.raises(ModflowError, match="shares seen, from outside the model"):
        standalone(model)


def test_the_classes_of_watched_objects_are_left_as_they_were():
    before = dict(vars(State)), dict(vars(nn.Module))
    standalone(model_that_reads(in_an_object, lambda m: m.state.gain * len(m.history)))
    assert (dict(vars(State)), dict(vars(nn.Module))) == before
    assert "__getattribute__" not in {*vars(State), *vars(nn.Module)}
    assert "len" not in globals()


def test_a_part_that_ends_where_the_model_does_keeps_its_last_assignment():
    model = large(lambda m, x: restoring(m, x), reads=Reads())
    assert_same(modflow.trace(model, SHORT).extract("<output>", standalone=True), model)
