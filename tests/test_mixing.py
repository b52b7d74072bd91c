"""Samples that mix and futures that leak. Changing the input proves each answer."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import modflow
from benchmarks.positions import does_mix, randomized
from modflow import ModflowError
from modflow.cli.main import main
from tests.helpers import Net, tiny_llama
from tests.ports import ATTENTIONS, GPT, IDS

SIZE = (3, 6, 4)
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


def places(model, x, dim=0, causal=False, mode="eval", proves=True):
    """Return the places as "path:op", which must be the same with and without arithmetic."""
    found = [
        modflow.trace(model, input_data=x, mode=mode, run=run).mixing(dim, causal=causal)
        for run in ("real", "auto" if getattr(model, "routes", False) else "shapes")
    ]
    assert found[0] == found[1] and not any(place.doubt for place in found[0])
    if proves:
        model = randomized(model.train(mode == "train"))
        assert does_mix(model, (x,), {}, dim, causal) == bool(found[0])
    return [f"{place.path}:{place.op}" for place in found[0]]


def around(function, **members):
    """A model in which the module `middle` runs a function between two layers, with a skip."""
    middle = Net(function, "abc", **members)
    return Net(lambda m, x: m.b((y := m.a(x)) + m.middle(y)), "ab", middle=middle)


def written(m, x):
    result = torch.zeros_like(x)
    for at in range(len(x)):
        result[at] += m.a(x[at])
    return result


def through_a_view(m, x):
    x = x.clone()
    x[0].add_(x[1])
    return x


def experts(m, x):
    flat = x.flatten(0, 1)
    weights, chosen = m.c(flat)[:, :2].softmax(-1).topk(1)
    result = torch.zeros_like(flat)
    for expert in F.one_hot(chosen, 2).sum((0, 1)).nonzero():
        rows = torch.where(chosen == expert)[0]
        result.index_add_(0, rows, (m.a, m.b)[expert](flat[rows]) * weights[rows])
    return result.view_as(x)


def sorted_experts(m, x):
    flat = x.flatten(0, 1)
    order = m.c(flat).argmax(-1).argsort()
    return m.a(flat[order])[order.argsort()].view_as(x)


def in_a_loop(steps):
    def body(m, x):
        state, states = 0, {}
        for at in steps:
            state = states[at] = torch.tanh(m.a(x[:, at]) + state)
        return torch.stack([states[at] for at in sorted(states)], 1)

    return body


def attention(mask):
    return lambda m, x: mask(m.a(x) @ m.b(x).mT) @ m.c(x)


def convolved(left, right, mode="constant", cut=slice(None)):
    def body(m, x):
        return F.conv1d(F.pad(x.mT, (left, right), mode), m.a.weight[..., None].repeat(1, 1, 3)).mT[
            :, cut
        ]

    return body


def set_to_minus_infinity(scores):
    scores[:, FUTURE] = -torch.inf
    return scores.softmax(-1)


# The op to blame among samples, and the one to blame for a leak from the future.
CASES = {
    "flat and back": (lambda m, x: m.a(x.reshape(-1, 4)).view_as(x), None, None),
    "time first and back": (lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), None, None),
    "a view for a transpose": (lambda m, x: x.transpose(0, 1).reshape(SIZE), "reshape", "reshape"),
    "a view across channels": (lambda m, x: m.a(x.mT.reshape(SIZE)), None, "reshape"),
    "a mean over samples": (lambda m, x: x.mean(0, keepdim=True), "mean", None),
    "a mean over time": (lambda m, x: x.mean(1, keepdim=True), None, "mean"),
    "the maximum of all": (lambda m, x: x / x.max(), "max", "max"),
    "a softmax over samples": (lambda m, x: x.softmax(0), "softmax", None),
    "a shuffle": (lambda m, x: x[torch.randperm(3)], "getitem", None),
    "the first sample": (lambda m, x: x[:1], "getitem", None),
    "the first step": (lambda m, x: x[:, :1], None, None),
    "the last step": (lambda m, x: x[:, -1:], None, "getitem"),
    "a roll": (lambda m, x: x.roll(1, 1), None, "roll"),
    "a masked roll": (lambda m, x: x.roll(1, 1) * (torch.arange(6) > 0)[:, None], None, None),
    "a shift back": (lambda m, x: F.pad(x, (0, 0, 1, -1)), None, None),
    "a shift ahead": (lambda m, x: F.pad(x, (0, 0, -1, 1)), None, "pad"),
    "a running sum": (lambda m, x: x.cumsum(1), None, None),
    "a running sum backwards": (lambda m, x: x.flip(1).cumsum(1).flip(1), None, "flip"),
    "writes by sample": (written, None, None),
    "a write through a view": (through_a_view, "add", None),
    "experts": (experts, None, None),
    "sorted experts": (sorted_experts, None, None),
    "experts choose tokens": (lambda m, x: x * (x >= x.topk(3, 1).values[:, -1:]), None, "topk"),
    "a loop": (in_a_loop(range(6)), None, None),
    "a loop backwards": (in_a_loop(range(5, -1, -1)), None, "add"),
    "padding on the left": (convolved(2, 0), None, None),
    "padding on both sides": (convolved(1, 1), None, "conv1d"),
    "padding that is cut off": (convolved(2, 2, cut=slice(6)), None, None),
    "reflected padding": (convolved(2, 0, "reflect"), None, "conv1d"),
    "no mask": (attention(lambda x: x.softmax(-1)), None, "softmax"),
    "a filled mask": (attention(lambda x: x.masked_fill(FUTURE, -1e9).softmax(-1)), None, None),
    "an added mask": (attention(lambda x: (x + FUTURE * -1e4).softmax(-1)), None, None),
    "a subtracted mask": (attention(lambda x: (x - FUTURE * 1e9).softmax(-1)), None, None),
    "a weak mask": (attention(lambda x: (x + FUTURE * -5.0).softmax(-1)), None, "softmax"),
    "an assigned mask": (attention(set_to_minus_infinity), None, None),
    "a chosen mask": (attention(lambda x: x.where(~FUTURE, -1e9).mul(0.5).softmax(-1)), None, None),
    "scores set to zero": (attention(lambda x: x.tril().softmax(-1)), None, "matmul"),
    "a mask after the softmax": (attention(lambda x: x.softmax(-1).tril()), None, "softmax"),
    "linear attention": (attention(torch.tril), None, None),
    "a softmax written out": (
        attention(lambda x: (e := (x.masked_fill(FUTURE, -1e9)).exp()) / e.sum(-1, True)),
        None,
        None,
    ),
    "a masked matrix": (lambda m, x: (m.a.weight.mean() * ~FUTURE) @ x, None, None),
    "a whole matrix": (lambda m, x: (m.a.weight.mean() * torch.ones(6, 6)) @ x, None, "matmul"),
    "a norm over time": (lambda m, x: F.group_norm(x.mT, 2).mT, None, "group_norm"),
    "a Fourier transform": (lambda m, x: torch.fft.fft(x, dim=1).real, None, "fft_fft"),
    "an einsum over samples": (lambda m, x: torch.einsum("btc,atc->btc", x, x), "einsum", None),
    "a row that is all masked": (
        attention(lambda x: x.masked_fill(torch.ones(6, 6).triu().bool(), -1e9).softmax(-1)),
        None,
        "softmax",
    ),
    "a mask that is scaled away": (
        attention(lambda x: x.masked_fill(FUTURE, -1e4).mul(1e-4).softmax(-1)),
        None,
        "softmax",
    ),
    "a mask that is replaced": (
        attention(lambda x: x.masked_fill(FUTURE, -torch.inf).nan_to_num(neginf=0).softmax(-1)),
        None,
        "softmax",
    ),
    "the best of the visible keys": (
        attention(
            lambda x: (y := x.masked_fill(FUTURE, -1e9)).softmax(-1) * y.topk(1).values.tanh()
        ),
        None,
        None,
    ),
    "a shuffle by random keys": (lambda m, x: x[torch.rand(3).argsort()], "getitem", None),
    "a tensordot": (lambda m, x: torch.tensordot(x, m.a.weight, 1), None, None),
    "a tensordot over samples": (
        lambda m, x: torch.tensordot(x[:, 0, :3], x, 1),
        "tensordot",
        None,
    ),
    "an inverse": (lambda m, x: x @ torch.linalg.inv(x[:, 2:]), None, "linalg_inv"),
    "a quantile": (lambda m, x: x.quantile(0.3, 1, keepdim=True), None, "quantile"),
    "a shifted spectrum": (lambda m, x: torch.fft.fftshift(x, 1), None, "fft_fftshift"),
    "dropout": (lambda m, x: F.dropout(x), None, None),
}


@pytest.mark.parametrize("name", CASES)
def test_ops(name):
    function, *ops = CASES[name]
    for op, question in zip(ops, ((0, False), (1, True)), strict=True):
        model = around(function)
        model.routes = function is experts  # Its shapes depend on values.
        found = places(model, torch.randn(SIZE), *question, proves="shuffle" not in name)
        assert found == [f"middle:{op}"] * bool(op), question


@pytest.mark.parametrize("style", ATTENTIONS)
def test_a_gpt_is_clean_and_each_attention_mixes_time(style):
    assert places(GPT(style), IDS) == places(GPT(style), IDS, 1, True) == []
    paths = [place.split(":")[0].removesuffix(".mha") for place in places(GPT(style), IDS, 1)]
    assert paths == [f"blocks.{at}.attn" for at in range(3)]


@pytest.mark.parametrize("style", ["separate", "fused", "einsum", "keys first"])
def test_a_mask_that_is_off_by_one_is_named_alone(style):
    (place,) = places(GPT(style, "mask"), IDS, 1, True)
    assert place.startswith("blocks.1.attn:")


@pytest.mark.parametrize("fault", ["scrambled", "across"])
def test_heads_that_are_reshaped_across_the_batch(fault):
    (place,) = modflow.trace(GPT("fused", fault), input_data=IDS[:1]).mixing()
    assert (place.path, place.op) == ("blocks.1.attn", "reshape") and "ports.py:" in place.source


def test_batch_norms_in_train_mode():
    model = pytest.importorskip("torchvision").models.resnet18()
    assert modflow.trace(model, (1, 3, 64, 64)).mixing() == []
    found = modflow.trace(model, (1, 3, 64, 64), mode="train").mixing()
    norms = [name for name, x in model.named_modules() if isinstance(x, nn.BatchNorm2d)]
    assert [place.path for place in found] == norms


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_layout_of_torchs_transformer(batch_first):
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first), torch.randn(SIZE)
    assert places(layer, x) == ["self_attn:multi_head_attention_forward"] * (not batch_first)
    mask = nn.Transformer.generate_square_subsequent_mask(SIZE[batch_first])
    for options in ({"src_mask": mask}, {"src_mask": mask < 0, "is_causal": True}):
        model = Net(lambda m, x, options=options: m.layer(x, **options), "", layer=layer)
        assert places(model, x, int(batch_first), True) == []


def test_language_models():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 96}
    for attention in ("eager", "sdpa"):
        config = transformers.BertConfig(**sizes, attn_implementation=attention)
        found = modflow.trace(transformers.BertModel(config), (1, 9)).mixing(1, causal=True)
        assert [x.path for x in found] == [f"encoder.layer.{at}.attention.self" for at in (0, 1)]
        config = transformers.GPT2Config(**sizes, attn_implementation=attention)
        assert places(transformers.GPT2LMHeadModel(config), IDS, 1, True) == []
    with torch.device("meta"):
        traced = modflow.trace(tiny_llama(), (1, 9))
    assert traced.mixing() == traced.mixing(1, causal=True) == []


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.filterwarnings("ignore:RNN module weights")  # on CUDA, after the test's deepcopy
def test_recurrent_layers(bidirectional, is_packed):
    def body(m, x):
        if not is_packed:
            return m.lstm(x)[0]
        packed = rnn.pack_padded_sequence(x, [4, 6, 2], batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(m.lstm(packed)[0], batch_first=True)[0]

    model = Net(body, "", lstm=nn.LSTM(4, 5, 2, batch_first=True, bidirectional=bidirectional))
    assert places(model, torch.randn(SIZE)) == []
    assert places(model, torch.randn(SIZE), 1, True) == ["lstm:lstm"] * bidirectional


def test_each_convolution_that_looks_ahead_is_named():
    left = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 3))
    model = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), left, nn.Conv1d(4, 4, 5, padding=2))
    assert places(model, torch.randn(1, 4, 16), 2, True) == ["0:conv1d", "2:conv1d"]


def test_weights_that_hide_a_leak_do_not_hide_it_from_modflow():
    model = around(
        lambda m, x: F.max_pool1d(m.a(x.mean(0, True)).relu(), 1) * m.gain,
        gain=nn.Parameter(torch.zeros(4)),
    )
    model.middle.a.bias.data[:] = -99
    assert places(model, torch.zeros(SIZE), proves=False) == ["middle:mean"]


def chosen_by_experts(m, x):
    flat = x.flatten(0, 1)
    rows, result = m.c(flat)[:, 0].topk(9).indices, torch.zeros_like(flat)
    result[rows] += m.a(flat[rows])
    return result.view_as(x)


def with_a_prefix(diagonal):
    def body(m, x):
        x = torch.cat([m.a.weight[:2].expand(3, -1, -1), x], 1)
        hidden = torch.ones(8, 8, dtype=torch.bool).triu(diagonal)
        return F.scaled_dot_product_attention(x, x, x, ~hidden)

    return body


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (chosen_by_experts, "topk"),
        (lambda m, x: x + chosen_by_experts(m, x), "topk"),
        (lambda m, x: x.transpose(0, 1).cumsum(0).reshape(SIZE), "reshape"),
        (lambda m, x: convolved(2, 0)(m, x.reshape(3, 4, 6).mT).mT.reshape(SIZE), "reshape"),
        (lambda m, x: (F.linear(x.mT, m.a.weight.mean().expand(6, 6)).mT, x), "linear"),
        (lambda m, x: x.roll(-1, 1).flatten(0, 1), "roll"),
        (lambda m, x: convolved(1, 1)(m, x).mean(), "conv1d"),
        (with_a_prefix(2), "scaled_dot_product_attention"),
        (with_a_prefix(1), None),
        (lambda m, x: x.cumsum(1).flatten(0, 1), None),
        (lambda m, x: (x.cumsum(1), x.sum(1)), None),
        (lambda m, x: F.avg_pool1d(x.mT, 2), None),
        (lambda m, x: F.avg_pool1d(x.mT, 3, 2, ceil_mode=True), "avg_pool1d"),
    ],
)
def test_a_leak_shows_whatever_the_layout_of_the_output(function, op):
    found = places(Net(function), torch.randn(SIZE), 1, True, proves=False)
    assert found == [f":{op}"] * bool(op)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda m, x: x[:, x.mean((0, 2)).argmax().item()], "mean"),
        (lambda m, x: x[:, (x.sum(2) > -99).any(0).nonzero()[:, 0]], "any"),
        (lambda m, x: x[:, : (x[..., 0] > -99).sum(1).max()], "max"),
        (lambda m, x: x + x.flip(0) if torch.rand(()) < 0.01 else x, "flip"),
        (lambda m, x: x + x.flip(0) if torch.rand(1) > 0.99 else x, "flip"),
    ],
)
def test_samples_that_steer_each_other(function, op):
    assert [place.op for place in modflow.trace(Net(function), SIZE).mixing()] == [op]


def test_a_count_of_ids_that_leaves_torch_is_a_doubt():
    model = Net(lambda m, x: m.table(x) / (x > 3).sum().item(), "", table=nn.Embedding(99, 4))
    (place,) = modflow.trace(model, input_data=IDS).mixing()
    assert place.op == "item" and place.doubt


def test_a_list_of_batches_is_no_list_of_images():
    model = Net(lambda m, x: [m.a(each - each.mean(0)) for each in x])
    (place,) = modflow.trace(model, input_data=([torch.randn(SIZE), torch.randn(SIZE)],)).mixing()
    assert place.op == "mean"


def test_a_kernel_that_is_masked_in_place():
    class Masked(nn.Conv1d):
        def forward(self, x):
            self.weight.data *= torch.tensor([1.0, 1, 0])
            return super().forward(x)

    assert modflow.trace(Masked(4, 4, 3, padding=1), (2, 4, 6)).mixing(2, causal=True) == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_with_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    parts = {"table": nn.Embedding(99, 4), "encoder": encoder}
    model = Net(lambda m, x: m.encoder(m.table(x), src_key_padding_mask=x < 0), "", **parts)
    assert modflow.trace(model, input_data=IDS).mixing() == []


def test_an_hf_model_gets_random_weights_if_its_mask_is_a_buffer(tmp_path, capsys, monkeypatch):
    transformers, psutil = pytest.importorskip("transformers"), pytest.importorskip("psutil")
    transformers.OpenAIGPTConfig(n_embd=16, n_head=2, n_layer=2, vocab_size=96).save_pretrained(
        tmp_path
    )
    command = ["mixing", f"hf:{tmp_path}", "--dim", "1", "--causal"]
    assert main(command) == 0 and "random weights" in capsys.readouterr().err
    full = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)
    assert main(command) == 2 and "do not fit in memory" in capsys.readouterr().err


def test_what_reaches_no_output_is_not_listed():
    assert places(Net(lambda m, x: (m.b(x.mean(0)), m.a(x))[1]), torch.randn(SIZE)) == []


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda m, x: x / x.max().item(), "item"),
        (lambda m, x: torch.from_numpy(x.detach().cpu().numpy().copy()).to(x.device), "numpy"),
        (lambda m, x: x if x.sum() > 0 else -x, "bool"),
        (lambda m, x: x / len(x[x > 0]), "getitem"),
        (lambda m, x: x.index_fill(0, (x[:, 0, 0] < 9).nonzero()[:, 0][:1], 0), "getitem"),
        (
            lambda m, x: torch.linalg.matrix_exp(x[:, :4]).repeat(1, 2, 1)[:, :6],
            "linalg_matrix_exp",
        ),
    ],
)
def test_what_cannot_be_decided_is_said(function, op):
    (place,) = modflow.trace(around(function), SIZE).mixing()
    assert (place.path, place.op) == ("middle", op) and "undecided" in str(place)


def test_a_mask_that_is_a_buffer_needs_weights(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, shift=0):\n"
        "        super().__init__(4, 4)\n"
        "        self.register_buffer('seen', torch.ones(6, 6).tril(shift))\n"
        "    def forward(self, x):\n"
        "        scores = super().forward(x) @ x.mT\n"
        "        return scores.masked_fill(self.seen == 0, -1e9).softmax(-1) @ x\n"
    )
    exec((tmp_path / "net.py").read_text(), namespace := {})
    with torch.device("meta"):
        traced = modflow.trace(namespace["Net"](), SIZE)
    assert traced.mixing() == []
    with pytest.raises(ModflowError, match="meta device"):
        traced.mixing(1, causal=True)
    command = ["mixing", f"{tmp_path / 'net.py'}:Net", "-i", "1,6,4", "--dim", "1", "--causal"]
    assert (main(command), main([*command, "-a", "shift=1", "--json"])) == (0, 1)
    assert '"op": "softmax"' in capsys.readouterr().out


def test_the_inputs_that_are_followed():
    class Two(Net):
        def forward(self, x, memory):
            return self.a(x) + memory.mean(0)

    traced = modflow.trace(Two(None), [(1, 4), (1, 4)])
    assert (len(traced.mixing()), traced.mixing(input="x")) == (1, [])
    for options, text in (
        ({"input": "memry"}, "Did you mean"),
        ({"dim": 2}, "has the shape"),
        ({"causal": 1}, "causal"),
        ({"causal": True}, "Name the time dimension"),
    ):
        with pytest.raises(ModflowError, match=text):
            traced.mixing(**options)
    with pytest.raises(ModflowError, match="fails with two"):
        modflow.trace(Net(lambda m, x: m.a(x.view(4))), (1, 4)).mixing()


def test_the_padding_of_a_fold_does_not_mix_samples():
    def body(m, x):
        patches = F.unfold(m.a(x), 3, padding=1)
        return m.b(F.fold(patches + patches.mean(1, keepdim=True), x.shape[2:], 3, padding=1))

    assert places(Net(body, "ab"), torch.randn(3, 2, 4, 4)) == []


def test_setting_requires_grad_is_no_doubt():
    def body(m, x):
        x = x.clone()
        x.requires_grad = True
        return m.a(x)

    assert places(Net(body, "a"), torch.randn(SIZE)) == []
