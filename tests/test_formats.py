"""Files: every format is read back by a reader of its own."""

import codecs
import csv
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import pytest
from torch import nn

import modflow
from tests.helpers import HOSTILE, ROOT, SIZE, Residual, contents, hostile_graph, python

VERSION_1 = Path(__file__).parent / "data" / "version1.json"
OLD_FILES = [VERSION_1, VERSION_1.with_stem("version2")]
SHOWN = HOSTILE.replace("\n", "\\n").replace("\x1b", "\\x1b").replace("\0", "\\x00")


@pytest.fixture(scope="module")
def graph():
    return modflow.layer_graph(nn.Sequential(*(Residual() for _ in range(3))), SIZE, reduce=False)


def test_graphml_reads_back_in_networkx(resnet, tmp_path):
    resnet.view(reduce=False).save(path := tmp_path / "NET.GraphML")
    back = nx.read_graphml(path)
    assert list(back.edges(data=True)) == list(resnet.view(reduce=False).edges(data=True))
    facts = back.nodes["bn1"]
    assert (facts["label"], facts["params"], facts["functional"]) == ("bn1", 128, False)
    assert json.loads(facts["out_shapes"]) == [[1, 64, 112, 112]]
    assert "path" not in back.nodes["<output>"]


def test_graphml_reads_back_in_igraph(resnet, tmp_path):
    igraph = pytest.importorskip("igraph")
    for each in (resnet, hostile_graph()):
        each.save(path := tmp_path / "net.graphml")
        back = igraph.Graph.Read_GraphML(str(path))
        ids = list(each)
        assert [(ids[u], ids[v]) for u, v in back.get_edgelist()] == list(each.edges)
        assert back.vs["params"] == [count for _, count in each.nodes(data="params")]
        assert back.vs["label"][-1] == "<output>" and back.es["skip"][0] is False


def test_graphml_has_source_lines(resnet, tmp_path):
    resnet.save(path := tmp_path / "net.graphml")
    expected = dict(resnet.nodes(data="source"))
    assert expected["conv1"].startswith("torchvision/models/resnet.py:")
    back = nx.read_graphml(path)
    assert dict(back.nodes(data="source")) == expected
    assert list(back.edges) == list(resnet.edges)  # An edge has a `source` in GraphML too.
    back = pytest.importorskip("igraph").Graph.Read_GraphML(str(path))
    assert back.vs["source"] == [source or "" for source in expected.values()]
    assert [(edge.source_vertex["label"], edge.target_vertex["label"]) for edge in back.es] == list(
        resnet.edges
    )


def test_graphml_suits_cytoscape_and_gephi(resnet, tmp_path):
    graph = resnet.copy()
    graph.nodes["fc"].update({"d3": 1, "my note": "a", "mixed": 1})
    graph.nodes["bn1"]["mixed"] = "one"
    graph.save(path := tmp_path / "net.graphml")
    root = ElementTree.parse(path).getroot()
    tags = [element.tag.partition("}")[2] for element in root.find("{*}graph")]
    assert tags == sorted(tags, key=["data", "node", "edge"].index) and tags[0] == "data"
    keys = [key.get("id") for key in root.findall("{*}key")]
    assert len({*keys}) == len(keys) and not any(re.fullmatch(r"d\d+", key) for key in keys)
    assert root.find("{*}graph").get("id") == "ResNet" and {"label", "macs", "skip"} < {*keys}
    back = nx.read_graphml(path)
    assert (back.graph["params"], back.nodes["fc"]["params"]) == (11_689_512, 513_000)
    assert [back.nodes[node]["mixed"] for node in ("bn1", "fc")] == ["one", 1]


def table(graph, path):
    graph.save(path)
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_csv_has_a_row_for_each_node(resnet, tmp_path):
    rows = table(resnet, tmp_path / "net.csv")
    assert [row["node"] for row in rows] == list(resnet)
    assert sum(int(row["macs"]) for row in rows) == resnet.graph["macs"]
    assert (rows[1]["params"], json.loads(rows[1]["out_shapes"])) == ("9408", [[1, 64, 112, 112]])
    assert rows[1]["source"] == resnet.nodes["conv1"]["source"] and rows[0]["path"] == ""


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(1)", " =1", "\t=1", "\r=1", "a;=1"])
def test_no_cell_is_a_formula(text, tmp_path):
    graph = modflow.LayerGraph()
    graph.add_node(text, type=text, gain=-1.5, more=[text], **{text: 1})
    path = tmp_path / "net.csv"
    assert table(graph, path)[0]["gain"] == "-1.5"
    for delimiter in ",;":
        rows = csv.reader(path.read_text().splitlines(), delimiter=delimiter)
        cells = [cell for row in rows for cell in row if cell != "-1.5"]
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


def test_users_text_stays_text(tmp_path):
    graph = hostile_graph()
    for style in ("flow", "tree", "modules"):
        text = graph.to_text(style)
        assert SHOWN in text and "\x1b" not in text
    graph.save(tmp_path / "net.graphml")
    assert SHOWN.replace("\\n", "\n", 1) in nx.read_graphml(tmp_path / "net.graphml")
    graph.save(tmp_path / "net.json")
    assert contents(modflow.load(tmp_path / "net.json")) == contents(graph)


def test_pictures(graph, tmp_path, capfd):
    pygraphviz = pytest.importorskip("pygraphviz")
    for suffix, magic in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        graph.save(path := tmp_path / f"net.{suffix}")
        assert path.read_bytes().startswith(magic)
    assert capfd.readouterr().err == ""
    graph.save(tmp_path / "net.dot")
    parsed = pygraphviz.AGraph(str(tmp_path / "net.dot"))
    assert (len(parsed), len(parsed.edges()), len(parsed.subgraphs())) == (8, 13, 3)
    dashed = [edge for edge in parsed.edges() if edge.attr["style"] == "dashed"]
    assert len(dashed) == 6 and dashed[0].attr["label"].strip() == "2×4"


def svg_text(graph, folder, **options):
    pytest.importorskip("pygraphviz")
    graph.save(folder / "net.svg", **options)
    root = ElementTree.parse(folder / "net.svg").getroot()
    assert not root.findall(".//{*}script")
    return root, "".join(root.itertext()).replace("\xa0", " ")


def test_users_text_stays_text_in_a_picture(tmp_path):
    assert SHOWN in svg_text(hostile_graph(), tmp_path)[1]


def test_a_folded_llama_fits_one_page(llama, tmp_path):
    root, text = svg_text(llama, tmp_path)
    assert "layers.[0-79]  80 ×" in text
    width, height = (float(root.get(side).removesuffix("pt")) for side in ("width", "height"))
    assert min(595 / width, 842 / height) > 0.9


def test_a_large_picture_closes_modules_and_says_so(tmp_path):
    blocks = (Residual(act=nn.LeakyReLU(slope)) for slope in range(70))
    graph = modflow.layer_graph(nn.Sequential(*blocks), SIZE)
    closed, opened = svg_text(graph, tmp_path)[1], svg_text(graph, tmp_path, collapse=True)[1]
    assert "drawn closed" in closed and "LayerNorm" not in closed
    assert opened.count("LayerNorm") == 70


def test_notebooks_get_a_picture_or_else_text(graph, monkeypatch):
    pytest.importorskip("pygraphviz")
    picture = graph._repr_mimebundle_()["image/svg+xml"]
    assert picture.startswith("<svg") and "<style" not in picture and 'fill="white"' in picture
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert graph._repr_mimebundle_() == {"text/plain": graph.to_text()}
    with pytest.raises(modflow.ModflowError, match=r"pip install '.\[draw\]'"):
        graph.save("net.svg")


def test_mermaids_own_parser(graph, llama, whisper, tmp_path):
    folder = ROOT / "tests" / "mermaid"
    if not (shutil.which("node") and (folder / "node_modules").is_dir()):
        pytest.skip("needs Node.js and `npm ci --prefix tests/mermaid`")
    for name, each in {"a": graph, "b": llama, "c": whisper, "d": hostile_graph()}.items():
        each.save(tmp_path / f"{name}.mmd")
    (tmp_path / "e.mmd").write_text('flowchart TD\n  a("unclosed)')
    command = ["node", folder / "parse.mjs", *sorted(tmp_path.iterdir())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["ok"] * 4 + ["rejected"], done.stderr
    assert "<b>" not in (tmp_path / "d.mmd").read_text()


def test_tensorboards_own_loader(resnet, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        resnet.to_tensorboard(writer)
    nodes = {
        node.name: node
        for node in accumulator.EventAccumulator(str(tmp_path)).Reload().Graph().node
    }
    assert len(nodes) == 43 and sum(len(node.input) for node in nodes.values()) == 45
    node = nodes["ResNet/layer1/0/conv1"]
    assert (node.op, list(node.input)) == ("Conv2d", ["ResNet/bn1"])
    assert [dim.size for dim in node.attr["_output_shapes"].list.shape[0].dim] == [1, 64, 56, 56]
    with pytest.raises(modflow.ModflowError, match="still open"):
        resnet.to_tensorboard(writer)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("net.graphmll", "Did you mean '.graphml'"),
        ("no/net.txt", "no folder"),
        ("dir.txt", "Cannot write"),
    ],
)
def test_a_bad_destination(graph, tmp_path, name, message):
    (tmp_path / "dir.txt").mkdir()
    with pytest.raises(modflow.ModflowError, match=message):
        graph.save(tmp_path / name)
    assert os.listdir(tmp_path) == ["dir.txt"]


def test_a_failed_save_leaves_the_old_file(graph, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "net.graphml").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(modflow.ModflowError, match="No space left"):
        graph.save(str(path))
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["net.graphml"])


def answers(graph):
    texts = [graph.to_text(style) for style in ("flow", "tree", "modules")]
    views = [contents(graph.view(depth=1)), contents(graph.view(fold="none", roll=True))]
    found = (
        graph.unused(),
        graph.stages(2),
        graph.chains(nn.Conv2d, nn.BatchNorm2d),
        graph.find(nn.Linear),
    )
    return contents(graph), graph.graph, texts, views, found


def test_json_round_trip(resnet, whisper, tmp_path):
    edited = resnet.subgraph(list(resnet)[2:9]).copy()
    edited.nodes["bn1"]["remark"] = "mine"
    for graph in (resnet.view(depth=2, reduce=False), whisper, edited):
        graph.save(tmp_path / "net.json")
        assert answers(modflow.load(tmp_path / "net.json")) == answers(graph)


def test_a_version_1_file_opens_without_torch():
    script = f"""
import sys, modflow
graph = modflow.load({str(VERSION_1)!r})
print(list(graph.edges), graph.producers("head"), graph.unused(), graph.graph["params"])
print(graph.chains("Conv2d", "BatchNorm2d"), graph.nodes["twin"]["aliases"], len(graph.cuts()))
graph.view(fold="none").to_text(), graph.to_text("modules")
assert "torch" not in sys.modules
"""
    done = python("-c", script)
    assert done.stdout.splitlines() == [
        "[('<input:x>', 'conv'), ('conv', 'norm'), ('norm', 'twin'), ('gain', 'twin'), "
        "('twin', 'head'), ('head', '<output:logits>')] ['norm', 'twin'] {'spare': 'never ran'} 68",
        "[('conv', 'norm')] ['mix'] 2",
    ], done.stderr


@pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: path.stem)
def test_an_old_file_and_its_pickle_open_without_source_lines(path, tmp_path):
    graph = pickle.loads(path.with_suffix(".pickle").read_bytes())
    assert contents(graph) == contents(graph.view()) == contents(modflow.load(path))
    assert {facts["source"] for facts in graph.nodes.values()} == {None}
    graph.save(tmp_path / "net.json")
    assert "edited" not in json.loads((tmp_path / "net.json").read_text())


class PickledContents(pickle.Unpickler):
    """Reads a pickled graph as the function that rebuilds it, and that function's arguments."""

    def find_class(self, module, name):
        rebuild = super().find_class(module, name)
        return lambda *arguments: (rebuild, arguments)


@pytest.mark.parametrize("form", ["json", "pickle", "pickle without a trace"])
@pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: path.stem)
def test_an_old_edited_graph_gains_the_later_attributes(path, form, tmp_path):
    with path.with_suffix(".pickle").open("rb") as file:
        rebuild, (nodes, edges, attributes, trace) = PickledContents(file).load()
    assert not any("source" in facts for _, facts in nodes)
    dict(nodes)["conv"]["source"] = "the user's own"
    nodes, edges = [*nodes, ("mine", {})], [*edges, ("conv", "mine", {})]
    if form == "json":
        edited = {"graph": attributes, "nodes": nodes, "edges": edges}
        (tmp_path / "net.json").write_text(json.dumps(json.loads(trace) | {"edited": edited}))
        graph = modflow.load(tmp_path / "net.json")
    else:
        graph = rebuild(nodes, edges, attributes, trace if form == "pickle" else None)
    sources = {node: facts["source"] for node, facts in graph.nodes.items()}
    assert sources == dict.fromkeys(dict(nodes)) | {"conv": "the user's own"}
    assert graph.has_edge("conv", "mine")
    if form != "pickle without a trace":
        assert graph.nodes["head"] == modflow.load(path).nodes["head"]


def test_a_graph_of_the_current_version_gains_no_attributes(graph, tmp_path):
    edited = graph.copy()
    del edited.nodes["0.fc"]["source"]
    edited.add_node("mine")
    edited.save(tmp_path / "net.json")
    assert contents(modflow.load(tmp_path / "net.json")) == contents(edited)
    for each in (edited, modflow.LayerGraph(edited)):
        assert contents(pickle.loads(pickle.dumps(each))) == contents(edited)


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: json.dumps(json.loads(data), indent=4, sort_keys=True).encode(),
    ],
)
def test_a_file_that_an_editor_saved_again(resave, tmp_path):
    (tmp_path / "net.json").write_bytes(resave(VERSION_1.read_bytes()))
    assert contents(modflow.load(tmp_path / "net.json")) == contents(modflow.load(VERSION_1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 99'), "newer modflow"),
        (lambda text: text[:900], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: '{"nodes": []}', "not a modflow graph"),
        (lambda text: "[1]", "not a modflow graph"),
        (lambda text: "<graphml/>", "not a modflow graph"),
        (lambda text: text.replace('"steps"', '"stops"'), "'steps' is missing"),
        (lambda text: text.replace('"parent": 0', '"parent": 99'), "rows that do not exist"),
        (lambda text: text.replace('"size": 4,', '"size": "4",'), "damaged"),
    ],
)
def test_a_file_that_cannot_be_loaded(spoil, message, tmp_path):
    (tmp_path / "net.json").write_text(spoil(VERSION_1.read_text()))
    with pytest.raises(modflow.ModflowError, match=message):
        modflow.load(tmp_path / "net.json")


@pytest.mark.parametrize(
    "edited",
    [
        {"graph": {}, "nodes": [], "edges": [["a"]]},
        {"graph": {}, "nodes": [["a", {}]], "edges": [["a", "b", {}]]},
        {"graph": {}, "nodes": [[None, {}]], "edges": []},
        {"graph": {}, "nodes": [["a", {}]], "edges": [["a", "a", {}, 4]]},
        {"graph": {}, "nodes": [["a", 1]], "edges": []},
        [],
    ],
)
def test_damaged_edits(edited, tmp_path):
    document = json.loads(VERSION_1.read_text()) | {"edited": edited}
    (tmp_path / "net.json").write_text(json.dumps(document))
    with pytest.raises(modflow.ModflowError, match="damaged"):
        modflow.load(tmp_path / "net.json")


@pytest.mark.parametrize("name", ["ConstantPad", "MyConst", "SequenceSummary", "NoOp"])
def test_tensorboard_takes_no_layer_for_one_of_tensorflows_own_ops(name, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    model = nn.Sequential(type(name, (nn.Linear,), {})(4, 4))
    with SummaryWriter(tmp_path) as writer:
        modflow.layer_graph(model, (2, 4)).to_tensorboard(writer)
    op = accumulator.EventAccumulator(str(tmp_path)).Reload().Graph().node[1].op
    assert not re.search("Const|^[a-zA-Z]+Summary$|^NoOp$", op)  # the dashboard's own patterns
    assert op.replace("\N{WORD JOINER}", "") == name
