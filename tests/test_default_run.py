"""The default run on models that skip arithmetic: like a real run, and without harm."""

import ctypes
import functools
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional

import modflow
from tests.helpers import SIZE, Net, check, contents, edges, large, python

IMAGES = (2, 4, 6, 6)


def outcome(model, size, run):
    try:
        return contents(modflow.layer_graph(model, size, reduce=False, run=run))
    except modflow.TraceError as error:
        return type(error.__cause__)


def sets_a_bias(self, x):
    self.b.bias = nn.Parameter(self.a(x).mean(0))
    return self.b(self.c(x))


def writes_through_an_old_view(self, x):
    self.view.copy_(self.a(x)[0])
    return self.b(self.c(x))


def counts_in_place(use):
    def body(self, x):
        count = torch.zeros((), dtype=torch.long)
        count += (self.a(x)[:, 0] > -99).sum()
        return self.b(use(x, count))

    return body


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (sets_a_bias, "x>a x>c a>b c>b b>out"),
        (writes_through_an_old_view, "x>a x>c a>b c>b b>out"),
        (counts_in_place(lambda x, n: x[:n]), None),
        (counts_in_place(lambda x, n: x.narrow(0, 0, n)), None),
        (counts_in_place(lambda x, n: torch.ones(n, 4)), None),
        (counts_in_place(lambda x, n: x[torch.arange(n)]), None),
        (lambda m, x: m.c(torch.func.jvp(m.a, (x,), (m.b(x),))[1]), "x>a x>b b>a a>c c>out"),
        (lambda m, x: m.b(m.a(x).double()), RuntimeError),
        (lambda m, x: m.a(x).mm(m.b(x).T.half()), RuntimeError),
        (lambda m, x: m.a(x).long().softmax(0), (RuntimeError, NotImplementedError)),
        (lambda m, x: m.a(x)[torch.tensor([2])], IndexError),
        (lambda m, x: m.a(x)[..., torch.tensor([-5])], IndexError),
        (lambda m, x: m.a(x).gather(1, torch.tensor([[4]])), IndexError),
        (lambda m, x: m.a(x).take(torch.tensor([8])), IndexError),
        (lambda m, x: functional.cross_entropy(m.a(x), torch.tensor([0, 4])), IndexError),
    ],
)
def test_the_same_graph_or_the_same_error(body, expected):
    model = large(body)
    model.view = model.b.bias.data[:]
    found = outcome(model, SIZE, "auto")
    assert found == outcome(model, SIZE, "real")
    if isinstance(expected, str):
        assert edges(modflow.layer_graph(model, SIZE, reduce=False)) == set(expected.split())
    elif expected:
        assert issubclass(found, expected)


@pytest.mark.parametrize("size", [IMAGES, (2, 4, 300, 300)])
@pytest.mark.parametrize(
    "between",
    [
        nn.Identity(),
        nn.MaxPool2d(3, 1, 1),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.Upsample(scale_factor=1, mode="bilinear"),
        nn.ConvTranspose2d(4, 4, 3, padding=1),
    ],
)
def test_flatten_copies_a_channels_last_tensor(between, size):
    def body(self, x):
        y = self.between(self.a(x))
        y.flatten(1).add_(self.b(x).flatten(1))
        return self.c(y)

    layers = {name: nn.Conv2d(4, 4, 3, padding=1) for name in "abc"}
    layers["a"].to(memory_format=torch.channels_last)
    model = large(body, "", between=between, **layers)
    # CUDA's group norm gives a contiguous result.
    is_a_view = isinstance(between, nn.GroupNorm) and model.a.weight.is_cuda
    assert ("b" in modflow.layer_graph(model, size).upstream("c")) == is_a_view
    layers["a"].to(memory_format=torch.contiguous_format)
    assert "b" in modflow.layer_graph(model, size).upstream("c")


def test_a_sample_of_torchs_own_ops_and_modules():
    pytest.importorskip("expecttest")
    names = """op:add op:cat op:matmul op:index_add op:sort op:linalg.qr op:nonzero op:__rmatmul__
        op:nn.functional.conv2d op:nn.functional.pad.reflect op:nn.functional.max_pool2d
        op:nn.functional.scaled_dot_product_attention module:nn.BatchNorm2d module:nn.GRU"""
    done = python("-m", "benchmarks.agreement", "--most=3", "--jobs=1", *names.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| different | 0 | 0 |" in done.stdout and "computing | 0 " not in done.stdout


def copied_through_pointers(self, x):
    source = self.a(x)
    target = torch.empty_like(source)
    assert source.data_ptr() and target.data_ptr()
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return self.b(target)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_kernel_gets_true_pointers_and_a_note(device):
    graph = modflow.layer_graph(large(copied_through_pointers).to(device), SIZE)
    assert "values left torch (data_ptr)" in graph.graph["notes"][0]


@pytest.mark.on_cpu
def test_a_kernel_inside_a_layer_keeps_its_edges():
    model = large(lambda m, x: m.c(m.kernel(x)), kernel=Net(copied_through_pointers, "ab"))
    graph = modflow.layer_graph(model, SIZE, layers=lambda path, _: path in ("kernel", "c"))
    assert edges(graph) == {"x>kernel", "kernel>c", "c>out"}


def filled_in_place(layer):
    rows = torch.zeros(SIZE)
    rows[:] = layer.bias
    return rows


@pytest.mark.parametrize("ending", [None, "needs values", ValueError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "make",
    [
        filled_in_place,
        lambda layer: layer.weight.exp()[1:3],
        lambda layer: layer(torch.ones(SIZE)).relu_(),
        lambda layer: nn.Parameter(layer.bias * 2),
    ],
)
def test_a_cache_outside_the_model_gets_true_values(make, ending):
    table, endings = functools.cache(make), [ending]

    def body(self, x):
        y = self.a(x) + table(self.b)
        if endings[0] == "needs values":
            y.sum().item()
        elif endings[0]:
            raise endings[0]
        return y

    model, x = large(body), torch.randn(SIZE)
    try:
        modflow.layer_graph(model, SIZE)
    except (modflow.TraceError, KeyboardInterrupt):
        assert isinstance(ending, type)
    endings[0] = None
    assert table.cache_info().currsize == 1
    torch.testing.assert_close(model(x), model.a(x) + make(model.b))


def test_what_a_hook_collects_has_true_values():
    model, x, seen = large(lambda m, x: m.c(m.b(m.a(x)))), torch.randn(20_000, 4), []
    model.b.register_forward_hook(lambda module, args, output: seen.append(output))
    graph = modflow.layer_graph(model, input_data=x)
    assert (graph.graph["run"], graph.graph["notes"]) == ("shapes", [])
    torch.testing.assert_close(seen, [model.b.forward(model.a(x))])


def test_detr_with_learned_positions_still_runs():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("timm")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    backbone = transformers.ResNetConfig(depths=[1] * 4, out_features=["stage4"])
    config = transformers.DetrConfig(
        position_embedding_type="learned", backbone_config=backbone, **sizes
    )
    model, x = transformers.DetrModel(config).eval(), torch.randn(1, 3, 160, 160)
    twin = transformers.DetrModel(config).eval()
    twin.load_state_dict(model.state_dict())
    modflow.layer_graph(model, input_data=x)
    with torch.no_grad():
        torch.testing.assert_close(model(x).last_hidden_state, twin(x).last_hidden_state)


def test_without_weights_a_cache_gets_a_note():
    table = functools.cache(lambda layer: layer.bias * 2)
    graph = modflow.layer_graph(large(lambda m, x: m.a(x) + table(m.b)).to("meta"), SIZE)
    assert "still held outside the model" in graph.graph["notes"][0]


@pytest.mark.parametrize("run", ["auto", "real"])
def test_a_write_outside_the_model_is_undone_with_a_note(run):
    outside = torch.zeros(4)
    model = large(lambda m, x: m.a(x) + outside.copy_(m.b.bias) + m.own.add_(1), own=torch.zeros(4))
    note = modflow.layer_graph(model, SIZE, run=run).graph["notes"][0]
    assert "outside the model was undone" in note and not outside.any() and not model.own.any()


def test_attributes_of_tensors_are_restored():
    def body(self, x):
        self.a.weight.backup, self.a.bias.mark, self.plain.mark = self.a.weight * 1, 2, 2
        return self.a(x)

    model = large(body, plain=torch.zeros(1))
    model.a.bias.mark = 1
    modflow.layer_graph(model, SIZE)
    assert (vars(model.a.weight), vars(model.a.bias), vars(model.plain)) == ({}, {"mark": 1}, {})


@torch.library.custom_op("modflow_tests::add_quietly", mutates_args=())
def add_quietly(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    target.detach().numpy()[:] += source.detach().numpy()
    return source.new_zeros(())


@pytest.mark.parametrize("run", ["auto", "real"])
@pytest.mark.parametrize(
    "write",
    [
        lambda m, y: nn.ReLU(inplace=1)(m.mean),
        lambda m, y: torch.batch_norm_update_stats(y, m.mean, m.variance, 0.5),
        lambda m, y: torch.batch_norm(y, None, None, m.mean, m.variance, True, 0.5, 1e-5, False),
        lambda m, y: torch.ops.aten.native_batch_norm(
            y, None, None, m.mean, m.variance, True, 1, 1
        ),
        lambda m, y: functional.instance_norm(y.T[None], m.mean, m.variance),
        lambda m, y: functional.embedding(torch.tensor([0]), m.mean[None], None, 0.1),
        lambda m, y: add_quietly(m.mean, y[0]),
        lambda m, y: add_quietly(m.b.bias, y[0]),
    ],
)
@pytest.mark.on_cpu
def test_writes_that_are_not_declared(write, run):
    model = large(lambda m, x: (write(m, m.a(x)), m.b(x))[1])
    model.register_buffer("mean", -torch.ones(4))
    model.register_buffer("variance", torch.ones(4))
    before = {name: held.clone() for name, held in model.state_dict().items()}
    modflow.layer_graph(model, SIZE, run=run)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.on_cpu
def test_an_undeclared_write_is_an_edge():
    def body(self, x):
        y = self.a(x)
        add_quietly(y, self.b(x))
        return self.c(y)

    check(large(body), "x>a x>b a>c b>c c>out", runs=["auto"], replay=False)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_interrupts_at_random_moments_leave_nothing_changed():
    done = python("-m", "benchmarks.interrupts", 300)
    assert done.returncode == 0, done.stdout + done.stderr


# What can be tested of other devices without one.


@pytest.mark.on_cpu
def test_a_skipped_tensor_reports_the_device_it_was_moved_to():
    def body(self, x):
        y = self.a(x)
        far = y.to("cuda:1")
        results = far, far * 2, far.view(-1), far.cpu(), y.cuda(2), y.to(far), y.type_as(far), y
        seen.extend(str(result.device) for result in results)
        seen.append((far.is_cuda, far.is_cpu, far.get_device(), far.to("cuda:1").device.index))
        return y

    seen = []
    modflow.layer_graph(large(body), SIZE, run="shapes")
    assert seen == [
        *["cuda:1"] * 3,
        "cpu",
        "cuda:2",
        "cuda:1",
        "cuda:1",
        "cpu",
        (True, False, 1, 1),
    ]


def test_data_parallel_moves_the_inputs():
    model = nn.DataParallel(large(lambda m, x: (seen.append(str(x.device)), m.a(x))[1]))
    model.device_ids, model.src_device_obj, seen = [1, 2], torch.device("cuda:1"), []
    graph = modflow.layer_graph(model, (20_000, 4), run="shapes")
    assert seen == ["cuda:1"] and edges(graph) == {"x>module.a", "module.a>out"}


def test_no_kernel_sees_a_generated_label_that_is_out_of_range():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is functional.cross_entropy:
                seen.append(int(args[1].max()))
            return func(*args, **(kwargs or {}))

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(500, 4), nn.Linear(4, 3)

        def forward(self, ids, labels):
            return functional.cross_entropy(self.head(self.embed(ids)), labels)

    seen = []
    with Spy():
        modflow.layer_graph(Classifier(), [(50,), (50,)], run="real")
    assert seen == [2]


@pytest.mark.parametrize("name", ["cuda", "xpu", "mps"])
def test_the_random_state_of_an_accelerator_is_restored(name, monkeypatch):
    backend, states = getattr(torch, name), {0: "first", 1: "second"}
    switch = (torch.backends.mps, "is_available") if name == "mps" else (backend, "is_initialized")
    monkeypatch.setattr(*switch, lambda: True)
    monkeypatch.setattr(backend, "device_count", lambda: 2)
    monkeypatch.setattr(backend, "get_rng_state", states.get)
    monkeypatch.setattr(backend, "set_rng_state", lambda state, at: states.update({at: state}))
    modflow.layer_graph(Net(lambda m, x: (states.update({1: "drawn"}), m.a(x))[1]), SIZE)
    assert states == {0: "first", 1: "second"}


def test_autocast_gives_true_dtypes_or_a_note():
    model = large(lambda m, x: m.a(x))
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        assert modflow.layer_graph(model, SIZE).nodes["a"]["out_dtypes"] == ["bfloat16"]
        (note,) = modflow.layer_graph(model.to("meta"), SIZE).graph["notes"]
    assert "autocast does not apply" in note
