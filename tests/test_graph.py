"""ResNet-18's right values, and LayerGraph as a networkx graph."""

import copy
import pickle

import networkx as nx
import pytest
import torch
from torch import nn

import modflow
from tests.helpers import SIZE, Residual, contents, python


def test_the_default_view(resnet):
    kinds = [kind for _, kind in resnet.nodes(data="kind")]
    assert kinds == ["input", *["layer"] * 41, "output"]
    assert (resnet.number_of_edges(), resnet.graph["params"]) == (45, 11_689_512)
    assert list(resnet.pred["layer2.1.conv1"]) == ["layer2.0.bn2", "layer2.0.downsample.1"]
    assert list(resnet.pred["layer1.1.conv1"]) == ["layer1.0.bn2"]
    assert resnet.graph["notes"] == []


def test_a_nodes_attributes(resnet):
    attributes = dict(resnet.nodes["layer1.0.bn2"])
    assert attributes.pop("source").startswith("torchvision/models/resnet.py:")
    assert attributes == {
        "kind": "layer",
        "path": "layer1.0.bn2",
        "call": 1,
        "type": "BatchNorm2d",
        "bases": ["_BatchNorm", "_NormBase", "Module"],
        "config": nn.BatchNorm2d(64).extra_repr(),
        "scope": "layer1.0",
        "in_shapes": [(1, 64, 56, 56)],
        "out_shapes": [(1, 64, 56, 56)],
        "out_dtypes": ["float32"],
        "out_bytes": 64 * 56 * 56 * 4,
        "macs": 0,
        "weight_bytes": 512,
        "tied": [],
        "params": 128,
        "trainable": 128,
        "ops": ["add", "relu"],
        "aliases": [],
        "functional": False,
    }
    assert resnet.nodes["conv1"]["scope"] == "ResNet"


def test_other_views(resnet):
    whole = resnet.view(reduce=False)
    assert whole.number_of_edges() == 60
    assert whole.edges["bn1", "layer1.1.conv1"]["skip"] is True
    assert set(whole.view(fold="merge").pred["layer1.0.bn2"]) == {"layer1.0.conv2", "bn1"}
    assert list(whole.view(fold="joins").pred["<op:add>"]) == ["bn1", "layer1.0.bn2"]
    assert len(resnet.view(fold="none")) == 43 + 17 + 8 + 3
    chain = ["<input:x>", "conv1", "bn1", "layer1", "layer2", "layer3", "layer4", "fc", "<output>"]
    assert list(resnet.view(depth=1).edges) == list(nx.utils.pairwise(chain))
    assert contents(resnet.view(depth=1).view(depth=None)) == contents(resnet)


def test_every_leaf(resnet18):
    graph = modflow.layer_graph(resnet18, (1, 3, 224, 224), layers="leaf")
    assert graph.find("layer1.0.relu") == ["layer1.0.relu", "layer1.0.relu:2"]
    assert graph.producers("layer1.0.relu:2") == ["maxpool", "layer1.0.bn2"]


def test_the_fx_level(resnet18):
    graph = modflow.trace(resnet18, (1, 3, 224, 224)).graph
    graph.lint()
    assert isinstance(graph, torch.fx.Graph)
    assert all(node.meta["scope"] and node.meta["out_shapes"] for node in graph.nodes)
    add = next(node for node in graph.nodes if node.target == "add_")
    assert (add.meta["path"], list(add.meta["nn_module_stack"])) == (
        "layer1.0",
        ["layer1", "layer1.0"],
    )
    assert add.args[0].target == "layer1.0.bn2"


@pytest.mark.parametrize(
    "duplicate",
    [
        modflow.LayerGraph.copy,
        copy.copy,
        copy.deepcopy,
        lambda graph: pickle.loads(pickle.dumps(graph)),
        lambda graph: pickle.loads(pickle.dumps(graph.subgraph(graph))),
        lambda graph: graph.reverse().reverse(),
    ],
)
def test_copies_keep_the_trace_and_the_order(resnet, duplicate):
    twin = duplicate(resnet)
    assert (list(twin), str(twin)) == (list(resnet), str(resnet))
    assert twin.view(reduce=False).number_of_edges() == 60


def test_edits_change_what_is_printed_but_no_answer(resnet):
    few = list(resnet)[3:8]
    assert list(resnet.subgraph(few[::-1])) == few
    edited = resnet.copy()
    edited.remove_node("bn1")
    edited.add_edge("conv1", "my note")
    assert " bn1 " not in str(edited) and "my note" in str(edited)
    assert edited.producers("layer1.0.conv1") == ["bn1"]
    assert contents(edited.view()) == contents(resnet)
    with pytest.raises(modflow.ModflowError, match="no trace behind it"):
        nx.relabel_nodes(resnet, str.upper).unused()


def test_a_very_deep_model_needs_no_recursion():
    graph = modflow.layer_graph(nn.Sequential(*[Residual()] * 3000), SIZE)
    assert graph.number_of_edges() == 6001
    assert len(pickle.loads(pickle.dumps(graph)).to_text().splitlines()) == 7
    assert len(graph.upstream("<output>")) == 6001


def test_no_output_depends_on_the_hash_seed(tmp_path):
    script = """
import sys, modflow, torch
graph = modflow.layer_graph(torch.nn.Transformer(8, 2, 5, 5, 8), [(3, 1, 8)] * 2, reduce=False)
for suffix in "json graphml txt dot mmd html".split():
    graph.save(f"{sys.argv[1]}.{suffix}")
"""
    for seed in "12":
        assert python("-c", script, tmp_path / seed, env={"PYTHONHASHSEED": seed}).returncode == 0
    files = [[path.read_bytes() for path in sorted(tmp_path.glob(f"{seed}.*"))] for seed in "12"]
    assert len(files[0]) == 6 and files[0] == files[1]
