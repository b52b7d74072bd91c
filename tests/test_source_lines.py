"""The line of code behind each node."""

import importlib
import inspect
import json
import linecache
import sys

import pytest
import torch
from torch import fx, nn

import modflow
from tests.helpers import ROOT, SIZE, Net, large


def code_at(source):
    path, _, number = source.rpartition(":")
    return linecache.getline(str(ROOT / path), int(number)).strip()


class Checkpointable(nn.Linear):
    def __call__(self, *args):  # as transformers' decoder layers have it
        return super().__call__(*args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.LayerNorm(4)))
        self.wrapped, self.table = Checkpointable(4, 4), nn.Embedding(4, 4)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        y = self.stack(x)
        y = self.wrapped(y)
        y = self.wrapped.forward(y)
        y = y * self.gain
        return y @ self.table.weight


@pytest.mark.parametrize("run", ["real", "shapes", "symbolic"])
def test_each_node_has_the_line_that_called_it(run):
    graph = modflow.layer_graph(large(lambda m, x: m.block(x), block=Block()), SIZE, run=run)
    nodes = graph.view(fold="none").nodes(data="source")
    assert {node: source and code_at(source) for node, source in nodes} == {
        "<input:x>": None,
        "block.stack.0": "y = self.stack(x)",
        "<op:relu>": "y = self.stack(x)",
        "block.stack.1.1": "y = self.stack(x)",
        "block.wrapped": "y = self.wrapped(y)",
        "block.wrapped:2": "y = self.wrapped.forward(y)",
        "block.gain": "y = y * self.gain",
        "<op:mul>": "y = y * self.gain",
        "block.table": "return y @ self.table.weight",
        "<output>": None,
    }
    assert "m.block(x)" in code_at(graph.view(depth=1).nodes["block"]["source"])


def test_the_path_starts_at_the_import_root(resnet18, resnet):
    lines, start = inspect.getsourcelines(type(resnet18.layer1[0]).forward)
    number = start + next(at for at, line in enumerate(lines) if "self.conv2(" in line)
    assert resnet.nodes["layer1.0.conv2"]["source"] == f"torchvision/models/resnet.py:{number}"


def test_a_model_of_torchs_own_code_has_no_lines():
    graph = modflow.layer_graph(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), SIZE, fold="none")
    assert {source for _, source in graph.nodes(data="source")} == {None}


MODEL = """from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
    def forward(self, x):
        return self.fc(x).relu()
"""


@pytest.mark.parametrize("file", ["mine.py", "mine/__init__.py", "mine/nets/small.py"])
def test_a_saved_graph_is_the_same_wherever_the_code_lies(file, tmp_path, monkeypatch):
    texts = []
    for root in (tmp_path / "home" / "ann", tmp_path / "mine"):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(MODEL)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(root)
            name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            modflow.layer_graph(importlib.import_module(name).Net(), SIZE).save(root / "net.json")
        for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
            del sys.modules[name]
        texts.append((root / "net.json").read_text())
    assert texts[0] == texts[1] and str(tmp_path) not in texts[0]
    assert modflow.load(root / "net.json").nodes["fc"]["source"] == f"{file}:7"
    ops = [row["source"] for row in json.loads(texts[0])["operations"] if row["kind"] == "op"]
    assert ops == [f"{file}:7"] * 2


def test_code_that_fx_wrote_is_torchs():
    inner = fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4)))
    graph = modflow.layer_graph(Net(lambda m, x: m.inner(x), inner=inner), SIZE)
    assert "m.inner(x)" in code_at(graph.nodes["inner.0"]["source"])


def test_fxs_tools_find_the_line_in_stack_trace():
    traced = modflow.trace(Block(), SIZE)
    node = next(node for node in traced.graph.nodes if node.target == "wrapped")
    path, number = node.meta["source"].split(":")
    assert node.stack_trace.startswith(f'File "{path}", line {number}, in forward\n')
    assert "code: y = self.wrapped(y)" in traced.graph_module().print_readable(print_output=False)


@pytest.mark.parametrize("size", [SIZE, None])
def test_a_parameter_has_the_line_of_its_first_use(size):
    model = Net(lambda m, x: m.a(x) + m.shift, shift=nn.Parameter(torch.ones(4)))
    assert "m.shift" in code_at(modflow.layer_graph(model, size).nodes["shift"]["source"])


def test_a_home_folder_that_is_a_package_is_not_named(tmp_path, monkeypatch):
    (home := tmp_path / "ann").mkdir()
    (home / "__init__.py").touch()
    (home / "small.py").write_text(MODEL)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.syspath_prepend(tmp_path)
    graph = modflow.layer_graph(importlib.import_module("ann.small").Net(), SIZE)
    assert graph.nodes["fc"]["source"] == "small.py:7"
