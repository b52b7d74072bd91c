"""Ordinary Python in `forward`, and the notes on what cannot be seen."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import modflow
from tests.helpers import SIZE, Net, check, edges, large

CHAIN = "x>a a>b b>out"


def test_shapes_and_types_may_steer_without_a_note():
    def body(self, x):
        y = self.a(x)
        assert isinstance(y, torch.Tensor) and y.device == self.a.weight.device and not y.is_meta
        if len(y) == 2 and int(y.shape[1]) == 4 and torch.arange(3).sum() == 3:
            return torch.stack([self.b(row) / math.sqrt(len(row)) for row in y])
        return self.c(y)

    check(Net(body), "x>a a>b a>b:2 b>out b:2>out")


def test_a_branch_on_values_is_noted_with_its_place():
    def body(self, x):
        y = self.a(x)
        return self.b(y) if y.abs().sum() > 0 else self.c(y)

    graph = check(Net(body), CHAIN, runs=["auto"], notes=1)
    line = body.__code__.co_firstlineno + 2
    assert f"test_python.py:{line}: a branch" in graph.graph["notes"][0]
    assert "note: Net at test_python.py" in str(graph)


def test_a_check_of_values_is_no_note():
    def body(self, x):
        y = self.a(x)
        assert y.isfinite().all()
        if y.isnan().any():
            raise ValueError
        return self.b(y)

    check(Net(body), CHAIN, runs=["auto"])


@pytest.mark.parametrize(
    "leave",
    [
        lambda y: torch.from_numpy(np.tanh(y.detach().numpy())),
        lambda y: torch.tensor(y.tolist()),
        lambda y: torch.full(SIZE, y.sum().item()),
        lambda y: torch.full(SIZE, float(y.detach().sum())),
    ],
)
@pytest.mark.on_cpu
def test_values_that_leave_torch_are_noted(leave):
    graph = check(Net(lambda m, x: m.b(leave(m.a(x)))), "x>a b>out", runs=["auto"], notes=1)
    assert "edges may be missing" in graph.graph["notes"][0]


def is_full(mask):
    return bool(mask.all())


def test_a_helper_that_may_drop_a_mask_is_noted_only_when_it_does():
    model = Net(lambda m, x: m.a(x["y"] if is_full(x["mask"]) else x["y"] * x["mask"]))
    y = torch.ones(SIZE)
    check(model, "x.y>a x.mask>a a>out", {"y": y, "mask": torch.eye(2, 4)})
    check(model, "x.y>a a>out", {"y": y, "mask": y}, notes=1)
    model = Net(lambda m, x: m.a(x["mask"]) if x["mask"].all() else m.b(x["mask"]))
    check(model, "x.mask>a a>out", {"mask": y}, notes=1)


def test_a_size_that_depends_on_values_is_noted():
    model = Net(lambda m, x: m.b(x) if len((m.a(x) > -99).nonzero()) else m.c(x))
    check(model, "x>a x>b b>out", runs=["auto"], notes=1)


def test_a_random_branch_is_noted():
    check(Net(lambda m, x: m.a(x) if torch.rand(()) < 2 else m.b(x)), "x>a a>out", notes=1)


def test_one_line_is_one_note_however_many_blocks_run_it():
    blocks = [Net(lambda m, x: m.a(x) if x.abs().sum() > 0 else x, "a") for _ in range(3)]
    (note,) = modflow.layer_graph(nn.Sequential(*blocks), SIZE).graph["notes"]
    assert note.startswith("0 and 2 more at test_python.py")


def test_an_unused_input_is_noted():
    graph = check(Net(lambda m, x: m.a(torch.ones_like(x))), "a>out", notes=1)
    assert graph.graph["notes"] == ["<input:x> reaches no layer and no output"]


def test_another_thread_is_noted():
    def body(self, x):
        with ThreadPoolExecutor(1) as pool:
            return self.b(pool.submit(self.a, x).result() + x)

    graph = modflow.layer_graph(Net(body), SIZE)
    assert graph.graph["notes"][0].startswith("a: it ran in another thread")


def test_a_child_that_fails_is_no_node():
    def body(self, x):
        try:
            y = self.wrong(x)
        except RuntimeError:
            y = self.a(x)
        return self.b(y)

    check(Net(body, wrong=nn.Linear(3, 3)), CHAIN)


def test_einops():
    einops = pytest.importorskip("einops")
    model = Net(lambda m, x: m.b(einops.rearrange(m.a(x), "n (p q) -> n (q p)", p=2)))
    check(model, CHAIN)


def test_modules_made_inside_forward():
    model = Net(lambda m, x: m.a(nn.Linear(4, 4)(nn.ReLU()(nn.Linear(4, 4)(x)))))
    made = "<module:Linear"
    graph = check(model, f"x>{made} {made}>{made}:2 {made}:2>a a>out", replay=False)
    assert graph.nodes["<module:Linear>"]["path"] is None
    assert graph.nodes["<module:Linear>"]["params"] == 20


def test_state_on_self_carries_a_flow():
    def body(self, x):
        self.kept = [self.a(x)]
        return self.b(self.kept.pop())

    check(Net(body), CHAIN)


class Stashing(nn.Linear):
    def forward(self, x):
        self.hidden = super().forward(x)
        return x.new_zeros(())


def test_a_result_that_a_layer_keeps_flows_but_cannot_be_replayed():
    model = Net(lambda m, x: (m.a(x), m.b(m.a.hidden))[1], "b", a=Stashing(4, 4))
    check(model, CHAIN, replay=False)
    with pytest.raises(modflow.ModflowError, match="cannot be replayed: in Net"):
        modflow.trace(model, SIZE).graph_module()


@pytest.mark.parametrize("compute", [lambda x: x * 2, lambda x: x])
def test_a_custom_autograd_function(compute):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return compute(x)

    check(Net(lambda m, x: m.b(Function.apply(m.a(x)))), CHAIN)


def test_forward_may_take_gradients():
    def body(self, x):
        x = x.detach().requires_grad_()
        return self.b(torch.autograd.grad(self.a(x).sum(), x)[0])

    assert edges(modflow.layer_graph(Net(body), SIZE)) == set(CHAIN.split())


def test_hooks_carry_an_activation_to_another_layer():
    model, kept = Net(lambda m, x: m.c(m.b(m.a(x)))), {}
    model.a.register_forward_hook(lambda module, args, output: kept.update(y=output))
    model.c.register_forward_pre_hook(lambda module, args: (args[0] + kept["y"],))
    check(model, "x>a a>b b>c a>c c>out")


def test_a_hook_may_call_a_layer():
    model = Net(lambda m, x: m.c(m.a(x)))
    model.a.register_forward_hook(lambda module, args, output: model.b(output))
    check(model, "x>a a>b b>c c>out")


def test_a_compiled_function_is_followed():
    compiled = torch.compile(lambda y, z: y.sin() + z, backend="eager")
    check(Net(lambda m, x: m.c(compiled(m.a(x), m.b(x)))), "x>a x>b a>c b>c c>out", replay=False)


def test_a_scripted_function_is_followed():
    @torch.jit.script
    def join(y, z, unused):
        return y.sin() + z

    model = Net(lambda m, x: m.c(join(m.a(x), m.b(x), x)))
    check(model, "x>a x>b a>c b>c c>out")


def test_torch_cond_takes_its_branch():
    model = Net(
        lambda m, x: torch.cond(x.abs().sum() > 0, lambda y: m.a(y), lambda y: m.b(y), (x,))
    )
    check(model, "x>a a>out", runs=["real"], notes=1, replay=False)


GENERATOR = np.random.default_rng(0)


def by_a_later_size(self, x):
    (rows,) = torch.where(x[:, 0] > -9)
    return self.a(x) if len((x[rows] * 2).T.sum(0)) else self.b(x)


def by_a_caught_error(self, x):
    try:
        if x.abs().sum() < 0:
            raise OverflowError
        return self.a(x)
    except OverflowError:
        return self.b(x)


def refuse_negative(x):
    assert x.abs().sum() > 0


def by_an_error_from_a_helper(self, x):
    try:
        refuse_negative(x)
    except AssertionError:
        return self.b(x)
    return self.a(x)


@pytest.mark.parametrize(
    ("body", "note"),
    [
        (by_a_later_size, "a size that depends"),
        (lambda m, x: [m.a(x) for _ in (x[:1, 0] > -9).nonzero()].pop(), "a size that depends"),
        (lambda m, x: m.a(x) if len(x[: (x > -9).all(1).sum()]) else m.b(x), "another input"),
        (by_a_caught_error, "a branch"),
        (by_an_error_from_a_helper, "a branch"),
        (lambda m, x: m.a(x) if random.random() < 2 else m.b(x), "random numbers"),
        (lambda m, x: m.a(x) if np.random.rand() < 2 else m.b(x), "random numbers"),
        (lambda m, x: m.a(x) if m.chance.random() < 2 else m.b(x), "random numbers"),
        (lambda m, x: m.a(x) if torch.poisson(torch.ones(())) > -1 else m.b(x), "a branch"),
        (lambda m, x: m.a(x) if torch.empty(()).exponential_() > -1 else m.b(x), "a branch"),
        (lambda m, x: m.a(x) if torch.dropout(torch.ones(()), 0.5, True) < 9 else x, "a branch"),
    ],
)
def test_what_may_differ_on_another_run_is_noted(body, note):
    graph = check(large(body, chance=random.Random(0)), "x>a a>out", runs=["auto"], notes=1)
    assert note in graph.graph["notes"][0]


def test_a_global_generator_is_noted_and_rewound():
    class Drawing(nn.Linear):
        def forward(self, x):
            return super().forward(x) * GENERATOR.random()

    before = GENERATOR.bit_generator.state
    assert "random numbers" in modflow.layer_graph(Drawing(4, 4), SIZE).graph["notes"][0]
    assert GENERATOR.bit_generator.state == before


def test_how_a_check_is_written_makes_no_note():
    def body(self, x):
        if x.isnan().any():  # a comment
            # and another
            message = "not a number"
            raise ValueError(message)
        if (
            x.isinf().any() or x.abs().max() > 1e9  # over several lines
        ):
            raise ValueError
        return self.a(x)

    check(large(body), "x>a a>out", runs=["auto"])


def test_a_warm_cache_is_noted():
    model = pytest.importorskip("timm").create_model("levit_128s").eval()
    assert modflow.layer_graph(model).graph["notes"] == []
    with torch.no_grad():
        model(torch.randn(1, 3, 224, 224))
    (note,) = modflow.layer_graph(model).graph["notes"]
    assert "11 weights went unread" in note


@pytest.mark.parametrize("name", ["picture", "masked_image", "mask"])
def test_no_name_hides_a_branch(name):
    model = Net(lambda m, x: m.a(x[name]) if is_full(x[name]) else m.b(x[name]))
    check(model, f"x.{name}>a a>out", {name: torch.rand(SIZE) + 1}, notes=1)


def test_the_words_of_an_error_cause_no_second_run():
    def body(self, x):
        runs.append(x)
        raise ValueError("please upgrade: no grad, wrong dtype, out of range")

    runs = []
    with pytest.raises(modflow.TraceError):
        modflow.layer_graph(Net(body), SIZE, run="real", dtypes=torch.float32)
    assert len(runs) == 1
