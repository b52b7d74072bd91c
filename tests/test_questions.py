"""Neighbours, fusing, dead layers, splitting and comparing."""

from copy import deepcopy
from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import modflow
from tests.helpers import SIZE, Net, Residual, torchvision_model, weightless

IMAGE = (1, 3, 224, 224)


def test_neighbours_include_skips_in_any_view(resnet):
    for graph in (resnet, resnet.view(depth=1)):
        assert graph.producers("layer1.1.conv1") == ["bn1", "layer1.0.bn2"]
    assert resnet.consumers("layer4.1.bn2") == ["fc"]
    assert resnet.producers("layer2") == ["bn1", "layer1.0.bn2", "layer1.1.bn2"]


def test_reach(resnet):
    stem, layer1 = ["<input:x>", "conv1", "bn1"], resnet.find("layer1.*")
    assert resnet.upstream("layer2.0.conv1") == resnet.upstream("layer2") == stem + layer1
    assert resnet.downstream("layer4") == ["fc", "<output>"]
    assert resnet.upstream("<output>") == list(resnet)[:-1]
    assert resnet.between("bn1", "layer2") == layer1
    assert resnet.between("layer2.0.conv1", "layer2.0.downsample") == []


def test_a_bare_path_means_all_its_calls():
    graph = modflow.layer_graph(Net(lambda m, x: m.c(m.a(m.b(m.a(x))))), SIZE)
    assert graph.consumers("a") == ["b", "c"]
    assert (graph.consumers("a:1"), graph.consumers("a:2")) == (["b"], ["c"])


def test_find(resnet):
    assert resnet.find("*.downsample.0") == [f"layer{n}.0.downsample.0" for n in (2, 3, 4)]
    assert len(resnet.find(nn.Conv2d)) == len(resnet.find("_BatchNorm")) == 20
    assert resnet.find("Linear", "conv1") == ["conv1", "fc"]
    assert resnet.find(torch.ao.nn.quantized.Linear) == []


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda g: g.producers("layer1.0.conv"), "Did you mean 'layer1.0.conv"),
        (lambda g: g.upstream("fc:2"), "Did you mean 'fc'"),
        (lambda g: g.consumers(3), "named by a string"),
        (lambda g: g.chains("Conv2D", "BatchNorm2d"), "Did you mean 'Conv2d'"),
        (lambda g: g.chains(nn.Conv2d), "two or more"),
        (lambda g: g.stages(0), "whole number"),
        (lambda g: g.stages(99), "at most 11 stages"),
        (lambda g: g.to_text("three"), "Did you mean 'tree'"),
        (lambda g: modflow.diff(g, "net.json"), "not a str"),
    ],
)
def test_bad_questions(resnet, ask, message):
    with pytest.raises(modflow.ModflowError, match=message):
        ask(resnet)


def test_fusing_the_chains_keeps_the_outputs(resnet18, resnet):
    pairs = resnet.chains(nn.Conv2d, nn.BatchNorm2d)
    assert len(pairs) == 20 and pairs[0] == ("conv1", "bn1")
    # A block's ReLU is called again after the addition, so only the stem's can be fused.
    triples = resnet.chains(nn.Conv2d, nn.BatchNorm2d, nn.ReLU)
    assert triples == [("conv1", "bn1", "relu")]
    model, x = deepcopy(resnet18), torch.randn(2, 3, 32, 32)
    model(x)  # gives the norms statistics worth folding
    for runs in (pairs, triples):
        fused = torch.ao.quantization.fuse_modules(model.eval(), [list(run) for run in runs])
        assert isinstance(fused.bn1, nn.Identity)
        torch.testing.assert_close(fused(x), model(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "safe"),
    [
        (lambda m, x: m.n(m.a(x)), True),
        (lambda m, x: m.n(m.a(m.n(m.a(x)))), True),
        (lambda m, x: m.n(y := m.a(x)) + y, False),
        (lambda m, x: (m.n(y := m.a(x)), y), False),
        (lambda m, x: m.n(m.a(x) * 2), False),
        (lambda m, x: m.a(m.n(m.a(x))), False),
        (lambda m, x: m.twin(m.n(m.a(x))), False),
        (lambda m, x: m.n(m.n(m.a(x))), False),
        (lambda m, x: m.n(m.a(x)) @ m.a.weight, False),
    ],
)
def test_only_safe_chains_are_listed(body, safe):
    model = Net(body, "a", n=nn.BatchNorm1d(4))
    model.twin = model.a
    assert modflow.layer_graph(model, SIZE).chains(nn.Linear, nn.BatchNorm1d) == [("a", "n")] * safe


def test_unused_matches_the_gradients():
    model = Net(lambda m, x: (m.b(x * m.dead), m.a(x))[1], dead=nn.Parameter(torch.ones(4)))
    model.spare = nn.Parameter(torch.ones(1))
    dead_end = "does not reach an output"
    assert list(modflow.layer_graph(model, SIZE).unused().items()) == [
        ("dead", dead_end), ("b", dead_end), ("spare", "never ran"), ("c", "never ran")
    ]  # fmt: skip
    model(torch.ones(SIZE)).sum().backward()
    without = {name.partition(".")[0] for name, w in model.named_parameters() if w.grad is None}
    assert without == {"dead", "b", "spare", "c"}


def test_googlenets_auxiliary_heads():
    model = torchvision_model("googlenet", init_weights=False)
    unused = modflow.layer_graph(model, IMAGE).unused()
    assert {path.partition(".")[0] for path in unused} == {"aux1", "aux2"}
    assert (
        sum(w.numel() for path in unused for w in model.get_submodule(path).parameters())
        == 6_379_984
    )
    assert modflow.layer_graph(model, (2, *IMAGE[1:]), mode="train").unused() == {}


def test_no_cut_lies_inside_a_residual_block(resnet):
    blocks = [name for n in "1234" for name in (f"layer{n}", f"layer{n}.1")]
    assert [cut.split_point for cut in resnet.cuts()] == ["bn1", *blocks, "fc"]
    assert resnet.cuts()[1] == modflow.Cut("bn1", "layer1.0.conv1", "layer1", (1, 64, 56, 56))
    graph = modflow.layer_graph(nn.Sequential(Residual(), Residual()), SIZE)
    assert [cut.split_point for cut in graph.cuts()] == ["1"]


def test_two_results_of_one_op_are_no_cut():
    def body(self, x):
        left, right = self.a(x).chunk(2)
        return self.c(self.b(left) + right)

    assert [cut.before for cut in modflow.layer_graph(Net(body), SIZE).cuts()] == ["c"]


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("LlamaForCausalLM", "model.layers"),
        ("BertModel", "encoder.layer"),
        ("T5EncoderModel", "encoder.block"),
    ],
)
def test_masks_positions_and_caches_block_no_cut(name, blocks):
    model = weightless(name, num_hidden_layers=4)
    sizes = {"input_ids": (1, 8), "attention_mask": (1, 8)}
    graph = modflow.layer_graph(model, sizes, input_kwargs={"output_hidden_states": True})
    assert {f"{blocks}.{n}" for n in (1, 2, 3)} <= {cut.split_point for cut in graph.cuts()}


def test_an_encoders_output_blocks_cuts_in_the_decoder(whisper):
    points = [cut.split_point for cut in whisper.cuts()]
    assert "model.encoder.layers.2" in points and "model.decoder.layers.2" not in points


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), min_size=3, max_size=8), st.data())
def test_the_largest_stage_is_as_small_as_it_can_be(widths, data):
    layers = [nn.Linear(a, b, bias=False) for a, b in pairwise(widths)]
    sizes, n = [layer.weight.numel() for layer in layers], data.draw(st.integers(1, len(layers)))
    stages = modflow.layer_graph(nn.Sequential(*layers), (widths[0],)).stages(n)
    splits = ([0, *chosen, len(sizes)] for chosen in combinations(range(1, len(sizes)), n - 1))
    best = min(max(sum(sizes[a:b]) for a, b in pairwise(split)) for split in splits)
    assert (len(stages), max(stage.params for stage in stages)) == (n, best)
    assert [node for stage in stages for node in stage.nodes] == [str(i) for i in range(len(sizes))]


def test_resnet18_against_resnet34(resnet):
    deeper = modflow.layer_graph(torchvision_model("resnet34"), IMAGE)
    difference = modflow.diff(resnet, deeper.view(depth=1))
    assert (len(difference.added), difference.removed, difference.changed) == (32, [], {})
    assert [line.partition("  at ")[0] for line in str(difference).splitlines()[1:]] == [
        "parameters: 11,689,512 → 21,797,672",
        "layer1: 2 → 3 blocks",
        "layer2: 2 → 4 blocks",
        "layer3: 2 → 6 blocks",
        "layer4: 2 → 3 blocks",
    ]
    assert not modflow.diff(resnet, resnet.view(reduce=False))


def test_a_removed_skip_shows():
    bodies = (lambda m, x: m.c(m.b(y := m.a(x)) + y), lambda m, x: m.c(m.b(m.a(x))))
    a, b = (modflow.layer_graph(Net(body), SIZE) for body in bodies)
    assert list(a.edges) == list(b.edges)
    assert modflow.diff(a, b).edges_removed == [("a", "c")]
    assert "- edge a → c" in str(modflow.diff(a, b))


def test_changed_layers():
    a = modflow.layer_graph(
        nn.Sequential(nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 2), nn.PReLU()), SIZE
    )
    b = modflow.layer_graph(nn.Sequential(nn.RMSNorm(4), nn.GELU(), nn.Linear(4, 3)), SIZE)
    difference = modflow.diff(a, b)
    assert difference.changed["2"]["out_shapes"] == ([(2, 2)], [(2, 3)])
    assert str(difference).splitlines()[1:] == [
        "- 3 (PReLU)",
        "~ 0: type LayerNorm → RMSNorm; ops relu → gelu",
        "~ 2: (out_features=2) → (out_features=3)",
        "~ <output>: output 2×2 → 2×3",
        "+ edge 2 → <output>",
    ]
