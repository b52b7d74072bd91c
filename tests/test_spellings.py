"""Each way to write a call is bound, followed, counted and compared as the same call."""

import inspect
import json
import os
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import modflow
from benchmarks import rules
from benchmarks.rules import Call, Slot
from modflow.tracing import ops
from modflow.tracing.ops import Operand, table
from modflow.tracing.ops.channels import apply_rule, moving
from modflow.tracing.ops.channels.system import AxisSystem, Dims
from tests.helpers import ROOT, python

# Torch warns of deprecated orders of arguments, of masks in uint8, and of lists read as tuples.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X, Y, Z = Operand(0), Operand(1), Operand(2)
T = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "expected"),
    [
        (torch.max, (T, 1), {}, {"input": X, "dim": 1, "keepdim": False}),
        (torch.max, (T, T), {}, {"input": X, "other": Y}),
        (torch.Tensor.std, (T, 1), {}, {"input": X, "dim": 1, "unbiased": True, "keepdim": False}),
        (torch.Tensor.std, (T, False), {}, {"input": X, "unbiased": False}),
        (
            torch.amax,
            (),
            {"keepdims": True, "a": T, "axis": 0},
            {"input": X, "dim": 0, "keepdim": True},
        ),
        (torch.mul, (), {"x2": T, "x1": T}, {"input": Y, "other": X}),
        (torch.mul, (2, T), {}, {"input": 2, "other": X}),
        (torch.add, (T, 2, T), {}, {"input": X, "other": Y, "alpha": 2}),
        (
            torch.addmm,
            (2, T, 3, T, T),
            {},
            {"input": X, "mat1": Y, "mat2": Z, "beta": 2, "alpha": 3},
        ),
        (
            torch.Tensor.addmm,
            (T, 2, T, T),
            {},
            {"input": X, "mat1": Y, "mat2": Z, "beta": 2, "alpha": 1},
        ),
        (torch.Tensor.where, (T, T, T), {}, {"condition": Y, "input": X, "other": Z}),
        (torch.Tensor.view, (T, np.int64(4), 1), {}, {"input": X, "size": (4, 1)}),
        (torch.Tensor.view, (T, torch.int32), {}, {"input": X, "dtype": torch.int32}),
        (torch.Tensor.roll, (T, 1, 0), {}, {"input": X, "shifts": 1, "dims": 0}),
        (torch.einsum, ("ij,jk", T, T), {}, {"equation": "ij,jk", "tensors": (X, Y), "path": None}),
    ],
)
def test_arguments_get_the_names_that_torch_gives_them(function, args, kwargs, expected):
    signature, _ = ops.signature_of(ops.lookup(function), args, kwargs)
    assert signature.is_bound
    assert list(signature.arguments.items()) == list(expected.items())


@pytest.mark.parametrize("function", [lambda y: y.sum(1, 1), lambda y: y.sum(1, axis=1)])
def test_a_shape_only_run_refuses_what_torch_refuses(function):
    with pytest.raises(modflow.TraceError, match="sum"):
        modflow.layer_graph(Around(function), (3, 4), run="shapes")


def test_no_rule_takes_arguments_that_it_does_not_name():
    for rule in {entry.channels for entry in table.ENTRIES.values() if entry.channels}:
        kinds = [each.kind for each in inspect.signature(rule).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds, rule


def test_an_unknown_argument_or_an_ignored_tensor_is_declined():
    system = AxisSystem()
    x = Dims((system.new(2), system.new(3)), (2, 3), torch.float32)

    def apply(**arguments):
        return apply_rule(moving.unchanged, system, [x.shape], {"input": x, **arguments})

    assert apply(p=0.5) == [x.axes]
    assert apply(p=x) is None
    assert apply(unheard_of=0.5) is None


def verdict_and_free_dims(function, shape=(4, 4, 4)):
    """Reorder what is free around a function of one tensor, and list its free dimensions."""
    torch.manual_seed(0)
    verdict, groups = rules.check(Call(function, (Slot(0),), {}), [torch.randn(shape).double()])
    assert verdict != rules.RAISED, groups
    return verdict, sorted(dim for group in groups for path, dim in group if path == "operands.0")


def assigned(y, key):
    y[key] = 0
    return y


EYE = np.eye(4, dtype=bool)
ALL = slice(None)


@pytest.mark.parametrize(
    ("function", "free"),
    [
        (lambda y: torch.max(y, 2)[0], [0, 1, 2]),
        (lambda y: torch.max(y, 2)[1], [0, 1]),
        (lambda y: y.var(1), [0, 1, 2]),
        (lambda y: y.swapaxes(0, 2).cumsum(0), [0, 1]),
        (lambda y: torch.special.erf(y.abs_()), [0, 1, 2]),
        (lambda y: y.sort(axis=1)[0], [0, 2]),
        (lambda y: y.cumsum(axis=np.int32(0)), [1, 2]),
        (lambda y: torch.addmm(y[0], y[1], y[2], beta=torch.tensor(2.0)), [1, 2]),
        (lambda y: y.type(torch.float32).to(y.device, float), [0, 1, 2]),
        (lambda y: functional.scaled_dot_product_attention(y, y, y), [0, 1]),
        (lambda y: functional.scaled_dot_product_attention(y, y, y, is_causal=True), [0]),
        (lambda y: y[:, [torch.tensor(0), torch.tensor(2)]], [0, 2]),
        (lambda y: y[:, (0, 2)], [0, 2]),
        (lambda y: y[:, range(3)], [0, 2]),
        (lambda y: y[:, deque([0, 2])], [0, 2]),
        (lambda y: y[:, np.int64(1)], [0, 2]),
        (lambda y: y[[0, 2]], [1, 2]),
        (lambda y: y[EYE], [2]),
        (lambda y: y[EYE.tolist(), :], [2]),
        (lambda y: y[torch.eye(4, dtype=torch.uint8)], [2]),
        (lambda y: y[[[0, 1], [2, 3]]], [2]),
        (lambda y: y[[ALL, [0, 1]]], [0, 2]),
        (lambda y: assigned(y, [[0, 1], [2, 3]]), [2]),
        (lambda y: assigned(y, EYE), [2]),
    ],
)
def test_exactly_the_dimensions_whose_order_does_not_matter_are_free(function, free):
    assert verdict_and_free_dims(function) == (rules.SAME, free)


def test_the_check_fails_on_a_broken_rule(monkeypatch):
    def cumsum(y):
        return torch.cumsum(y, 1)

    assert verdict_and_free_dims(cumsum) == (rules.SAME, [0, 2])
    monkeypatch.setattr(ops.lookup(torch.cumsum), "channels", moving.unchanged)
    assert verdict_and_free_dims(cumsum) == (rules.WRONG, [0, 1, 2])


SAMPLED = "max std sort cat where addmm view nn.functional.scaled_dot_product_attention"


def test_the_rules_hold_on_some_of_torchs_samples_and_a_broken_one_is_found():
    pytest.importorskip("expecttest")
    # In another process, because importing torch's samples changes its global flags.
    done = python(__file__, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    checked, broken = json.loads(done.stdout.splitlines()[-1])
    assert [each for each in checked if each[2] in rules.FAILURES] == []
    followed = [each for each in checked if each[2] == rules.SAME]
    assert {name.removesuffix(".binary") for name, *_ in followed} >= set(SAMPLED.split())
    assert {"as a method", "with NumPy's names", "by position"} <= {
        kind for _, kind, *_ in followed
    }
    assert {kind for _, kind, verdict, _ in broken if verdict == rules.WRONG} == {"as a method"}


class Around(nn.Module):
    """Applies a function to a layer's result, of shape (3, 6), or to the results of two layers."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 6), nn.Linear(4, 6), function

    def forward(self, x):
        layers = [self.a, self.b][: self.function.__code__.co_argcount]
        return self.function(*[layer(x) for layer in layers])


def graph_of(function):
    return modflow.layer_graph(Around(function), (3, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: torch.addmm(y[:, :3], y, y.T, beta=torch.tensor(2.0)),
        lambda y: torch.addmm(2, y[:, :3], torch.tensor(3.0), y, y.T),
        lambda y: torch.addmm(mat2=y.T, mat1=y, x=y[:, :3]),
        lambda y: torch.einsum("ij,kj", [y, y]),
    ],
)
def test_a_product_costs_the_same_however_it_is_written(function):
    assert graph_of(function).graph["macs"] == 3 * 4 * 6 + 3 * 6 * 3


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        (lambda y: y.max(dim=1)[0], lambda y: torch.max(y, 1)[0], lambda y: y.max(0)[0]),
        (lambda y: y.sum(1), lambda y: y.sum(axis=[np.int64(1)]), lambda y: y.sum(0)),
        (lambda y: y.split(2, 1), lambda y: torch.split(y, 2, dim=1), lambda y: y.split(3, 1)),
        (
            lambda y, z: y - z,
            lambda y, z: torch.sub(x2=z, x1=y),
            lambda y, z: torch.sub(x2=y, x1=z),
        ),
        (lambda y, z: y.add(z, alpha=2), lambda y, z: y.add(2, z), lambda y, z: y.add(3, z)),
        (
            lambda y, z: torch.where(y > 0, y, z),
            lambda y, z: y.where(y > 0, z),
            lambda y, z: z.where(y > 0, y),
        ),
    ],
)
def test_two_spellings_of_one_call_are_no_difference(one, same, other):
    assert not modflow.diff(graph_of(one), graph_of(same))
    assert modflow.diff(graph_of(one), graph_of(other))


FIRST, SECOND, THIRD = ({"operand": at} for at in range(3))


@pytest.mark.parametrize(
    ("name", "function", "saved"),
    [
        ("max", lambda y: torch.max(y, 1)[0], {"input": FIRST, "other": 1}),
        ("std", lambda y: y.std(0), {"input": FIRST, "unbiased": 0}),
        ("std", lambda y: y.std(1), {"input": FIRST}),
        ("cat", lambda y: torch.cat([y, y], axis=0), {"tensors": [FIRST, SECOND], "axis": 0}),
        ("roll", lambda y: y.roll(1, 1), {"input": FIRST, "shifts": 1, "dims": [1]}),
        ("type", lambda y: y.type(torch.half), {"input": FIRST, "1": "float16"}),
        ("setitem", lambda y: assigned(y, 1), {"input": FIRST, "1": 1, "2": 0}),
        (
            "einsum",
            lambda y: torch.einsum("ij,kj", y, y),
            {"input": "ij,kj", "1": FIRST, "2": SECOND},
        ),
        (
            "where",
            lambda y: y.where(y > 0, y),
            {"condition": FIRST, "input": SECOND, "other": THIRD},
        ),
    ],
)
def test_the_names_in_a_saved_graph_are_no_difference(name, function, saved, tmp_path):
    graph, path = graph_of(function), tmp_path / "graph.json"
    graph.save(path)
    record = json.loads(path.read_text())
    (row,) = (row for row in record["operations"] if row["name"] == name)
    assert row["arguments"] != saved
    row["arguments"] = saved
    path.write_text(json.dumps(record))
    assert not modflow.diff(modflow.load(path), graph)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    checked = rules.work(SAMPLED.split(), 4, 1)
    ops.lookup(torch.Tensor.cumsum).channels = moving.unchanged
    print(json.dumps([checked, rules.work(["cumsum"], 4, 1)]))
