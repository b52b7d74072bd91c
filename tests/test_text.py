"""Text in every style, and repeats."""

import io
import re
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from torch import nn

import modflow
from modflow.graph import view_of
from modflow.render.layout import Layout
from tests.helpers import SIZE, Net, Residual, contents, torchvision_graph, weightless


def fork():
    return modflow.layer_graph(Net(lambda m, x: m.c(m.a(x).relu() + m.b(x))), SIZE)


def test_flow():
    assert fork().to_text().splitlines() == [
        "Net: 3 layers, 5 edges, 60 parameters, 240 B, 96 MACs",
        "●    <input:x>          2×4",
        "├─╮",
        "│ ●  a          Linear  2×4  20  32 MACs  relu",
        "● │  b          Linear  2×4  20  32 MACs  add",
        "├─╯",
        "●    c          Linear  2×4  20  32 MACs",
        "●    <output>           2×4",
    ]


def test_tree():
    assert fork().to_text("tree").splitlines()[1:] == [
        "○ <input:x>          2×4",
        "├─╼ a        Linear  2×4",
        "└─╼ b        Linear  2×4",
        "● c          Linear  2×4  ← a, b",
        "╽ <output>           2×4",
    ]


def edges_of_tree(text):
    """The edges that a reader finds in the tree, by the rules that the manual gives."""
    edges, last_at = set(), {}
    for line in re.sub(
        r"\n[│ ]+(?=[^│ ○╽●├└])", "  ", text[re.search("[○●]", text).start() :]
    ).splitlines():
        mark, name, rest = re.fullmatch(r"[│ ├└─]*([○╽●╼]) (\S+)(.*)", line).groups()
        column = line.index(mark)
        if mark == "●":
            listed = re.search(r"  ← (.*?)(  \S+ ←|$)", rest)[1]
            edges |= {(source, name) for source in re.split(", +", listed.strip())}
        elif mark != "○":
            edges.add((last_at[column - 2 * (mark == "╼")], name))
        last_at[column] = name
    return edges


@pytest.mark.parametrize("name", ["resnet50", "densenet121", "googlenet", "llama", "whisper"])
def test_the_tree_of_a_real_model_is_narrow_and_has_every_edge(name, request):
    is_own = name in ("llama", "whisper")
    graph = request.getfixturevalue(name) if is_own else torchvision_graph(name)
    text = graph.to_text("tree", collapse=False)
    assert edges_of_tree(text) == set(graph.edges)
    for each in (text, graph.to_text("tree")):
        assert max(map(len, each.splitlines())) <= 110


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=20))
def test_the_tree_of_any_graph_has_every_edge(edges):
    graph = modflow.LayerGraph()
    graph.add_nodes_from(f"n{at}" for at in range(10))
    graph.add_edges_from((f"n{a}", f"n{b}") for a, b in edges)
    assert edges_of_tree(graph.to_text("tree")) == set(graph.edges)


def test_a_tap_on_every_layer_does_not_make_the_tree_wide():
    def body(m, x):
        return sum(tap(x := step(x)) for step, tap in zip(m.steps, m.taps, strict=True))

    parts = {name: nn.ModuleList(nn.Linear(4, 4) for _ in range(60)) for name in ("steps", "taps")}
    graph = modflow.layer_graph(Net(body, "", **parts), SIZE)
    text = graph.to_text("tree", collapse=False)
    assert edges_of_tree(text) == set(graph.edges)
    assert max(line.find("steps.") for line in text.splitlines()) < 20


def skips(graph, **options):
    return re.findall(r"[\w×]+ ← [^,\n]+", graph.to_text(**options))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda m, x: m.c(m.b(y := m.a(x)) + y), ["add ← a"]),
        (lambda m, x: m.c(m.b(y := m.a(x)).add_(y.relu())), ["add ← a"]),
        (lambda m, x: m.b(m.a(x)).sigmoid() * x, ["mul ← <input:x>"]),
        (lambda m, x: torch.cat([x, y := m.a(x), m.b(y)]), ["cat ← <input:x> & a"]),
        (lambda m, x: m.c(m.b(y := m.a(x)) + y + y), ["add×2 ← a"]),
        (lambda m, x: m.c(m.a(x) + m.b(x)), []),  # The lanes show both.
        (lambda m, x: m.b((y := m.a(x)) * y.sigmoid() + torch.ones(4)), []),
    ],
)
def test_an_op_that_joins_a_hidden_edge_names_its_source(body, expected):
    graph = modflow.layer_graph(Net(body), SIZE)
    assert skips(graph) == skips(graph, style="tree") == expected
    assert skips(graph, width=40) == expected and skips(graph.view(reduce=False)) == []


def test_a_rolled_view_keeps_the_skips_of_later_calls(tmp_path):
    graph = modflow.layer_graph(Net(lambda m, x: m.c((y := m.a(x)) + m.a(m.b(y)))), SIZE)
    assert skips(graph) == ["add ← a"] and skips(graph.view(roll=True)) == ["skip ← a"]
    if find_spec("pygraphviz"):
        graph.view(roll=True).save(tmp_path / "net.svg")


def test_skips_can_be_turned_off_and_follow_edits():
    graph = modflow.layer_graph(Net(lambda m, x: m.c(m.b(y := m.a(x)) + y)), SIZE)
    assert skips(graph, skips=False) == [] and "add ← a" not in graph.reverse().to_text()
    graph.remove_edge("b", "c")
    assert skips(graph) == ["add ← a"]
    graph.remove_edge("a", "b")
    assert skips(graph) == []


@pytest.mark.parametrize("style", ["flow", "tree"])
def test_a_repeat_says_that_each_block_reads_the_encoder(style):
    model = nn.Transformer(8, 2, dim_feedforward=16, batch_first=True)
    text = modflow.layer_graph(model, [(1, 3, 8)] * 2).to_text(style, width=200)
    assert re.findall(r"[\w.]+ → \w+ of each", text) == ["encoder.norm → multihead_attn of each"]


def two_back(x, blocks):
    before = x
    for block in blocks:
        before, x = x, block(x) + before
    return x


def chained(x, blocks, skip):
    y = x
    for block in blocks:
        y = block(y) + skip(x, y)
    return y


@pytest.mark.parametrize(
    ("loop", "expected", "in_picture"),
    [
        (lambda x, blocks: chained(x, blocks, lambda x, y: y), "add ← block input", None),
        (lambda x, blocks: chained(x, blocks, lambda x, y: x), "add ← a", "a → 1 of each"),
        (two_back, "add ← 1 of 2 blocks earlier", "1 of 2 blocks earlier → 1"),
        (lambda x, blocks: x + sum(block(x) for block in blocks), "add ← a", "then add ← a"),
    ],
)
def test_a_skip_in_a_repeat_is_true_of_every_block(loop, expected, in_picture, tmp_path):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(30))
    graph = modflow.layer_graph(Net(lambda m, x: m.b(loop(m.a(x), m.blocks)), blocks=blocks), SIZE)
    assert skips(graph, width=200) == [expected]
    graph.save(tmp_path / "net.dot")
    picture = (tmp_path / "net.dot").read_text("utf-8")
    assert picture.count("style=dashed") + picture.count('style="dashed"') == 1
    assert in_picture in picture if in_picture else " → " not in picture


def test_a_repeat_of_pairs_counts_both_blocks():
    pairs = (nn.Sequential(nn.Linear(a, b), nn.Linear(b, b)) for a, b in [(4, 8), (8, 4)] * 3)
    text = modflow.layer_graph(nn.Sequential(*pairs), SIZE).to_text(collapse=True)
    assert "3 × 2 Sequential" in text


def test_costs_stay_at_100_columns_beside_long_names():
    text = modflow.layer_graph(weightless("BartModel"), (1, 16)).to_text(width=100)
    assert re.search(r"fc1 .* 67.1M MACs", text) and max(map(len, text.splitlines())) <= 100


def test_skips_in_real_models(resnet, llama):
    assert skips(resnet)[:3] == ["add ← bn1", "add ← layer1.0.bn2", "add ← layer2.0.downsample.1"]
    assert skips(llama) == ["add ← block input", "add ← self_attn.o_proj"]
    assert skips(resnet.view(fold="joins"), collapse=False)[0] == "skip ← bn1"
    assert skips(resnet.subgraph(list(resnet)[3:11])) == ["add ← layer1.0.bn2"]
    assert "add <- bn1" in resnet.to_text(ascii_only=True)


@pytest.mark.parametrize("width", [None, 100, 80, 60])
def test_a_transformer_keeps_its_costs_and_no_op_is_cut(llama, whisper, width):
    for graph in (llama, whisper):
        text = graph.to_text(width=width)
        assert not re.search(r"(?m)\b[a-z_]+…", text) or width in (80, 60)  # These cut names.
        assert "scaled_dot_product_attention" in text
        assert text.count("MACs") > 8 or width in (80, 60)


def test_a_symbolic_graph_says_how_to_get_shapes():
    graph = modflow.layer_graph(Net(lambda m, x: m.a(x)))
    assert "input_size=" in graph.to_text() and "input_size=" not in fork().to_text()
    assert graph.graph["notes"] == []


def test_modules():
    blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model = Net(lambda m, x: m.a(m.a(m.blocks(x))), "ab", blocks=blocks)
    model.twin = model.a.requires_grad_(False)
    linear = "Linear(in_features=4, out_features=4, bias=True)"
    assert modflow.layer_graph(model, SIZE).to_text("modules").splitlines()[1:] == [
        "2×4  120  192 MACs  Net  [partly frozen]",
        f"2×4   20   64 MACs    (a): {linear}  [2 calls, frozen, also twin]",
        f"      20              (b): {linear}  [never ran]",
        "2×4   80  128 MACs    (blocks): Sequential",
        f"2×4   80  128 MACs      (0-3): 4 x {linear}",
        f"      20              (twin): {linear}  [frozen, also a]",
    ]


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def printed(graph, monkeypatch, stream=Terminal, encoding="utf-8", **environment):
    for name, value in {"TERM": "xterm", "NO_COLOR": "", **environment}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sys.stdout", out := stream(io.BytesIO(), encoding, write_through=True))
    print(graph)
    return out.buffer.getvalue().decode(encoding)


def test_colour_is_for_terminals_that_want_it(monkeypatch):
    graph = fork()
    plain, coloured = graph.to_text() + "\n", printed(graph, monkeypatch)
    assert "\x1b[33mLinear" in coloured and re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    assert printed(graph, monkeypatch, NO_COLOR="1") == plain
    assert printed(graph, monkeypatch, io.TextIOWrapper) == plain


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_ascii_where_lanes_cannot_be_encoded(monkeypatch, encoding):
    lines = printed(fork(), monkeypatch, io.TextIOWrapper, encoding).splitlines()
    assert lines[2:4] == ["+-.", "| *  a          Linear  2x4  20  32 MACs  relu"]


@pytest.mark.parametrize("style", ["flow", "tree", "modules"])
@pytest.mark.parametrize("width", [40, 60, 80])
def test_text_fits_the_width(whisper, style, width):
    assert max(map(len, whisper.to_text(style, width=width).splitlines())) <= width


def test_wide_characters_stay_aligned():
    model = nn.Sequential()
    for name in ("编码器", "decoder"):
        model.add_module(name, nn.Linear(4, 4))
    lines = modflow.layer_graph(model, SIZE).to_text().splitlines()
    assert len({cell_len(line.partition("2×4")[0]) for line in lines[1:]}) == 1


def test_large_models_are_short(llama, whisper):
    for graph, most in ((llama, 40), (whisper, 80)):
        lines = str(graph).splitlines()
        assert len(lines) <= most and max(map(len, lines)) <= 100
        assert unfolded_edges(graph) == set(graph.edges)
    assert re.search(r"model.layers.\[0-79\] +80 × LlamaDecoderLayer +68,452,352,000", str(llama))
    assert "model.encoder.layer_norm → encoder_attn.k_proj" in str(whisper)
    assert len(llama.to_text(collapse=False).splitlines()) > 724
    assert len(llama.view(reduce=False).to_text().splitlines()) < 60


def headings(*blocks, **options):
    graph = modflow.layer_graph(nn.Sequential(*blocks), SIZE, **options)
    before = contents(graph)
    text = graph.to_text(collapse=True)
    assert contents(graph) == before and unfolded_edges(graph) == set(graph.edges)
    return re.findall(r"┏ (\S+) +(\d+) ×", text)


def residuals(count, **options):
    return [Residual(**options) for _ in range(count)]


def test_a_first_or_last_block_that_differs_stands_apart():
    other = {"act": nn.Tanh()}
    assert headings(Residual(**other), *residuals(3), Residual(**other)) == [("[1-3]", "3")]


def test_what_merely_follows_the_last_block_does_not_set_it_apart():
    graph = modflow.layer_graph(nn.Sequential(*residuals(3), nn.Softmax(1)), SIZE)
    assert "3 × Residual" in graph.to_text(collapse=True) and "then softmax" in graph.to_text(
        collapse=True
    )
    assert "×  Residual" not in graph.to_text() and "2.fc" in graph.to_text()  # it is short


@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize(
    "bodies",
    [
        (lambda m, x: m.b(m.a(x)) + x, lambda m, x: m.b(y := m.a(x)) + y),  # alike once reduced
        (lambda m, x: m.b(m.a(x)).relu(), lambda m, x: m.b(m.a(x)).tanh()),
        (lambda m, x: m.b(m.a(x)), lambda m, x: m.b(m.a(x)).tanh()),
    ],
)
def test_blocks_that_differ_never_fold(bodies, depth):
    blocks = [Net(bodies[0], "ab") for _ in range(3)] + [Net(bodies[1], "ab")]
    assert headings(*blocks, depth=depth) == [("[0-2]", "3")]


def test_the_configuration_of_a_stateless_module_counts():
    assert headings(*(Residual(act=nn.LeakyReLU(slope)) for slope in (0.1, 0.2, 0.3))) == []


def test_repeats_nest_and_alternate():
    assert headings(*(nn.Sequential(*residuals(3)) for _ in range(2))) == [
        ("[0-1]", "2"),
        ("[0-2]", "3"),
    ]
    pattern = [block for _ in range(3) for block in (*residuals(2), Residual(act=nn.Tanh()))]
    assert headings(*pattern) == [("[0-8]", "3"), ("[0-1]", "2")]


def test_layers_called_in_a_loop_fold_under_their_parents_name():
    inner = Net(lambda m, x: m.b(m.a(m.b(m.a(m.b(m.a(x)))))), "ab")
    text = modflow.layer_graph(Net(lambda m, x: m.cell(x), "", cell=inner), SIZE).to_text(
        collapse=True
    )
    assert (
        "cell.(a, b)  3 × 2 Linear" in text
        and "the same layers each time; b → a of the next" in text
    )


def test_a_fan_of_experts():
    experts = nn.ModuleList(Net(lambda m, x: m.b(m.a(x)), "ab") for _ in range(64))
    graph = modflow.layer_graph(
        Net(lambda m, x: torch.stack([e(x) for e in m.e]), "", e=experts), SIZE
    )
    assert len(str(graph).splitlines()) <= 8
    assert "side by side; <input:x> → a of each; b of each → <output>" in str(graph)


def test_experts_with_gates_and_a_running_sum():
    def body(self, x):
        gates = self.a(x)
        return sum(gates[:, :1] * expert(x) for expert in self.e)

    experts = nn.ModuleList(Residual() for _ in range(64))
    assert "64 × Residual" in str(modflow.layer_graph(Net(body, "a", e=experts), SIZE))


def unfolded_edges(graph):
    """The graph's edges, worked out from nothing but what the folded text shows and says."""
    layout = Layout(graph, view_of(graph), True)
    repeats = {repeat for around in layout.around.values() for repeat in around}
    edges = set(layout.edges())
    for repeat in sorted(repeats, key=lambda repeat: repeat.end - repeat.start):
        size, count, inside = repeat.size, len(repeat.blocks), range(repeat.start, repeat.end)
        shifts = [size * block for block in range(count)]
        shown, edges = edges, set()
        for u, v in shown:
            if u in inside and v in inside:
                edges |= {(u + shift, v + shift) for shift in shifts}
            elif v in inside:
                each = any(
                    (u, v) == (layout.shown_as(a), b) or (u, v) == (a, b)
                    for a, b in repeat.into_each
                )
                edges |= {(u, v + shift) for shift in (shifts if each else [0])}
            elif u in inside:
                each = any(
                    (u, v) == (a, layout.shown_as(b)) or (u, v) == (a, b)
                    for a, b in repeat.out_of_each
                )
                edges |= {(u + shift, v) for shift in (shifts if each else shifts[-1:])}
            else:
                edges.add((u, v))
        for u, v in repeat.to_next:
            reach = count if (u, v) in repeat.to_all_later else 1
            edges |= {(u + a, v + b) for a in shifts for b in shifts if 0 < b - a <= reach * size}
    return {(layout.ids[u], layout.ids[v]) for u, v in edges}


BODIES = [
    lambda m, x, side: m.b(m.a(x)),
    lambda m, x, side: x + m.b(m.a(x)),
    lambda m, x, side: m.a(x) + m.b(side[0]),
    lambda m, x, side: (side.append(m.a(x)), m.b(x))[1],
    lambda m, x, side: m.a(x) + m.b(side[-1]),
    lambda m, x, side: (side.append(m.b(m.a(x))), x)[1],
]


@given(
    st.lists(st.tuples(st.sampled_from(BODIES), st.integers(1, 4)), max_size=3),
    st.integers(1, 3),
    st.booleans(),
)
def test_folding_loses_and_invents_no_connection(runs, times, reduce):
    side = []
    blocks = [
        Net(lambda m, x, body=body: body(m, x, side), "ab")
        for body, count in runs * times
        for _ in range(count)
    ]
    model = Net(
        lambda m, x: (side.append(m.a(x)), m.blocks(x), side)[1:],
        "a",
        blocks=nn.Sequential(*blocks),
    )
    graph = modflow.layer_graph(model, SIZE, reduce=reduce)
    assert unfolded_edges(graph) == set(graph.edges)
