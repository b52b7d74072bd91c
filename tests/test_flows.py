"""What is and is not a flow."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import modflow
from tests.helpers import SIZE, Net, check, large

ALL_RUNS = ("real", "shapes", "symbolic")
BOTH_FEED_C = "x>a x>b a>c b>c c>out"
ONLY_B_FEEDS_C = "x>a x>b b>c c>out"


def writing(write):
    """c(y), after `write(y, z)` with y from a and z from b."""

    def body(self, x):
        y, z = self.a(x), self.b(x)
        write(y, z)
        return self.c(y)

    return Net(body)


def augmented(y, z):
    y += z


def through_augmented_slice(y, z):
    y[:, :2] += z[:, :2]


@pytest.mark.parametrize(
    "write",
    [
        lambda y, z: y.add_(z),
        augmented,
        through_augmented_slice,
        lambda y, z: y.view(-1).mul_(z.view(-1)),
        lambda y, z: y[0].copy_(z[0]),
        lambda y, z: y.__setitem__(0, z[1]),
        lambda y, z: y.T[1:].add_(z.T[1:]),
        lambda y, z: y.detach().add_(z),
        lambda y, z: y.data.add_(z),
        lambda y, z: y.masked_fill_(z > 0, 0),
        lambda y, z: torch.add(y, z, out=y),
        lambda y, z: torch.neg(z[0], out=y[0]),
        lambda y, z: torch._foreach_add_([y], [z]),
        lambda y, z: torch.ops.aten.add_.Tensor(y, z),
    ],
)
def test_a_partial_write_adds_a_source(write):
    check(writing(write), BOTH_FEED_C, runs=ALL_RUNS)


@pytest.mark.parametrize(
    "write",
    [
        lambda y, z: y.copy_(z),
        lambda y, z: torch.neg(z, out=y),
        lambda y, z: y.__setitem__(slice(None), z),
        lambda y, z: y.view(-1).copy_(z.view(-1)),
        lambda y, z: y.zero_().add_(z),
        lambda y, z: nn.init.constant_(y, 1).add_(z),
        lambda y, z: setattr(y, "data", z),
    ],
)
def test_a_full_write_replaces_the_source(write):
    check(writing(write), ONLY_B_FEEDS_C)


def test_a_write_reaches_an_older_view_but_not_an_earlier_reader():
    def body(self, x):
        y = self.a(x)
        view, early = y.view(2, 4), self.d(y)
        y.add_(self.b(x))
        return self.c(view), early

    check(Net(body, "abcd"), "x>a x>b a>d a>c b>c c>out:0 d>out:1", runs=ALL_RUNS)


def test_filling_a_constant_slice_by_slice():
    def body(self, x):
        out = torch.zeros(2, 4)
        first = out[0]
        out[0] = self.a(x)[0]
        out[1].add_(self.b(x)[1])
        return self.c(first)

    check(Net(body), BOTH_FEED_C)


@pytest.mark.parametrize(
    "join",
    [
        lambda y, z: y[z.argmax(1) % 2],
        lambda y, z: y.gather(1, z.argsort(1)),
        lambda y, z: torch.where(z > 0, y, 0),
        lambda y, z: y + z.detach(),
        lambda y, z: y + z.data,
        lambda y, z: y * z.long(),
        lambda y, z: torch.add(input=y, other=z),
        lambda y, z: 1 - y @ z.T @ y,
    ],
)
def test_indices_masks_and_detached_values_flow(join):
    check(Net(lambda m, x: m.c(join(m.a(x), m.b(x)))), BOTH_FEED_C, runs=ALL_RUNS)


@pytest.mark.parametrize(
    "read",
    [
        lambda y, z: z.view(y.size(0), -1),
        lambda y, z: z.reshape(y.shape),
        lambda y, z: z + torch.zeros_like(y),
        lambda y, z: z + y.new_ones(4) + torch.ones_like(input=y),
        lambda y, z: z.type_as(y),
        lambda y, z: z.to(y),
        lambda y, z: z.to(y.device, y.dtype),
        lambda y, z: z[:1].expand_as(y),
        lambda y, z: z.view_as(y),
        lambda y, z: z * y.numel(),
    ],
)
def test_reading_a_shape_is_no_flow(read):
    check(Net(lambda m, x: m.c(read(m.a(x), m.b(x)))), ONLY_B_FEEDS_C, runs=ALL_RUNS)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(8, 4))

    def forward(self, x):
        return self.table[: x.shape[0]].to(x.dtype) * 2


def test_broadcasting_mixes_no_values():
    model = Net(lambda m, x: m.c(torch.broadcast_tensors(m.a(x), m.b(x)[:1])[1]))
    check(model, ONLY_B_FEEDS_C)


def test_a_layer_that_reads_only_a_shape_is_not_fed():
    model = Net(lambda m, x: m.b(m.a(x) + m.pos(x)), "ab", pos=Positions())
    check(model, "x>a a>b pos>b b>out", runs=ALL_RUNS)


@pytest.mark.parametrize("leaf", [nn.Identity(), nn.Dropout(), nn.Flatten()])
def test_a_leaf_that_returns_its_input_feeds_only_its_own_consumers(leaf):
    def body(self, x):
        y = self.a(x)
        return self.b(self.leaf(y)), self.c(y)

    expected = "x>a a>leaf leaf>b a>c b>out:0 c>out:1"
    check(Net(body, leaf=leaf), expected, runs=ALL_RUNS, layers="leaf")


def test_an_in_place_leaf_feeds_all_later_readers():
    def body(self, x):
        y = self.a(x)
        self.act(y)
        return self.b(y)

    model = Net(body, "ab", act=nn.ReLU(inplace=True))
    check(model, "x>a a>act act>b b>out", runs=ALL_RUNS, layers="leaf")


class Swap(nn.Module):
    def forward(self, first, second):
        return second * 2, first * 2


def test_a_stateless_module_does_not_mix_its_arguments():
    model = Net(lambda m, x: m.c(m.swap(m.a(x), m.b(x))[0]), swap=Swap())
    check(model, ONLY_B_FEEDS_C, runs=ALL_RUNS)


def test_a_weight_that_is_written_carries_the_flow():
    def body(self, x):
        self.b.bias.data.copy_(self.a(x)[0])
        return self.b(x)

    check(Net(body, "ab"), "x>a x>b a>b b>out", replay=False)


@pytest.mark.parametrize(
    "rewrap",
    [
        nn.Parameter,
        torch.Tensor,
        torch.autograd.Variable,
        lambda y: torch.vmap(torch.sin)(y),
        lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y[1])),
    ],
)
def test_tensors_made_without_an_op_keep_their_source(rewrap):
    model = Net(lambda m, x: m.b(functional.relu(rewrap(m.a(x)))), "ab")
    check(model, "x>a a>b b>out", runs=["auto"], replay=False)


def grad_after_backward(self, x):
    with torch.enable_grad():
        point, other = x.detach().requires_grad_(), x.detach().requires_grad_()
        self.a(point).tanh().sum().backward()
        self.b(other).sum().backward()
    return self.c(point.grad)


@torch.library.custom_op("modflow_tests::to", mutates_args=())
def familiar_name(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left + right


def in_place_foreach(self, x):
    first, second = x * 1, x * 1
    torch._foreach_add_([first, second], [self.a(x), self.b(x)])
    return self.c(first)


@pytest.mark.parametrize("run", ["auto", "real"])
@pytest.mark.parametrize(
    ("body", "sources"),
    [
        (lambda m, x: m.c(torch.func.grad(lambda z: m.a(z).tanh().sum())(x)), {"a"}),
        (lambda m, x: m.c(torch.func.jacrev(m.a)(x[0])), {"a"}),
        (lambda m, x: m.c(torch.func.vjp(m.a, x)[1](m.b(x))[0]), {"a", "b"}),
        (grad_after_backward, {"a"}),
        (lambda m, x: m.c(torch.vmap(lambda w: m.a(x) @ w)(m.stack)), {"a", "stack"}),
        (lambda m, x: m.c(m.a(x) @ m.old_view), {"a", "stack"}),
        (lambda m, x: m.c(torch.vmap(m.a)(x)), {"a"}),
        (lambda m, x: m.c(copy.copy(m.a(x))), {"a"}),
        (lambda m, x: m.c(copy.deepcopy(m.a(x))), {"a"}),
        (lambda m, x: m.c(torch._foreach_mul([m.a(x), m.b(x)], [2.0, 3.0])[1]), {"b"}),
        (in_place_foreach, {"a"}),
        (lambda m, x: m.c(familiar_name(m.a(x), m.b(x))), {"a", "b"}),
    ],
)
def test_transforms_copies_and_lists(body, sources, run):
    model = large(body, stack=nn.Parameter(torch.randn(3, 4, 4)))
    model.old_view = model.stack[0]
    graph = modflow.layer_graph(model, SIZE, run=run)
    assert set(graph.upstream("c")) == {"<input:x>", *sources}
    assert all(weight.grad is None for weight in model.parameters())
