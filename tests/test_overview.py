"""Overviews, pictures that fit, and colours by cost."""

import json
import pickle
import re

import pytest
import torch
from torch import nn

import modflow
from benchmarks import networks, pictures
from modflow import ModflowError
from modflow.cli.main import main
from tests.helpers import SIZE, Net, Residual, dense, torchvision_graph


def layers(graph):
    return [node for node, kind in graph.nodes(data="kind") if kind == "layer"]


def drawn(graph, folder, suffix="svg", **options):
    if suffix == "svg":
        pytest.importorskip("pygraphviz")
    graph.save(folder / f"net.{suffix}", **options)
    return (folder / f"net.{suffix}").read_text("utf-8").replace("&#45;", "-")


def test_auto_opens_stages_and_passes_through_wrappers(llama):
    blocks = layers(torchvision_graph("resnet50").view(depth="auto"))
    assert blocks[:3] == ["conv1", "bn1", "layer1.0"] and len(blocks) == 19
    assert "features.denseblock3" in torchvision_graph("densenet121").view(depth="auto")
    overview = llama.view(depth="auto")
    assert layers(overview)[-3:] == ["model.layers.79", "model.norm", "lm_head"]
    assert sum(macs for _, macs in overview.nodes(data="macs")) == llama.graph["macs"]
    text = overview.to_text("modules")
    assert "80 x LlamaDecoderLayer" in text and "LlamaMLP" not in text


def test_open_within_any_depth(resnet, llama, tmp_path):
    view = resnet.view(depth=1, open=["layer2.0"])
    assert layers(view)[2:5] == ["layer1", "layer2.0.conv1", "layer2.0.bn1"]
    assert layers(view)[-4:] == ["layer2.1", "layer3", "layer4", "fc"]
    assert "layer4.1.conv2" in resnet.view(depth=0, open="BasicBlock")
    assert "model.layers.3" in llama.view(depth=0, open="model.layers")
    assert "model.layers.57.mlp" in llama.view(depth="auto", open="*.57")
    assert "downsample" in view.to_text("modules") and "Conv2d(256" not in view.to_text("modules")
    view.save(tmp_path / "net.json")
    for same in (modflow.load(tmp_path / "net.json"), pickle.loads(pickle.dumps(view))):
        assert list(same.view(reduce=False)) == list(view)
    assert list(view.view(open=())) == list(resnet.view(depth=1))
    for options, message in [
        ({"open": "layer5"}, "Did you mean"),
        ({"open": [1]}, "paths"),
        ({"depth": "all"}, "'auto'"),
    ]:
        with pytest.raises(ModflowError, match=message):
            resnet.view(**options)


@pytest.fixture(scope="module")
def graphs(llama, whisper):
    own = {"unet": networks.UNet(), "yolo": networks.YoloLike()}
    found = {name: modflow.layer_graph(model, (1, 3, 64, 64)) for name, model in own.items()}
    found |= {name: torchvision_graph(name) for name in ("resnet50", "densenet121", "googlenet")}
    return found | {"llama": llama, "whisper": whisper}


@pytest.mark.parametrize(
    "name", ["unet", "yolo", "resnet50", "densenet121", "googlenet", "llama", "whisper"]
)
@pytest.mark.parametrize("reduce", [True, False])
def test_a_picture_fits_a4_and_no_line_crosses_a_box_or_text(graphs, name, reduce, tmp_path):
    drawn(graphs[name].view(reduce=reduce), tmp_path)
    found = pictures.measure(tmp_path / "net.svg")
    assert found["names"] >= 6 and found["width"] > 0.6 and found["boxes"] >= 10
    assert found["crossed"] == []


def test_the_measure_sees_a_line_through_a_box(graphs, tmp_path):
    text = drawn(graphs["llama"], tmp_path)
    through = r'\1d="M0,0C300,-700 300,-700 300,0"'
    (tmp_path / "net.svg").write_text(re.sub(r'(<path fill="none"[^>]*? )d="[^"]*"', through, text))
    assert pictures.measure(tmp_path / "net.svg")["crossed"]


def test_a_picture_says_what_it_closed_and_opens_it_on_request(graphs, tmp_path):
    graph = graphs["densenet121"]
    text = drawn(graph, tmp_path)
    assert "drawn closed" in text and "closed module" in text and "view(" not in text
    assert text.count("1×256×56×56") == 2  # In this box and the next, and not on the arrow.
    assert "1×64×56×56 → 1×256×56×56" in text and "335k parameters, 1.04G MACs" in text
    assert "denselayer6" in drawn(graph.view(open=["features.denseblock1"]), tmp_path)
    assert "dashed: a skip" in drawn(graphs["unet"].view(reduce=False), tmp_path)


def dashed(text):
    return re.findall(r"<title>n(\d+)-&gt;n(\d+)</title>\n<path[^>]*dasharray", text)


def test_one_dashed_arrow_for_each_hidden_join(resnet, graphs, tmp_path):
    ids = list(resnet)
    found = dashed(drawn(resnet, tmp_path, collapse=False))
    assert [(ids[int(a)], ids[int(b)]) for a, b in found] == [
        ("bn1", "layer1.0.bn2"),
        ("layer1.0.bn2", "layer1.1.bn2"),
        *((f"layer{n}.0.downsample.1", f"layer{n}.1.bn2") for n in (2, 3, 4)),
    ]
    counts = {name: len(dashed(drawn(graphs[name], tmp_path))) for name in ("llama", "unet")}
    assert counts == {"llama": 2, "unet": 3}


@pytest.mark.parametrize("reduce", [True, False])
@pytest.mark.parametrize(
    ("suffix", "mark"), [("svg", "dasharray"), ("dot", "=dashed"), ("mmd", "-.->")]
)
def test_skips_can_be_left_out(resnet, tmp_path, suffix, mark, reduce):
    graph = resnet.view(reduce=reduce)
    assert mark in drawn(graph, tmp_path, suffix)
    assert mark not in drawn(graph, tmp_path, suffix, skips=False)
    graph.save(saved := tmp_path / "net.json")
    assert (
        main(["show", str(saved), "--no-skips", "-o", str(path := tmp_path / f"a.{suffix}")]) == 0
    )
    assert mark not in path.read_text("utf-8")


def test_each_kind_of_block_is_open_once(graphs, tmp_path):
    text = drawn(graphs["resnet50"], tmp_path)
    assert text.count(">conv3<") == 2 and text.count("downsample") == 1
    assert "layer4.0" in text


def test_an_edited_graph_is_drawn_as_it_is(graphs, tmp_path):
    graph = graphs["resnet50"].copy()
    graph.add_edge("fc", "conv1"), graph.add_edge("fc", "mine")
    assert ">mine<" in drawn(graph, tmp_path)


def test_each_edge_has_the_shape_that_it_carries(tmp_path):
    parts = {"a": nn.Linear(4, 3), "b": nn.Linear(4, 5)}
    both = Net(lambda m, x: (m.a(x), m.b(x)), "", **parts)
    readers = {"a": nn.Bilinear(3, 4, 1), "b": nn.Bilinear(5, 4, 1)}
    model = Net(lambda m, x: (m.a((y := m.both(x))[0], x), m.b(y[1], x)), "", both=both, **readers)
    graph = modflow.layer_graph(model, SIZE, depth=1)
    assert re.findall(r'n1 -> n(\d) \[label=" (.*?)"', drawn(graph, tmp_path, "dot")) == [
        ("2", "2×3"),
        ("3", "2×5"),
    ]


def test_a_result_that_is_read_twice_is_one_shape_on_its_edge(tmp_path):
    first, twice = Net(lambda m, x: m.a(x), "a"), Net(lambda m, xy: m.a(xy[0]) + xy[0] * xy[1], "a")
    model = Net(lambda m, x: m.twice((m.first(x), m.a(x))), "a", first=first, twice=twice)
    assert ', +1"' not in drawn(modflow.layer_graph(model, SIZE, depth=1), tmp_path, "dot")


def test_closed_boxes_lose_their_costs_if_nothing_else_makes_the_picture_fit(tmp_path):
    timm = pytest.importorskip("timm")
    graph = modflow.layer_graph(timm.create_model("hrnet_w18_small").eval(), (1, 3, 224, 224))
    assert "their shapes and costs" in drawn(graph, tmp_path)
    assert pictures.measure(tmp_path / "net.svg")["names"] >= 6


def test_a_repeat_of_calls_begins_where_a_call_does():
    def body(m, x):
        levels = [m.a(x), m.b(x), *[m.c(x)] * 3]
        return [m.head(level) for level in levels]

    head = Net(lambda m, x: m.b(y := m.a(x)) + m.c(y))
    model = Net(lambda m, x: sum(body(m, x)), head=head)
    (heading,) = re.findall("┏.*", modflow.layer_graph(model, SIZE).to_text(collapse=True))
    assert "head.(a, b, c)" in heading


def test_dense_wiring_is_drawn_more_simply_or_refused(tmp_path):
    graph = modflow.layer_graph(dense(60), SIZE, reduce=False)
    assert "Not all skips fit" in drawn(graph, tmp_path)
    assert drawn(graph, tmp_path, collapse=False).count('class="edge"') == graph.number_of_edges()
    with pytest.raises(ModflowError, match="depth='auto'"):
        drawn(modflow.layer_graph(dense(120), SIZE, reduce=False), tmp_path, collapse=False)


def test_mermaid_keeps_under_its_limit_of_edges(graphs, tmp_path):
    text = drawn(graphs["densenet121"].view(reduce=False), tmp_path, "mmd")
    assert 10 < len(re.findall(r"-->|-\.->|==>", text)) <= 500 and len(text) < 50_000


def test_a_very_long_name(tmp_path):
    model = nn.Sequential()
    model.add_module("a" * 40_000, type("B" * 40_000, (nn.Linear,), {})(4, 4))
    assert "a…a" in drawn(modflow.layer_graph(model, SIZE), tmp_path)


def fills(text):
    return dict(
        pair[::-1]
        for pair in re.findall(r'tile">\n.*\n<path fill="(.*?)".*\n<text.*?>(.*?)<', text)
    )


def test_colour_by_a_cost_or_by_the_users_numbers(resnet, tmp_path):
    view = resnet.view(depth=1)
    text = drawn(view, tmp_path, color_by="macs")
    assert (
        fills(text)["layer1"] == "#f0704f" and fills(text)["bn1"] == "#ffffff" and ">462M<" in text
    )
    timings = {"layer1.0.conv1": 1, "layer1.1": 3.0, "layer1.1.bn1": 99, "fc": torch.tensor(2)}
    found = fills(drawn(view, tmp_path, color_by=timings))
    assert (found["layer1"], found["fc"], found["layer2"]) == ("#f0704f", "#fdc58a", "#f0f0f0")
    view.nodes["fc"]["ms"] = 5
    assert "ms: 5" in drawn(view, tmp_path, color_by="ms")
    assert all(
        "F0704F" in drawn(view, tmp_path, suffix, color_by="params") for suffix in ("dot", "mmd")
    )


@pytest.mark.parametrize(
    ("name", "color_by", "message"),
    [
        ("a.dot", "mac", "Did you mean 'macs'"),
        ("a.dot", {"cv1": 1}, "'cv1', which is no node"),
        ("a.dot", {"fc": float("nan")}, "finite numbers"),
        ("a.dot", "type", "finite numbers"),
        ("a.dot", [1], "a dict of numbers"),
        ("a.json", "macs", "not to .json"),
    ],
)
def test_bad_colours(resnet, tmp_path, name, color_by, message):
    with pytest.raises(ModflowError, match=message):
        resnet.save(tmp_path / name, color_by=color_by)


def test_from_the_command(resnet, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    resnet.save("net.json")
    (tmp_path / "ms.json").write_text(json.dumps({"layer4": 7}))
    assert main(["show", "net.json", "--depth", "auto", "--open", "layer4.1"]) == 0
    assert "layer4.1.conv2" in (text := capsys.readouterr().out) and "layer4.0.conv2" not in text
    assert (
        main(
            [
                "show",
                "net.json",
                "--depth",
                "1",
                "--color-by",
                "ms.json",
                "-o",
                "a.dot",
                "-o",
                "a.txt",
            ]
        )
        == 0
    )
    assert "value: 7" in (tmp_path / "a.dot").read_text()
    assert main(["show", "net.json", "--color-by", "macs"]) == 2


def test_deep_text_heads_each_module_once():
    def stage(width):
        return Net(
            lambda m, x: m.residual_blocks_of_it(x),
            "",
            residual_blocks_of_it=nn.Sequential(
                *(Residual(4, nn.LeakyReLU(n + width)) for n in range(3))
            ),
        )

    model = nn.Sequential()
    model.the_encoder_of_the_model = nn.Sequential(stage(0), stage(5))
    text = modflow.layer_graph(model, SIZE).to_text()
    assert text.count("\n│  the_encoder_of_the_model") == 2 and text.count("leaky_relu") == 6
    assert re.search(r"\n● +2\.fc +Linear", text) and max(map(len, text.splitlines())) <= 100
