"""Seeded random models whose edges are known by construction, and the checks' own checks."""

import copy
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

import modflow
from benchmarks import oracle, zoo
from tests.helpers import SIZE, Residual, contents, large


def write_through_view(y, z):
    out = y.clone()
    out.view(-1)[:3].add_(z.reshape(-1)[:3])
    return out


def assign_to_slice(y, z):
    out = y * 1
    out[:, 1:3] = z[:, :2]
    return out


def write_to_a_copy(y, z):
    out = y.T.contiguous().T  # so that `reshape` has to copy
    out.reshape(-1).add_(z.reshape(-1))
    return out


def foreach_in_place(y, z):
    first, second = y * 1, y * 1
    torch._foreach_mul_([first, second], [y, z])
    return first


@torch.library.custom_op("modflow_tests::type_as", mutates_args=())
def custom_type_as(y: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    return y + z


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.act = nn.Parameter(torch.randn(4)), nn.Tanh()

    def forward(self, x):
        return self.act(x) * self.gain


# Each takes two tensors, and says which of them reach its result.
JOINS = [
    (lambda y, z: y + z, (0, 1)),
    (lambda y, z: torch.cat([y, z], 1)[:, 2:6], (0, 1)),
    (lambda y, z: torch.where(z > 0, y, -y), (0, 1)),
    (lambda y, z: y.gather(1, z.argsort(1)), (0, 1)),
    (lambda y, z: y * z.detach(), (0, 1)),
    (write_through_view, (0, 1)),
    (assign_to_slice, (0, 1)),
    (lambda y, z: (y * 1).copy_(z), (1,)),
    (lambda y, z: torch.tanh(z.detach(), out=y.detach() * 1), (1,)),
    (lambda y, z: y.type_as(z).view_as(z) + torch.ones_like(z) * z.size(0), (0,)),
    (lambda y, z: functional.dropout(y, training=False).relu(), (0,)),
]
# These need a tensor's layout or its values, which a symbolic run has not.
CONCRETE_JOINS = [
    (write_to_a_copy, (0,)),
    (foreach_in_place, (0,)),
    (lambda y, z: torch._foreach_add([y, z], 1.0)[1], (1,)),
    (custom_type_as, (0, 1)),
    (lambda y, z: copy.copy(y * 1), (0,)),
    (lambda y, z: torch.vmap(torch.mul)(y, z), (0, 1)),
    (lambda y, z: torch.func.jvp(torch.sin, (y * 1,), (z * 1,))[1], (0, 1)),
    (lambda y, z: torch.func.grad(lambda w: (w * z).square().sum())(y), (0, 1)),
]
LAYERS = [
    Gated,
    lambda: nn.Linear(4, 4),
    lambda: nn.LayerNorm(4),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
]


def random_model(seed, joins=JOINS):
    """A model, and the edges of its unreduced graph."""
    chance = random.Random(seed)
    table = nn.ModuleDict({f"m{index}": chance.choice(LAYERS)() for index in range(5)})
    table["twin"] = table["m0"]
    table["plain"] = nn.Linear(4, 4)
    calls, expected, program, sources = Counter(), set(), [], [{"<input:x>"}]

    for _ in range(chance.randint(3, 25)):
        i, j = (chance.randrange(max(0, len(sources) - 4), len(sources)) for _ in range(2))
        kind = chance.choice(["call", "call", "forward", "functional", "join", "join", "parameter"])
        if kind == "join":
            join, reach = chance.choice(joins)
            program.append(lambda m, v, i=i, j=j, join=join: join(v[i], v[j]))
            sources.append(set().union(*(sources[(i, j)[side]] for side in reach)))
        elif kind == "parameter":
            program.append(lambda m, v, i=i: v[i] * m.gain)
            sources.append(sources[i] | {"gain"})
        else:
            key = "plain" if kind == "functional" else chance.choice(list(table)[:-1])
            program.append(
                {
                    "call": lambda m, v, i=i, key=key: m.table[key](v[i]),
                    "forward": lambda m, v, i=i, key=key: m.table[key].forward(v[i]),
                    "functional": lambda m, v, i=i: v[i] @ m.table["plain"].weight.T,
                }[kind]
            )
            calls[key] += 1
            node = f"table.{key}" + (f":{calls[key]}" if calls[key] > 1 else "")
            expected |= {(source, node) for source in sources[i]}
            sources.append({node})

    def body(self, x):
        values = [x]
        for instruction in program:
            values.append(instruction(self, values))
        return values[-1]

    model = large(body, "", table=table, gain=nn.Parameter(torch.randn(4)))
    return model, expected | {(source, "<output>") for source in sources[-1]}


@pytest.mark.parametrize("seed", range(150))
def test_a_random_model(seed):
    model, expected = random_model(seed)
    real, shapes, symbolic = (
        modflow.layer_graph(model, SIZE, reduce=False, run=run)
        for run in ("real", "shapes", "symbolic")
    )
    assert set(real.edges) == expected
    assert contents(shapes) == contents(real)
    assert list(symbolic.edges) == list(real.edges)
    replayed = oracle.bare(modflow.trace(model, SIZE).graph_module())
    assert oracle.replay_mismatch(model, replayed, (torch.randn(SIZE),)) is None


@pytest.mark.parametrize("seed", range(80))
def test_a_random_model_with_transforms_and_copies(seed):
    model, expected = random_model(seed, JOINS[:3] + CONCRETE_JOINS)
    real, auto = (modflow.layer_graph(model, SIZE, reduce=False, run=r) for r in ("real", "auto"))
    assert set(real.edges) == expected
    assert contents(auto) == contents(real)


def test_the_random_models_catch_a_tracer_that_misses_writes(monkeypatch):
    monkeypatch.setattr(
        "modflow.tracing.recording.dataflow.Dataflow.write", lambda *args, **kwargs: None
    )
    models = map(random_model, range(30))
    assert any(set(modflow.layer_graph(m, SIZE, reduce=False).edges) != true for m, true in models)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph: None, None),
        (lambda graph: graph.remove_edge("0.fc", "1.norm"), "missing edge 0.fc -> 1.norm"),
        (lambda graph: graph.add_edge("0.norm", "1.fc"), "invented edge 0.norm -> 1.fc"),
        (lambda graph: graph.remove_node("1.norm"), "1.norm ran but is no node"),
    ],
)
def test_the_autograd_check_catches_a_broken_graph(damage, complaint):
    model, x = nn.Sequential(Residual(), Residual()), torch.randn(SIZE)
    graph = modflow.layer_graph(model, input_data=x, reduce=False)
    damage(graph)
    assert next(iter(oracle.disagreements(model, graph, (x,))), None) == complaint


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.a, self.b = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, ids, mask, left, right):
        return self.b(self.a(self.embed(ids).masked_fill(mask, 0) + left) + right)


def swap_inputs(graph):
    graph.remove_edges_from([("<input:left>", "a"), ("<input:right>", "b")])
    graph.add_edges_from([("<input:left>", "b"), ("<input:right>", "a")])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph: None, None),
        (lambda graph: graph.remove_edge("<input:mask>", "a"), "<input:mask> -> a"),
        (lambda graph: graph.remove_edge("<input:ids>", "embed"), "<input:ids> -> embed"),
        (swap_inputs, "<input:left> -> a"),
    ],
)
def test_the_check_sees_masks_ids_and_each_input(damage, complaint):
    model = Masked()
    args = torch.tensor([1, 2]), torch.rand(SIZE) < 0.5, torch.randn(SIZE), torch.randn(SIZE)
    graph = modflow.layer_graph(model, input_data=args, reduce=False)
    damage(graph)
    first = next(iter(oracle.disagreements(model, graph, args)), None)
    assert first == (complaint and f"missing edge {complaint}")


def test_unchanged_means_the_same_bytes():
    model = nn.Linear(4, 4)
    before = zoo.fingerprint(model)
    model.bias.data = model.bias.data.flip(0)
    assert zoo.fingerprint(model) != before


def test_the_replay_check_catches_a_broken_graph():
    model, x = nn.Sequential(Residual(), Residual()), torch.randn(SIZE)
    traced = modflow.trace(model, input_data=x)
    add = next(node for node in traced.graph.nodes if node.target == "add")
    add.args = (add.args[1], add.args[1])
    assert "not close" in oracle.replay_mismatch(model, traced.graph_module(), (x,))
