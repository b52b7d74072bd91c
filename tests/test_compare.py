"""Finding where two implementations diverge."""

import copy
import gc
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import modflow
from modflow import ModflowError
from tests.helpers import SIZE, Net
from tests.ports import ATTENTIONS, GPT, IDS


def compare(a, b, x, other=None, **options):
    traces = (
        modflow.trace(a, input_data=x),
        modflow.trace(b, input_data=x if other is None else other),
    )
    return modflow.compare(*traces, **options)


def port(source, style, fault=None):
    """Return the source model in another style, and with a fault."""
    right, target = GPT(style), GPT(style, fault)
    found = modflow.match(*(modflow.trace(each, input_data=IDS) for each in (source, right)))
    target.load_state_dict(found.convert(source.state_dict()))
    return target


@pytest.mark.parametrize("style", ATTENTIONS)
def test_a_right_port_has_no_divergence(style):
    source = GPT("separate")
    for models in ((source, target := port(source, style)), (target, source)):
        result = compare(*models, IDS)
        assert result.first is None and not result.notes and max(result.errors.values()) < 1e-5
        nodes = modflow.layer_graph(models[0], input_data=IDS).nodes
        assert set(result.errors) == set(nodes) - {"<input:ids>"}


@pytest.mark.parametrize("style", ["separate", "by head", "mha"])
@pytest.mark.parametrize(
    ("target", "fault", "layer"),
    [
        *(("separate", fault, "attn.out") for fault in ("scale", "mask", "reshape", "softmax")),
        ("fused", "scrambled", "attn.out"),
        ("fused", "scale", "attn.out"),
        ("separate", "epsilon", "norm2"),
        ("separate", "skip", "norm2"),
        ("by head", "activation", "down"),
    ],
)
def test_a_fault_is_found_at_the_first_layer_that_it_affects(style, target, fault, layer):
    if fault == "epsilon" and IDS.is_cuda:
        pytest.skip("on CUDA this fault lies within the tolerance")
    source = GPT(style)
    assert compare(source, port(source, target, fault), IDS).first.b == f"blocks.1.{layer}"


def test_the_errors_are_those_that_hooks_measure(tmp_path):
    source, seen = GPT().eval(), []
    faulty = port(source, "separate", "scale").eval()
    result = compare(source, faulty, IDS)
    for model in (source, faulty):
        model.blocks[2].down.register_forward_hook(lambda _, x, y: seen.append(y.detach()))
        model(IDS)
    expected = float((seen[0] - seen[1]).norm() / seen[0].norm())
    assert result.errors["blocks.2.down"] == pytest.approx(expected, rel=1e-3)
    modflow.layer_graph(source, input_data=IDS).save(tmp_path / "a.html", color_by=result.errors)
    assert compare(source, faulty, IDS, tolerance=10).first is None


def test_the_text_shows_the_ops_since_the_last_agreement():
    a = Net(lambda m, x: m.c(m.b(m.a(x)).relu() * 2))
    b = copy.deepcopy(a)
    b.body = lambda m, x: m.c(F.leaky_relu(m.b(m.a(x)), 0.5) * 2)
    lines = str(compare(a, b, torch.randn(9, 4))).splitlines()
    assert lines[0].startswith("first divergence: c and c, relative error")
    assert "test_compare.py:" in lines[1] and lines[1] != lines[3]
    assert lines[2].strip() == "ops since b: relu, mul(other=2), linear"
    assert lines[4].strip() == "ops since b: leaky_relu(negative_slope=0.5), mul(other=2), linear"


def variant(model, body):
    other = copy.deepcopy(model)
    other.body = body
    return other


def test_a_fault_after_the_last_layer_or_in_a_weight():
    a, x = (
        Net(lambda m, x: m.b(m.a(x) + m.table), table=nn.Parameter(torch.ones(SIZE))),
        torch.ones(SIZE),
    )
    assert (
        compare(a, variant(a, lambda m, x: m.b(m.a(x) + m.table).mul_(2)), x).first.a == "<output>"
    )
    (b := copy.deepcopy(a)).table.data += 1
    assert compare(a, b, x).first.a == "table"


def test_a_fault_inside_a_layer_after_its_weight():
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return self.act(super().forward(x))

    a = nn.Sequential(Norm(4), nn.Linear(4, 2))
    b = copy.deepcopy(a)
    a[0].act, b[0].act = F.relu, F.gelu
    assert compare(a, b, torch.randn(SIZE)).first.a == "0"


@pytest.mark.parametrize("size", [(2, 5, 8), (3, 3, 8), (1, 5, 8)])
def test_batch_first_against_sequence_first(size):
    a, b = (nn.TransformerEncoderLayer(8, 2, 16, batch_first=each) for each in (True, False))
    b.load_state_dict(a.state_dict())
    x = torch.randn(size)
    assert compare(a, b, x, x.transpose(0, 1)).first is None
    wrapped = Net(lambda m, x: m.layer(x.transpose(0, 1)).transpose(0, 1), "", layer=b)
    assert compare(a, wrapped, x).first is None
    if size[0] != size[1]:
        assert compare(a, b, x).first.a == "self_attn"
    b.norm2.eps = 0.1
    assert compare(a, b, x, x.transpose(0, 1)).first.a == "norm2"


def test_other_sizes_count_only_if_they_matter():
    a = Net(lambda m, x: m.b(m.a(x)[:, 0]), "ab")
    result = compare(a, variant(a, lambda m, x: m.b(m.a(x[:, 0]))), torch.randn(2, 3, 4))
    assert result.first is None and "a could not be compared" in result.notes[0]
    a, b = (nn.Sequential(nn.Conv1d(2, 3, 3, padding=n), nn.Conv1d(3, 3, 1)) for n in (0, 1))
    b.load_state_dict(a.state_dict())
    first = compare(a, b, torch.randn(1, 2, 8)).first
    assert (first.a, first.error) == ("0", math.inf) and "1×3×6 and 1×3×8" in str(first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_dtype_is_no_false_alarm(dtype):
    source = GPT(depth=12)
    assert compare(source, copy.deepcopy(source).to(dtype), IDS).first is None
    source = GPT()
    assert (
        compare(source, port(source, "fused", "reshape").to(dtype), IDS).first.a
        == "blocks.1.attn.out"
    )


def test_an_overflow_is_found(tmp_path):
    a = Net(lambda m, x: m.c(m.b(m.a(x) * 100)))
    a.b.weight.data *= 1e5
    result = compare(a, copy.deepcopy(a).half(), x := torch.ones(SIZE), x.half(), tolerance=1e9)
    assert (result.first.a, result.first.error) == ("b", math.inf)
    assert "NaN or infinity in the second model" in str(result)
    modflow.layer_graph(a, SIZE).save(tmp_path / "net.html", color_by=result.errors)


def test_randomness_and_train_mode_are_no_false_alarm_and_nothing_changes():
    def body(m, x):
        y = F.dropout(m.norm(m.a(x)), 0.5)
        return m.c(m.b(y) + torch.randn_like(y) * F.dropout(y, 0.5, m.training))

    a = Net(body, norm=nn.BatchNorm1d(4))
    b = variant(a, lambda m, x: body(m, x + 0 * torch.rand(3)[0])).double()
    traces = [modflow.trace(each, (8, 4), mode="train") for each in (a, b)]
    before = copy.deepcopy(a.state_dict()), torch.get_rng_state()
    assert modflow.compare(*traces).first is None
    torch.testing.assert_close(a.state_dict(), before[0], atol=0, rtol=0)
    assert a.training and torch.equal(torch.get_rng_state(), before[1])


def test_the_values_decide_a_choice():
    a = Net(lambda m, x: m.c(m.a(x) + m.b(x)))
    assert compare(a, variant(a, lambda m, x: m.c(m.b(x) + m.a(x))), torch.ones(SIZE)).first is None


def test_another_input_and_other_names_for_it():
    class Keyword(Net):
        def forward(self, *, pixels, scale=1, mask=None):
            return self.b(self.a(pixels).clamp(max=9) * scale)

    a, b = Net(lambda m, x: m.b(m.a(x)), "ab"), Keyword(None, "ab")
    b.load_state_dict(a.state_dict())
    given = {"pixels": torch.zeros(SIZE), "mask": torch.ones(2)}
    traces = modflow.trace(a, SIZE), modflow.trace(b, input_data=given)
    assert modflow.compare(*traces).notes == ["mask is left out, since only one model was given it"]
    assert modflow.compare(*traces, input_data=torch.randn(50, 4) * 99).first.a == "b"


def test_memory_stays_near_that_of_one_models_activations():
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), torch.ones(777, 4)
    traced = modflow.trace(model, input_data=x)

    class Counting(nn.Identity):
        def forward(self, x):
            alive = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            count = len({each.data_ptr() for each in alive if each.shape == x.shape})
            assert count < 30, count
            return x

    for at in (20, 10, 0):
        model.insert(at, Counting())
    assert modflow.compare(traced, traced).first is None


def test_bad_arguments():
    traced = modflow.trace(model := nn.Linear(4, 2), SIZE)
    with torch.device("meta"):
        weightless = modflow.trace(nn.Linear(4, 2), SIZE)
    for arguments, text in (
        ((model, traced), "takes traces"),
        ((traced, traced.layer_graph()), "takes traces"),
        ((traced, weightless), "second has weights on the meta device"),
        ((traced, traced, None, "1"), "tolerance is a relative error"),
        ((traced, traced, torch.ones(3)), "first model fails on the input"),
        ((traced, modflow.trace(nn.Linear(4, 3), SIZE)), "no layer has a partner"),
    ):
        with pytest.raises(ModflowError, match=text):
            modflow.compare(*arguments)


@pytest.mark.parametrize(
    ("first", "second", "node"),
    [
        (lambda m, x: m.a(x), lambda m, x: m.a(x.T), "a"),
        (lambda m, x: m.a(x), lambda m, x: m.a(x).mean(0), "<output>"),
        pytest.param(
            lambda m, x: m.a(x).argmax(1),
            lambda m, x: m.a(x).argmin(1),
            "<output>",
            marks=pytest.mark.on_cpu,  # On CUDA, integer outputs are not compared.
        ),
        (lambda m, x: m.a(x), lambda m, x: m.a(F.dropout(x)), "a"),
        (lambda m, x: m.a(torch.randn_like(x)), lambda m, x: m.a(torch.rand_like(x)), "a"),
        (
            lambda m, x: m.a(x).masked_fill(x > 0, -1e9),
            lambda m, x: (2 * m.a(x)).masked_fill(x > 0, -1e9),
            "<output>",
        ),
    ],
)
def test_faults_that_leniency_could_hide(first, second, node):
    model = Net(first, "a")
    assert compare(model, variant(model, second), torch.randn(4, 4)).first.a == node


def test_a_tie_names_the_partner_that_is_left():
    a = Net(lambda m, x: m.a(x) + m.b(x), "ab")
    b = copy.deepcopy(a)
    b.b = copy.deepcopy(b.a)
    first = compare(a, b, torch.ones(SIZE)).first
    assert (first.a, first.b) == ("b", "b")


def test_arguments_that_are_renamed_and_reordered():
    class Towers(Net):
        def forward(self, image, text):
            return self.a(image), self.b(text)

    class Port(Net):
        def forward(self, words, pixels):
            return self.a(pixels), self.b(words)

    a, b = Towers(None, "ab"), Port(None, "ab")
    b.load_state_dict(a.state_dict())
    result = compare(a, b, (torch.randn(SIZE), torch.randn(SIZE)))
    assert result.first is None and list(result.errors)[:2] == ["a", "b"]
    assert modflow.match(*(modflow.trace(x, [SIZE, SIZE]) for x in (a, b))).pairs[0] == (
        ["a"],
        ["a"],
    )
