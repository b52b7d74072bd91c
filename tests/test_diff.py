"""What `diff` sees, and what it must not."""

import json
import pickle
import re
import runpy
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.nn import functional

import modflow
from modflow.cli.main import main
from tests.helpers import ROOT, SIZE, Net, Residual, changed_blocks, large, weightless


def graph(model, size=SIZE, **options):
    return modflow.layer_graph(model, size, **options)


def lines(a, b, **options):
    """Return the printed lines below the totals, without their source lines."""
    printed = str(modflow.diff(a, b, **options)).splitlines()[1:]
    return [line.partition("  at ")[0] for line in printed]


def attending(heads=2, **options):
    def body(self, x):
        y = self.a(x).view(1, 2, heads, -1).transpose(1, 2)
        return (
            functional.scaled_dot_product_attention(y, y, y, **options)
            .transpose(1, 2)
            .reshape(SIZE)
        )

    return nn.Sequential(large(body))


class Activated(nn.LayerNorm):
    def __init__(self, act):
        super().__init__(4)
        self.act = act

    def forward(self, x):
        return self.act(super().forward(x))


def tied():
    model = large(lambda m, x: m.b(m.a(x)))
    model.b.weight = model.a.weight
    return model


def frozen():
    model = large(lambda m, x: m.b(m.a(x)))
    model.a.requires_grad_(False)
    return model


def in_no_grad(self, x):
    with torch.no_grad():
        return self.b(self.a(x))


def passing(order):
    inner = Net(lambda m, x: m.a(x[0] - x[1]), "a")
    return large(lambda m, x: m.inner((m.a(x), m.b(x))[::order]), inner=inner)


PLAIN = large(lambda m, x: m.b(m.a(x)))


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (attending(2), attending(4), "~ 0: view size=(1, 2, 2, -1) → (1, 2, 4, -1)"),
        (
            attending(),
            attending(is_causal=True),
            "~ 0: scaled_dot_product_attention is_causal=default → True",
        ),
        (
            *(nn.Sequential(nn.TransformerEncoderLayer(4, n, 8)) for n in (2, 4)),
            "~ 0.self_attn: multi_head_attention_forward num_heads=2 → 4",
        ),
        (*(nn.Sequential(Activated(act)) for act in (nn.ReLU(), nn.GELU())), "~ 0: relu → gelu"),
        (
            nn.Sequential(nn.Linear(4, 4), nn.MaxPool1d(2)),
            nn.Sequential(nn.Linear(4, 4), nn.MaxPool1d(3, 2, 1)),
            "~ 1: max_pool1d kernel_size=2 → 3",
        ),
        (
            large(lambda m, x: m.a(x).softmax(0)),
            large(lambda m, x: m.a(x).softmax(1)),
            "~ Net: softmax dim=0 → 1",
        ),
        (
            large(lambda m, x: 1 - m.a(x)),
            large(lambda m, x: m.a(x) - 1),
            "~ Net: sub reflected=True → default",
        ),
        (
            large(lambda m, x: (y := m.a(x)) - m.b(y)),
            large(lambda m, x: torch.sub(*[y := m.a(x), m.b(y)][::-1])),
            "~ Net: sub of a, b → sub of b, a",
        ),
        (passing(1), passing(-1), "~ inner: sub of a, b → sub of b, a"),
        (
            nn.Sequential(nn.Linear(4, 4)),
            nn.Sequential(nn.Linear(4, 4)).double(),
            "~ <input:input>, 0, <output>: dtype float32 → float64",
        ),
        (PLAIN, tied(), "~ b: tied to a"),
        (PLAIN, frozen(), "~ a: frozen"),
        (PLAIN, large(in_no_grad), "~ a, b: linear → linear without gradients"),
    ],
)
def test_a_change_is_seen_and_said_briefly(first, second, said):
    before, after = graph(first), graph(second)
    found = lines(before, after)
    assert said in found and len(found) <= 3, found
    assert modflow.diff(after, before) and not modflow.diff(before, graph(first, run="real"))


def test_another_spelling_is_no_difference():
    first = large(lambda m, x: m.b(functional.softmax(functional.relu(m.a(x)), dim=1)))
    second = large(lambda m, x: m.b(m.act(m.a(x)).softmax(1)), act=nn.ReLU(inplace=True))
    assert not modflow.diff(graph(first), graph(second))


def test_another_mode_is_no_difference():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    assert not modflow.diff(graph(model), graph(model, mode="train"))


def test_sizes_that_depend_on_values_are_no_difference():
    def build(rows):
        model = Net(
            lambda m, x: m.b((y := x[m.keep > 0]).view(len(y), 4)),
            keep=nn.Parameter(torch.arange(8.0) - rows),
        )
        return graph(model, (8, 4))

    assert build(2).nodes["b"]["out_shapes"] != build(4).nodes["b"]["out_shapes"]
    assert not modflow.diff(build(2), build(4))


def test_a_change_is_seen_after_a_size_that_depends_on_values():
    def build(heads):
        return graph(
            Net(lambda m, x: m.a(x[x[:, 0] > -9]).view(-1, heads, 4 // heads).softmax(2).sum())
        )

    assert "view size=(-1, 2, 2) → (-1, 4, 1)" in str(modflow.diff(build(2), build(4)))


def test_what_can_be_ignored():
    def llama(batch=1, dtype=torch.float32, trainable=True, heads=4):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": heads}
        model = weightless("LlamaForCausalLM", **sizes).to(dtype).requires_grad_(trainable)
        return graph(model, (batch, 5))

    plain = llama(2)
    others = {
        "batch": llama(3),
        "dtype": llama(2, torch.bfloat16),
        "trainable": llama(2, trainable=False),
    }
    for aspect, other in others.items():
        assert not modflow.diff(plain, other, ignore=[aspect]), aspect
        assert modflow.diff(plain, other, ignore=others.keys() - {aspect})
    assert modflow.diff(plain, llama(3, heads=8), ignore=list(others))
    with pytest.raises(modflow.ModflowError, match="Did you mean 'dtype'"):
        modflow.diff(plain, plain, ignore="dtypes")


def test_a_wrapped_model(resnet18, resnet):
    wrapped = graph(nn.DataParallel(resnet18), (1, 3, 224, 224))
    assert "renames=True" in lines(resnet, wrapped)[-1]
    found = modflow.diff(resnet, wrapped, renames=True)
    assert found.renamed == {node: f"module.{node}" for node in resnet.find("Module")}
    assert str(found).splitlines() == [
        "ResNet → DataParallel: 0 added, 0 removed, 41 renamed, 0 changed, 0 edges rewired",
        "= * → module.*",
    ]
    assert not modflow.diff(resnet, wrapped, ignore=["names"])


def test_a_change_is_seen_through_a_rename():
    first = nn.Sequential(Residual(), Residual(), nn.Linear(4, 2))
    second = Net(
        lambda m, x: m.net(x),
        "",
        net=nn.Sequential(Residual(), Residual(act=nn.LeakyReLU()), nn.Linear(4, 3)),
    )
    found = modflow.diff(graph(first), graph(second), renames=True)
    assert (found.added, found.removed, found.renamed["2"]) == ([], [], "net.2")
    assert list(found.changed) == ["net.1.fc", "net.2", "<output>"]


def test_3000_residual_blocks():
    blocks = [Residual() for _ in range(3000)]
    first = graph(nn.Sequential(*blocks), run="shapes")
    assert not modflow.diff(first, first)
    blocks[-1].forward = lambda x: blocks[-1].fc(blocks[-1].norm(x)).relu()
    found = modflow.diff(first, graph(nn.Sequential(*blocks), run="shapes"))
    assert len(found.edges_removed) == 3000 and len(str(found).splitlines()) <= 4


def test_a_version_1_file_is_compared_by_what_both_hold():
    old, new = (modflow.load(ROOT / f"tests/data/version{n}.json") for n in (1, 2))
    assert not modflow.diff(old, new) and not modflow.diff(new, old)
    assert modflow.diff(old, graph(PLAIN))


def test_a_pickled_diff_from_before_there_were_ops():
    found = modflow.diff(graph(PLAIN), graph(PLAIN))
    del vars(found)["ops"], vars(found)["renamed"]
    assert str(pickle.loads(pickle.dumps(found))) == "no difference"


MODEL = """\
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        x = self.a(x)
        x = x.relu()
        x = x.softmax(0)
        for block in self.blocks:
            x = block(x)
        x = self.b(x)
        return x
"""


def traced_file(path, text):
    path.write_text(text)
    return graph(runpy.run_path(str(path))["Model"]())


def located(before, after):
    """Return the printed lines that name a source line, with the file's folder left out."""
    printed = str(modflow.diff(before, after)).splitlines()
    return [re.sub(r"  at .*/", "  at ", line) for line in printed if "  at " in line]


@pytest.mark.parametrize(
    ("edits", "forward", "backward"),
    [
        (
            {"self.b = ": "self.c = nn.LayerNorm(4); self.b = ", "return x": "return self.c(x)"},
            "+ c (LayerNorm)  at new.py:125",
            "- c (LayerNorm)  at new.py:125",
        ),
        (
            {"self.b = nn.Linear(4, 4)": "self.b = nn.Linear(4, 4, bias=False)"},
            "~ b: (bias=True) → (bias=False)  at new.py:124",
            "~ b: (bias=False) → (bias=True)  at old.py:24",
        ),
        (
            {"nn.Linear(4, 4)": "nn.Linear(4, 4).requires_grad_(False)"},
            "~ a, blocks.0.fc and 2 more: frozen  at new.py:119",
            "~ a, blocks.0.fc and 2 more: unfrozen  at old.py:19",
        ),
        (
            {"range(2)": "range(4)"},
            "blocks: 2 → 4 blocks  at new.py:109",
            "blocks: 4 → 2 blocks  at new.py:109",
        ),
        (
            {"softmax(0)": "softmax(1)"},
            "~ Model: softmax dim=0 → 1  at new.py:121",
            "~ Model: softmax dim=1 → 0  at old.py:21",
        ),
        (
            {"x.softmax(0)": "x.tanh()"},
            "~ a: ops relu, softmax → relu, tanh  at new.py:121",
            "~ a: ops relu, tanh → relu, softmax  at old.py:21",
        ),
        (
            {"x = x.relu()": "pass"},
            "~ a: ops relu, softmax → softmax  at old.py:20",
            "~ a: ops softmax → relu, softmax  at old.py:20",
        ),
    ],
)
def test_a_change_names_its_source_line(edits, forward, backward, tmp_path):
    text = MODEL
    for old, new in edits.items():
        text = text.replace(old, new)
    before = traced_file(tmp_path / "old.py", MODEL)
    after = traced_file(tmp_path / "new.py", "\n" * 100 + text)
    assert (located(before, after), located(after, before)) == ([forward], [backward])
    assert ".py" not in str(modflow.diff(before, after).to_dict())


@pytest.mark.parametrize(
    ("model", "then"), [("nn.Sequential(Doubled(4, 4))", "nothing"), ("Doubled(4, 4)", "output")]
)
def test_an_op_that_one_model_lacks_has_its_line_in_the_other(model, then, tmp_path):
    text = f"""\
from torch import nn
class Doubled(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        x = x * 2
        return x
def Model():
    return {model}
"""
    before = traced_file(tmp_path / "old.py", text)
    after = traced_file(tmp_path / "new.py", text.replace("x = x * 2", "pass"))
    (removed,), (added,) = located(before, after), located(after, before)
    assert removed.endswith(f": mul → {then}  at old.py:5")
    assert added.endswith(f": {then} → mul  at old.py:5")


def test_code_that_only_moved_is_no_difference(tmp_path):
    before = traced_file(tmp_path / "old.py", MODEL)
    moved = traced_file(tmp_path / "new.py", "\n" * 100 + MODEL)
    assert before.nodes["a"]["source"] != moved.nodes["a"]["source"]
    assert str(modflow.diff(before, moved)) == "no difference"
    other = traced_file(tmp_path / "other.py", MODEL.replace("softmax(0)", "softmax(1)"))
    assert modflow.diff(other, before) == modflow.diff(other, moved)


def test_a_trace_without_source_lines_prints_none(tmp_path):
    saved = modflow.load(ROOT / "tests/data/version2.json")
    printed = str(modflow.diff(saved, traced_file(tmp_path / "new.py", MODEL))).splitlines()
    assert "- conv (Conv2d)" in printed
    assert any(re.fullmatch(r"\+ a \(Linear\)  at .*new.py:19", line) for line in printed)


def test_blocks_that_are_called_from_different_lines_are_repeats():
    def unrolled(m, x):
        x = m.layers[0](x).relu()
        x = m.layers[1](x).relu()
        return m.layers[2](x).relu()

    found = graph(Net(unrolled, "", layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))))
    assert len({found.nodes[f"layers.{at}"]["source"] for at in range(3)}) == 3
    assert "layers.[0-2]" in found.to_text(collapse=True)


def test_a_picture_marks_the_changes_and_closes_the_rest(tmp_path):
    pytest.importorskip("pygraphviz")
    (found := changed_blocks()).save(tmp_path / "diff.svg")
    root = ElementTree.parse(tmp_path / "diff.svg").getroot()
    tiles = [
        " ".join(x.itertext()).split()[1:] for x in root.iter() if "tile" in x.get("class", "")
    ]
    marked = [tile[:2] for tile in tiles if tile[0] in "+-~"]
    assert marked == [["~", "fc"], ["-", "norm"], ["~", "fc"], ["+", "6"]]
    assert ["0", "Residual"] in [tile[:2] for tile in tiles] and "frozen" in tiles[-4]
    assert pickle.loads(pickle.dumps(found)) == found
    with pytest.raises(modflow.ModflowError, match="diff again"):
        pickle.loads(pickle.dumps(found)).save(tmp_path / "diff.svg")
    with pytest.raises(modflow.ModflowError, match=r"Use one of \.html, \.svg"):
        found.save(tmp_path / "diff.json")


def test_the_command_draws_a_diff(tmp_path, capsys):
    old, new, page = (str(tmp_path / name) for name in ("old.json", "new.json", "diff.html"))
    graph(nn.Sequential(Residual())).save(old)
    graph(nn.Sequential(Residual(act=nn.Tanh()))).save(new)
    assert main(["diff", old, new, "-o", page, "--json"]) == 1
    assert list(json.loads(capsys.readouterr().out)["changed"]) == ["0.fc"]
    assert "ops relu, add \\u2192 tanh, add" in (tmp_path / "diff.html").read_text("utf-8")
