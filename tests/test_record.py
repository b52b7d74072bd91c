"""The fx graph of a run, the record that is made from it, and the files of each version."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import modflow
from modflow.graph import view_of
from modflow.tracing import ops
from tests.helpers import SIZE, Net, contents

DATA = Path(__file__).parent / "data"


def saved(model, tmp_path, size=SIZE, **options):
    modflow.layer_graph(model, size, **options).save(tmp_path / "net.json")
    return json.loads((tmp_path / "net.json").read_text())


def rows(document, name):
    return [row for row in document["operations"] if row["name"] == name]


def test_a_trace_gives_any_view_without_another_run():
    runs = []
    model = Net(lambda m, x: (runs.append(1), m.b(m.a(x)) + x)[1])
    traced = modflow.trace(model, SIZE)
    assert isinstance(traced, modflow.Trace)
    views = [traced.layer_graph(reduce=False, fold="joins"), traced.layer_graph(depth=0)]
    assert len(runs) == 1
    assert contents(views[0]) == contents(
        modflow.layer_graph(model, SIZE, reduce=False, fold="joins")
    )
    assert list(views[1]) == ["<input:x>", "<model>", "<output>"]


def test_a_layers_body_is_a_graph_that_runs():
    model, x = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))), torch.ones(4)
    (layer,) = modflow.trace(model, input_data=x).graph.find_nodes(op="call_module")
    body = layer.meta["body"]
    body.lint()
    torch.testing.assert_close(fx.Interpreter(model, graph=body).run(x), (model(x),))


@pytest.mark.parametrize("run", ["real", "shapes"])
def test_operands_are_in_order_and_arguments_by_name(run, tmp_path):
    def body(self, x):
        y, z = self.a(x), self.b(x)
        return torch.cat([y, z, y], 1).softmax(0).type_as(z.double()), 1 - y

    document = saved(Net(body), tmp_path, run=run)
    first, second = (document["operations"].index(row) for row in rows(document, "linear"))
    (cat,), (softmax,), (cast,), (sub,) = (
        rows(document, name) for name in ("cat", "softmax", "type_as", "sub")
    )
    assert cat["operands"] == [[first, 0], [second, 0], [first, 0]]
    assert (cat["arguments"]["dim"], softmax["arguments"]["dim"]) == (1, 0)
    assert (len(cast["operands"]), len(cast["reads"])) == (2, 1)
    assert cast["results"] == [[[2, 12], "float64"]]
    assert sub["arguments"] == {"input": {"operand": 0}, "other": 1, "reflected": True}


def test_weights_and_buffers_and_which_are_one(tmp_path):
    model = Net(lambda m, x: m.norm(m.c(m.b(m.a(x)))), norm=nn.BatchNorm1d(4))
    model.b.weight = model.a.weight
    model.c.weight = nn.Parameter(model.a.weight.data.T)
    document = saved(model, tmp_path)
    weights = {row["path"]: row for row in document["weights"]}
    a, b = (next(row for row in document["modules"] if row["path"] == name) for name in "ab")
    assert a["weights"][0] == b["weights"][0] and "b.weight" not in weights
    assert weights["c.weight"]["same_memory"] == a["weights"][0] != weights["c.bias"]["same_memory"]
    assert (weights["a.weight"]["shape"], weights["a.weight"]["dtype"]) == ([4, 4], "float32")
    assert [(row["path"], row["shape"], row["dtype"]) for row in document["buffers"]] == [
        ("norm.running_mean", [4], "float32"),
        ("norm.running_var", [4], "float32"),
        ("norm.num_batches_tracked", [], "int64"),
    ]


def test_ops_inside_a_layer_and_on_weights_alone(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    document = saved(Net(lambda m, x: m.a(x) @ m.b.weight.exp(), a=Scaled(4, 4)), tmp_path)
    steps = [row["name"] for row in document["steps"]]
    ran = [(row["name"], row["step"]) for row in document["operations"] if row["kind"] == "op"]
    a, b = steps.index("a"), steps.index("b")
    assert ran == [("linear", a), ("tanh", a), ("exp", None), ("matmul", b)]


def switched_off(self, x):
    with torch.no_grad():
        y = self.a(x)
        with torch.enable_grad():
            y = self.b(y)
        y = self.c(y)
    return self.d(y)


def switched_by_hand(self, x):
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    y = self.a(x)
    torch.set_grad_enabled(before)
    return self.d(torch.inference_mode()(self.c)(self.b(y)).clone())


@pytest.mark.parametrize("run", ["real", "shapes"])
@pytest.mark.parametrize("body", [switched_off, switched_by_hand])
def test_where_gradients_are_off(body, run, tmp_path):
    document = saved(Net(body, "abcd"), tmp_path, run=run)
    assert [row["grad_enabled"] for row in rows(document, "linear")] == [False, True, False, True]


def test_stock_layers_are_recorded_as_if_they_had_run(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(4, 8, 1),
        nn.Conv2d(8, 8, 3, 2, 1, groups=2, bias=False),
        nn.BatchNorm2d(8, eps=0.1, momentum=None),
        nn.BatchNorm2d(8, affine=False),
        nn.LayerNorm(3),
        nn.Linear(3, 2),
    )
    real, shapes = (saved(model, tmp_path, (1, 4, 6, 6), run=run) for run in ("real", "shapes"))
    assert real | {"run": "shapes"} == shapes


def test_an_op_is_known_by_what_it_is_and_not_by_its_name():
    assert ops.lookup(torch.Tensor.float).rearranges
    assert ops.lookup(torch.Tensor.__float__).is_value_read
    spellings = (torch.cat, torch.concat, torch.ops.aten.cat, torch.ops.aten.cat.default)
    assert {(op.name, op.mixes_data) for op in map(ops.lookup, spellings)} == {("cat", True)}

    def cat(tensors):
        return tensors

    assert not ops.lookup(cat).is_vetted


def test_a_large_models_file_is_small(llama, tmp_path):
    llama.save(tmp_path / "net.json")
    assert (tmp_path / "net.json").stat().st_size < 5_000_000


def test_version_2_files_open():
    loaded = modflow.load(DATA / "version2.json")
    unpickled = pickle.loads((DATA / "version2.pickle").read_bytes())
    assert contents(loaded) == contents(unpickled) == contents(unpickled.view())
    assert list(loaded.edges) == list(modflow.load(DATA / "version1.json").edges)
    names = [row.name for row in view_of(loaded).record.operations if row.kind == "op"]
    assert names == ["conv2d", "batch_norm", "relu", "mean", "mul", "linear", "add", "T", "matmul"]


def test_a_version_1_file_keeps_all_it_had_when_it_is_saved_again(tmp_path):
    old = json.loads((DATA / "version1.json").read_text())
    modflow.load(DATA / "version1.json").save(tmp_path / "net.json")
    new = json.loads((tmp_path / "net.json").read_text())
    assert (new["version"], new["operations"]) == (3, None)
    for table in ("modules", "weights", "calls", "steps"):
        assert [{key: row[key] for key in old[table][0]} for row in new[table]] == old[table]
    assert contents(modflow.load(tmp_path / "net.json")) == contents(
        modflow.load(DATA / "version1.json")
    )


def test_a_column_that_is_not_known_is_no_damage(tmp_path):
    text = (DATA / "version2.json").read_text().replace('"size":', '"remark": "mine", "size":')
    (tmp_path / "net.json").write_text(text)
    assert modflow.load(tmp_path / "net.json").graph["params"] == 68
