"""Models on GPUs. The `gpus` fixture fakes them, unless pytest is given `--device cuda`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modflow
from modflow.tracing import torch_compat
from modflow.tracing.facts import run_facts
from modflow.tracing.runners import inference
from modflow.tracing.runners.meta import MetaRunner
from modflow.tracing.tracer import Tracer
from tests.helpers import SIZE, Net, edges, large


def on(device, body, linears="ab", **members):
    return Net(body, "", **{name: nn.Linear(4, 4, device=device) for name in linears}, **members)


def test_a_generated_input_is_made_on_the_models_device(gpus):
    model = on(*gpus(1), lambda m, x: m.b(m.a(x) + x))
    assert edges(modflow.layer_graph(model, SIZE)) == {"x>a", "a>b", "b>out"}


def test_a_declared_example_moves_and_the_users_keywords_stay(gpus):
    (gpu,), seen = gpus(1), []

    class Declares(nn.Linear):
        def forward(self, batch, lengths):
            seen.append((batch["image"].device, lengths.device.type))
            return super().forward(batch["image"])

    model = Declares(4, 4, device=gpu)
    model.example_input_array = ({"image": torch.zeros(SIZE, device="cpu")},)
    modflow.layer_graph(model, input_kwargs={"lengths": torch.ones(2, device="cpu")})
    assert seen == [(gpu, "cpu")] and model.example_input_array[0]["image"].is_cpu

    model.example_input_array = (
        {"image": torch.zeros(SIZE, device=gpu)},
        torch.ones(2, device="cpu"),
    )
    modflow.layer_graph(model)
    assert seen[1:] == [(gpu, "cpu")]


def test_inputs_chosen_by_transformers_conventions_are_on_the_models_device(gpus):
    config = pytest.importorskip("transformers").PretrainedConfig(hidden_size=4)
    (gpu,) = gpus(1)

    class Layout(nn.Module):
        main_input_name = "input_ids"

        def __init__(self):
            super().__init__()
            self.config, self.boxes = config, nn.Linear(4, 4, device=gpu)

        def forward(self, input_ids, bbox=None):
            return self.boxes(bbox.float() + input_ids.unsqueeze(-1))

    assert "bbox>boxes" in edges(modflow.layer_graph(Layout()))


@pytest.mark.parametrize(
    "join",
    [
        lambda h, y: h.add_(y),
        lambda h, y: h.mul_(y.sum()),
        lambda h, y: h + y,
        lambda h, y: torch.add(y, y, out=h),
    ],
)
def test_a_residual_across_the_gpus_of_a_device_map(gpus, join):
    hooks = pytest.importorskip("accelerate.hooks")
    first, second = gpus(2)

    def body(m, x):
        h = m.a(x)
        return m.c(join(h, m.b(h)))

    model = on(first, body, "ac", b=nn.Linear(4, 4, device=second))
    for layer in model.children():
        hook = hooks.AlignDevicesHook()
        hooks.add_hook_to_module(layer, hook)
        hook.execution_device = layer.weight.device
    graph = modflow.layer_graph(model, SIZE, run="real")
    assert edges(graph) == {"x>a", "a>b", "b>c", "c>out"}


def picks(m, x):
    return m.a(x).argmax(-1)


INDEXING = {
    "the last token": lambda m, x: m.a(x)[torch.arange(len(x)), picks(m, x)[:, 0]],
    "gather": lambda m, x: m.a(x).gather(0, picks(m, x)[..., None]),
    "index_select": lambda m, x: m.a(x).index_select(0, picks(m, x)[0]),
    "scatter": lambda m, x: m.a(x).scatter(0, picks(m, x)[..., None], 1.0),
    "index_fill": lambda m, x: m.a(x).index_fill(0, picks(m, x)[0], 1.0),
    "take": lambda m, x: m.a(x).sum().take(picks(m, x)),
    "one class": lambda m, x: F.cross_entropy(m.a(x)[0, :, :1], picks(m, x)[0]),
    "one_hot": lambda m, x: F.one_hot(picks(m, x), 1),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_substitute_for_an_index_is_in_range(name, monkeypatch):
    """Each index applies to a dimension of size 1, so only zeros fit."""
    run_on, errors = inference.ResultInference._run_on, []

    def noting_errors(*arguments):
        try:
            return run_on(*arguments)
        except Exception as error:
            errors.append(error)
            raise

    monkeypatch.setattr(inference.ResultInference, "_run_on", noting_errors)
    assert modflow.layer_graph(large(INDEXING[name]), (1, 5, 4)).graph["run"] == "shapes"
    assert errors == []


def assign_by_list(m, x):
    y = m.a(x)
    y[:, [3, 4]] = 0
    return y


@pytest.mark.parametrize("body", [*INDEXING.values(), assign_by_list])
def test_an_op_with_indices_is_never_tried_on_a_gpu(body, monkeypatch):
    """The run believes that its meta tensors stand for a GPU's, so the test needs none."""
    run_on, tried = inference.ResultInference._run_on, []

    def noting_devices(self, call, substitute):
        if call.op.name not in ("argmax", "sum"):
            tried.append("unknown")  # It stays if the substitutes cannot be made.
            operands = [substitute(tensor, at) for at, tensor in enumerate(call.tensors)]
            tried[-1:] = [tensor.device.type for tensor in operands]
        return run_on(self, call, substitute)

    monkeypatch.setattr(inference.ResultInference, "_run_on", noting_devices)
    runner = MetaRunner(torch.device("cuda:0"), could_be_real=False, assume_routing=False)
    graph = Tracer(runner).trace(Net(body), {"x": torch.empty(1, 5, 4, device="meta")}, 1)
    assert run_facts(graph).failure is None and set(tried) == {"cpu"}


def test_legacy_types_in_a_shape_only_run():
    from torch import FloatTensor

    seen = []

    def body(m, x):
        y = m.a(x).cpu()
        kinds = FloatTensor, torch.DoubleTensor, torch.cuda.FloatTensor
        for each in (y, y.double(), y.cuda()):
            seen.append((each.type(), [isinstance(each, kind) for kind in kinds]))
        return y

    modflow.layer_graph(Net(body), SIZE, run="shapes")
    assert seen == [
        ("torch.FloatTensor", [True, False, False]),
        ("torch.DoubleTensor", [False, True, False]),
        ("torch.cuda.FloatTensor", [False, False, True]),
    ]
    assert not isinstance(torch.ones(1, device="meta"), FloatTensor)
    assert isinstance(torch.ones(1, device="cpu"), FloatTensor)


def test_flattening_an_lstm_as_cudnn_does_fixes_no_channels(monkeypatch):
    def flatten(self):
        """Take each weight's address, and move all weights into one buffer."""
        weights = list(self.parameters())
        flattened.append({weight.data_ptr() for weight in weights})
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)

    def body(m, x):
        m.lstm.flatten_parameters()
        return m.out(m.lstm(m.a(x))[0])

    flattened = []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
    model = Net(body, "a", lstm=nn.LSTM(4, 8), out=nn.Linear(8, 2))
    traced = modflow.trace(model, (3, 2, 4))
    assert len(flattened) == 1 and not traced.notes  # Only the constructor has flattened.
    assert nn.RNNBase.flatten_parameters is flatten
    pruned = traced.prune(ratio=0.5)
    assert (pruned.lstm.input_size, pruned.lstm.hidden_size) == (2, 4)
    assert pruned(torch.ones(3, 2, 4)).shape == (3, 2, 2)


@pytest.mark.parametrize("device", ["cuda", "xpu", "mps"])
def test_autocast_is_seen_and_restored(device):
    seen, dtype = [], torch.get_autocast_dtype(device)

    def body(m, x):
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, torch.bfloat16)
        seen.append(torch_compat.autocast_state())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        modflow.layer_graph(Net(body), SIZE)
    assert torch.bfloat16 in seen[0]
    assert not torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")


@needs_a_gpu
def test_a_standalone_part_refuses_code_that_seeds_only_the_gpu():
    def body(m, x):
        torch.cuda.manual_seed(0)
        return m.b(m.a(x) + torch.randn_like(x))

    with pytest.raises(modflow.ModflowError, match="sets torch's random state"):
        modflow.trace(on("cuda", body), SIZE).extract("b", standalone=True)


@needs_a_gpu
def test_sums_in_a_varying_order_do_not_make_a_check_count_as_a_branch():
    def body(m, x):
        assert x.isfinite().all()
        y = m.a(x)
        return m.b(y.new_zeros(1, 4).index_add(0, y.new_zeros(len(y), dtype=torch.long), y))

    model, x = on("cuda", body), torch.randn(50_000, 4, device="cuda")
    tail = modflow.trace(model, input_data=x).extract("b", inputs="a")
    assert len({model(x).sum().item() for _ in range(10)}) > 1
    torch.testing.assert_close(tail(model.a(x)), model(x), rtol=1e-3, atol=1)


@needs_a_gpu
@pytest.mark.on_cpu
@pytest.mark.parametrize("standalone", [False, True])
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_parts_move_between_the_cpu_and_a_gpu(start, standalone):
    def body(m, x):
        y = m.second(m.b(m.first(x)[0]))[0]
        return m.c(y + torch.arange(4, device=y.device))

    model = Net(body, first=nn.LSTM(4, 4), second=nn.GRU(4, 4)).to(start)
    traced, x = modflow.trace(model, SIZE), torch.randn(3, 4, device=start)
    head, tail = (traced.extract(*at, standalone=standalone) for at in (["b"], ["c", "b"]))
    expected = model(x).cpu()
    for device in ("cuda", "cpu", "cuda"):
        result = tail.to(device)(head.to(device)(x.to(device)))
        torch.testing.assert_close(result.cpu(), expected, rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(model(x).cpu(), expected)
