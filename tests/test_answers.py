"""Answers that people act on: fusing, moving scales, gradients, splitting and freezing."""

from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import modflow
from benchmarks import answers
from tests.helpers import SIZE, Net, Residual, large, weightless

IMAGES = (2, 4, 4, 4)


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Standardized(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


class Spelled(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight, self.bias)


@pytest.mark.parametrize("run", ["real", "shapes"])
@pytest.mark.parametrize(
    ("first", "second", "size", "safe"),
    [
        (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), IMAGES, True),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), IMAGES, True),
        (Spelled(4, 4, 1), nn.BatchNorm2d(4), IMAGES, True),
        (nn.ConvTranspose2d(4, 4, 1), nn.BatchNorm2d(4), IMAGES, True),
        (nn.Linear(4, 4), nn.BatchNorm1d(4), SIZE, True),
        (nn.Conv2d(4, 4, 1), Activated(4), IMAGES, False),
        (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False), IMAGES, False),
        (Standardized(4, 4, 1), nn.BatchNorm2d(4), IMAGES, False),
        (nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)), nn.BatchNorm2d(4), IMAGES, False),
        (nn.ConvTranspose2d(4, 4, 1, groups=2), nn.BatchNorm2d(4), IMAGES, False),
        (nn.Linear(4, 4), nn.BatchNorm1d(4), (2, 4, 4), False),
        (nn.Linear(4, 4), nn.BatchNorm2d(4), IMAGES, False),
        (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), (4, 4), False),
    ],
)
def test_a_pair_is_listed_only_where_fusing_is_sound(first, second, size, safe, run):
    subject = answers.Subject(nn.Sequential(first, second).eval(), (torch.randn(size),), {})
    subject.graph = subject.trace(run=run)
    assert answers.chains(subject) == safe


def test_a_subclass_can_be_asked_for_by_its_own_name():
    graph = modflow.layer_graph(nn.Sequential(nn.Conv2d(4, 4, 1), Activated(4)), IMAGES)
    assert graph.chains(nn.Conv2d, Activated) == graph.chains("Conv2d", "Activated") == [("0", "1")]


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.n(m.a(x)) + m.n.running_mean,
        lambda m, x: m.n(y) if (y := m.a(x)).abs().max() > 0 else x,
    ],
)
def test_nothing_is_fused_away_that_is_read_elsewhere(body):
    graph = modflow.layer_graph(large(body, n=nn.BatchNorm1d(4)), SIZE)
    assert graph.chains(nn.Linear, nn.BatchNorm1d) == []


@pytest.mark.parametrize(
    ("body", "targets"),
    [
        (lambda m, x: m.a(y := m.norm(x)) + m.b(y), ["a", "b"]),
        (lambda m, x: m.a(m.norm(x).transpose(0, 1).reshape(-1, 4)[1:].double().float()), ["a"]),
        (lambda m, x: m.a(m.norm(m.a(m.norm(x)))), ["a"]),
        (lambda m, x: m.a(y := m.norm(x)) + y, None),
        (lambda m, x: m.a(m.norm(x).relu()), None),
        (lambda m, x: m.a(m.norm(x).mT), None),
        (lambda m, x: m.a(m.norm(x).mT.contiguous()), None),
        (lambda m, x: m.a(m.norm(x)[..., [1, 0, 3, 2]]), None),
        (lambda m, x: m.a(m.norm(x)) + m.a(x), None),
        (lambda m, x: (m.a(y := m.norm(x)), y), None),
        (lambda m, x: m.tied(m.norm(x)) + m.c(x), None),
    ],
)
def test_a_fanout_keeps_the_channels_and_has_no_other_user(body, targets):
    model = large(body, norm=nn.LayerNorm(4), tied=nn.Linear(4, 4))
    model.tied.weight = model.c.weight
    subject = answers.Subject(model, (torch.randn(2, 4, 4),), {})
    assert subject.graph.fanouts(nn.LayerNorm, "Linear") == ({"norm": targets} if targets else {})
    assert answers.fanouts(subject) == bool(targets)


def test_the_fanouts_of_a_language_model():
    graph = modflow.layer_graph(weightless("Qwen3ForCausalLM", num_hidden_layers=1))
    block = "model.layers.0."
    assert graph.fanouts("*RMSNorm", nn.Linear) == {
        f"{block}input_layernorm": [f"{block}self_attn.{name}_proj" for name in "qkv"],
        f"{block}post_attention_layernorm": [f"{block}mlp.gate_proj", f"{block}mlp.up_proj"],
        "model.norm": ["lm_head"],
    }
    assert len(graph.find("*RMSNorm")) == 5 and graph.fanouts("*Conv*", nn.Linear) == {}


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x > 0).float())
    backward = staticmethod(lambda ctx, gradient: gradient)


def under_no_grad(self, x):
    with torch.no_grad():
        y = self.a(x)
    return self.b(y)


def changed_under_no_grad(self, x):
    y = self.a(x)
    with torch.no_grad():
        y.add_(1)
    return self.b(y)


def written(write):
    def body(self, x):
        y = self.b(x) * 1
        write(y, self.a(x))
        return y

    return body


def overwritten(self, x):
    y = self.a(x) * 1
    return y.copy_(self.b(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("run", ["auto", "real"])
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: m.b(m.a(x)), None),
        (lambda m, x: m.b(x), "never used"),
        (lambda m, x: m.b(x.type_as(m.a.weight)), "never used"),
        (lambda m, x: m.b(m.a(x).detach()), "detached"),
        (lambda m, x: m.b(m.a(x).data), "detached"),
        (lambda m, x: m.b(torch.tensor(m.a(x))), "detached"),
        (lambda m, x: m.b(x * m.a(x).sum().item()), "detached"),
        (written(lambda y, z: y.data.add_(z)), "detached"),
        (lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=True)), "detached"),
        (under_no_grad, "under no_grad"),
        (lambda m, x: m.b(x[m.a(x).argmax(1) % 2]), "behind integers"),
        (lambda m, x: m.b((m.a(x) > 0).float()), "behind integers"),
        (lambda m, x: m.b(m.a(x).topk(4).indices.float()), "behind integers"),
        (lambda m, x: (m.a(x), m.b(x))[1], "not in the loss"),
        (lambda m, x: m.b(x.view_as(m.a(x))), "not in the loss"),
        (lambda m, x: m.b(m.a(x).topk(4).values), None),
        (lambda m, x: m.b(m.a(x).round()), None),
        (lambda m, x: m.b(StraightThrough.apply(m.a(x))), None),
        (lambda m, x: checkpoint(m.a, m.b(x), use_reentrant=True), None),
        (lambda m, x: m.b((y := m.a(x)).detach() + y), None),
        (written(lambda y, z: y[0].add_(z[0])), None),
        (changed_under_no_grad, None),
        (overwritten, None),
    ],
)
def test_parameters_without_a_gradient(body, reason, run):
    model = large(body, "ab")
    model.ballast.requires_grad_(False)
    found = modflow.layer_graph(model, SIZE, run=run).unused(grad=True)
    assert found == (dict.fromkeys(["a.weight", "a.bias"], reason) if reason else {})
    model(torch.randn(SIZE)).sum().backward()
    assert set(found) == {
        n for n, w in model.named_parameters() if w.requires_grad and w.grad is None
    }


def test_the_loss_is_one_of_the_outputs():
    graph = modflow.layer_graph(Net(lambda m, x: {"loss": m.a(x).sum(), "aux": m.b(x)}, "ab"), SIZE)
    expected = dict.fromkeys(["b.weight", "b.bias"], "not in the loss")
    assert (
        graph.unused(grad=True, loss="<output:loss>")
        == graph.unused(grad=True, loss="loss")
        == expected
    )
    assert graph.unused(grad=True) == {}
    with pytest.raises(modflow.ModflowError, match="Did you mean '<output:loss>'"):
        graph.unused(grad=True, loss="<output:los>")


def test_a_module_whose_buffer_is_read_is_used():
    model = Net(
        lambda m, x: m.a(x) * m.read.running_var,
        "a",
        read=nn.BatchNorm1d(4),
        idle=nn.BatchNorm1d(4),
    )
    assert modflow.layer_graph(model, SIZE).unused() == {"idle": "never ran"}


class Keeping(nn.Linear):
    def forward(self, x):
        self.kept = x.sin()
        return super().forward(x)


@pytest.mark.parametrize(
    "body",
    [lambda m, x: m.c(m.b(m.a(x))) + m.b.kept, lambda m, x: (m.b(m.a(x)), m.c(m.b.kept))[1]],
)
def test_no_cut_crosses_a_tensor_that_a_layer_keeps(body):
    graph = modflow.layer_graph(large(body, b=Keeping(4, 4)), SIZE)
    assert [cut.before for cut in graph.cuts()] == ["b"]


@settings(max_examples=60)
@given(st.lists(st.integers(1, 9), min_size=3, max_size=9), st.booleans(), st.data())
def test_of_the_best_splits_the_most_even(widths, tie, data):
    layers = [nn.Linear(a, b, bias=False) for a, b in pairwise([*widths, *widths[:2]])]
    if tie:
        layers[-1].weight = layers[0].weight
    n = data.draw(st.integers(1, len(layers)))

    def rank(sizes):
        return max(sizes), sum(size**2 for size in sizes)

    def sizes(starts):
        parts = (layers[a:b] for a, b in pairwise([0, *starts, len(layers)]))
        return [sum(weight.numel() for weight in {each.weight for each in part}) for part in parts]

    stages = modflow.layer_graph(nn.Sequential(*layers), (widths[0],)).stages(n)
    best = min(rank(sizes(starts)) for starts in combinations(range(1, len(layers)), n - 1))
    assert rank([stage.params for stage in stages]) == best


def test_the_stages_of_a_small_llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    model = weightless(
        "LlamaForCausalLM",
        vocab_size=128256,
        num_hidden_layers=16,
        tie_word_embeddings=True,
        **sizes,
    )
    graph = modflow.layer_graph(model, (1, 512))
    params = [stage.params for stage in graph.stages(8)]
    assert min(params) > max(params) / 2
    macs = [stage.macs for stage in graph.stages(4, by="macs")]
    assert sum(macs) == graph.graph["macs"] and min(macs) > 0.85 * max(macs)
    whole = graph.stages(7, by="bytes", keep_whole=["LlamaDecoderLayer"])
    assert all(stage.split_point.count(".") <= 2 for stage in whole[1:])
    assert [stage.weight_bytes for stage in whole] == [4 * stage.params for stage in whole]
    with pytest.raises(modflow.ModflowError, match="Did you mean 'LlamaDecoderLayer'"):
        graph.stages(2, keep_whole="LlamaDecoderlayer")


def test_parameter_names_and_ties():
    model = Net(
        lambda m, x: m.c(m.block(m.a(x) * m.gain)),
        "ac",
        block=Residual(),
        gain=nn.Parameter(torch.ones(4)),
    )
    model.c.weight = model.a.weight
    graph = modflow.layer_graph(model, SIZE)
    assert graph.parameter_names(graph.upstream("block")) == ["a.weight", "a.bias", "gain"]
    assert (
        graph.parameter_names("c") == ["a.weight", "c.bias"]
        and len(graph.parameter_names(["block"])) == 4
    )
    assert graph.parameter_names("c.bias") == ["c.bias"]
    assert dict(graph.nodes(data="tied"))["a"] == ["c"] and graph.nodes["block.fc"]["tied"] == []
    for name in graph.parameter_names("a"):
        model.get_parameter(name).requires_grad_(False)
    text = modflow.layer_graph(model, SIZE).to_text()
    assert "[tied] [frozen]" in text and "[tied] [partly frozen]" in text


@pytest.mark.parametrize("shared", ["a", "norm", "b", None])
@pytest.mark.parametrize("is_called", [True, False])
def test_a_module_that_also_runs_inside_a_closed_layer_is_not_offered(shared, is_called):
    own = {"a": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "b": nn.Linear(4, 4)}
    inner = own.get(shared, nn.Tanh())
    block = Net(lambda m, x: m.inner(x) if is_called else m.c(x), "c", inner=inner)
    model = Net(lambda m, x: m.block(m.b(m.norm(m.a(x)))), "", **own, block=block)
    graph = modflow.layer_graph(model, (2, 4), layers=lambda path, module: bool(path))
    inside = shared if is_called else None
    chains = [] if inside in ("a", "norm") else [("a", "norm")]
    assert graph.chains(nn.Linear, nn.BatchNorm1d) == chains
    fanouts = {} if inside in ("norm", "b") else {"norm": ["b"]}
    assert graph.fanouts(nn.BatchNorm1d, nn.Linear) == fanouts
