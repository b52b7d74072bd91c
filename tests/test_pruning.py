"""Channel groups, proven by shuffling and removing their units."""

import copy
import json
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import modflow
from benchmarks import networks, pruning
from benchmarks.zoo import fingerprint
from modflow import ModflowError
from modflow.cli.main import main
from tests.helpers import SIZE, Net, large, tiny_llama, torchvision_model, weightless

IMAGE = (1, 3, 64, 64)
MAPS, TOKENS = (2, 4, 6, 6), (2, 5, 4)


def free(traced):
    return {group.name: group for group in traced.channel_groups() if not group.fixed}


def prove(model, x):
    """The free groups' sizes, after shuffling them, silencing some units and halving them."""
    model = pruning.calibrate(pruning.randomize(model.eval()), (x,), {})
    before, traced = fingerprint(model), modflow.trace(model, input_data=x, run="shapes")
    groups, expected = list(free(traced).values()), pruning.results(model(x))
    shuffled = traced.prune(keep=pruning.shuffles(groups))
    assert pruning.difference(expected, pruning.results(shuffled(x))) is None
    quiet, keep, silent = pruning.silenced(model, groups, (x,), {})
    smaller = modflow.trace(quiet, input_data=x).prune(keep=keep)
    assert pruning.difference(silent, pruning.results(smaller(x))) is None
    for plan in (
        traced.pruning_plan(0.5),
        traced.pruning_plan(1),
        *({g.name: [0]} for g in groups[:4]),
    ):
        with torch.backends.cudnn.flags(enabled=False):  # Its RNN has no backward in eval mode.
            assert pruning.trains(traced.prune(keep=plan), (x,), {}, expected) is None
    assert fingerprint(model) == before and all(p.grad is None for p in model.parameters())
    return {group.name: group.size for group in groups}


def convs(body, **widths):
    """Each keyword is a 1×1 convolution's inputs and outputs, or a module."""
    parts = {k: nn.Conv2d(*v, 1) if isinstance(v, tuple) else v for k, v in widths.items()}
    return Net(body, "", **parts)


def linears(body, **widths):
    return Net(
        body, "", **{k: nn.Linear(*v) if isinstance(v, tuple) else v for k, v in widths.items()}
    )


def in_turn(m, x):
    for layer in m.children():
        x = layer(x)
    return x


def attention(m, x):
    batch, length, _ = x.shape
    q, k, v = m.qkv(x).view(batch, length, 3, m.heads, m.width).permute(2, 0, 3, 1, 4)
    return m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def attention_as_wide_as_its_input(m, x):
    x = m.a(x)
    batch, length, width = x.shape
    parts = m.qkv(x).split(width, 2)
    q, k, v = (t.view(batch, length, m.heads, width // m.heads).transpose(1, 2) for t in parts)
    mixed = (q @ k.mT / (width // m.heads) ** 0.5).softmax(-1) @ v
    return m.out(mixed.transpose(1, 2).reshape(batch, length, width))


def grouped_queries(m, x):
    q, k, v = (layer(x).unflatten(2, (-1, 3)).transpose(1, 2) for layer in (m.q, m.k, m.v))
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    return m.out(torch.einsum("bhqk,bhkd->bqhd", (q @ k.mT).softmax(-1), v).flatten(2))


def with_token(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), m.a(x)], 1) * m.scale
    return m.b(x * x.pow(2).mean(-1, keepdim=True).rsqrt())[:, 0]


def split_by_attributes(m, x):
    first, second = m.a(x).split(m.sizes, 1)
    return m.b(first) + m.c(second)


def written_in_place(m, x):
    joined = x.new_zeros(len(x), m.width + m.b.out_channels, 6, 6)
    joined[:, : m.width], joined[:, m.width :] = m.a(x), m.b(x)
    return m.c(joined)


def tied():
    model = nn.Sequential(
        nn.Linear(4, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2)
    )
    model[3].weight = model[1].weight
    return model


CASES = {
    "residual": lambda: (
        convs(lambda m, x: m.c((y := m.a(x)) + m.b(y)), a=(4, 8), b=(8, 8), c=(8, 2)),
        MAPS,
        {"a": 8},
    ),
    "cat": lambda: (
        convs(lambda m, x: m.c(torch.cat([m.a(x), x, m.b(x)], 1)), a=(4, 3), b=(4, 5), c=(12, 2)),
        MAPS,
        {"a": 3, "b": 5},
    ),
    "a sum across a cat": lambda: (
        convs(
            lambda m, x: m.d(m.c(x) + torch.cat([m.a(x), m.b(x)], 1)),
            a=(4, 3),
            b=(4, 5),
            c=(4, 8),
            d=(8, 2),
        ),
        MAPS,
        {"c": 3, "c:2": 5},
    ),
    "chunk": lambda: (
        convs(lambda m, x: m.b(torch.mul(*m.a(x).chunk(2, 1))), a=(4, 8), b=(4, 2)),
        MAPS,
        {"a": 4},
    ),
    "split": lambda: (
        convs(split_by_attributes, a=(4, 8), b=(3, 2), c=(5, 2), sizes=[3, 5]),
        MAPS,
        {"a": 3, "a:2": 5},
    ),
    "writes": lambda: (
        convs(written_in_place, a=(4, 3), b=(4, 5), c=(8, 2), width=3),
        MAPS,
        {"a": 3, "b": 5},
    ),
    "a slice that is longer than the tensor": lambda: (
        linears(lambda m, x: m.b(m.a(x)[:, -m.window :]), a=(4, 6), b=(6, 2), window=99),
        TOKENS,
        {"a": 6},
    ),
    "flatten": lambda: (
        convs(lambda m, x: m.b(m.a(x).view(len(x), -1)), a=(4, 5), b=nn.Linear(180, 2)),
        MAPS,
        {"a": 5},
    ),
    "depthwise": lambda: (
        convs(in_turn, a=(4, 6), b=nn.Conv2d(6, 12, 3, groups=6), c=(12, 2)),
        MAPS,
        {"a": 6},
    ),
    "grouped": lambda: (
        convs(in_turn, a=(4, 12), b=nn.Conv2d(12, 8, 3, groups=4), c=(8, 2)),
        MAPS,
        {"a": 4},
    ),
    "transposed": lambda: (
        convs(
            in_turn,
            a=(4, 6),
            b=nn.ConvTranspose2d(6, 9, 2, 2, groups=3),
            c=nn.ConvTranspose2d(9, 5, 2),
            d=(5, 2),
        ),
        MAPS,
        {"a": 3, "c": 5},
    ),
    "norms": lambda: (
        convs(
            in_turn,
            a=(4, 12),
            b=nn.GroupNorm(3, 12),
            c=nn.InstanceNorm2d(12, affine=True),
            d=nn.PReLU(12),
            e=(12, 2),
        ),
        MAPS,
        {"a": 3},
    ),
    "pixel shuffle": lambda: (
        convs(in_turn, a=(4, 12), b=nn.PixelShuffle(2), c=(3, 2)),
        MAPS,
        {"a": 3},
    ),
    "excitation": lambda: (
        convs(
            lambda m, x: m.d((y := m.a(x)) * m.c(m.b(y.mean((2, 3), True))).sigmoid()),
            a=(4, 8),
            b=(8, 3),
            c=(3, 8),
            d=(8, 2),
        ),
        MAPS,
        {"a": 8, "b": 3},
    ),
    "gated": lambda: (
        linears(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), a=(4, 9), b=(4, 9), c=(9, 4)),
        TOKENS,
        {"a": 9},
    ),
    "fused qkv": lambda: (
        linears(attention, qkv=(4, 60), out=(20, 4), heads=4, width=5),
        TOKENS,
        {"qkv": 4},
    ),
    "heads tied to the width": lambda: (
        linears(attention_as_wide_as_its_input, a=(4, 12), qkv=(12, 36), out=(12, 4), heads=4),
        TOKENS,
        {"a": 4},
    ),
    "grouped queries": lambda: (
        linears(grouped_queries, q=(4, 24), k=(4, 12), v=(4, 12), out=(24, 4)),
        TOKENS,
        {"q": 4},
    ),
    "torch's attention": lambda: (
        linears(in_turn, a=(4, 12), b=nn.TransformerEncoderLayer(12, 4, 7), c=(12, 2)),
        TOKENS,
        {"a": 4, "b.linear1": 7},
    ),
    "bare parameters": lambda: (
        linears(
            with_token,
            a=(4, 8),
            b=(8, 2),
            token=nn.Parameter(torch.randn(1, 1, 8)),
            scale=nn.Parameter(torch.randn(8)),
        ),
        TOKENS,
        {"a": 8},
    ),
    "tied": lambda: (tied(), SIZE, {"0": 8}),
    "called twice": lambda: (
        linears(
            lambda m, x: m.d(m.c(m.a(x)) * m.c(m.b(x))), a=(4, 6), b=(4, 6), c=(6, 5), d=(5, 2)
        ),
        SIZE,
        {"a": 6, "c": 5},
    ),
    "recurrent": lambda: (
        linears(
            lambda m, x: m.c(m.b(m.a(x))[0]),
            a=(4, 6),
            b=nn.LSTM(6, 7, 2, bidirectional=True),
            c=(14, 2),
        ),
        TOKENS,
        {"a": 6, "b": 7},
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.filterwarnings("ignore:RNN module weights")  # on CUDA, after the test's deepcopy
def test_each_kind_of_connection(case):
    model, size, expected = case()
    assert prove(model, torch.randn(size)) == expected


@pytest.mark.parametrize(
    ("op", "why"),
    [
        (lambda y: y.view(2, 8), r"the number 8 pins them, in Net at test_pruning\.py:\d+"),
        (lambda y: y / y.shape[1] ** 0.5, "the number 8"),
        (lambda y: y if y.shape[1] > 4 else -y, "the number 8"),
        (lambda y: y if y.shape[1] == 8 else -y, "the number 8"),
        (lambda y: y.cumsum(1), "cumsum pins them, in Net"),
        (lambda y: torch.fft.fft(y).real, "fft"),
        (lambda y: y * y[:, :1], "the number|a size of 1"),
        (lambda y: y * torch.arange(y.shape[1]), "arange"),
        (lambda y: y * y.max(1, keepdim=True).indices, "max pins"),
        (lambda y: torch.tensor(y.tolist()) + y, "tolist|tensor"),
        (lambda y: y * len(y.T), "the number 8"),
    ],
)
def test_what_pins_channels(op, why):
    traced = modflow.trace(linears(lambda m, x: m.b(op(m.a(x))), a=(4, 8), b=(8, 2)), SIZE)
    name = next(
        group.name for group in traced.channel_groups() if group.fixed and group.name[0] == "a"
    )
    with pytest.raises(ModflowError, match=f"cannot change: .*({why})"):
        traced.prune(keep={name: [0]})


def test_einops():
    rearrange = pytest.importorskip("einops").rearrange

    def body(m, x):
        q, k, v = rearrange(m.qkv(x), "b n (k h d) -> k b h n d", k=3, h=m.heads)
        return m.out(rearrange(F.scaled_dot_product_attention(q, k, v), "b h n d -> b n (h d)"))

    assert prove(linears(body, qkv=(4, 60), out=(20, 4), heads=4), torch.randn(TOKENS)) == {
        "qkv": 4
    }


@pytest.mark.parametrize(
    ("name", "count"), [("resnet50", 37), ("mobilenet_v2", 25), ("densenet121", 120)]
)
def test_known_counts_without_weights(name, count):
    with torch.device("meta"):
        model = torchvision_model(name)
    assert len(free(modflow.trace(model, IMAGE))) == count


def test_resnet():
    model = torchvision_model("resnet18")
    assert Counter(prove(model, torch.randn(IMAGE)).values()) == dict.fromkeys(
        [64, 128, 256, 512], 3
    )
    traced = modflow.trace(model, IMAGE)
    group = free(traced)["conv1"]
    made = ["conv1", "bn1", *(f"layer1.{i}.{name}" for i in "01" for name in ("conv2", "bn2"))]
    read = ["layer1.0.conv1", "layer1.1.conv1", "layer2.0.conv1", "layer2.0.downsample.0"]
    found = {(member.path.rpartition(".")[0], member.dim) for member in group.members}
    assert found == {(path, 0) for path in made} | {(path, 1) for path in read}
    assert all(member.indices == [[at] for at in range(64)] for member in group.members)

    half = traced.prune(keep={"conv1": range(32)})
    lost = traced.layer_graph().graph, modflow.layer_graph(half, IMAGE).graph
    assert [2 * (lost[0][key] - lost[1][key]) for key in ("params", "macs")] == [
        group.params,
        group.macs,
    ]
    assert (half.conv1.out_channels, half.bn1.num_features, half.layer2[0].conv1.in_channels) == (
        32,
    ) * 3
    assert (half.layer1[0].conv1.in_channels, half.layer1[0].conv1.out_channels) == (32, 64)


@pytest.mark.parametrize("network", [networks.YoloLike, networks.UNet])
def test_split_and_join_networks(network):
    assert len(prove(network(), torch.randn(IMAGE))) > 12


def test_the_shuffle_check_fails_when_any_member_is_dropped():
    model, x = pruning.randomize(networks.UNet((4, 8)).eval()), torch.randn(IMAGE)
    traced = modflow.trace(pruning.calibrate(model, (x,), {}), IMAGE)
    group = free(traced)["down.0.1.0"]
    shuffled = traced.prune(keep={group.name: [1, 2, 3, 0]})
    assert pruning.difference([model(x)], [shuffled(x)]) is None
    for member in group.members:
        broken = copy.deepcopy(shuffled)
        pruning.tensor_at(broken, member.path).data.copy_(pruning.tensor_at(model, member.path))
        assert pruning.difference([model(x)], [broken(x)]), member


def test_llama():
    model, ids = tiny_llama(), torch.randint(96, (2, 8))
    block = {"self_attn.q_proj": 2, "mlp.gate_proj": 64}
    blocks = {f"model.layers.{at}.{name}": size for at in "01" for name, size in block.items()}
    with pytest.warns(UserWarning, match="No config describes"):  # It also prunes to one channel.
        groups = prove(model, ids)
    assert groups == {"model.embed_tokens": 32, **blocks}
    traced = modflow.trace(model, input_data=ids)
    members = {
        m.path.split(".")[-2]: m for m in free(traced)["model.layers.0.self_attn.q_proj"].members
    }
    assert members["q_proj"].indices[1] == members["o_proj"].indices[1] == list(range(16, 32))
    assert members["k_proj"].indices[1] == list(range(8, 16))
    pruned = traced.prune(0.5)
    assert pruned.config is not model.config
    assert pruned.generate(ids, max_new_tokens=3, min_new_tokens=3, pad_token_id=0).shape == (2, 11)


def test_attributes_that_forward_does_not_use():
    sizes = {"hidden_size": 48, "num_attention_heads": 4, "intermediate_size": 48}
    bert = weightless("BertModel", **sizes, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="No config describes"):  # The output fixes hidden_size.
        layer = modflow.trace(bert, (1, 8)).prune(0.5).encoder.layer[0]
    own, dense = layer.attention.self, layer.intermediate.dense
    assert (own.num_attention_heads, own.attention_head_size, own.all_head_size) == (2, 12, 24)
    assert (dense.in_features, dense.out_features, *dense.weight.shape) == (48, 24, 24, 48)


def test_a_plan_goes_by_norm_and_reloads_a_pruned_model():
    def build():
        return nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 6), nn.Linear(6, 2)
        ).eval()

    model, x = build(), torch.randn(SIZE)
    model[0].weight.data[[1, 3]] += 10
    model[2].bias.requires_grad_(False)
    traced = modflow.trace(model, SIZE)
    assert traced.pruning_plan(0.5, skip=["2"]) == {"0": [1, 3]}
    plan = json.loads(json.dumps(traced.pruning_plan(0.5)))
    pruned, fresh = traced.prune(0.5), modflow.trace(build(), SIZE).prune(keep=plan)
    fresh.load_state_dict(pruned.state_dict())
    assert_close(fresh(x), pruned(x))
    assert type(pruned) is nn.Sequential and not pruned[2].bias.requires_grad
    assert_close(traced.prune(keep={"0": [3, 0]})[0].weight, model[0].weight[[3, 0]])
    pruned[3].bias.data.zero_()
    assert model[3].bias.all()


def test_layers_that_did_not_run():
    def body(m, x):
        return (m.b(y := m.a(x)), m.aux(y)) if m.training else m.b(m.a(x))

    model = linears(body, a=(4, 8), b=(8, 2), aux=nn.Sequential(nn.Linear(8, 2)))
    with pytest.warns(UserWarning, match=r"aux did not run in the trace.*mode='train'") as caught:
        modflow.trace(model, SIZE).prune(0.5)
    assert caught[0].filename == __file__
    assert modflow.trace(model, SIZE, mode="train").prune(0.5).aux[0].in_features == 4


def test_a_layer_that_values_may_choose_is_never_broken():
    def body(m, x):
        return (m.b if (y := m.a(x)).sum() > -1e9 else m.c)(y)

    traced = modflow.trace(linears(body, a=(4, 8), b=(8, 2), c=(8, 2)), SIZE)
    assert "c may use them" in traced.channel_groups()[0].fixed


def test_a_result_that_would_take_another_way_is_refused():
    def body(m, x):
        y = m.a(x)
        return m.b(y if y.shape[1] != 3 else y.relu())

    traced = modflow.trace(linears(body, a=(4, 8), b=(8, 2)), SIZE)
    with pytest.raises(ModflowError, match="takes another branch in"):
        traced.prune(keep={"a": [0, 1, 2]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either ratio="),
        ({"ratio": 0.5, "keep": {}}, "either ratio="),
        ({"ratio": 1.5}, "from 0 to 1"),
        ({"ratio": "half"}, "from 0 to 1"),
        ({"keep": [0]}, "keep maps"),
        ({"keep": {"aa": [0]}}, "no group 'aa'. Did you mean 'a'"),
        ({"keep": {"b": [0]}}, "Its outputs belong to 'a'"),
        ({"keep": {"c": [0]}}, "they are the model's output"),
        ({"keep": {"<input:x>": [0]}}, "they are the model's input 'x'"),
        ({"keep": {"a": [4]}}, "has units 0 to 3, so it cannot keep unit 4"),
        ({"keep": {"a": [-1]}}, "cannot keep unit -1"),
        ({"keep": {"a": []}}, "at least one unit"),
        ({"keep": {"a": [1, 1]}}, "no unit twice"),
        ({"keep": {"a": torch.tensor([True, False])}}, "whole numbers"),
    ],
)
def test_bad_plans(options, message):
    traced = modflow.trace(large(lambda m, x: m.c((y := m.a(x)) + m.b(y))), SIZE)
    with pytest.raises(ModflowError, match=message):
        traced.prune(**options)


def test_a_symbolic_trace_has_no_channels():
    with pytest.raises(ModflowError, match="Trace the model again with an input"):
        modflow.trace(nn.Sequential(nn.Linear(4, 4))).channel_groups()


def test_the_command(capsys):
    pytest.importorskip("torchvision")
    command = ["channels", "torchvision:resnet18", "-i", "1,3,64,64"]
    assert main(command) == main([*command, "--json"]) == 0
    *lines, data = capsys.readouterr().out.splitlines()
    assert len(lines) == 12 and lines[0].split()[:3] == ["conv1", "64", "units"]
    assert json.loads(data)[0]["members"][0]["indices"][:2] == [[0], [1]]
    assert main(["channels", "net.json"]) == 2
