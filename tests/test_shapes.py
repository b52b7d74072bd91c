"""Running without computing."""

import io
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import modflow
from modflow.tracing import progress
from tests.helpers import SIZE, Net, check, contents, edges, large, weightless


def test_auto_computes_only_for_a_small_model():
    assert modflow.layer_graph(Net(lambda m, x: m.a(x)), SIZE).graph["run"] == "real"
    assert modflow.layer_graph(large(lambda m, x: m.a(x)), SIZE).graph["run"] == "shapes"


@pytest.mark.parametrize("on_meta", ["", "a", "abc"])
def test_real_meta_and_mixed_weights_stay_where_they_are(on_meta):
    model = Net(lambda m, x: m.c(m.b(m.a(x)) @ m.a.weight.T))
    expected = contents(modflow.layer_graph(model, SIZE, run="real"))
    for name in on_meta:
        getattr(model, name).to("meta")
    before = [(id(weight), weight.device, weight.data_ptr()) for weight in model.parameters()]
    assert contents(modflow.layer_graph(model, SIZE, run="shapes")) == expected
    assert [
        (id(weight), weight.device, weight.data_ptr()) for weight in model.parameters()
    ] == before


def branching(self, x):
    y = self.a(x)
    return self.b(y) if y.abs().max() > 0 else self.c(y)


def swallowing(self, x):
    y = self.a(x)
    try:
        y.max().item()
    except Exception:
        return self.c(y)
    return self.b(y)


def reading_what_was_skipped(self, x):
    y, total = self.a(x), torch.zeros(1)
    total[:] += y.abs().sum()
    return self.b(y) if total > 0 else self.c(y)


def selecting(self, x):
    y = self.a(x)
    return self.b(y[y[:, 0] > -99])


@pytest.mark.parametrize("body", [branching, swallowing, reading_what_was_skipped, selecting])
def test_values_that_depend_on_weights(body):
    graph = modflow.layer_graph(large(body), SIZE)
    assert (graph.graph["run"], edges(graph)) == ("real", {"x>a", "a>b", "b>out"})
    with pytest.raises(modflow.TraceError, match="Use run='real'"):
        modflow.layer_graph(Net(body), SIZE, run="shapes")
    with pytest.raises(modflow.TraceError, match=r"Net cannot.*\n.*test_shapes.py:\d+") as caught:
        modflow.layer_graph(Net(body).to("meta"), SIZE)
    assert edges(caught.value.partial) == {"x>a"}


def test_printing_a_tensor_needs_values_only_if_there_are_any():
    def body(self, x):
        printed.append(f"{self.a(x).sum():.1f}")
        return self.b(x)

    printed = []
    assert modflow.layer_graph(large(body), SIZE).graph["run"] == "real"
    assert "b" in modflow.layer_graph(Net(body).to("meta"), SIZE)
    assert ["meta" in text for text in printed] == [False, True]


def test_values_that_do_not_depend_on_weights_stay_real():
    def body(self, x):
        y = self.a(x)
        keep = torch.arange(2, device=y.device) < y.new_ones(2).sum().type_as(y) - 1
        return self.b(y.to("cpu").cpu()[keep]) if keep.any() else self.c(y)

    graph = modflow.layer_graph(Net(body).to("meta"), SIZE)
    assert graph.nodes["b"]["in_shapes"] == [(1, 4)]


def test_a_large_input_gets_values_when_a_weightless_model_reads_them():
    model = Net(lambda m, x: m.a(x) if x.abs().max() > 0 else m.b(x)).to("meta")
    assert edges(modflow.layer_graph(model, (100_000, 4))) == {"x>a", "a>out"}


def test_remembered_results_hide_no_argument_hook_or_override():
    def body(self, x):
        y = self.a(x)
        whole = y.long()
        dtypes = [(whole + n).dtype for n in (1, 1.0)] + [((y > 0) * n).dtype for n in (True, 1)]
        assert dtypes == [torch.long, torch.float, torch.bool, torch.long]
        return self.b(x), self.c(x), y.sum(0), y.sum(1)

    model = Net(body)
    model.b.register_forward_hook(lambda module, args, output: output[:1])
    model.c.forward = lambda x: functional.linear(x, model.c.weight[:3])
    graph = check(model, "x>a x>b x>c b>out:0 c>out:1 a>out:2 a>out:3")
    shapes = [graph.nodes[f"<output:{index}>"]["out_shapes"] for index in range(4)]
    assert shapes == [[(1, 4)], [(2, 3)], [(4,)], [(2,)]]


OPS = [
    lambda y, z: y + z,
    lambda y, z: z * y[:1],
    lambda y, z: y > z,
    lambda y, z: y.relu(),
    lambda y, z: y.contiguous(),
    lambda y, z: y.softmax(1),
    lambda y, z: y.roll(1, 2),
    lambda y, z: torch.cat([y, z], 1),
    lambda y, z: functional.layer_norm(y, y.shape[-1:]),
    lambda y, z: functional.batch_norm(y, y.new_zeros(y.shape[1]), y.new_ones(y.shape[1])),
    lambda y, z: functional.adaptive_avg_pool2d(y, 2),
]


@settings(max_examples=200)
@given(
    st.sampled_from(OPS),
    st.lists(st.integers(1, 3), min_size=4, max_size=4),
    st.permutations(range(4)),
    st.permutations(range(4)),
)
def test_the_quick_rules_agree_with_real_kernels(op, shape, first_order, second_order):
    """Layout counts too: it decides whether `reshape` copies, and so what a later write reaches."""
    seen = []

    def laid_out(y, order):
        return y.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

    def body(self, x):
        y = x * self.gain
        result = op(laid_out(y, first_order), laid_out(y, second_order))
        strides = [
            step for step, size in zip(result.stride(), result.shape, strict=True) if size > 1
        ]
        seen.append((result.shape, result.dtype, strides))
        return result

    for run in ("real", "shapes"):
        modflow.layer_graph(Net(body, "a", gain=nn.Parameter(torch.ones(()))), shape, run=run)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("experts", [None, "eager"])
def test_a_weightless_mixture_of_experts(experts):
    model = weightless("MixtralForCausalLM", num_hidden_layers=2, experts_implementation=experts)
    graph = modflow.layer_graph(model)
    assert graph.unused() == {}
    is_fused = hasattr(model.model.layers[1], "mlp")  # since transformers 5
    mixture = "model.layers.1." + ("mlp" if is_fused else "block_sparse_moe")
    assert f"{mixture}.gate" in graph.producers(f"{mixture}.experts")
    is_assumed = any("assumed" in note for note in graph.graph["notes"])
    assert is_assumed == (experts == "eager" or not is_fused)


def test_routing_is_assumed_only_with_a_note():
    def body(self, x):
        chosen = self.router(x).topk(1).indices[:, 0]
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == index)
            out.index_add_(0, rows, expert(x[rows]))
        return out

    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    graph = modflow.layer_graph(
        Net(body, "", router=nn.Linear(4, 3), experts=experts).to("meta"), (6, 4)
    )
    assert graph.producers("experts.2") == ["<input:x>", "router"]
    assert graph.nodes["experts.2"]["in_shapes"] == [(2, 4)]
    assert "topk was assumed" in graph.graph["notes"][0]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_alone(monkeypatch, is_terminal):
    shown = threading.Event()

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def flush(self):
            shown.set()

    stream = Stream()
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    modflow.layer_graph(Net(lambda m, x: (shown.wait(30 if is_terminal else 0.1), m.a(x))[1]), SIZE)
    assert ("modflow: tracing Net" in stream.getvalue()) == is_terminal
