"""The op table, and the channel rules and cost formulas on every form of call.

`PYTHONPATH=. python tests/test_ops.py [N]` runs the rules on up to N of torch's own samples for
each op and module, or on all of them.
"""

import json
import os
import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import modflow
from modflow.tracing import nested, ops
from modflow.tracing.ops import channels, costs, table
from modflow.tracing.ops.channels.system import AxisSystem, Dims
from tests.helpers import ROOT, python


class Between(nn.Module):
    """Applies a function to a layer's result, of shape (3, 10), and sums what it returns."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 10), function

    def forward(self, x):
        return self.function(self.layer(x)).sum()


def reason_for_fixing(function):
    groups = modflow.trace(Between(function), (3, 4)).channel_groups()
    return next(group.fixed for group in groups if group.name == "layer")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("argmax", lambda y: y.argmax()),
        ("chunk", lambda y: y.chunk(3, 1)[0]),
        ("split", lambda y: y.split(4, 1)[0]),
        ("tensor_split", lambda y: y.tensor_split(torch.tensor([2, 5], device="cpu"), 1)[0]),
        ("view", lambda y: y.view(torch.int16)),
        ("linear", lambda y: functional.linear(y, y[0])),
        ("roll", lambda y: y.roll(1)),
        ("repeat_interleave", lambda y: y.repeat_interleave(2)),
        ("repeat_interleave", lambda y: y.repeat_interleave(torch.tensor([1, 2, 1]), 0)),
        ("getitem", lambda y: y[True]),
        ("where", lambda y: torch.where(y[0] == y[0])[0]),
        ("prelu", lambda y: functional.prelu(y, torch.tensor(0.5))),
    ],
)
def test_a_form_that_a_rule_does_not_cover_fixes_the_channels(name, function):
    assert reason_for_fixing(function).startswith(f"{name} pins them")


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.argmax(0),
        lambda y: y.sum(np.int64(1)),
        lambda y: y[[torch.tensor(0), torch.tensor(1)], :],
        lambda y: y.chunk(2, 1)[0],
        lambda y: y[np.array([0, 2])],
        lambda y: y.sum().sum(0).transpose(0, 0),
        lambda y: torch.einsum(y, [0, 1], y, [2, 1], [0, 2]),
        lambda y: True & (y > 0),
    ],
)
def test_the_forms_next_to_those_leave_the_channels_free(function):
    assert reason_for_fixing(function) is None


@pytest.mark.parametrize("move", [torch.movedim, torch.moveaxis])
def test_channels_are_followed_through_movedim(move):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 6, 1), nn.Linear(6, 2)

        def forward(self, x):
            return self.head(move(self.conv(x), 1, -1))

    model, x = Net(), torch.randn(6, 3, 6, 6)
    pruned = modflow.trace(model, input_data=x).prune(keep={"conv": [0, 2, 5]})
    model.head.weight.data[:, [1, 3, 4]] = 0
    assert pruned.head.in_features == 3
    torch.testing.assert_close(pruned(x), model(x))


def test_a_bug_in_a_rule_is_not_taken_for_fixed_channels(monkeypatch):
    def broken(system, out, /, input):
        return input.axes + 1

    monkeypatch.setattr(ops.lookup(torch.relu), "channels", broken)
    with pytest.raises(TypeError, match="can only concatenate"):
        reason_for_fixing(torch.relu)


def test_a_bug_in_a_formula_is_not_taken_for_an_unknown_cost():
    with pytest.raises(TypeError, match="unsupported operand"):
        costs.apply_formula(lambda result, /, input: input * 2, (2,), {"input": costs.Extent((2,))})


def test_arguments_must_bind_to_the_rule():
    system = AxisSystem()
    x = Dims((system.new(2), system.new(3)), (2, 3), torch.float32)
    rule = ops.lookup(torch.permute).channels

    def apply(shape=(3, 2), **arguments):
        return channels.apply_rule(rule, system, [shape], arguments)

    assert apply(input=x, dims=(1, 0)) == [x.axes[::-1]]
    assert apply(input=x) is None
    assert apply(input=x, dims=(1, 0), unknown=1) is None
    assert apply(input=1.0, dims=(1, 0)) is None
    assert apply(None, input=x, dims=(1, 0)) is None


def test_an_entry_with_only_a_channel_rule_vouches_for_nothing():
    op = ops.lookup(torch.prelu)
    assert op.channels and not op.is_vetted
    assert ops.lookup(torch.mm).is_vetted


def test_an_op_cannot_have_two_entries():
    with pytest.raises(ValueError, match="two entries"):
        table.registry.define("aten::mm", mixes_data=True)


def test_no_rule_or_formula_fails_on_torchs_own_samples():
    pytest.importorskip("expecttest")
    # In another process, because importing torch's samples changes its global flags.
    # Not with `-m`: torch inspects the stack for each op, which is slow with runpy's frames on it.
    done = python(__file__, 4, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert counts["followed"] > 1000 and counts["declined"] > 20 and counts["costed"] > 100
    # A rule that declined every call would never fail. Torch has no samples for these.
    rules = {entry.channels.__qualname__ for entry in table.ENTRIES.values() if entry.channels}
    packing = {"pack", "pad_packed", "pad_sequence"}
    others = {"deformable_convolution", "grouped_matmul", "setitem", "swapaxes"}
    assert rules - counts.keys() <= packing | others


class ApplyingRules(TorchFunctionMode):
    """Applies the channel rule and the cost formula of each op that runs, and counts outcomes."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        op = ops.lookup(func)
        if not (op.channels or op.cost):
            return func(*args, **(kwargs or {}))
        signature, tensors = ops.signature_of(op, args, kwargs or {})
        shapes = [tuple(tensor.shape) for tensor in tensors]
        result = func(*args, **(kwargs or {}))
        made = tensors[:1] if op.spelling.returns_nothing else nested.tensors_in(result)
        results = [tuple(tensor.shape) for tensor in made]
        if op.channels and not signature.sizes:
            system = AxisSystem()
            operands = [
                Dims(tuple(map(system.new, shape)), shape, tensor.dtype)
                for shape, tensor in zip(shapes, tensors, strict=True)
            ]
            arguments = signature.named(operands)
            arguments.pop("out", None)
            found = channels.apply_rule(op.channels, system, results, arguments)
            self.counts["declined" if found is None else "followed"] += 1
            if found and results == [tuple(system.sizes[a] for a in axes) for axes in found]:
                self.counts[op.channels.__qualname__] += 1
        if op.cost:
            arguments = signature.named(list(map(costs.Extent, shapes)))
            macs = costs.apply_formula(op.cost, results[0], arguments)
            self.counts["not costed" if macs is None else "costed"] += 1
        return result


def valid_calls(most):
    """Yield the name, function and arguments of torch's float32 samples that run without error."""
    from benchmarks.agreement import databases

    for name, (calls, info) in databases().items():
        for label, function, args, kwargs, _ in calls(info, most):
            if label == "as given" and runs(function, args, kwargs):
                yield name, function, args, kwargs


def runs(function, args, kwargs):
    try:
        function(*args, **kwargs)
    except Exception:
        return False
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mode = ApplyingRules()
    for _, function, args, kwargs in valid_calls(int(sys.argv[1]) if sys.argv[1:] else 10**6):
        with mode:
            function(*args, **kwargs)
    print(json.dumps(mode.counts))
