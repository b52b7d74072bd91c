"""Multiply-adds and bytes."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import modflow
from benchmarks import answers
from tests.helpers import SIZE, Net, Residual, large, torchvision_model, weightless


@pytest.mark.parametrize(
    ("name", "macs"),
    [("resnet50", 4_089_184_256), ("vit_b_16", 17_563_828_224), ("swin_t", 4_490_566_656)],
)
def test_vision_models_without_weights(name, macs):
    with torch.device("meta"):
        model = torchvision_model(name)
    graph = modflow.layer_graph(model, (1, 3, 224, 224))
    assert (graph.graph["macs"], graph.graph["unknown_costs"]) == (macs, [])


def test_bert_and_an_lstm():
    assert modflow.layer_graph(weightless("BertModel"), (1, 128)).graph["macs"] == 11_174_215_680
    assert modflow.layer_graph(nn.LSTM(128, 256, 2), (100, 1, 128)).graph["macs"] == 91_750_400


def attention(**options):
    return Net(
        lambda m, x: m.mha(x, x[1:, ..., :4], x[1:, ..., :4]),
        "",
        mha=nn.MultiheadAttention(8, 2, kdim=4, vdim=4, **options),
    )


def op(function):
    return Net(lambda m, x: function(x * m.gain), "", gain=nn.Parameter(torch.ones(())))


@pytest.mark.parametrize("run", ["real", "shapes"])
@pytest.mark.parametrize(
    ("model", "size"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 9)),
        (nn.Conv3d(2, 4, 2, dilation=2), (2, 5, 5, 5)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 5)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
        (attention(), (5, 2, 8)),
        (attention(add_bias_kv=True, add_zero_attn=True), (5, 2, 8)),
        (nn.GRU(4, 6, 2, bidirectional=True), (5, 2, 4)),
        (nn.LSTMCell(4, 6), (2, 4)),
        (op(lambda y: y @ y[0].T), (2, 3, 4)),
        (op(lambda y: y[0] @ y.mT), (2, 3, 4)),
        (op(lambda y: torch.baddbmm(y[:, :, :3], y, y.mT)), (2, 3, 4)),
        (op(lambda y: torch.einsum("bij,bkj->bik", y, y)), (2, 3, 4)),
        (op(lambda y: torch.einsum("...j,kj", [y, y[0]])), (2, 3, 4)),
        (op(lambda y: torch.einsum("bij,bij->bij", y, y)), (2, 3, 4)),
        (op(lambda y: torch.einsum("bij,bkj->b", y, y)), (2, 3, 4)),
        (op(lambda y: torch.tensordot(y, y.permute(1, 2, 0))), (2, 3, 4)),
        (
            op(lambda y: functional.scaled_dot_product_attention(y, y[:, :, 1:], y[:, :, 1:, :2])),
            (2, 2, 3, 4),
        ),
    ],
)
def test_each_formula_against_torchs_counter(model, size, run):
    subject = answers.Subject(model.eval(), (torch.randn(size),), {})
    with torch.backends.cudnn.flags(enabled=False):  # The counter has no formula for cuDNN's RNN.
        counted, missed = answers.counted_macs(subject)
    assert (subject.trace(run=run).graph["macs"], missed) == (counted, set())


def test_packed_sequences_count_their_tokens():
    def body(self, x):
        return self.lstm(rnn.pack_padded_sequence(x, torch.tensor([3, 1], device="cpu")))[0].data

    graph = modflow.layer_graph(Net(body, "", lstm=nn.LSTM(4, 5)), (3, 2, 4))
    assert graph.graph["macs"] == 4 * (20 * 4 + 20 * 5)


@pytest.mark.parametrize("experts", [None, "eager"])
def test_experts_count_the_tokens_routed_to_them(experts):
    model = weightless("MixtralForCausalLM", num_hidden_layers=1, experts_implementation=experts)
    graph = modflow.layer_graph(model, (1, 16))
    in_experts = sum(graph.nodes[node]["macs"] for node in graph.find("*.experts*"))
    assert in_experts == 16 * 2 * 3 * 4096 * 14336


def test_every_view_adds_up():
    def body(self, x):
        torch.ones(3, 3) @ torch.ones(3, 3)  # it reaches nothing
        y = self.blocks(self.a(self.a(x)))
        return (y @ (self.b.weight @ self.b.weight)) @ y.T

    graph = modflow.layer_graph(large(body, blocks=nn.Sequential(Residual(), Residual())), SIZE)
    assert graph.graph["macs"] == 27 + 4 * 32 + 64 + 32 + 16
    assert graph.nodes["b"]["macs"] == 64 + 32 + 16
    for options in ({}, {"depth": 0}, *answers.VIEWS):
        assert (
            sum(macs for _, macs in graph.view(**options).nodes(data="macs")) == graph.graph["macs"]
        )


def test_bytes_follow_the_dtype():
    model = Net(lambda m, x: (m.b(m.a(x)), x > 0), "ab").half()
    model.b.weight = model.a.weight
    graph = modflow.layer_graph(model, SIZE)
    assert (graph.graph["weight_bytes"], graph.nodes["b"]["weight_bytes"]) == (48, 40)
    outputs = [graph.nodes[f"<output:{index}>"] for index in (0, 1)]
    assert [(n["out_dtypes"], n["out_bytes"]) for n in outputs] == [
        (["float16"], 16),
        (["bool"], 8),
    ]


@torch.library.custom_op("modflow_tests::fused", mutates_args=())
def fused(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T @ x


def test_a_kernel_of_unknown_cost_is_named():
    graph = modflow.layer_graph(Net(lambda m, x: torch.linalg.pinv(fused(m.a(x)))), SIZE)
    assert graph.graph["unknown_costs"] == ["modflow_tests::fused", "linalg_pinv"]
    assert "32 MACs without those of modflow_tests::fused" in graph.to_text(width=200)


def test_what_is_not_known_is_none():
    for graph in (modflow.load("tests/data/version1.json"), modflow.layer_graph(Residual())):
        assert graph.graph["macs"] is None and "MACs" not in graph.to_text()
        assert {graph.nodes[node][key] for node in graph for key in ("macs", "out_bytes")} == {None}
        for ask in (
            lambda g: g.stages(1, by="macs"),
            lambda g: g.fanouts("*Norm*", nn.Linear),
            lambda g: g.unused(grad=True),
        ):
            with pytest.raises(modflow.ModflowError, match="Trace the model again"):
                ask(graph)


def test_the_text_shows_costs_where_they_fit(resnet):
    lines = resnet.to_text().splitlines()
    assert lines[0].endswith("46.8 MB, 1.81G MACs") and "118M MACs" in lines[2]
    assert "MACs" not in resnet.to_text(width=70).splitlines()[3]
    assert any(
        "462M MACs" in line and "(layer1)" in line
        for line in resnet.to_text("modules").splitlines()
    )
