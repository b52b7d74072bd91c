"""`consumers` and `producers` with `of`, which look through all other layers."""

import json
import subprocess
import sys

import pytest
from torch import nn

import modflow
from modflow import ModflowError
from modflow.cli.main import main
from tests.helpers import Net, torchvision_model

WEIGHTED = nn.Conv2d, nn.Linear
AFTER_CONV1 = ["layer1.0.conv1", "layer1.1.conv1", "layer2.0.conv1", "layer2.0.downsample.0"]


@pytest.fixture(scope="module")
def resnet():
    return modflow.layer_graph(torchvision_model("resnet18"), (1, 3, 64, 64))


@pytest.fixture
def graph():
    def body(m, x):
        y = m.norm(m.a(x))
        return m.c(m.norm(m.b(y)) + y), y

    return modflow.layer_graph(Net(body, norm=nn.LayerNorm(4)), (1, 4))


def test_the_next_weight_layers_of_resnet_in_any_view(resnet):
    for view in (resnet, resnet.view(depth=1), resnet.view(fold="none", roll=True)):
        assert view.consumers("conv1", of=WEIGHTED) == AFTER_CONV1
    before = ["conv1", "layer1.0.conv2", "layer1.1.conv2"]
    assert resnet.producers("layer2.0.conv1", of=WEIGHTED) == before
    assert resnet.consumers("conv1", of=nn.Linear) == ["fc"]
    assert resnet.consumers("layer1", of=WEIGHTED) == AFTER_CONV1[2:]


@pytest.mark.parametrize("of", [nn.Linear, "Linear", "Lin*", "[abc]", ["b", ("c",)], "?.weight"])
def test_of_matches_as_find_does(graph, of):
    assert graph.consumers("a", of=of) == ["b", "c"]


def test_only_the_first_match_on_each_path_is_listed(graph):
    assert graph.producers("c", of=nn.Linear) == ["a", "b"]
    assert graph.consumers("a", of=nn.LayerNorm) == ["norm"]
    assert graph.consumers("norm:1", of=nn.LayerNorm) == ["norm:2"]
    assert graph.producers("c", of="<input*") == ["<input:x>"]
    assert graph.consumers("c", of=nn.Linear) == graph.consumers("a", of=nn.Conv2d) == []


@pytest.mark.parametrize("of", [3, False, (), nn.ReLU(), [nn.Linear, None], {"a": 1}, len])
def test_a_wrong_of_is_an_error(graph, of):
    without_layers = modflow.layer_graph(Net(lambda m, x: x + 1, ""), (1, 4))
    for ask in (graph.consumers, graph.producers, without_layers.consumers):
        with pytest.raises(ModflowError, match="of takes a glob, a class or a class name"):
            ask("<input:x>", of=of)


def test_a_saved_graph_answers_in_the_command_and_without_torch(graph, tmp_path, capsys):
    graph.save(path := str(tmp_path / "net.json"))
    assert main(["consumers", path, "a", "--of", "b", "--of", "c", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == ["b", "c"]
    assert main(["producers", path, "c", "--of", "Linear"]) == 0
    assert capsys.readouterr().out.split() == ["a", "b"]
    code = (
        "import sys; sys.modules['torch'] = None; import modflow;"
        "print(*modflow.load(sys.argv[1]).consumers('a', of='Linear'))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path]).split() == [b"b", b"c"]
