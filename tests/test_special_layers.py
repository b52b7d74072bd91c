"""Layers with machinery, unusual tensors, and wrappers."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

import modflow
from benchmarks import oracle
from tests.helpers import SIZE, Net, check, edges, weightless

CHAIN = "x>a a>b b>out"


def chain(**members):
    return Net(lambda m, x: m.b(m.a(x)), "ab", **members)


def test_multihead_attention_is_one_layer():
    model = Net(lambda m, x: m.mha(m.a(x), m.b(x), x)[0], "ab", mha=nn.MultiheadAttention(4, 2))
    graph = check(model, "x>a x>b a>mha b>mha x>mha mha>out", runs=("real", "shapes", "symbolic"))
    assert graph.nodes["mha"]["params"] == 80


@pytest.mark.parametrize("run", ["real", "shapes"])
def test_the_fused_transformer_path_hides_no_layer(run):
    model = nn.Transformer(8, 2, 2, 1, 16, batch_first=True).eval()
    args, mask = (torch.randn(1, 5, 8), torch.randn(1, 3, 8)), torch.tensor([[False] * 4 + [True]])
    kwargs = {"src_key_padding_mask": mask}
    graph = modflow.layer_graph(model, input_data=args, input_kwargs=kwargs, reduce=False, run=run)
    assert len(graph.find(nn.Linear)) == 6
    assert graph.graph["notes"] == []
    assert oracle.disagreements(model, graph, args, kwargs) == []


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "bidirectional": True}])
def test_recurrent_layers(cls, options):
    model = Net(lambda m, x: m.rnn(m.a(x))[0], "a", rnn=cls(4, 5, 2, **options))
    check(model, "x>a a>rnn rnn>out", torch.randn(3, 2, 4), runs=("real", "shapes", "symbolic"))


def test_an_rnn_with_packed_sequences():
    def body(self, x):
        packed = rnn.pack_padded_sequence(self.a(x), torch.tensor([3, 2], device="cpu"))
        output, (hidden, _) = self.lstm(packed)
        return self.b(rnn.pad_packed_sequence(output)[0]), self.c(hidden)

    model = Net(body, lstm=nn.LSTM(4, 4))
    check(model, "x>a a>lstm lstm>b lstm>c b>out:0 c>out:1", torch.randn(3, 2, 4), runs=["auto"])


@pytest.mark.parametrize("run", ["auto", "shapes"])
def test_lazy_modules_are_traced_and_stay_lazy(run):
    model = chain(a=nn.LazyLinear(4), b=nn.LazyBatchNorm1d())
    graph = check(model, CHAIN, runs=[run], replay=False)
    assert (graph.nodes["a"]["params"], graph.nodes["a"]["ops"]) == (20, [])
    assert type(model.a) is nn.LazyLinear
    assert model.a.has_uninitialized_params() and model.b.has_uninitialized_params()
    assert model(torch.ones(2, 7)).shape == SIZE


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_reparametrized_layers_are_plain_layers(wrap, mode):
    model = chain(a=wrap(nn.Linear(4, 4)))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    graph = check(model, CHAIN, mode=mode, replay=mode == "eval")
    assert graph.nodes["a"]["ops"] == []
    assert graph.nodes["a"]["params"] == sum(weight.numel() for weight in model.a.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.on_cpu
def test_quantized_layers():
    quantization = torch.ao.quantization
    check(quantization.quantize_dynamic(chain().eval()), CHAIN, runs=["auto"])
    model = Net(
        lambda m, x: m.back(m.a(m.to_int(x))),
        "a",
        to_int=quantization.QuantStub(),
        back=quantization.DeQuantStub(),
        qconfig=quantization.get_default_qat_qconfig(),
    )
    model = quantization.prepare_qat(model)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    graph = modflow.layer_graph(model, SIZE, mode="train")
    assert "a" in graph and not graph.find("a.*")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model(torch.randn(SIZE))
    check(quantization.convert(model.eval()), "x>to_int to_int>a a>out", runs=["auto"])


def test_lora():
    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["a"]), chain())
    low, high = "a.lora_A.default", "a.lora_B.default"
    check(model, f"x>a.base_layer x>{low} {low}>{high} {high}>b a.base_layer>b b>out")


def test_a_norm_with_its_own_activation_and_a_subclass_are_leaves():
    class Activated(nn.LayerNorm):
        def __init__(self):
            super().__init__(4)
            self.act = nn.ReLU()

        def forward(self, x):
            return self.act(super().forward(x))

    check(chain(a=Activated()), CHAIN, layers="leaf")


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "middle",
    [
        lambda y: torch.sparse.mm(torch.eye(2).to_sparse(), y),
        lambda y: y.to_sparse().mul(2).to_dense(),
        lambda y: torch.fft.fft(y).real,
        lambda y: torch.view_as_real(torch.complex(y, y).conj() * 1j).sum(-1),
        lambda y: y.as_subclass(Tagged).contiguous() + 1,
        lambda y: torch.nested.as_nested_tensor(list(y)).to_padded_tensor(0.0),
    ],
)
def test_sparse_complex_and_subclassed_tensors(middle):
    check(Net(lambda m, x: m.b(middle(m.a(x))), "ab"), CHAIN, runs=["auto"], replay=False)


@pytest.mark.parametrize("run", ["real", "shapes"])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_inputs_follow_the_weights_dtype(dtype, run):
    assert edges(modflow.layer_graph(chain().to(dtype), SIZE, run=run)) == set(CHAIN.split())


def test_data_parallel_keeps_its_prefix_and_the_input_name():
    check(nn.DataParallel(chain()), "x>module.a module.a>module.b module.b>out")


def test_compiled_modules():
    expected = "x>_orig_mod.a _orig_mod.a>_orig_mod.b _orig_mod.b>out"
    check(torch.compile(chain(), backend="eager"), expected, replay=False)
    model = chain()
    model.compile(backend="eager")
    check(model, CHAIN, replay=False)
    assert model._compiled_call_impl is not None


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    model = Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=reentrant))
    check(model, CHAIN, runs=["auto"], replay=False, mode="train")


@pytest.mark.parametrize(
    "script", [torch.jit.script, lambda module: torch.jit.trace(module, torch.randn(SIZE))]
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_scripted_child_is_opaque_and_says_so(script):
    model = chain(a=script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    graph = check(model, CHAIN, runs=["auto"], notes=1, mode="train", replay=False)
    assert "scripted" in graph.graph["notes"][0]
    assert graph.nodes["a"]["params"] == 28
    modflow.layer_graph(model, SIZE)
    assert model.a.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_scripted_model_shows_the_uses_of_its_weights():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)))
    check(model, "input>0 0>2 2>out", runs=["auto"], notes=1, replay=False)


def test_a_graph_module():
    check(torch.fx.symbolic_trace(chain()), CHAIN, runs=("real", "shapes", "symbolic"))


@pytest.mark.parametrize(
    "context",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), contextlib.nullcontext],
)
def test_the_callers_context(context):
    model = chain(b=nn.BatchNorm1d(4))
    with context():
        runs = ("real", "auto" if torch.is_autocast_enabled("cpu") else "shapes")
        check(model, CHAIN, runs=runs, replay=False, mode="train")
    assert model.b.num_batches_tracked == 0
    model(torch.randn(SIZE)).sum().backward()


class Spline(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.act = nn.Parameter(torch.randn(4, 4)), nn.SiLU()

    def forward(self, x):
        return self.act(x) @ self.weight


@pytest.mark.parametrize("name", ["Head", "NormalHead"])
def test_a_module_with_weights_and_a_stateless_child_is_a_layer(name):
    cls = type(name, (Spline,), {})
    graph = check(nn.Sequential(cls(), cls()), "input>0 0>1 1>out")
    assert graph.consumers("0.weight") == graph.consumers("0.act") == ["1"]
    assert graph.find("0.weight") == ["0"]
    check(cls(), "x>out weight>out")


def test_experts_lie_downstream_of_what_feeds_them():
    model = weightless("MixtralForCausalLM", num_hidden_layers=1)
    if hasattr(model.model.layers[0], "block_sparse_moe"):
        pytest.skip("before version 5, transformers has a module for each expert")
    fed = modflow.layer_graph(model).consumers("model.layers.0.post_attention_layernorm")
    assert fed == ["model.layers.0.mlp.gate", "model.layers.0.mlp.experts"]
