"""Pairing two implementations, and converting their weights. Outputs prove each conversion."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from modflow.cli.main import main
from tests.helpers import ROOT, SIZE, Net
from tests.ports import ATTENTIONS, GPT, IDS


def match(a, b, x, other=None, **options):
    """Match the graphs of the default run, which knows no weights."""
    inputs = x, x if other is None else other
    graphs = (
        modflow.layer_graph(model, input_data=given, run="shapes")
        for model, given in zip((a, b), inputs, strict=True)
    )
    return modflow.match(*graphs, **options)


def ported(a, b, x, other=None, **options):
    """Convert the weights in both directions, check the outputs, and return the first match."""
    other, found = x if other is None else other, []
    for first, second, ours, theirs in ((a, b, x, other), (b, a, other, x)):
        for tensor in first.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 10)
        found.append(match(first.eval(), second.eval(), ours, theirs, **options))
        second.load_state_dict(found[-1].convert(first.state_dict()))
        assert_close(second(theirs).flatten(), first(ours).flatten(), atol=1e-4, rtol=1e-4)
        options = {"given": {y: x for x, y in options.get("given", {}).items()}}
    return found[0]


@pytest.mark.parametrize("style", ATTENTIONS)
@pytest.mark.parametrize("other", ["separate", "by head", "mha"])
def test_every_spelling_of_a_gpt_is_ported(style, other):
    found = ported(GPT(style), GPT(other), IDS)
    assert not (found.only_a or found.only_b or found.choices or found.notes)


def test_one_layer_pairs_with_several():
    pairs = match(GPT("by head", depth=1), GPT("keys first", depth=1), IDS).pairs
    attention = [f"blocks.0.attn.{name}" for name in ("v", "k", "q", "out")]
    assert (["blocks.0.attn.qkv"], attention[:3]) in pairs
    assert (["blocks.0.up_gate"], ["blocks.0.up", "blocks.0.gate"]) in pairs
    pairs = match(GPT("mha", depth=1), GPT("keys first", depth=1), IDS).pairs
    assert (["blocks.0.attn.mha"], attention) in pairs and (["positions"], ["positions"]) in pairs


@pytest.mark.parametrize(
    "fault", ["scale", "mask", "reshape", "softmax", "epsilon", "activation", "skip"]
)
def test_a_fault_does_not_stop_the_pairing(fault):
    source, faulty, right = GPT("fused").eval(), GPT("separate", fault), GPT("separate").eval()
    right.load_state_dict(match(source, faulty, IDS).convert(source.state_dict()))
    assert_close(right(IDS), source(IDS))


def test_a_scrambled_projection_is_paired_but_its_rows_are_not_guessed():
    found = match(source := GPT("separate"), faulty := GPT("fused", "scrambled"), IDS)
    assert ([f"blocks.1.attn.{name}" for name in "qkv"], ["blocks.1.attn.qkv"]) in found.pairs
    with pytest.raises(ModflowError, match=r"blocks\.1\.attn\.qkv.*wrong reshape"):
        found.convert(source.state_dict())
    state = (fused := GPT("fused")).state_dict()
    assert_close(match(fused, faulty, IDS).convert(state), dict(state))


class FrozenNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        for name in ("a", "b", "c", "d"):
            self.register_buffer(name, torch.rand(size) + 0.5)

    def forward(self, x):
        scale = self.a * (self.b + 1e-5).rsqrt()
        return (x * scale[:, None, None] + (self.c - self.d * scale)[:, None, None]).relu()


class NormWithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class WrittenOutNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.shift, self.gain = (nn.Parameter(torch.rand(size, 1, 1)) for _ in range(2))

    def forward(self, x):
        x = x - x.mean(1, keepdim=True)
        return self.gain * (x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt()) + self.shift


def after_convolution(*layers):
    return nn.Sequential(nn.Conv2d(3, 5, 3), *layers)


def step(body, **members):
    return Net(body, "", **members)


def patches(order):
    def body(m, x):
        return m.fc(x.unflatten(3, (2, 3)).unflatten(2, (2, 3)).permute(order).flatten(3))

    return step(body, fc=nn.Linear(27, 5))


CHANNELS_LAST = step(lambda m, x: x.permute(0, 2, 3, 1))
PATCH_CONVOLUTION = nn.Sequential(nn.Conv2d(3, 5, 3, 3), CHANNELS_LAST)
SPELLINGS = {
    "a norm with its activation": (
        after_convolution(nn.BatchNorm2d(5), nn.ReLU()),
        after_convolution(NormWithActivation(5)),
    ),
    "a frozen norm": (
        after_convolution(nn.BatchNorm2d(5), nn.ReLU()),
        after_convolution(FrozenNorm(5)),
    ),
    "a norm written out": (
        after_convolution(CHANNELS_LAST, nn.LayerNorm(5)),
        after_convolution(WrittenOutNorm(5), CHANNELS_LAST),
    ),
    "a 1×1 convolution": (
        after_convolution(nn.Conv2d(5, 5, 1), CHANNELS_LAST),
        after_convolution(CHANNELS_LAST, nn.Linear(5, 5)),
    ),
    "flattening with the channels last": (
        after_convolution(nn.ReLU(), nn.Flatten(), nn.Linear(80, 2)),
        after_convolution(CHANNELS_LAST, nn.ReLU(), nn.Flatten(), nn.Linear(80, 2)),
    ),
    "patches with the channels first": (PATCH_CONVOLUTION, patches((0, 2, 4, 1, 3, 5))),
    "patches with the channels last": (PATCH_CONVOLUTION, patches((0, 2, 4, 3, 5, 1))),
    "unfolded patches": (
        PATCH_CONVOLUTION,
        step(lambda m, x: m.fc(F.unfold(x, 3, stride=3).mT), fc=nn.Linear(27, 5)),
    ),
    "weight norm": (
        nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 5, 3))),
        step(lambda m, x: m.c(x), c=nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 5, 3))),
    ),
    "other ops with weights": (
        after_convolution(nn.PReLU(5), nn.ConvTranspose2d(5, 4, 2), nn.Flatten(2), nn.GRU(25, 3)),
        nn.Sequential(
            after_convolution(nn.PReLU(5), nn.ConvTranspose2d(5, 4, 2)),
            nn.Flatten(2),
            nn.GRU(25, 3),
        ),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.filterwarnings("ignore:RNN module weights")  # on CUDA, after the test's deepcopy
def test_other_spellings(name):
    first = step(lambda m, x: x[0] if isinstance(x, tuple) else x)
    a, b = (nn.Sequential(copy.deepcopy(each), first) for each in SPELLINGS[name])
    ported(a, b, torch.randn(2, 3, 6, 6))


@pytest.mark.parametrize(
    "join",
    [
        lambda x, y: torch.cat([x, y], 1),
        lambda x, y: x - y,
        lambda x, y: x / (y + 9),
        lambda x, y: x.tanh() * y,
        lambda x, y: x.tanh() + y.relu(),
        lambda x, y: x * 2 + y,
        lambda x, y: torch.where(x > 0, x, y),
    ],
)
def test_the_role_of_a_result_decides_and_not_the_order_of_calls(join):
    def port(m, x):
        second = m.c(x)
        return join(m.d(x), second)

    found = ported(Net(lambda m, x: join(m.a(x), m.b(x)), "ab"), Net(port, "cd"), torch.randn(SIZE))
    assert found.pairs == [(["a"], ["d"]), (["b"], ["c"])]


def test_equal_heads_are_told_apart_by_their_outputs():
    a = Net(lambda m, x: (m.a(x), m.b(x)), "ab")
    b = Net(lambda m, x: (m.c(x), m.d(x))[::-1], "cd")
    assert match(a, b, torch.randn(SIZE)).pairs == [(["a"], ["d"]), (["b"], ["c"])]


def test_a_true_choice_is_reported_and_can_be_decided():
    a = Net(lambda m, x: m.e(m.b(m.a(x)) + m.d(m.c(x))), "abcde")
    b = Net(lambda m, x: m.z(m.w(m.v(x)) + m.y(m.x(x))), "vwxyz")
    found = match(a, b, x := torch.randn(SIZE))
    assert (found.pairs, found.choices) == ([(["e"], ["z"])], [(list("abcd"), list("vwxy"))])
    assert "choice" in str(found) and not found.only_a
    with pytest.raises(ModflowError, match="leaves a choice"):
        found.convert(a.state_dict())
    assert (["d"], ["w"]) in ported(a, b, x, given={"a": "x"}).pairs


def test_what_has_no_partner_is_listed_and_named():
    def layers(*middle):
        return nn.Sequential(nn.Linear(4, 6), *middle, nn.Linear(6, 2))

    a, b = layers(), layers(nn.LayerNorm(6))
    found = match(a, b, torch.randn(SIZE))
    assert (found.pairs, found.only_a, found.only_b) == (
        [(["0"], ["0"]), (["1"], ["2"])],
        [],
        ["1"],
    )
    with pytest.raises(ModflowError, match=r"1\.weight, 1\.bias: it has no partner"):
        found.convert(a.state_dict())
    assert list(found.convert(a.state_dict(), strict=False))[2:] == ["2.weight", "2.bias"]


def test_a_deeper_model_is_paired_from_the_input_with_a_note():
    found = match(deep := GPT(depth=3), GPT(depth=2), IDS)
    assert all(ours == theirs for ours, theirs in found.pairs) and not found.only_b
    assert {node[:8] for node in found.only_a} == {"blocks.2"}
    with pytest.warns(UserWarning, match="which are the extra ones"):
        found.convert(deep.state_dict())


def test_the_ops_tell_which_of_several_equal_layers_is_extra():
    a = Net(lambda m, x: m.c(m.b(m.a(x).relu()).tanh()))
    b = Net(lambda m, x: m.c(m.b(m.d(m.a(x).relu()).sin()).tanh()), "abcd")
    assert len(match(a, b, torch.randn(SIZE)).only_b) == 1
    b = Net(lambda m, x: m.c(m.b(m.a(m.d(x).sin()).relu()).tanh()), "abcd")
    assert match(a, b, torch.randn(SIZE)).only_b == ["d"]


def test_a_norm_in_every_block_that_the_other_model_lacks():
    a, b = GPT(), GPT()
    for block in b.blocks:
        block.attn.q = nn.Sequential(block.attn.q, nn.LayerNorm(24))
        block.attn.k = nn.Sequential(block.attn.k, nn.LayerNorm(24))
        block.attn.out = nn.Sequential(block.attn.out, nn.LayerNorm(24))
    found = match(a, b, IDS)
    assert all(theirs[0].removesuffix(".0") == ours[0] for ours, theirs in found.pairs)
    assert (len(found.only_b), found.only_a) == (9, [])


def test_a_bias_or_arithmetic_on_one_side_is_a_warning():
    a, b, x = (
        nn.Sequential(nn.Linear(4, 2)),
        nn.Sequential(nn.Linear(4, 2, False)),
        torch.ones(SIZE),
    )
    with pytest.warns(UserWarning, match=r"0\.bias: its partner has no such bias"):
        match(a, b, x).convert(a.state_dict())
    with pytest.raises(ModflowError, match=r"0\.bias: 0 has no bias"):
        match(b, a, x).convert(b.state_dict())
    a, b = (
        step(f, w=nn.Parameter(x[0])) for f in (lambda m, x: x * m.w, lambda m, x: x * (1 + m.w))
    )
    with pytest.warns(UserWarning, match="applies nothing to it first, and the second add"):
        match(a, b, x).convert(a.state_dict())


def test_tied_weights():
    untied, tied = GPT(depth=1), GPT(depth=1)
    tied.head.weight = tied.tokens.weight
    saved = {key: value for key, value in tied.state_dict().items() if key != "tokens.weight"}
    untied.load_state_dict(match(tied, untied, IDS).convert(saved))
    assert_close(untied.eval()(IDS), tied.eval()(IDS))
    untied.head.weight.data += 1
    with pytest.raises(ModflowError, match="shared by layers whose partners have different"):
        match(untied, tied, IDS).convert(untied.state_dict())


def test_buffers_and_unused_layers():
    def build(is_saved):
        model = Net(lambda m, x: m.norm(m.a(x))[:, m.index], "ab", norm=nn.BatchNorm1d(4))
        model.register_buffer("index", torch.tensor([2, 0]), persistent=is_saved)
        return model

    a, b, x = build(False), build(True), torch.randn(SIZE)
    a(x)
    state = modflow.match(modflow.trace(a, SIZE), modflow.trace(b, SIZE)).convert(a.state_dict())
    b.load_state_dict(state)
    assert b.norm.num_batches_tracked == 1 and torch.equal(b.b.weight, a.b.weight)
    assert not any(x.data_ptr() == y.data_ptr() for x in state.values() for y in a.parameters())
    a.load_state_dict(match(b, a, x).convert(b.state_dict()))


def test_bad_arguments():
    model, x = Net(lambda m, x: m.a(x), "a"), torch.ones(SIZE)
    found, state = match(model, model, x), model.state_dict()
    for call, text in (
        (lambda: modflow.match(model, model), "takes graphs or traces"),
        (lambda: modflow.match(*[modflow.layer_graph(model, run="symbolic")] * 2), "with an input"),
        (lambda: match(model, model, x, given={"aa": "a"}), "no node 'aa'"),
        (
            lambda: match(model, nn.Sequential(nn.Linear(4, 3)), x, given={"a": "0"}),
            "differ in size",
        ),
        (lambda: found.convert(model), "not a Net"),
        (
            lambda: found.convert({"model": state}, strict=False),
            "without a prefix or an outer dict",
        ),
        (lambda: found.convert(state | {"a.bias": x}), "a.bias should be a tensor of shape 4"),
    ):
        with pytest.raises(ModflowError, match=text):
            call()


def test_the_text_shows_repeated_blocks_once():
    assert str(match(GPT("fused"), GPT("separate"), IDS)).splitlines()[:6] == [
        "GPT → GPT: 22 pairs",
        "  positions         → positions",
        "  tokens            → tokens",
        "  blocks.*.norm1    → blocks.*.norm1  ×3",
        "  blocks.*.attn.qkv → blocks.*.attn.{q, k, v}  ×3",
        "  blocks.*.attn.out → blocks.*.attn.out  ×3",
    ]


def test_saved_graphs_are_matched_without_torch(tmp_path, capsys):
    paths = [str(tmp_path / f"{style}.json") for style in ("fused", "mha")]
    for style, path in zip(("fused", "mha"), paths, strict=True):
        modflow.layer_graph(GPT(style, depth=1), input_data=IDS).save(path)
    code = "import sys; sys.modules['torch'] = None; from modflow.cli.main import main; main()"
    command = [sys.executable, "-c", code, "match", *paths, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, cwd=ROOT, check=True).stdout)
    assert [["blocks.0.attn.qkv", "blocks.0.attn.out"], ["blocks.0.attn.mha"]] in found["pairs"]
    assert main(["match", *paths, "--given", "head", "norm"]) == 2
    assert "cannot be paired" in capsys.readouterr().err


def test_a_file_of_version_2_is_matched():
    old = modflow.load(ROOT / "tests/data/version2.json")
    found = modflow.match(old, old)
    assert found.pairs and all(ours == theirs for ours, theirs in found.pairs) and not found.only_a


@pytest.mark.parametrize("run", ["shapes", "symbolic"])
def test_renames_follow_the_wiring_and_keep_the_container(run):
    def port(m, x):
        key = m.key(x)
        return F.scaled_dot_product_attention(m.query(x), key, m.value(x))

    old = step(
        lambda m, x: m.old(x),
        old=Net(lambda m, x: F.scaled_dot_product_attention(m.a(x), m.b(x), m.c(x))),
    )
    new = step(lambda m, x: m.new(x), new=Net(port, ["query", "key", "value"]))
    size = None if run == "symbolic" else (1, *SIZE)
    found = modflow.diff(*(modflow.layer_graph(x, size, run=run) for x in (old, new)), renames=True)
    assert found.renamed == {"old.a": "new.query", "old.b": "new.key", "old.c": "new.value"}
    assert not (found.removed or found.added or found.changed or found.ops)


def test_a_renamed_container_that_lost_a_layer_is_not_removed():
    def build(name, *more):
        return step(
            lambda m, x: m.get_submodule(name)(x), **{name: nn.Sequential(nn.Linear(4, 5), *more)}
        )

    graphs = (modflow.layer_graph(x, SIZE) for x in (build("old", nn.LayerNorm(5)), build("new")))
    assert "\n- old.1 (LayerNorm)" in str(modflow.diff(*graphs, renames=True))


@pytest.mark.parametrize("order", ["kvq", "kqv", "vkq"])
@pytest.mark.parametrize("given", [{}, {"qkv": "qkv"}])
def test_fused_layers_with_their_pieces_in_other_orders(order, given):
    def build(order):
        def body(m, x):
            parts = dict(zip(order, m.qkv(x).chunk(3, -1), strict=True))
            return F.scaled_dot_product_attention(parts["q"], parts["k"], parts["v"])

        return step(body, qkv=nn.Linear(4, 12))

    ported(build("qkv"), build(order), torch.randn(1, 3, 4), given=given)


def test_linear_attention_in_either_order():
    a = Net(lambda m, x: m.d((F.elu(m.a(x)) @ F.elu(m.b(x)).mT) @ m.c(x)), "abcd")
    b = Net(lambda m, x: m.d(F.elu(m.c(x)) @ (F.elu(m.a(x)).mT @ m.b(x))), "abcd")
    ported(a, b, torch.randn(2, 3, 4))


def test_an_activation_that_is_written_out_after_the_product():
    a = Net(lambda m, x: F.silu(m.a(x)) * m.b(x), "ab")
    ported(a, Net(lambda m, x: m.a(x) * (h := m.b(x)) * h.sigmoid(), "ab"), torch.randn(SIZE))


def test_a_learned_frequency():
    model = step(lambda m, x: torch.einsum("...,d->...d", x, m.w), w=nn.Parameter(torch.ones(3)))
    ported(model, copy.deepcopy(model), torch.randn(SIZE))


def test_a_tuple_against_a_dict_is_a_choice():
    a = Net(lambda m, x: (m.a(x), m.b(x)), "ab")
    b = Net(lambda m, x: {"second": m.b(x), "first": m.a(x)}, "ab")
    assert match(a, b, torch.ones(SIZE)).choices == [(["a", "b"], ["b", "a"])]


def mixture(chosen, loop):
    def body(m, x):
        picks, result = torch.tensor(chosen) + 0 * m.a(x).argmax(-1), torch.zeros_like(x)
        for expert in loop(picks):
            (rows,) = torch.where(picks == expert)
            result.index_add_(0, rows, m.experts[expert](x[rows]))
        return m.b(result)

    experts = (nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)) for _ in range(4))
    return modflow.layer_graph(Net(body, "ab", experts=nn.ModuleList(experts)), (4, 4))


def test_experts_are_paired_by_their_number_or_not_at_all():
    def by_number(picks):
        return picks.unique().tolist()

    backwards = mixture([3, 2, 1, 2], lambda picks: by_number(picks)[::-1])
    found = modflow.match(mixture([0, 1, 2, 2], by_number), backwards)
    assert all(ours == theirs for ours, theirs in found.pairs) and len(found.pairs) == 6
    assert found.only_a == ["experts.0.0", "experts.0.1"]
    found = modflow.match(*(mixture(x, torch.unique) for x in ([0, 0, 1, 1], [2, 2, 3, 3])))
    assert found.pairs == [(["a"], ["a"]), (["b"], ["b"])] and found.choices


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (lambda m, x: x * m.w, lambda m, x: x / m.w, "and the second reciprocal"),
        (
            lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 1)),
            lambda m, x: m.c(torch.cat([m.b(x), m.a(x)], 1)),
            "c: the two models concatenate its input in different orders",
        ),
        (lambda m, x: m.a(x + m.d(m.b(x))), lambda m, x: m.a(x), "b, d: it feeds paired layers"),
    ],
)
def test_what_a_conversion_cannot_make_equal_gets_a_note(first, second, text):
    layers = {
        "a": nn.Linear(4, 3),
        "b": nn.Linear(4, 2),
        "c": nn.Linear(5, 1),
        "d": nn.Linear(2, 4),
    }
    a, b = (step(body, w=nn.Parameter(torch.ones(4)), **layers) for body in (first, second))
    assert text in "".join(match(a, b, torch.ones(SIZE)).notes)


def test_functional_attention_with_separate_weights_and_a_dummy_fused_one():
    def separate(m, x):
        biases = torch.cat([m.a.bias, m.b.bias, m.c.bias])
        weights = {
            f"{role}_proj_weight": m.get_submodule(x).weight for role, x in ("qa", "kb", "vc")
        }
        arguments = x, x, x, 4, 2, torch.empty(0), biases, None, None, False, 0.0
        return F.multi_head_attention_forward(
            *arguments, m.d.weight, m.d.bias, use_separate_proj_weight=True, **weights
        )[0]

    fused = Net(lambda m, x: m.attn(x, x, x)[0], "", attn=nn.MultiheadAttention(4, 2))
    ported(Net(separate, "abcd"), fused, torch.randn(3, 2, 4))


def test_a_layer_that_gets_no_rows_is_paired():
    a, b = (Net(lambda m, x: m.b(m.a(x)[:0].softmax(0).unsqueeze(1)), "ab") for _ in range(2))
    assert match(a, b, torch.randn(SIZE)).pairs == [(["a"], ["a"]), (["b"], ["b"])]


def test_a_layer_that_gets_no_rows_is_ported():
    a, b = (Net(lambda m, x: m.b(m.a(x).relu().flatten(1)), "ab") for _ in range(2))
    converted = match(a, b, torch.randn(0, 1, 4)).convert(a.state_dict())
    torch.testing.assert_close(dict(converted), dict(a.state_dict()))
